"""The wrapper by itself, and in a plain DataLoader."""

import copy
import itertools
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.probe import with_duplicates, worker_share
from torch_dedup import DedupIterableDataset
from torch_dedup.errors import DigestError, SetupError, SourceError
from torch_dedup.sources.base import Shard
from torch_dedup.sources.indexed import shard_indices

RECORDS = with_duplicates(300)
FIRSTS = list(dict.fromkeys(RECORDS))


def values(loader):
    return [value for batch in loader for value in batch.tolist()]


class Epochs(IterableDataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 3)


@pytest.mark.parametrize("source", [RECORDS, tuple(RECORDS), np.array(RECORDS), partial(iter, RECORDS)])
def test_first_occurrences_come_in_order_in_every_epoch(source):
    dataset = DedupIterableDataset(source)
    assert list(dataset) == list(dataset) == FIRSTS
    assert dataset.count() == 300


@pytest.mark.parametrize("make", [pa.table, pd.DataFrame, lambda data: lambda: pa.table(data).to_batches(17)])
def test_tables_and_arrow_batches_give_dicts(make):
    dataset = DedupIterableDataset(make({"id": RECORDS, "row": range(len(RECORDS))}), key="id")
    assert list(dataset) == [{"id": record, "row": RECORDS.index(record)} for record in FIRSTS]


def test_a_chunked_table_is_shuffled_and_split_like_a_list():
    table = pa.Table.from_batches(pa.table({"id": RECORDS}).to_batches(23))
    from_table = [row["id"] for row in DedupIterableDataset(table, shuffle=True)]
    assert from_table == list(DedupIterableDataset(RECORDS, shuffle=True))


def test_a_key_picks_what_counts_and_the_transform_sees_only_survivors():
    seen = []
    source = TensorDataset(torch.tensor([[1, 2], [1, 2], [3, 4]]), torch.arange(3))
    dataset = DedupIterableDataset(source, key=0, transform=lambda record: seen.append(1) or int(record[1]))
    assert list(dataset) == [0, 2] and len(seen) == 2


def test_a_transform_that_edits_its_record_does_not_change_the_source():
    records = [{"text": str(index)} for index in range(50)] * 2
    assert len(list(DedupIterableDataset(records, transform=lambda record: record.update(n=1)))) == 50
    assert records[0] == {"text": "0"}


def test_shuffling_depends_on_the_seed_and_the_pass_only():
    one, same, other = (DedupIterableDataset(RECORDS, shuffle=True, seed=seed) for seed in (1, 1, 2))
    first, second = list(one), list(one)
    assert [first, second] == [list(same), list(same)]
    assert sorted(first) == sorted(FIRSTS) and len({*map(tuple, (first, second, other, FIRSTS))}) == 4


@pytest.mark.parametrize("count", [0, 1, 2, 5, 64, 1000, 20_001, 100_003])
def test_workers_of_ranks_with_different_worker_counts_cover_each_index_once(count):
    shards = [Shard(rank, 3, worker, rank + 1, shuffle=True) for rank in range(3) for worker in range(rank + 1)]
    assert sorted(index for shard in shards for block in shard_indices(count, shard) for index in block) == [
        *range(count)
    ]


def test_set_epoch_gets_the_pass_number():
    dataset = DedupIterableDataset(Epochs())
    assert [list(dataset), values(DataLoader(dataset, num_workers=2)), list(dataset)] == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True), ("forkserver", False)]
)
def test_a_plain_loader_drops_duplicates_across_workers_in_every_epoch(context, persistent):
    dataset = DedupIterableDataset(partial(list, RECORDS) if context == "fork" else RECORDS)
    loader = DataLoader(dataset, 8, num_workers=2, multiprocessing_context=context, persistent_workers=persistent)
    for _ in range(2):
        torch.manual_seed(0)
        next(iter(loader))
        torch.manual_seed(0)
        assert sorted(values(loader)) == sorted(FIRSTS)


def test_two_iterators_and_copies_of_one_dataset_do_not_take_each_others_records():
    dataset = DedupIterableDataset(RECORDS)
    iterators = [iter(DataLoader(each, 8, num_workers=2)) for each in (dataset, dataset, copy.copy(dataset))]
    iterators.append(iter(DataLoader(copy.deepcopy(dataset), 8, num_workers=2)))
    assert [sorted(values(iterator)) for iterator in iterators] == [sorted(FIRSTS)] * 4


def test_scope_run_gives_only_new_records_and_loses_none_to_a_break():
    source = list(RECORDS)
    dataset = DedupIterableDataset(source, scope="run")
    assert list(itertools.islice(dataset, 101)) + list(dataset) == FIRSTS
    source += [-1, -2, 5]
    assert sorted(values(DataLoader(dataset, num_workers=2))) == [-2, -1]
    assert list(dataset) == []


def test_scope_run_refuses_to_go_on_after_workers_were_abandoned_with_records():
    loader = DataLoader(DedupIterableDataset(RECORDS, scope="run"), num_workers=2)
    next(iter(loader))
    with pytest.raises(SetupError, match="left unfinished"):
        list(loader)


def test_a_source_that_reuses_one_buffer_is_refused():
    def reusing():
        buffer = np.zeros(1)
        for index in range(100):
            buffer[0] = max(index, 20)
            yield {"x": buffer}

    with pytest.raises(SourceError, match="must yield a copy"):
        list(DedupIterableDataset(reusing))


def test_a_dataset_made_inside_a_worker_is_refused():
    class Outer(IterableDataset):
        def __iter__(self):
            return iter(DedupIterableDataset(partial(worker_share, RECORDS)))

    with pytest.raises(SetupError, match="made inside a DataLoader worker"):
        list(DataLoader(Outer(), num_workers=2))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (iter([1]), {}, "read only once"),
        ({"train": [1]}, {}, "one split"),
        (3, {}, "cannot be a source"),
        ([1], {"scope": "job"}, "'epoch' or 'run'"),
        ([1], {"max_repeats": 0}, "at least 1"),
        ([1], {"exclude_key": "a"}, "needs exclude="),
        ([1], {"fast_forward": True}, "state_dict"),
        (list, {"shuffle": True}, "before it is wrapped"),
    ],
)
def test_bad_options_are_refused_with_a_remedy(source, options, message):
    with pytest.raises(SetupError, match=message):
        DedupIterableDataset(source, **options)


def test_a_missing_key_names_the_fields_that_exist():
    with pytest.raises(DigestError, match="'text'"):
        list(DedupIterableDataset([{"text": "a"}], key="txt"))


def test_lightning_is_imported_only_for_the_callback():
    code = (
        "import sys, torch_dedup; assert 'torch' not in sys.modules;"
        "from torch_dedup import DedupDataLoader, DedupIterableDataset; assert 'lightning' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_bad_line_names_the_one_remedy_that_works(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1}\n{"a": \n{"a": 2}\n')
    with pytest.raises(SourceError, match="on_bad_lines='skip' to FileSource") as caught:
        list(DedupIterableDataset(path))
    assert not hasattr(caught.value, "__notes__")
