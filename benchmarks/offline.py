"""`scan` and `copy` beside DuckDB, Polars and datatrove, each in a process of its own on all cores.

Times are wall times from the start of the process, and memory is its peak resident size. The bars are set
for 10M short and 1M long rows, which is `--scale 10` and takes some minutes and 5 GB of disk. datatrove
gets a tenth of the rows, which favours it. It runs in the Python that DATATROVE_PYTHON names, or this one.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.report import Row, main

FULL_SCALE = 10
FILES = 4
ROUNDS = 3
FORMATS = {"parquet": "Parquet", "jsonl": "JSONL"}
SHAPES = {"short": (1_000_000, 80), "long": (100_000, 2048)}  # Rows at scale 1, and bytes of text in each.

# Each job gets the folder, the format and the output's path, and sets `unique`.
_PROLOGUE = "import sys\nfolder, format, out = sys.argv[1:]\nglob = f'{folder}/*.{format}'\n"
# The kernel's own figure for a child includes the parent's memory before the exec.
_EPILOGUE = "\nprint(unique, open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
_OURS = """
import contextlib, io, json
from torch_dedup.cli import main
with contextlib.redirect_stdout(io.StringIO()) as printed:
    main([{}, "--key", "text", "--json"])
unique = json.loads(printed.getvalue())["unique"]
"""
_DUCKDB = """
import duckdb
duckdb.execute("SET enable_progress_bar = false; SET preserve_insertion_order = false")
ask = lambda query: duckdb.execute(query).fetchone()
"""
_POLARS = """
import polars as pl
frame = (pl.scan_parquet if format == "parquet" else pl.scan_ndjson)(glob)
"""
# The peers do less: no repeat counts, previews, order or table of duplicates.
SCAN = {
    "ours": _OURS.format("'scan', folder"),
    "DuckDB": _DUCKDB + "_, unique = ask(f\"SELECT count(*), count(DISTINCT text) FROM '{glob}'\")",
    "Polars": _POLARS + "_, unique = frame.select(pl.len(), pl.col('text').n_unique()).collect().row(0)",
}
COPY = {
    "ours": _OURS.format("'copy', folder, out"),
    "DuckDB": _DUCKDB + "[unique] = ask(f\"COPY (SELECT DISTINCT ON (text) * FROM '{glob}') TO '{out}'\")",
    "Polars": _POLARS
    + """
kept = frame.unique("text")
kept.sink_parquet(out, compression="snappy") if format == "parquet" else kept.sink_ndjson(out)
unique = -1
""",
}
DATATROVE = f"""
import os
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import readers, writers
from datatrove.pipeline.dedup import exact_dedup as exact

def text(document) -> bytes:
    return document.text.encode()

config = exact.ExactDedupConfig(content_getter=text)
reader = (readers.ParquetReader if format == "parquet" else readers.JsonlReader)(folder)
if format == "parquet":
    writer = writers.ParquetWriter(f"{{out}}/kept", compression="snappy")
else:
    writer = writers.JsonlWriter(f"{{out}}/kept", compression=None)
stages = [
    ([reader, exact.ExactDedupSignature(f"{{out}}/signatures", config)], {FILES}),
    ([exact.ExactFindDedups(f"{{out}}/signatures", f"{{out}}/found", config)], 1),
    ([reader, exact.ExactDedupFilter(f"{{out}}/found", config), writer], {FILES}),
]
for number, (pipeline, tasks) in enumerate(stages):
    workers = min(tasks, len(os.sched_getaffinity(0)))
    logs = f"{{out}}/logs{{number}}"
    stats = LocalPipelineExecutor(pipeline, tasks, workers, logs, start_method="fork").run()
unique = int(stats.stats[-1]["total"].total)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def write_data(folder: Path, rows: int, width: int) -> int:
    """Prose-like text with an ID, in both formats; a fifth of the rows repeat another. Gives the distinct."""
    random = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(random.choice(letters, size)) + " " for size in random.integers(2, 10, 20_000)]
    words[40], words[300] = "\n", '"'
    prose = np.frombuffer("".join(words[n % len(words)] for n in random.zipf(1.1, 2_000_000)).encode(), np.uint8)
    distinct = rows * 4 // 5
    texts = random.permutation(np.concatenate([np.arange(distinct), random.integers(0, distinct, rows - distinct)]))
    windows = np.lib.stride_tricks.sliding_window_view(prose, width)
    for format in FORMATS:
        (folder / format).mkdir()
    schema = pa.schema({"id": pa.int64(), "text": pa.string()})
    group_rows = min(1 << 17, (64 << 20) // width)
    for number, ids in enumerate(np.array_split(np.arange(rows), FILES)):
        with (
            pq.ParquetWriter(folder / f"parquet/{number}.parquet", schema) as parquet,
            open(folder / f"jsonl/{number}.jsonl", "wb") as jsonl,
        ):
            for group in np.array_split(ids, -(-len(ids) // group_rows)):
                data = windows[texts[group] * 2_654_435_761 % len(windows)]
                data[:, -9:] = texts[group, None] // 10 ** np.arange(9) % 10 + ord("0")
                text = pa.Array.from_buffers(pa.binary(width), len(group), [None, pa.py_buffer(data)])
                table = pa.table([group + 1, text.cast(pa.binary()).cast(pa.string())], schema=schema)
                parquet.write_table(table)
                pl.from_arrow(table).write_ndjson(jsonl)
    return distinct


def measure(job: str, folder: Path, format: str, distinct: int, python: str = sys.executable) -> Cost:
    out = folder / f"out/kept.{format}"
    out.parent.mkdir()
    command = [python, "-c", _PROLOGUE + job + _EPILOGUE, folder / format, format, out]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, check=False)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    unique, kilobytes = map(int, done.stdout.split()[-2:])
    if out.is_file():
        unique = (pl.scan_parquet if format == "parquet" else pl.scan_ndjson)(out).select(pl.len()).collect().item()
    if unique != distinct:
        raise RuntimeError(f"{unique} distinct records, not {distinct}, from:{job}")
    shutil.rmtree(out.parent)
    return Cost(seconds, kilobytes / 1000)


@contextmanager
def dataset(rows: int, width: int) -> Iterator[tuple[Path, int]]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch), write_data(Path(scratch), rows, width)


def beside_engines(shape: str, count: int, width: int) -> Iterator[Row]:
    with dataset(count, width) as (folder, distinct):
        for (format, label), (name, jobs) in product(FORMATS.items(), {"scan": SCAN, "copy": COPY}.items()):
            rounds = [[measure(job, folder, format, distinct) for job in jobs.values()] for _ in range(ROUNDS)]
            peers = dict(zip(jobs, map(min, *rounds), strict=True))
            ours, best = peers.pop("ours"), min(peers.values())
            speed, memory = best.seconds / ours.seconds, ours.megabytes / best.megabytes
            yield Row(
                f"`{name}`, {count:,} {shape} rows of {label}",
                str(ours),
                "; ".join(f"{peer} {cost}" for peer, cost in peers.items()),
                f"{speed:.2f}x the faster, {memory:.2f} of its memory",
                "1x, 0.25",
                speed >= 1 and memory <= 0.25,
            )


def beside_datatrove(python: str, shape: str, count: int, width: int) -> Iterator[Row]:
    with dataset(count, width) as (folder, distinct):
        for format, label in FORMATS.items():
            ours = measure(COPY["ours"], folder, format, distinct).seconds
            theirs = measure(DATATROVE, folder, format, distinct, python).seconds
            work, speed = f"`copy`, {count:,} {shape} rows of {label}", theirs / ours
            yield Row(work, f"{ours:.1f} s", f"datatrove {theirs:.1f} s", f"{speed:.1f}x", "2x", speed >= 2)


def run(scale: float) -> list[Row]:
    with dataset(20_000, 80) as (folder, distinct):  # Compiles the kernels, which happens once per install.
        for format, jobs in product(FORMATS, (SCAN, COPY)):
            measure(jobs["ours"], folder, format, distinct)
    sizes = [(shape, int(count * scale), width) for shape, (count, width) in SHAPES.items()]
    rows = [row for size in sizes for row in beside_engines(*size)]
    python = os.environ.get("DATATROVE_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import datatrove.pipeline.dedup"], capture_output=True).returncode:
        rows.append(
            Row("`copy` beside datatrove", "", "not run: set DATATROVE_PYTHON to a Python with `datatrove[processing]`")
        )
    else:
        rows += [row for shape, count, width in sizes for row in beside_datatrove(python, shape, count // 10, width)]
    # Below full size, starting Python is much of the time and most of the memory.
    return rows if scale >= FULL_SCALE else [row._replace(bar="", met=None) for row in rows]


if __name__ == "__main__":
    main(run)
