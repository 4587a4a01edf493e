"""Packing, excluded sets, allowed repeats, the audit mode and the duplicate hook."""

import random
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

from tests.loading.test_loader import ALL, RECORDS, flat, make, resumed, saved, train
from torch_dedup import Blocks, DedupIterableDataset, Stats, TokenBudget, digest, normalized_text
from torch_dedup.errors import DigestError, SetupError


def lists(batch):
    return {name: column.tolist() for name, column in batch.items()}


def test_blocks_carry_positions_boundaries_and_labels():
    documents = [[1, 2, 3], [1, 2, 3], [], [4, 5, 6, 7, 8, 9, 10], [11]]
    first, last = map(lists, make(documents, 2, {"pack": Blocks(4, pad_id=99)}))
    assert first == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 7, 8]],
        "labels": [[-100, 2, 3, -100], [-100, 6, 7, 8]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 2, 3]],
        "document_ids": [[0, 0, 0, 1], [0, 0, 0, 0]],
    }
    assert last == {
        "input_ids": [[9, 10, 11, 99]],
        "labels": [[-100, 10, -100, -100]],
        "position_ids": [[0, 1, 0, 0]],
        "document_ids": [[0, 0, 1, -1]],
    }


def test_a_documents_own_labels_and_masks_are_packed_with_it():
    documents = [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3], "weight": [0, 0, 1], "text": "abc"}]
    (batch,) = map(lists, make(documents, None, {"pack": Blocks(4)}))
    assert (batch["labels"], batch["weight"]) == ([-100, -100, 3, -100], [0, 0, 1, 0])


def test_a_token_budget_keeps_documents_whole():
    documents = [[1] * 3, [2] * 3, [1] * 3, [3] * 3, [4] * 20, [5]]
    expected = [[[1] * 3, [2] * 3], [[3] * 3], [[4] * 20], [[5]]]
    assert list(make(documents, None, {"pack": TokenBudget(8)}, collate_fn=list)) == expected
    joined = [batch["input_ids"].tolist() for batch in make(documents, None, {"pack": TokenBudget(8)})]
    assert joined == [[[token for document in batch for token in document]] for batch in expected]


def tokenize_at_random(record):
    return [1000 * record + token for token in range(random.randint(1, 200))]


def tokens(loader, steps=None):
    batches = []
    for batch in loader:
        batches.append(batch["input_ids"][batch["document_ids"] >= 0].tolist())
        loader.commit()
        if len(batches) == steps:
            break
    return batches


def test_a_document_continues_from_its_next_token_on_other_workers_with_no_padding():
    options = {"pack": Blocks(16), "transform": tokenize_at_random}
    loader = make(RECORDS, 4, options, num_workers=2)
    done = tokens(loader, 41)
    state = saved(loader)
    whole = done + tokens(loader)
    assert {len(batch) for batch in whole[:-20]} == {64} and sum(len(batch) < 64 for batch in whole) <= 2
    assert len(set(flat(whole))) == len(flat(whole))
    assert done + tokens(resumed(state, RECORDS, 4, options, num_workers=2)) == whole
    assert flat(done + tokens(resumed(state, RECORDS, 3, options, num_workers=3))) == flat(whole)
    with pytest.raises(SetupError, match="middle of a packed document"):
        iter(resumed(state))


def test_a_resume_does_not_tokenize_what_was_trained_on():
    tokenized = []
    options = {"pack": Blocks(4), "transform": lambda record: tokenized.append(record) or [record] * 4}
    loader = make(ALL, 2, options)
    tokens(loader, 40)
    tokenized.clear()
    tokens(resumed(saved(loader), ALL, 2, options))
    assert tokenized == ALL[80:]


def test_packing_that_cannot_work_is_refused():
    with pytest.raises(SetupError, match="Tokenize one record"):
        list(make(["text"], dataset={"pack": Blocks(4)}))
    with pytest.raises(SetupError, match="Remove batch_size"):
        make(dataset={"pack": TokenBudget(4)})
    with pytest.raises(SetupError, match="needs DedupDataLoader"):
        list(DataLoader(DedupIterableDataset([[1]], pack=Blocks(4))))


PAIRS = [{"prompt": f"q{index % 10}", "answer": f"a{index % 20}"} for index in range(40)]


@pytest.mark.parametrize("form", ["texts", "records", "file", "function"])
def test_an_excluded_set_with_its_own_key_never_trains_and_is_counted(form, tmp_path):
    (tmp_path / "eval.txt").write_text("q1\nq2\n")
    exclude = {
        "texts": ["q1", "q2"],
        "records": [{"prompt": "q1", "other": 1}, {"prompt": "q2", "other": 2}],
        "file": tmp_path / "eval.txt",
        "function": lambda: ["q1", "q2"],
    }[form]
    options = {"key": ["prompt", "answer"], "exclude": exclude, "exclude_key": "prompt"}
    loader = make(PAIRS, 3, options, num_workers=2, collate_fn=list)
    for _ in range(2):
        prompts = Counter(row["prompt"] for batch in loader for row in batch)
        assert prompts == {f"q{index}": 2 for index in range(10) if index not in (1, 2)}
        assert loader.stats == Stats(records=40, unique=16, duplicates=16, excluded=8)
    assert loader.dataset.count() == len(list(DataLoader(loader.dataset, num_workers=2))) == 16


def test_a_normalized_key_excludes_other_spellings():
    dataset = DedupIterableDataset([{"t": "Ab  c"}, {"t": "d"}], key=normalized_text("t"), exclude=["ab c"])
    assert list(dataset) == [{"t": "d"}]


@pytest.mark.parametrize("what", ["checkpoint", "folder"])
def test_an_earlier_run_can_be_excluded_under_a_key_of_the_same_form(what, tmp_path):
    first = make([{"a": record} for record in RECORDS], dataset={"key": "a"}, wal_dir=tmp_path / "log")
    trained = next(iter(first))["a"].tolist()
    first.commit()
    torch.save({"data": first.state_dict()}, tmp_path / "model.pt")
    exclude = tmp_path / ("model.pt" if what == "checkpoint" else "log")
    source = [{"b": record, "c": 0} for record in RECORDS]
    assert sorted(trained + [row["b"] for row in DedupIterableDataset(source, exclude=exclude, exclude_key="b")]) == ALL
    assert len(list(DedupIterableDataset(first.dataset.source, key="a", exclude=exclude))) == 92
    for options in ({"key": "b"}, {"exclude_key": ["b", "c"]}):
        with pytest.raises(SetupError, match="exclude_key="):
            list(DedupIterableDataset(source, exclude=exclude, **options))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"key": "id", "exclude": ["7"]}, SetupError),
        ({"exclude": [{"id": 7}]}, SetupError),
        ({"exclude": ["x"]}, SetupError),
        ({"key": ["id", "text"], "exclude": [{"id": 7}]}, DigestError),
        ({"key": "text", "exclude": [{"id": "7"}]}, DigestError),
        ({"key": "text", "exclude": ["a.jsonl", "b.jsonl"]}, SetupError),
    ],
)
def test_an_excluded_set_that_could_match_nothing_raises(options, error):
    with pytest.raises(error, match="exclude"):
        next(iter(make([{"id": 7, "text": "x"}], dataset=options)))


def test_an_excluded_set_can_be_added_at_a_resume():
    loader = make()
    done = flat(train(loader, 3))
    exclude = [*done[:2], *[record for record in ALL if record not in done][:5]]
    again = resumed(saved(loader), dataset={"exclude": exclude})
    assert sorted(done + flat(train(again)) + exclude[2:]) == ALL
    assert again.stats.records == len(RECORDS)


UPSAMPLED = RECORDS + ALL[:20] * 5


@pytest.mark.parametrize("scope", ["epoch", "run"])
def test_max_repeats_holds_through_a_resume_on_other_workers(scope):
    options = {"max_repeats": 3, "scope": scope}
    loader = make(UPSAMPLED, dataset=options, num_workers=2)
    done = train(loader, 9)
    again = resumed(saved(loader), UPSAMPLED, dataset=options, num_workers=3)
    first = Counter(flat(done + train(again)))
    assert first == {record: min(3, UPSAMPLED.count(record)) for record in ALL}
    assert loader.dataset.count() == first.total()
    second = Counter(flat(train(again)))
    assert second == first if scope == "epoch" else max((first + second).values()) == 3


def test_an_audit_drops_nothing_and_reports_what_would_be_dropped():
    real = make(dataset={"exclude": [5]})
    train(real)
    options = {"audit": True, "exclude": [5]}
    loader = make(dataset=options, num_workers=2)
    done = train(loader, 7)
    again = resumed(saved(loader), dataset=options, num_workers=2)
    *plain, first_tail, second_tail = (batch.tolist() for batch in DataLoader(StridedList(), 8, num_workers=2))
    assert done + train(again) == [*plain, first_tail + second_tail]
    assert again.stats._replace(replayed=0) == real.stats
    assert list(loader.dataset) == RECORDS


class StridedList(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(RECORDS[torch.utils.data.get_worker_info().id :: 2])


@pytest.mark.parametrize(
    "options", [{}, {"audit": True}, {"pack": Blocks(5), "transform": lambda record: [record] * 3}]
)
def test_the_hook_sees_each_duplicate_with_its_digest(options):
    seen = []
    list(make(dataset={"on_duplicate": lambda *pair: seen.append(pair), "exclude": [5], **options}))
    expected = Counter(RECORDS) - Counter(ALL) - Counter({5: 99})
    assert Counter(seen) == {(record, digest(record)): count for record, count in expected.items()}


@pytest.mark.parametrize("workers", [0, 2])
def test_the_hook_takes_no_replayed_record_for_a_duplicate(workers):
    loader, seen = make(num_workers=workers), []
    train(loader, 8)
    before = loader.stats.duplicates
    train(resumed(saved(loader), dataset={"on_duplicate": lambda record, _: seen.append(record)}))
    assert Counter(seen) <= Counter(RECORDS) - Counter(ALL)
    assert len(seen) == (50 if workers else 50 - before)
    seen.clear()
    list(DedupIterableDataset(RECORDS, on_duplicate=lambda record, _: seen.append(record)))
    assert Counter(seen) == Counter(RECORDS) - Counter(ALL)


@pytest.mark.parametrize("universe", [5_000, 200_000])
def test_long_chunks_give_the_same_batches_and_duplicates_across_a_resume(universe):
    records, seen = np.random.default_rng(0).integers(universe, size=60_000).tolist(), []
    loader = make(records, 500)
    done = train(loader, 8)
    before = loader.stats.duplicates
    rest = train(resumed(saved(loader), records, 500, {"on_duplicate": lambda record, _: seen.append(record)}))
    firsts = list(dict.fromkeys(records))
    assert [record for batch in done + rest for record in batch] == firsts
    assert len(seen) == len(records) - len(firsts) - before


@pytest.mark.parametrize(
    "exclude", [{5, 6}, np.array([5, 6]), pa.array([5, 6]), pd.Series(ALL)[5:7], DedupIterableDataset([5, 6])]
)
def test_values_to_exclude_may_come_in_any_container(exclude):
    dataset = DedupIterableDataset([{"id": record} for record in range(4, 8)], key="id", exclude=exclude)
    assert list(dataset) == [{"id": 4}, {"id": 7}]


def test_excluding_what_was_already_trained_on_counts_no_record_twice():
    loader = make(ALL, 10)
    train(loader, 3)
    again = resumed(saved(loader), ALL, 10, {"exclude": ALL[:30]})
    train(again)
    assert again.stats[:4] == (100, 100, 0, 0)


def test_a_new_shuffle_seed_turns_no_replay_into_a_duplicate():
    loader, seen = make(ALL, dataset={"shuffle": True}), []
    done = train(loader, 5)
    options = {"shuffle": True, "seed": 1, "on_duplicate": lambda *pair: seen.append(pair)}
    assert flat(done + train(resumed(saved(loader), ALL, dataset=options))) == ALL and not seen


def test_a_half_trained_document_that_does_not_come_again_is_reported():
    loader = make(ALL[:2], 1, {"pack": Blocks(4), "transform": lambda record: [record] * 6})
    tokens(loader, 1)
    with pytest.warns(match="their ends were left out"):
        tokens(resumed(saved(loader), ALL[:2], 1, {"pack": Blocks(4), "transform": lambda record: [7] * 6}))


@pytest.mark.parametrize("kind", [pa.list_(pa.uint16()), pa.large_list(pa.int64()), pa.list_(pa.int32(), 3)])
def test_tokens_in_arrow_are_packed_as_the_same_records_in_a_list(kind):
    rows = [{"input_ids": [n, n + 1, n + 2], "labels": [0, n, 1], "mask": [1, 0, 1], "n": n} for n in RECORDS]
    table = pa.Table.from_pylist(rows, pa.schema({"input_ids": kind, "labels": kind, "mask": kind, "n": pa.int8()}))
    stored, listed = (list(make(source, 2, {"pack": Blocks(7)})) for source in (table, rows))
    torch.testing.assert_close(stored, listed, rtol=0, atol=0)
