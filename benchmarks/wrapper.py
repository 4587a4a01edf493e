"""The dataset and the loader, against a hand-written `set`, `datasets`, bare decoding and a plain DataLoader."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader
from xxhash import xxh3_64_intdigest

from benchmarks.inputs import race, texts
from benchmarks.report import Row, main
from torch_dedup import DedupDataLoader, DedupIterableDataset


def drain(make: Callable[[], Iterable[Any]]) -> Callable[[], object]:
    return lambda: deque(make(), maxlen=0)


def row(work: str, count: int, ours: float, name: str, peer: float, bar: float | None) -> Row:
    ratio = peer / ours
    rates = f"{count / ours / 1e6:.3g} M rows/s", f"{name} {count / peer / 1e6:.3g}"
    return Row(work, *rates, f"{ratio:.2f}x", f"{bar:g}x" if bar else "", ratio >= bar if bar else None)


def by_hand(records: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    seen = set()
    for record in records:
        digest = xxh3_64_intdigest(record["text"].encode())
        if digest not in seen:
            seen.add(digest)
            yield record


def dicts(scale: float) -> Iterator[Row]:
    for size, count, bar in ((80, 2_000_000, 2), (2048, 200_000, 1)):
        count = int(count * scale)
        for duplicates in (0, 0.2, 0.9):
            records = pa.table({"text": texts(count, size, duplicates)}).to_pylist()
            dataset = DedupIterableDataset(records, key="text")
            ours, peer = race(drain(partial(iter, dataset)), drain(partial(by_hand, records)))
            del records, dataset  # Or two inputs would be in memory at once.
            work = f"Python dicts through the wrapper, {size} B, {duplicates:.0%} duplicates"
            yield row(work, count, ours, "`xxhash` and `set`", peer, bar)


def with_datasets(path: Path, count: int) -> Iterable[Any]:
    import datasets

    seen: set[int] = set()

    def is_new(record: dict[str, Any]) -> bool:
        digest = xxh3_64_intdigest(record["text"].encode())
        return digest not in seen and not seen.add(digest)

    return datasets.IterableDataset.from_parquet(str(path)).take(count).filter(is_new)


def parquet(scale: float, folder: Path) -> Iterator[Row]:
    for size, count in ((80, 4_000_000), (2048, 200_000)):
        count, path = int(count * scale), folder / f"{size}.parquet"
        table = pa.table({"text": texts(count, size, 0.2), "label": np.arange(count) % 7})
        pq.write_table(table, path, row_group_size=(16 << 20) // size, compression="zstd")
        if size == 80:
            sample = count // 40
            dataset = DedupIterableDataset(path, key="text")
            ours, peer = race(drain(partial(iter, dataset)), drain(partial(with_datasets, path, sample)), rounds=2)
            yield row("Parquet to dicts, 80 B", count, ours, "`datasets` with a filter", peer * count / sample, 20)
        dataset = DedupIterableDataset(path, key="text", output="arrow")
        batch = (1 << 19) // size
        direct, loader, peer = race(
            drain(partial(iter, dataset)),
            drain(partial(committing, DedupDataLoader(dataset, batch_size=batch, wal_dir=folder / "log"))),
            drain(lambda: pq.ParquetFile(path).iter_batches(batch)),  # noqa: B023
        )
        for way, ours in (("iterating the dataset", direct), (f"`DedupDataLoader`, {batch} rows each", loader)):
            yield row(f"Parquet to Arrow batches, {size} B, {way}", count, ours, "decoding alone", peer, 0.85)


def committing(loader: DedupDataLoader) -> Iterator[Any]:
    for batch in loader:
        loader.commit()
        yield batch


def loaders(scale: float) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    count = int(200_000 * scale)
    cases = {
        "80 B text": lambda: pa.table({"text": texts(4 * count, 80)}).to_pylist(),
        "2 KB text": lambda: pa.table({"text": texts(count, 2048)}).to_pylist(),
        "text and a label": lambda: pa.table({"text": texts(count, 80), "label": np.arange(count)}).to_pylist(),
        "512 token IDs": lambda: list(torch.from_numpy(rng.integers(50_000, size=(count // 2, 512)))),
        "100 KB images": lambda: list(torch.from_numpy(rng.integers(256, size=(count // 20, 3, 182, 182), dtype="u1"))),
    }
    for name, make in cases.items():
        records = make()
        options: dict[str, Any] = {"batch_size": 64, "num_workers": 2}
        ours, peer = race(
            drain(partial(committing, DedupDataLoader(DedupIterableDataset(records), **options))),
            drain(partial(DataLoader, records, **options)),
        )
        work = f"`DedupDataLoader`, 2 workers, batches of 64, {name}"
        yield row(work, len(records), ours, "plain `DataLoader`", peer, 0.85)
        del records


def run(scale: float) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return [*dicts(scale), *parquet(scale, Path(folder)), *loaders(scale)]


if __name__ == "__main__":
    main(run)
