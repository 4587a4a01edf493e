"""`Mix`, `near=`, `Containing` and `Steps` in the real loader."""

import random
from collections import Counter
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from tests.loading.test_fast_resume import parquet
from tests.loading.test_loader import ALL, flat, make, resumed, saved, train
from tests.loading.test_recipes import tokens
from tests.probe import worker_share
from torch_dedup import Blocks, Containing, DedupIterableDataset, Mix, Steps, normalized_text
from torch_dedup.errors import DigestError, LogError, SetupError

WEB, CODE = list(range(3000)), list(range(10_000, 11_000))


def share_of_code(batches):
    return sum(record >= 10_000 for record in flat(batches)) / len(flat(batches))


def test_weights_apply_after_what_is_dropped_and_change_at_a_resume(tmp_path, caplog):
    pq.write_table(pa.table({"n": CODE * 2 + WEB[:500]}), tmp_path / "code.parquet")
    sources = {"web": [{"id": n} for n in WEB], "code": tmp_path / "code.parquet"}
    options = {
        "key": {"web": "id", "code": "n"},
        "filter": {"web": lambda row: row["id"] % 3},
        "transform": {"web": lambda row: row["id"], "code": lambda row: row["n"]},
        "exclude": [1, 10_001],
    }
    loader = make(Mix(sources, {"web": 7, "code": 3}), 10, options, num_workers=3)
    done = train(loader, 50)
    assert share_of_code(done) == 0.3
    reordered = Mix({**dict(reversed(sources.items())), "new": [{"x": -1}]}, {"web": 0.3, "code": 0.7, "new": 1e-9})
    options["key"]["new"], options["transform"]["new"] = "x", lambda row: row["x"]
    again = resumed(saved(loader), reordered, 10, options, num_workers=2)
    batches = train(again)
    assert share_of_code(batches[:50]) == pytest.approx(0.7, abs=0.005)
    assert flat(done + batches) == sorted({-1, *CODE, *WEB[:500], *(n for n in WEB if n % 3)} - {1, 10_001})
    stats = again.source_stats
    assert (stats["web"].records, stats["web"].filtered, stats["code"].records) == (3000, 1000, 2500)
    assert (stats["web"].excluded, stats["code"].excluded, again.stats.records) == (1, 3, 5501)
    assert caplog.text.count("'code' has run dry at step") == 1


def test_with_packing_the_shares_are_of_tokens():
    mix = Mix(
        {"long": [[n] * 50 for n in range(1, 400)], "short": partial(worker_share, [[-n] * 3 for n in range(1, 5000)])}
    )
    loader = make(mix, 4, {"pack": Blocks(32)}, num_workers=2)
    assert Counter(token > 0 for token in flat(tokens(loader, 50))) == {True: 3200, False: 3200}
    assert loader._controls.session.metrics()["long/tokens"] == 3200


def test_until_first_ends_the_pass_when_a_source_runs_dry(caplog):
    mix = Mix({"web": WEB, "code": CODE[:42]}, until="first")
    batches = train(make(mix, 10))
    assert (len(batches), share_of_code(batches[:8])) == (9, 0.5) and set(CODE[:42]) <= set(flat(batches))
    assert "'code' has run dry at step 8" in caplog.text
    assert len(list(DedupIterableDataset(mix))) in (84, 85)


def test_a_source_runs_dry_at_the_step_that_trains_on_its_last_record_though_the_trainer_fetches_ahead(caplog):
    loader = make(Mix({"web": WEB[:200], "code": CODE[:42]}), 10)
    for index, _ in enumerate(loader):
        if index:
            loader.commit(1)
    assert "'code' has run dry at step 8" in caplog.text


def test_files_in_a_mixture_are_skipped_at_a_resume_with_other_weights(tmp_path):
    files, options = parquet(tmp_path), {"key": "id", "transform": lambda row: row["id"]}
    sources = {"files": files, "list": [{"id": n} for n in CODE]}
    loader = make(Mix(sources, {"files": 9, "list": 1}), 10, options)
    done = train(loader, 100)
    state = saved(loader)
    train(loader)
    files.pieces_read()
    assert flat(done + train(resumed(state, Mix(sources), 10, options))) == [*range(1000), *CODE]
    assert len(files.pieces_read()) <= 10


def test_a_mixture_can_be_counted_and_iterated_without_a_session():
    dataset = DedupIterableDataset(Mix({"web": WEB[:300] * 2, "code": CODE[:200] + WEB[:9]}, {"web": 3, "code": 1}))
    assert share_of_code([list(dataset)[:100]]) == 0.25 and dataset.count() == 500
    assert flat(batch.tolist() for batch in DataLoader(dataset, 8, num_workers=2)) == WEB[:300] + CODE[:200]


def test_a_source_may_join_a_mixture_at_a_resume_but_not_change_its_key():
    rows = [{"id": n, "other": -n} for n in ALL]
    loader = make(rows, 10, {"key": "id", "transform": lambda row: row["id"]})
    done = train(loader, 3)
    options = {"key": {"a": "id", "b": "n"}, "transform": lambda row: row.get("id", 100)}
    again = resumed(saved(loader), Mix({"a": rows, "b": [{"n": 100}]}), 10, options)
    done += train(again, 3)
    state = saved(again)
    assert flat(done + train(again)) == [*ALL, 100]
    with pytest.raises((SetupError, LogError), match="key"):
        train(resumed(state, again.dataset.source, 10, {**options, "key": {"a": "other", "b": "n"}}))


def test_an_excluded_set_is_compared_under_each_sources_own_key():
    mix = Mix({"web": [{"text": "A  b"}, {"text": "c"}], "code": [{"content": "A  b"}, {"content": "a b", "x": 1}]})
    keys = {"web": normalized_text("text"), "code": "content"}
    assert list(DedupIterableDataset(mix, key=keys, exclude=["a b"])) == [{"content": "A  b"}, {"text": "c"}]
    with pytest.raises(DigestError, match="exclude_key="):
        list(DedupIterableDataset(mix, key=keys, exclude=[{"content": "c", "answer": 1}]))
    options = {"exclude": [{"content": "c", "answer": 1}], "exclude_key": {"web": "text"}}
    assert {"text": "c"} not in list(DedupIterableDataset(mix, key=keys, **options))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([ALL, ALL],), {}, "by name"),
        (({"a": ALL}, {"b": 1}), {}, "a number for each"),
        (({"a": ALL}, {"a": -1}), {}, "at least 0"),
        (({"a": ALL}, {"a": 0}), {}, "All weights are 0"),
        (({"a": ALL}, None, "never"), {}, "'all' or 'first'"),
        (({"a": ALL, "b": ALL},), {"key": {"a": None}}, "sources of the Mix are"),
        (({"a": ALL},), {"transform": {"b": str}}, "sources of the Mix are"),
    ],
)
def test_a_bad_mixture_is_refused(arguments, options, message):
    with pytest.raises(SetupError, match=message):
        DedupIterableDataset(Mix(*arguments), **options)


def text(number, version):
    """Versions of one text differ in one word of 200."""
    return " ".join([*map(str, random.Random(number).sample(range(10**6), 199)), f"version{version}"])


TEXTS = [{"id": number, "text": text(number, version)} for version in (0, 1, 0, 2) for number in ALL]
NEAR = {"key": "text", "near": 0.8, "transform": lambda row: row["id"]}


@pytest.mark.parametrize("scope", ["epoch", "run"])
@pytest.mark.parametrize("wal_dir", [None, "log"])
def test_near_duplicates_are_dropped_and_rolled_back_with_the_checkpoint(scope, wal_dir, tmp_path):
    options, log = {**NEAR, "scope": scope, "shuffle": True}, {"wal_dir": wal_dir and tmp_path / wal_dir}
    loader = make(TEXTS, 8, options, num_workers=2, **log)
    done = train(loader, 6)
    state, rest = saved(loader), train(loader)
    assert flat(done + rest) == ALL and loader.stats.near_duplicates + loader.stats.duplicates == 300
    same = resumed(state, TEXTS, 8, options, num_workers=2, **log)
    assert train(same) == rest and same.stats._replace(replayed=0) == loader.stats._replace(replayed=0)
    other = resumed(state, TEXTS[::-1], 5, options, **log)
    assert flat(done + train(other)) == ALL
    assert flat(train(other)) == (ALL if scope == "epoch" else [])


def test_near_counts_apart_and_agrees_in_every_way_to_read():
    loader, seen = make(TEXTS, 8, {**NEAR, "sized": True}), []
    assert len(loader) == len(train(loader)) == 13
    assert (loader.stats.unique, loader.stats.near_duplicates, loader.stats.duplicates) == (100, 200, 100)
    assert list(loader.dataset) == loader.dataset.indices() == ALL and loader.dataset.count() == 100
    audit = make(TEXTS, 8, {**NEAR, "audit": True, "on_duplicate": lambda row, _: seen.append(row)})
    done = train(audit, 20)
    again = resumed(saved(audit), TEXTS, 8, {**NEAR, "audit": True})
    assert len(flat(done + train(again))) == 400 and again.stats._replace(replayed=0) == loader.stats
    assert seen[:60] == TEXTS[100:160]


def test_a_half_trained_document_is_not_displaced_by_a_near_one():
    options = {**NEAR, "pack": Blocks(4), "transform": lambda row: [row["id"] * 10 + n for n in range(7)]}
    loader = make(TEXTS, 1, options)
    done = tokens(loader, 20)
    rest = tokens(resumed(saved(loader), TEXTS[::-1], 1, options, num_workers=2))
    assert flat(done + rest) == [number * 10 + n for number in ALL for n in range(7)]


def test_near_can_be_turned_on_between_passes_only_and_off_at_any_time():
    exact = {**NEAR, "near": None}
    loader = make(TEXTS, 10, exact)
    train(loader, 3)
    with pytest.raises(SetupError, match="trained on without near="):
        iter(resumed(saved(loader), TEXTS, 10, NEAR))
    train(loader)
    near = resumed(saved(loader), TEXTS, 10, NEAR)
    done = train(near, 3)
    assert Counter(flat(done + train(resumed(saved(near), TEXTS, 10, exact)))) == dict.fromkeys(ALL, 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_records_that_contain_a_benchmarks_item_are_excluded(workers):
    questions = [" ".join(text(number, 0).split()[50:70]).upper() for number in (3, 4)]
    exclude = [Containing(questions[:1]), Containing([{"q": questions[1], "a": "no"}], key="q"), [TEXTS[5]["text"]]]
    loader = make(TEXTS[:100] * 2, 8, {**NEAR, "near": None, "exclude": exclude}, num_workers=workers)
    assert flat(train(loader)) == sorted(loader.dataset) == [n for n in ALL if n not in (3, 4, 5)]
    assert loader.stats.excluded == 6


def test_the_steps_of_a_spike_stay_out_at_every_later_launch(tmp_path):
    """A step is a commit, here of two batches. Documents of 5 tokens run across the batches of 4."""
    options = {"pack": Blocks(4), "transform": lambda record: [record] * 5}

    def run(loader, steps):
        trained = []
        for number, batch in zip(range(2 * steps), loader, strict=False):
            trained += [[]] * (number % 2 == 0)
            trained[-1] += batch["input_ids"][batch["document_ids"] >= 0].tolist()
            if number % 2:
                loader.commit()
        return trained

    first = make(ALL, 1, options, wal_dir=tmp_path)
    before = run(first, 10)
    state, after = saved(first), run(first, 20)
    saved(first)
    spike = set(flat(after[2:6]))
    assert spike == set(range(19, 26))
    for _ in range(2):
        again = resumed(state, ALL, 1, {**options, "exclude": Steps(tmp_path, 12, 16)}, wal_dir=tmp_path)
        assert flat(before + run(again, 1000)) == [record for record in ALL if record not in spike for _ in range(5)]
        torch.save(again.state_dict(), tmp_path / "later.pt")
