"""How well files are shuffled, what that costs, and whether one large piece keeps all workers busy."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks.inputs import race, texts
from benchmarks.report import Row, main
from torch_dedup import DedupDataLoader, DedupIterableDataset
from torch_dedup.sources import file_plan
from torch_dedup.sources.formats import parquet

BATCH, LABELS, FEATURES, SEEDS = 64, 10, 32, range(3)
Order = NDArray[np.int64]

datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0.2  # By default it sleeps for 5 s after each pass.

COST = """
import sys, time, psutil
from torch_dedup import DedupDataLoader, DedupIterableDataset
def batches(source):
    return DedupDataLoader(DedupIterableDataset(source, key="text", shuffle=sys.argv[2] == "True"), batch_size=64)
list(batches([{"text": str(number)} for number in range(10_000)]))
process = psutil.Process()
before = peak = process.memory_info().rss
started = time.process_time()
for step, _ in enumerate(batches(sys.argv[1])):
    if not step:
        first = time.process_time() - started
    if step % 16 == 0:
        peak = max(peak, process.memory_info().rss)
print(first, time.process_time() - started, (peak - before) / 2**20)
"""


class Task:
    """Ten overlapping clouds of points, sorted by label, and a linear classifier that sees each point once."""

    def __init__(self, count: int) -> None:
        rng = np.random.default_rng(0)
        centres = 0.4 * rng.normal(size=(LABELS, FEATURES))
        self.labels, self.test_labels = np.arange(count) * LABELS // count, rng.integers(LABELS, size=5000)
        self.points, self.test_points = (
            centres[labels] + rng.normal(size=(len(labels), FEATURES)) for labels in (self.labels, self.test_labels)
        )
        points = pa.FixedSizeListArray.from_arrays(self.points.ravel(), FEATURES)
        self.table = pa.table({"id": np.arange(count), "label": self.labels, "point": points})

    def score(self, order: Order) -> tuple[float, float]:
        """Labels a batch, and accuracy."""
        assert np.array_equal(np.sort(order), np.arange(len(self.labels)))
        weights, bias = np.zeros((FEATURES, LABELS)), np.zeros(LABELS)
        batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
        for rows in batches:
            odds = np.exp(self.points[rows] @ weights + bias)
            error = odds / odds.sum(1, keepdims=True) - np.eye(LABELS)[self.labels[rows]]
            weights -= 0.3 * self.points[rows].T @ error / BATCH
            bias -= 0.3 * error.mean(0)
        accuracy = np.mean((self.test_points @ weights + bias).argmax(1) == self.test_labels)
        return float(np.mean([len(set(labels)) for labels in self.labels[batches].tolist()])), float(accuracy)

    def mean_score(self, orders: list[Order]) -> tuple[float, float]:
        labels, accuracy = np.mean([self.score(order) for order in orders], axis=0)
        return labels, accuracy


def our_order(folder: Path, buffer: int, seed: int) -> Order:
    chunk = parquet.CHUNK_BYTES * buffer // file_plan.BUFFER_BYTES  # In proportion, as at full size.
    with patch.object(file_plan, "BUFFER_BYTES", buffer), patch.object(parquet, "CHUNK_BYTES", chunk):
        dataset = DedupIterableDataset(folder, key="id", shuffle=True, seed=seed, output="tensors")
        loader = DedupDataLoader(dataset, batch_size=BATCH, num_workers=2, multiprocessing_context="fork")
        return np.concatenate([batch["id"] for batch in loader])


def streamed_order(folder: Path, rows: int, seed: int) -> Order:
    stream = datasets.IterableDataset.from_parquet(sorted(map(str, folder.iterdir())), columns=["id"])
    return np.concatenate([batch["id"] for batch in stream.shuffle(seed=seed, buffer_size=rows).iter(1000)])


def quality(scale: float, folder: Path) -> Iterator[Row]:
    count = int(40_000 * scale)
    task, show = Task(count), "{:.1f} labels, {:.3f}".format
    true = task.mean_score([np.random.default_rng(seed).permutation(count) for seed in SEEDS])
    yield Row("a true shuffle: labels in a batch of 64, and accuracy", "", show(*true))
    for files in 1, 4, 200:
        (data := folder / str(files)).mkdir()
        for number, rows in enumerate(np.array_split(np.arange(count), files)):
            pq.write_table(task.table.take(rows), data / f"{number:03}.parquet", use_dictionary=False)
        for buffers in (1, 10, 40) if files == 1 else (1, 10):
            buffer = file_plan.BUFFER_BYTES if buffers == 1 else task.table.nbytes // buffers
            ours = task.mean_score([our_order(data, buffer, seed) for seed in SEEDS])
            held = 1000 if buffers == 1 else count // buffers
            peer = task.mean_score([streamed_order(data, held, seed) for seed in SEEDS])
            size = "within the buffer" if buffers == 1 else f"{buffers} times the buffer"
            row = Row(
                f"{files} sorted file{'s' * (files > 1)}, {size}",
                show(*ours),
                f"`datasets` with {'its default buffer' if buffers == 1 else 'as large a buffer'} {show(*peer)}",
                f"{ours[1] / true[1]:.2f}x true accuracy",
            )
            yield row._replace(bar="0.98x", met=ours[1] >= 0.98 * true[1]) if buffers == 1 else row


def slow(record: dict[str, Any]) -> int:
    time.sleep(0.002)  # Asleep, so that four workers need no four cores.
    return len(record["text"])


def write(table: pa.Table, path: Path) -> None:
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    else:
        with pa.output_stream(path) as file:
            file.write("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode())


def busy_workers(scale: float, folder: Path) -> Iterator[Row]:
    table = pa.table({"text": texts(int(3840 * scale), 300)})

    def one_pass(data: Path) -> None:
        for _ in DedupDataLoader(DedupIterableDataset(data, transform=slow), batch_size=32, num_workers=4):
            pass

    write(table[:512], folder / "warm-up.csv")
    one_pass(folder / "warm-up.csv")
    cases = {
        "one row group": (".parquet", [1]),
        "one CSV file": (".csv", [1]),
        "one gzip file": (".jsonl.gz", [1]),
        "three gzip files of 80%, 15% and 5%": (".jsonl.gz", [0.8, 0.95, 1]),
    }
    for name, (suffix, ends) in cases.items():
        few, many = folder / name / "few", folder / name / "many"
        for data, cuts in (few, np.array(ends[:-1])), (many, np.arange(1, 40) / 40):
            data.mkdir(parents=True)
            for number, rows in enumerate(np.split(np.arange(len(table)), (cuts * len(table)).astype(int))):
                write(table.take(rows), data / f"{number:02}{suffix}")
        ours, peer = (len(table) / each for each in race(partial(one_pass, few), partial(one_pass, many), rounds=2))
        work, ratio = f"{name}, 4 workers, a 2 ms transform", ours / peer
        yield Row(work, f"{ours:.0f} rows/s", f"in 40 files {peer:.0f}", f"{ratio:.2f}x", "0.9x", ratio >= 0.9)


def cost(scale: float, folder: Path) -> Iterator[Row]:
    for number in range(40):
        table = pa.table({"text": texts(int(10_000 * scale), 1000, seed=number)})
        pq.write_table(table, folder / f"{number:02}.parquet", row_group_size=2500)
    shuffled, plain = (
        list(map(float, subprocess.check_output([sys.executable, "-c", COST, folder, str(shuffle)]).split()))
        for shuffle in (True, False)
    )
    figures = "CPU time to the first batch", "CPU time for a pass", "memory added"
    for name, form, ours, peer in zip(figures, ("{:.2f} s", "{:.2f} s", "{:.0f} MiB"), shuffled, plain, strict=True):
        yield Row(f"{name}, {400 * scale:.0f} MB of Parquet", form.format(ours), f"unshuffled {form.format(peer)}")


def run(scale: float) -> list[Row]:
    rows: list[Row] = []
    for measure in quality, busy_workers, cost:
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(scale, Path(folder))
    return rows


if __name__ == "__main__":
    main(run)
