"""What a checkpoint, a resume and a start cost."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.inputs import race, texts
from benchmarks.report import Row, main
from torch_dedup import DedupDataLoader, DedupIterableDataset

FILES, BATCH = 20, 8192

STARTUP = """
import sys, time, torch, lightning.pytorch
from torch.utils.data import DataLoader
records = [{"text": str(index)} for index in range(1000)]
started = time.perf_counter()
if sys.argv[1] == "ours":
    from torch_dedup import DedupCallback, DedupDataLoader as DataLoader, DedupIterableDataset
    records = DedupIterableDataset(records, key="text")
next(iter(DataLoader(records, batch_size=64, num_workers=2)))
print(time.perf_counter() - started)
"""


def resuming(scale: float, size: int, folder: Path) -> Iterator[Row]:
    rows = int(20e6 * scale)
    (folder / "data").mkdir()
    for index in range(FILES):
        table = pa.table({"text": texts(rows // FILES, size, 0.2, seed=index)})
        pq.write_table(table, folder / f"data/{index:02}.parquet", row_group_size=100_000, compression="zstd")

    def make(replays: bool = False) -> DedupDataLoader:
        # With another excluded set than the checkpoint's, nothing can be skipped.
        dataset = DedupIterableDataset(folder / "data", key="text", output="arrow", exclude=[""] if replays else None)
        return DedupDataLoader(dataset, batch_size=BATCH, wal_dir=folder / "log")

    loader, pauses, state = make(), {}, {}
    for step, _ in enumerate(loader):
        loader.commit()
        if step % 20 == 0:
            started = time.perf_counter()
            state = loader.state_dict()
            pauses[loader.stats.unique] = time.perf_counter() - started
        if loader.stats.records >= 0.9 * rows:
            state = loader.state_dict()
            break
    late = [pause for unique, pause in pauses.items() if unique > 1_100_000] or list(pauses.values())
    first, last = (statistics.median(each) * 1e3 for each in (late[:15], late[-15:]))
    work = f"a checkpoint's pause, as the set grows from 2M to {loader.stats.unique / 1e6:.0f}M ({size} B rows)"
    yield Row(work, f"{first:.1f} ms, then {last:.1f} ms", "", f"{last / first:.2f}x", "no growth", last < 1.5 * first)

    def first_batch(replays: bool) -> Any:
        again = make(replays)
        again.load_state_dict(state)
        return next(iter(again))

    fast, replay = race(partial(first_batch, False), partial(first_batch, True))
    work = f"first batch after a resume at 90% of {rows / 1e6:g}M Parquet rows of {size} B"
    yield Row(work, f"{fast:.3f} s", f"replay {replay:.2f} s", f"{replay / fast:.1f}x", "20x", replay / fast >= 20)


def starting(folder: Path) -> Iterator[Row]:
    def seconds(which: str) -> float:
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(folder / "kernels")}
        return float(subprocess.check_output([sys.executable, "-c", STARTUP, which], env=environment))

    plain = min(seconds("plain") for _ in range(2))
    cold, cached = seconds("ours") - plain, min(seconds("ours") for _ in range(2)) - plain
    for name, added, bar in (("kernels cached", cached, 1), ("first run", cold, 10)):
        yield Row(f"start-up added to the first batch, {name}", f"{added:.2f} s", bar=f"{bar} s", met=added < bar)


def run(scale: float) -> list[Row]:
    rows: list[Row] = []
    for measure in (partial(resuming, scale, 80), partial(resuming, scale, 256), starting):
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(Path(folder))
    return rows


if __name__ == "__main__":
    main(run)
