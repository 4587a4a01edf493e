"""Ordinary mistakes on one rank. Each is either harmless, or an error that names its cause."""

import json
import os
import random
import re
import socket
import threading
from argparse import Namespace
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import torch_dedup
from tests.loading.test_fast_resume import parquet
from tests.loading.test_loader import ALL, RECORDS, flat, make, resumed, saved, train
from tests.probe import QUIET, Probe, ValidatingProbe, worker_share
from torch_dedup import (
    Blocks,
    DedupCallback,
    DedupDataLoader,
    DedupIterableDataset,
    FileSource,
    Mix,
    TokenBudget,
    digest,
)
from torch_dedup.errors import SetupError, SourceError
from torch_dedup.loading import plain_passes
from torch_dedup.transport.sockets import Address, Client

ROWS = [{"id": number, "text": f"Text {number}"} for number in range(100)]


def ids(records):
    return torch.tensor([int(record["id"]) for record in records])


def halfway(source, **options):
    loader = make(source, 10, options, collate_fn=ids)
    return train(loader, 5), saved(loader)


def rest(state, source, **options):
    return train(resumed(state, source, 10, options, collate_fn=ids))


class Reshuffling(Dataset):
    def __init__(self):
        self.records = list(ALL)

    def set_epoch(self, epoch):
        random.shuffle(self.records)  # Each worker has its own seed.

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]


def test_workers_that_each_shuffle_the_source_lose_nothing():
    assert flat(train(make(Reshuffling(), num_workers=3))) == ALL
    with pytest.raises(SetupError, match="would pass for a repeat"):
        train(make(Reshuffling(), dataset={"max_repeats": 2}, num_workers=2))
    with pytest.raises(SetupError, match="workers differ"):
        list(DataLoader(DedupIterableDataset(Reshuffling()), num_workers=2))


def test_an_unsharded_stream_with_allowed_repeats_is_refused():
    with pytest.raises(SetupError, match="does not shard itself"):
        train(make(partial(list, ALL), dataset={"max_repeats": 2}, num_workers=2))


def write_lines(path, numbers):
    path.write_text("".join(f'{{"id": {number:5}}}\n' for number in numbers))


def test_all_workers_read_the_files_as_the_trainer_listed_them(tmp_path):
    """Each worker would otherwise see another file, and take its share of that."""
    write_lines(tmp_path / "a.jsonl", ALL)

    def grow(worker):
        if worker == 1:
            write_lines(tmp_path / "b.jsonl", range(100, 300))

    write_lines(tmp_path / "b.jsonl", range(100, 200))
    with pytest.raises(SourceError, match=r"b\.jsonl"):
        train(make(tmp_path, num_workers=2, worker_init_fn=grow, collate_fn=ids))


def test_a_file_rewritten_with_the_same_size_and_time_is_read_again(tmp_path):
    for name, numbers in {"a": range(20), "b": range(20, 100)}.items():
        write_lines(tmp_path / f"{name}.jsonl", numbers)
    done, state = halfway(tmp_path)
    before = (tmp_path / "a.jsonl").stat()
    write_lines(tmp_path / "a.jsonl", range(100, 120))
    os.utime(tmp_path / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.warns(match="a.jsonl has changed"):
        assert flat(done + rest(state, tmp_path)) == list(range(120))


@pytest.mark.parametrize(
    "changed",
    [
        [{"id": row["id"]} for row in ROWS],
        [{**row, "score": 0.5} for row in ROWS],
        [{"id": row["id"], "content": row["text"]} for row in ROWS],
        [{**row, "id": str(row["id"])} for row in ROWS],
    ],
    ids=["fewer", "more", "renamed", "retyped"],
)
@pytest.mark.parametrize("kind", ["list", "stream", "file"])
def test_other_fields_at_a_resume_without_a_key_are_refused(changed, kind, tmp_path):
    def source(rows):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
        return {"list": rows, "stream": partial(iter, rows), "file": tmp_path / "a.parquet"}[kind]

    _, state = halfway(source(ROWS))
    with pytest.raises(SetupError, match="fields or types have changed"):
        rest(state, source(changed))


def test_other_fields_are_harmless_with_a_key_or_between_passes(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=20)
    narrow = FileSource(tmp_path, columns="id")
    done, state = halfway(tmp_path, key="id")
    with pytest.warns(match="other options"):
        assert flat(done + rest(state, narrow, key="id")) == ALL
    loader = make(tmp_path, collate_fn=ids)
    train(loader)
    assert flat(rest(saved(loader), narrow)) == ALL


@pytest.mark.filterwarnings("ignore:Since the resume")
@pytest.mark.parametrize("wrap", [list, lambda rows: partial(iter, rows)])
def test_data_that_was_replaced_on_purpose_is_trained_on(wrap):
    _, state = halfway(wrap(ROWS))
    assert flat(rest(state, wrap([{**row, "text": f"New {row['id']}"} for row in ROWS]))) == ALL


@pytest.mark.parametrize("source", [ROWS, partial(iter, ROWS)])
def test_a_key_function_is_judged_by_what_it_gives(source):
    done, state = halfway(source, key=lambda row: row["text"])
    assert flat(done + rest(state, source, key=lambda record: record.get("text"))) == ALL
    with pytest.raises(SetupError, match="key function has changed"):
        rest(state, source, key=lambda row: row["text"].lower())


def test_without_the_same_records_a_key_function_is_judged_by_its_code():
    done, state = halfway(ROWS, key=lambda row: row["text"])
    assert flat(done + rest(state, ROWS[::-1], key=lambda record: record["text"])) == ALL
    with pytest.raises(SetupError, match="key function has changed"):
        rest(state, ROWS[::-1], key=lambda row: row["text"].lower())


def test_a_state_holds_no_record():
    assert "Text" not in json.dumps(halfway(ROWS, key=lambda row: row["text"])[1])


def test_an_earlier_run_is_not_excluded_under_another_lambda(tmp_path):
    torch.save(halfway(ROWS, key=lambda row: row["text"])[1], tmp_path / "run.pt")
    assert DedupIterableDataset(ROWS, key=lambda each: each["text"], exclude=tmp_path / "run.pt").count() == 50
    with pytest.raises(SetupError, match="other code"):
        DedupIterableDataset(ROWS, key=lambda row: row["text"].lower(), exclude=tmp_path / "run.pt").count()


class Augmenting(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return {"id": index % 100, "pixels": torch.randn(4)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", [DataLoader, DedupDataLoader])
def test_augmentation_in_getitem_is_refused_unless_the_key_leaves_it_out(loader, workers):
    with pytest.raises(SetupError, match=r"read twice|workers differ"):
        list(loader(DedupIterableDataset(Augmenting()), num_workers=workers))
    assert len(list(loader(DedupIterableDataset(Augmenting(), key="id"), num_workers=workers))) == 100


def test_augmentation_in_a_stream_is_refused_at_a_resume():
    def noisy():
        return ({**row, "noise": random.SystemRandom().random()} for row in ROWS)

    with pytest.raises(SetupError, match="read twice"):
        rest(halfway(noisy)[1], noisy)


@dataclass
class Example:
    tokens: list


EDITS = {
    "nested list": ([{"tokens": [[n]]} for n in ALL], lambda record: record["tokens"][0].append(0)),
    "one rare record": (
        [{"tokens": [n]} for n in ALL],
        lambda record: record["tokens"] == [77] and record["tokens"].pop(),
    ),
    "tensor": (TensorDataset(torch.arange(100.0)[:, None]), lambda record: record[0].add_(0.5)),
    "array": (np.arange(100.0)[:, None], lambda record: record.__iadd__(0.5)),
    "dataclass": ([Example([n]) for n in ALL], lambda record: record.tokens.append(0)),
}


@pytest.mark.parametrize("name", EDITS)
def test_user_code_that_edits_a_record_in_place_does_not_reach_the_source(name):
    source, edit = EDITS[name]
    transformed = DedupIterableDataset(source, scope="run", transform=lambda record: bool([edit(record)]))
    collated = DedupDataLoader(
        DedupIterableDataset(source, scope="run"), None, collate_fn=lambda each: len([edit(each)])
    )
    for iterable in (transformed, DedupDataLoader(transformed, None), collated):
        assert [len(list(iterable)) for _ in range(2)] == [100, 0]


def stop_at_50(record):
    return next(iter([record] * (record != 50)))


class Stopping(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return stop_at_50(index)


STOPS = {
    "key": (ALL, {"key": stop_at_50}),
    "key with near": (ALL, {"key": stop_at_50, "near": 0.8}),
    "filter": (ALL, {"filter": stop_at_50}),
    "transform": (ALL, {"transform": stop_at_50}),
    "on_duplicate": (ALL * 2, {"on_duplicate": lambda record, _: stop_at_50(record)}),
    "exclude": ([1], {"exclude": Stopping()}),
    "__getitem__": (Stopping(), {}),
}


@pytest.mark.parametrize("name", STOPS)
@pytest.mark.parametrize("way", [list, DedupDataLoader, partial(DedupDataLoader, num_workers=2)])
def test_stop_iteration_in_user_code_is_an_error(name, way):
    source, options = STOPS[name]
    with pytest.raises(SourceError, match="raised StopIteration"):
        list(way(DedupIterableDataset(source, **options)))


@pytest.mark.parametrize("workers", [0, 3])
def test_stop_iteration_in_collate_fn_is_an_error_also_where_the_trainer_collates(workers):
    with pytest.raises(SourceError, match="raised StopIteration"):
        list(make(ALL, 100, num_workers=workers, collate_fn=lambda batch: stop_at_50(50)))


@pytest.mark.parametrize("option", ["key", "transform"])
def test_an_error_names_its_record_and_a_filter_that_gets_past_it(option):
    def fails_on_55(row):
        return {"id": row["id"], "x": 1 / (row["id"] - 55)}

    loader, done = make(ROWS, 10, {option: fails_on_55}, collate_fn=ids), []
    with pytest.raises(ZeroDivisionError, match=f"{option}= failed on a record, whose digest is {digest(ROWS[55])}"):
        for batch in loader:
            done.append(batch.tolist())
            loader.commit()
    options = {option: fails_on_55, "filter": lambda row: digest(row) != digest(ROWS[55])}
    assert flat(done + rest(saved(loader), ROWS, **options)) == [number for number in ALL if number != 55]


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_forgotten_callback_is_refused(workers, context):
    loader = DataLoader(DedupIterableDataset(ALL), 4, num_workers=workers, multiprocessing_context=context)
    with pytest.raises(SetupError, match=r"Add DedupCallback\(\)"):
        pl.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET).fit(Probe(100), loader)


def test_without_the_callback_validation_and_a_look_from_a_hook_still_work():
    seen = []
    model = ValidatingProbe(100, {"epoch_end": lambda _: seen.extend(DedupIterableDataset(RECORDS))})
    trainer = pl.Trainer(max_epochs=1, enable_checkpointing=False, num_sanity_val_steps=0, **QUIET)
    trainer.fit(model, DataLoader(ALL, 50), DataLoader(DedupIterableDataset(RECORDS), 8))
    assert sorted(model.validated) == sorted(seen) == ALL


def test_a_plain_loader_that_accelerate_has_rebuilt_is_refused():
    accelerate = pytest.importorskip("accelerate")
    with pytest.raises(SetupError, match="nothing would commit"):
        list(accelerate.Accelerator(cpu=True).prepare(DataLoader(DedupIterableDataset(ALL), 4)))


@pytest.mark.parametrize("tokens", range(1, 18))
def test_every_packed_batch_has_a_label_and_every_token_comes_once(tokens):
    for documents in ([list(range(1, tokens + 1))], [list(range(2, tokens + 1)), [1]]):
        batches = list(make(documents, 2, {"pack": Blocks(4)}))
        assert all((batch["labels"][:, 1:] != -100).any() for batch in batches)
        given = [batch["input_ids"][batch["document_ids"] >= 0].tolist() for batch in batches]
        assert flat(given) == list(range(1, tokens + 1))


def test_the_label_of_a_lone_last_token_is_its_own():
    _, last = make([[1, 2, 3, 4, 5]], 1, {"pack": Blocks(4)})
    assert (last["input_ids"].tolist(), last["labels"].tolist()) == ([[5, 4, 5, 0]], [[-100, -100, 5, -100]])


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("output", ["records", "tensors"])
def test_only_the_last_batch_is_short_in_a_recrawl_with_little_that_is_new(workers, output):
    again = [10**6 + n if n % 9000 == 0 else n for n in range(40_000)]
    table = pa.table({"id": [*range(40_000), *again, *range(50_000, 50_098)]})
    sizes = [len(batch["id"]) for batch in make(table, 100, {"output": output}, num_workers=workers)]
    assert sizes == [100] * 401 + [3]


def test_a_batch_from_several_workers_is_the_same_after_a_resume():
    options = {"dataset": {"transform": lambda record: record + random.random()}, "num_workers": 3}
    loader = make(ALL, 30, collate_fn=lambda batch: torch.tensor(batch) + random.random(), **options)
    train(loader, 3)
    state, last = saved(loader), train(loader)
    assert len(last[0]) == 10 and train(resumed(state, ALL, 30, collate_fn=loader.collate_fn, **options)) == last


def test_records_that_cannot_join_another_workers_are_named():
    with pytest.raises(SetupError, match="cannot be pickled"):
        list(make(ALL, 100, {"transform": lambda record: threading.Lock()}, num_workers=2, collate_fn=len))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_filter_comes_before_the_key_and_displaces_nothing(workers):
    rows = [{"id": n, "text": None if n % 10 == 0 else str(n // 2), "good": n % 2 == 1} for n in range(200)]
    options = {"key": lambda row: row["text"].upper(), "filter": lambda row: row["good"], "shuffle": True}
    loader = make(rows, 10, options, num_workers=workers, collate_fn=ids)
    done = train(loader, 4)
    again = resumed(saved(loader), rows, 10, options, num_workers=1, collate_fn=ids)
    assert flat(done + train(again)) == list(range(1, 200, 2))
    assert (again.stats.records, again.stats.filtered, again.stats.duplicates) == (200, 100, 0)
    assert again.dataset.indices() == list(range(1, 200, 2)) and len(list(again.dataset)) == 100


class Config:
    least = 0


class Threshold:
    def __init__(self, least):
        self.least = least

    @property
    def limit(self):
        return self.least

    def __call__(self, row):
        return row["id"] >= self.limit


def _with_class_attribute(least):
    Config.least = least
    return lambda row: row["id"] >= Config.least


def _reading(value, get):
    return lambda row: row["id"] >= get(value)


FILTERS = {
    "closure": lambda least: lambda row: row["id"] >= least,
    "class attribute": _with_class_attribute,
    "object": Threshold,
    "arguments": lambda least: _reading(Namespace(least=least, resume=random.random()), lambda args: args.least),
    "set": lambda least: partial(lambda blocked, row: row["id"] not in blocked, set(range(least))),
    "array": lambda least: _reading(np.array([least]), np.max),
    "dict": lambda least: _reading({"least": least, "check": len}, lambda config: config["least"]),
    "model": lambda least: _reading(torch.nn.Threshold(least, least), lambda model: model(torch.zeros(1))),
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_looser_filter_brings_back_what_finished_files_held_and_the_same_one_skips_them(name, tmp_path):
    source = parquet(tmp_path, list(range(500)))
    loader = make(source, 10, {"filter": FILTERS[name](20)}, collate_fn=ids)
    done, state = train(loader, 40), saved(loader)
    train(loader)
    source.pieces_read()
    assert flat(done + rest(state, source, filter=FILTERS[name](20))) == list(range(20, 500))
    assert (len(source.pieces_read()) < 5) == (name != "model")
    assert flat(done + rest(state, source, filter=FILTERS[name](10))) == list(range(10, 500))


def test_a_new_column_is_refused_also_in_another_order_or_under_another_name():
    _, state = halfway(ROWS)
    wider = [{**row, "score": 1} for row in ROWS]
    for source in (wider[::-1], Mix({"renamed": wider})):
        with pytest.raises(SetupError, match="fields or types have changed"):
            rest(state, source)


def test_later_passes_may_bring_records_with_other_fields_or_values():
    passes = iter([ROWS, [{**row, "text": "new"} for row in ROWS], [{"id": -1, "text": "", "optional": 1}]])
    loader = make(lambda: next(passes), 10, {"scope": "run"}, collate_fn=ids)
    assert [len(flat(train(loader))) for _ in range(3)] == [100, 100, 1]


class Remembering(IterableDataset):
    """As streams with a state usually are: it goes on from where it was, in tables of `rows` or in records."""

    def __init__(self, rows=None):
        self.position, self.rows = 0, rows

    def __iter__(self):
        while self.position < 1000:
            start, self.position = self.position, self.position + (self.rows or 1)
            numbers = range(start, self.position)
            yield pa.table({"id": numbers, "text": ["x" * 50_000] * self.rows}) if self.rows else {"id": start}
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("rows", [None, 500])
@pytest.mark.parametrize("fast_forward", [False, True])
def test_a_stream_that_keeps_its_position_loses_nothing_to_a_preview_a_break_or_a_resume(rows, fast_forward):
    loader = make(Remembering(rows), 10, {"fast_forward": fast_forward}, collate_fn=ids)
    next(iter(loader))
    done = train(loader, 25) + train(loader, 45)
    state = saved(loader)
    assert flat(done + train(loader)) == list(range(1000))
    assert flat(done + rest(state, Remembering(rows), fast_forward=fast_forward)) == list(range(1000))


def test_an_audits_counts_survive_a_change_of_the_excluded_set():
    loader = make(dataset={"audit": True})
    train(loader, 12)
    again = resumed(saved(loader), dataset={"audit": True, "exclude": [-1]})
    train(again)
    assert again.stats[:3] == (150, 100, 50)


def test_the_advised_filter_works_for_a_sample_whose_names_are_not_compared():
    samples = [{"__key__": str(n), "__url__": "a.tar", "id": n} for n in ALL]
    with pytest.raises(ZeroDivisionError) as caught:
        list(DedupIterableDataset(samples, transform=lambda row: 1 / (row["id"] - 5)))
    advised = eval(re.search(r"filter=(lambda .* != \d+)", caught.value.__notes__[0])[1], {"torch_dedup": torch_dedup})
    assert [row["id"] for row in DedupIterableDataset(samples, filter=advised)] == ALL[:5] + ALL[6:]


def test_skipped_lines_are_counted_once_across_a_resume(tmp_path):
    for name, numbers in {"a": range(30), "b": range(30, 100)}.items():
        write_lines(tmp_path / f"{name}.jsonl", numbers)
        (tmp_path / f"{name}.jsonl").write_text("{oops\n" + (tmp_path / f"{name}.jsonl").read_text() + "{\n")
    source = FileSource(tmp_path, on_bad_lines="skip")
    with pytest.warns(match="jsonl"):
        done, state = halfway(source)
        again = resumed(state, source, 10, collate_fn=ids)
        assert flat(done + train(again)) == ALL
    assert (again.stats.records, again.stats.bad_lines) == (100, 4)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, {"audit": True}, {"max_repeats": 2}, {"pack": Blocks(4), "transform": lambda n: [n] * (n % 7)}]
)
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_sized_loader_has_its_true_length(workers, options, drop_last):
    loader = make(
        partial(worker_share, RECORDS), 7, {"sized": True, **options}, num_workers=workers, drop_last=drop_last
    )
    assert [len(loader)] * 2 == [sum(1 for _ in loader) for _ in range(2)]


def test_the_count_is_kept_in_the_state_while_the_data_is_the_same():
    read = []
    options = {"sized": True, "filter": partial(lambda note, record: note(record) or True, read.append)}
    loader = make(RECORDS, 8, options)
    done = train(loader, 5)
    state = saved(loader)
    read.clear()
    again = resumed(state, RECORDS, 6, options)
    assert len(again) == 17 and not read
    assert flat(done + train(again)) == ALL
    assert len(resumed(state, [*RECORDS, *range(100, 120)], 6, options)) == 20


@pytest.mark.parametrize("growth", [-15, 1, 30])
def test_lightning_trains_on_a_whole_pass_that_has_left_its_length(growth):
    records, callback = list(ALL), DedupCallback()

    def change(_):
        records[:] = range(100 + growth)

    model = Probe(130, {"epoch_end": change})
    trainer = pl.Trainer(
        callbacks=[callback], max_epochs=2, accumulate_grad_batches=3, enable_checkpointing=False, **QUIET
    )
    trainer.fit(model, DataLoader(DedupIterableDataset(records, sized=True), 10))
    assert model.trained() == [(n < 100) + (n < 100 + growth) for n in range(130)]


@pytest.mark.parametrize("options", [{"scope": "run"}, {"pack": TokenBudget(8)}])
def test_a_length_that_cannot_be_true_is_refused(options):
    with pytest.raises(SetupError, match="passes of one length"):
        DedupIterableDataset(ALL, sized=True, **options)


def test_indices_serve_a_sampler_which_the_loader_refuses():
    dataset = DedupIterableDataset(RECORDS, shuffle=True, exclude=[5])
    assert list(Subset(RECORDS, dataset.indices())) == [record for record in dict.fromkeys(RECORDS) if record != 5]
    with pytest.raises(SetupError, match=r"indices\(\)"):
        DedupDataLoader(dataset, sampler=range(3))
    with pytest.raises(SetupError, match="can be indexed"):
        DedupIterableDataset(partial(iter, ALL)).indices()


def test_only_a_plain_loaders_fork_starts_a_server(monkeypatch):
    monkeypatch.setattr(plain_passes, "_server", None)
    dataset = DedupIterableDataset(RECORDS)
    list(DataLoader(ALL, 50, num_workers=1))
    list(DedupDataLoader(dataset, 50, num_workers=1))
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    assert plain_passes._server is None
    assert len(list(DataLoader(dataset, num_workers=1))) == 100 and plain_passes._server is not None


def test_a_worker_reads_nothing_from_a_socket_that_lacks_the_servers_secret(tmp_path):
    def answer():
        with listener.accept()[0] as connection:
            connection.sendall(connection.recv(32))

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        threading.Thread(target=answer).start()
        with pytest.raises(ConnectionError):
            Client(Address(str(tmp_path / "s"), b"c" * 32, b"s" * 32))


def test_the_loader_ignores_the_default_device():
    with torch.device("meta"):
        assert sorted(make(ALL, None, collate_fn=int)) == ALL


def test_the_names_of_data_files_are_not_trained_on_by_mistake(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("1\n")
    with pytest.raises(SetupError, match=r"FileSource\(\[...\]\)"):
        DedupIterableDataset([str(path)])
    assert list(DedupIterableDataset([str(path)], transform=str)) == [str(path)]
