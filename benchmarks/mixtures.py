"""`Mix` of three sets of Parquet files, against the same files as one source and `datasets.interleave_datasets`."""

import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

from benchmarks.inputs import race, texts
from benchmarks.report import Row, main
from benchmarks.wrapper import committing, drain, row
from torch_dedup import DedupDataLoader, DedupIterableDataset, Mix

WEIGHTS = {"web": 0.6, "code": 0.3, "math": 0.1}
BATCH = 64


def measure(folder: Path, count: int, size: int) -> list[Row]:
    for seed, (name, weight) in enumerate(WEIGHTS.items()):
        (folder / name).mkdir()
        for index in range(2):
            table = pa.table({"text": texts(int(count * weight / 2), size, 0.2, seed=2 * seed + index)})
            pq.write_table(table, folder / f"{name}/{index}.parquet", row_group_size=(8 << 20) // size)
    streams = [datasets.IterableDataset.from_parquet(f"{folder}/{name}/*.parquet") for name in WEIGHTS]
    interleaved = datasets.interleave_datasets(streams, list(WEIGHTS.values()), seed=0)
    rows, batches = [], min(count // 10, 30_000) // BATCH
    for workers in (0, 2):
        mixed, single = (
            DedupDataLoader(DedupIterableDataset(source, key="text"), BATCH, num_workers=workers)
            for source in (Mix({name: folder / name for name in WEIGHTS}, WEIGHTS), folder)
        )
        ours, one, peer = race(
            drain(partial(committing, mixed)),
            drain(partial(committing, single)),
            drain(partial(islice, DataLoader(interleaved, BATCH, num_workers=workers), batches)),
        )
        work = f"`Mix`, {size} B rows, {workers} workers"
        rows.append(row(work, count, ours, "one source", one, 0.9))
        rows.append(row("the same", count, ours, "`interleave_datasets`", peer * count / (batches * BATCH), 5))
    return rows


def run(scale: float) -> list[Row]:
    rows = []
    for size, count in ((80, 1_000_000), (2048, 200_000)):
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(Path(folder), int(count * scale), size)
    return rows


if __name__ == "__main__":
    main(run)
