"""The CPU time of DedupDataLoader without workers, against a plain DataLoader on the same data without duplicates."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks.inputs import race, texts
from benchmarks.report import Row, main
from benchmarks.wrapper import committing, drain, row
from torch_dedup import Blocks, DedupDataLoader, DedupIterableDataset

SEQ_LEN = 2048


class Stream(IterableDataset[Any]):
    def __init__(self, read: Callable[[], Iterator[Any]]) -> None:
        self.read = read

    def __iter__(self) -> Iterator[Any]:
        return self.read()


def compare(work: str, count: int, bar: float, ours: DedupIterableDataset, plain: Any, **options: Any) -> Row:
    loaders = partial(committing, DedupDataLoader(ours, **options)), partial(DataLoader, plain, **options)
    seconds, peer = race(*map(drain, loaders), clock=time.process_time)
    return row(work, count, seconds, "plain `DataLoader`", peer, bar)


def json_lines(path: Path) -> Iterator[Any]:
    with path.open() as lines:
        yield from map(json.loads, lines)


def sliced(path: Path) -> Iterator[torch.Tensor]:
    for batch in pq.ParquetFile(path).iter_batches(2000):
        tokens = batch[0].values.to_numpy()
        yield from torch.tensor(tokens[: len(tokens) // SEQ_LEN * SEQ_LEN]).view(-1, SEQ_LEN)


def measure(scale: float, folder: Path) -> Iterator[Row]:
    count, rng = int(100_000 * scale), np.random.default_rng(0)
    rows = pa.table({"text": texts(count, 200), "label": np.arange(count) % 7}).to_pylist()
    for size in (64, 8):
        dataset = DedupIterableDataset(rows, key="text")
        yield compare(f"a list of dicts, batches of {size}", count, 0.8, dataset, rows, batch_size=size)
    dataset = DedupIterableDataset(rows, key="text", transform=lambda record: record)
    yield compare("the same with a transform, batches of 8", count, 0.8, dataset, rows, batch_size=8)
    images = TensorDataset(torch.randn(count // 3, 3, 16, 16), torch.arange(count // 3))
    dataset = DedupIterableDataset(images)
    yield compare("a `TensorDataset` of small images", len(images), 0.8, dataset, images, batch_size=64)

    chats = folder / "chats.jsonl"
    turns = ([{"role": role, "content": each["text"]} for role in ("user", "assistant")] for each in rows)
    chats.write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    dataset, plain = DedupIterableDataset(chats, key="messages"), Stream(partial(json_lines, chats))
    yield compare("chat JSONL", count, 1.2, dataset, plain, batch_size=64, collate_fn=list)

    tokens = folder / "tokens.parquet"
    documents = [rng.integers(50_000, size=rng.integers(50, 1200)) for _ in range(count // 10)]
    pq.write_table(pa.table({"input_ids": documents}), tokens, row_group_size=2000)
    dataset, plain = DedupIterableDataset(tokens, pack=Blocks(SEQ_LEN)), Stream(partial(sliced, tokens))
    yield compare("packing token IDs from Parquet, against slicing", len(documents), 0.4, dataset, plain, batch_size=8)


def run(scale: float) -> list[Row]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        return list(measure(scale, Path(folder)))


if __name__ == "__main__":
    main(run)
