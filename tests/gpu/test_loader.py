"""The plain loader beside CUDA. Each case has a process of its own, because it changes torch's globals."""

import pyarrow as pa
import pytest
import torch

from tests.probe import with_duplicates
from tests.processes import Job
from torch_dedup import Blocks, DedupDataLoader, DedupIterableDataset

SIZE = 500
RECORDS = with_duplicates(SIZE)


def one_token(record):
    return [record]


def make(kind, **options):
    dataset = {
        "records": lambda: DedupIterableDataset(RECORDS, shuffle=True),
        "tensors": lambda: DedupIterableDataset(pa.table({"input_ids": RECORDS}), output="tensors"),
        "blocks": lambda: DedupIterableDataset(RECORDS, transform=one_token, pack=Blocks(2)),
    }[kind]()
    return DedupDataLoader(dataset, batch_size=10, **options)


def count_with_a_resume(kind, check, **options):
    counts = torch.zeros(SIZE, device="cuda")
    first, second = make(kind, **options), make(kind, **options)
    for loader in (first, second):
        for step, batch in enumerate(loader):
            if loader is first and step == 7:
                second.load_state_dict(first.state_dict())
                break
            ids = batch["input_ids"] if isinstance(batch, dict) else batch
            check(ids)
            counts[ids.to("cuda", non_blocking=True).flatten()] += 1
            loader.commit()
    assert counts.tolist() == [1] * SIZE


def pinned(kind, workers):
    def check(ids):
        assert ids.is_pinned()

    count_with_a_resume(kind, check, num_workers=workers, pin_memory=True)


def with_cuda_as_default(kind, workers):
    torch.set_default_device("cuda")
    count_with_a_resume(kind, lambda ids: None, num_workers=workers)


@pytest.mark.parametrize("case", [pinned, with_cuda_as_default])
@pytest.mark.parametrize("kind", ["records", "tensors", "blocks"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_pass_is_exact(case, kind, workers):
    Job(case, kind, workers).succeed()
