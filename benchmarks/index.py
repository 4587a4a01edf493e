"""The digest set: speed against other hash tables, memory and pauses during growth, and restoring."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa

from benchmarks.report import Row, main
from torch_dedup.index import DigestSet, TwoStageDeduplicator

BATCH = 4096
IN_FLIGHT = 100
BLOCK = 1 << 19

FIRST_USE = """
import time
import numpy as np
start = time.perf_counter()
from torch_dedup.index import DigestSet
table, digests = DigestSet(10**6), np.arange(9, dtype=np.uint64)
table.insert_until(digests, 1), table.insert(digests), table.contains(digests), table.remove(digests)
print(time.perf_counter() - start)
"""


def make_digests(count: int, duplicates: float = 0.0) -> np.ndarray:
    rng = np.random.default_rng(0)
    digests = rng.integers(0, 2**64, count, np.uint64)
    distinct = count - int(count * duplicates)
    if distinct < count:
        digests[distinct:] = rng.choice(digests[:distinct], count - distinct)
        rng.shuffle(digests)
    return digests


def in_blocks(digests: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (digests[start : start + size] for start in range(0, len(digests), size))


def stage_and_commit(digests: np.ndarray) -> int:
    dedup = TwoStageDeduplicator()
    for number, batch in enumerate(in_blocks(digests, BATCH)):
        dedup.stage_digests(number, batch)
        dedup.commit_batch(number - IN_FLIGHT)
    for late in range(number - IN_FLIGHT + 1, number + 1):
        dedup.commit_batch(late)
    return dedup.committed_count


def restore(digests: np.ndarray) -> int:
    table = DigestSet(len(digests))
    table.load(in_blocks(digests, BLOCK))
    return len(table)


def best_seconds(work: Callable[[np.ndarray], int], digests: np.ndarray, distinct: int) -> float:
    times = []
    for _ in range(2):  # The first try may also pay for a virtual machine to fetch its pages.
        start = time.perf_counter()
        found = work(digests)
        times.append(time.perf_counter() - start)
        if found != distinct:
            raise RuntimeError(f"Found {found:,} distinct digests where there are {distinct:,}.")
    return min(times)


def against_peers(count: int, duplicates: float) -> list[Row]:
    digests, distinct = make_digests(count, duplicates), count - int(count * duplicates)
    contenders = {
        "ours": stage_and_commit,
        "pyarrow": lambda values: len(pa.array(values).unique()),
        "pandas": lambda values: len(pd.unique(values)),
        "Polars": lambda values: len(pl.Series(values).unique(maintain_order=True)),
        "unordered": lambda values: len(pl.Series(values).unique()),
    }
    rates = {name: count / best_seconds(work, digests, distinct) / 1e6 for name, work in contenders.items()}
    ours, unordered = rates.pop("ours"), rates.pop("unordered")
    ratio = ours / max(rates.values())
    work = f"stage and commit {count / 1e6:g}M digests, {duplicates:.0%} duplicates, batches of {BATCH}"
    peers = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
    # Left unordered, Polars does another job: it cannot say which occurrence came first.
    other_job = "the same, against distinct values in any order"
    return [
        Row(work, f"{ours:.1f} M/s", f"in order: {peers}", f"{ratio:.1f}x", "2x", ratio >= 2),
        Row(other_job, f"{ours:.1f} M/s", f"Polars {unordered:.1f}", f"{ours / unordered:.1f}x"),
    ]


def growth(count: int) -> list[Row]:
    """Resident memory is read after every batch. A split frees nothing, so no peak hides between reads."""
    rng, process, dedup = np.random.default_rng(1), psutil.Process(), TwoStageDeduplicator()
    before, most_bytes, longest = process.memory_info().rss, 0.0, 0.0
    for number in range(count // BATCH):
        batch = rng.integers(0, 2**64, BATCH, np.uint64)
        start = time.perf_counter()
        dedup.stage_digests(number, batch)
        dedup.commit_batch(number - IN_FLIGHT)
        longest = max(longest, time.perf_counter() - start)
        if (held := (number + 1) * BATCH) >= count // 10:
            most_bytes = max(most_bytes, (process.memory_info().rss - before) / held)
    memory = f"peak memory for each distinct record, {count / 1e7:g}M to {count / 1e6:g}M"
    size, pause = f"{most_bytes:.1f} B", f"{longest * 1e3:.1f} ms"
    return [
        Row(memory, size, "", size, "16 B", most_bytes <= 16),
        Row(f"longest pause while growing to {count / 1e6:g}M", pause, "", pause, "50 ms", longest <= 0.05),
    ]


def restoring(count: int) -> list[Row]:
    digests = make_digests(count)
    few = digests[: count * 16 // 100]
    restored, staged = (best_seconds(work, digests, count) for work in (restore, stage_and_commit))
    work, ratio = f"restore {count / 1e6:g}M digests", staged / restored
    return [
        Row(work, f"{restored:.2f} s", f"staging them {staged:.2f} s", f"{ratio:.1f}x", "1x", ratio >= 1),
        Row(f"restore {len(few) / 1e6:g}M digests", f"{best_seconds(restore, few, len(few)):.2f} s"),
    ]


def fixed_costs() -> list[Row]:
    table, digests = DigestSet(), make_digests(1)
    call = min(timeit.repeat(lambda: table.insert_until(digests, 32), number=10_000)) / 10_000
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", FIRST_USE], os.environ | {"NUMBA_CACHE_DIR": cache}
        cold, cached = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    return [
        Row("fixed cost of `insert_until`", f"{call * 1e6:.1f} µs"),
        Row("import the set and use every kernel", f"{cold:.2f} s compiling, {cached:.2f} s cached"),
    ]


def run(scale: float) -> list[Row]:
    restore(make_digests(BLOCK))  # Loads the kernels.
    # Memory comes first, before the peers leave freed pages with the allocator.
    grown = growth(int(200e6 * scale))
    compared = [row for duplicates in (0.2, 0.9) for row in against_peers(int(30e6 * scale), duplicates)]
    return [*compared, *grown, *restoring(int(100e6 * scale)), *fixed_costs()]


if __name__ == "__main__":
    main(run)
