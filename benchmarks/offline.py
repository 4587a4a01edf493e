"""`scan` and `copy` beside DuckDB, Polars, datatrove and text-dedup, and on Ray, each as a program on all cores.

Times are wall times from the start of the program. Memory is the peak of its resident size plus what its workers
hold besides. The bars are set for `--scale 2`: 10M short and 1M long rows, and 8 GB of disk.
datatrove and text-dedup run in the Python that PEERS_PYTHON names, or this one, which needs
`pip install 'datatrove[processing]' orjson spacy text-dedup`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import offline_peers as peers
from benchmarks.report import Row, main

FILES = 4
FORMATS = {"parquet": "Parquet", "jsonl": "JSONL"}
SHORT, LONG = (5_000_000, 80), (500_000, 2048)  # Rows at scale 1, and bytes of text in each.
DOCUMENTS = {"text-dedup": 40_000, "datatrove": 2_500}  # For each peer, some seconds' work.
ROOT = Path(__file__).parents[1]

_PROLOGUE = "import sys\nfolder, format, out = sys.argv[1:]\nglob = f'{folder}/*.{format}'\n"
# The kernel's own figure for a child includes the parent's memory before the exec.
_EPILOGUE = "\nprint(unique, open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def ours(command: str, *flags: str) -> str:
    """Like the peers' programs, it sets `unique`."""
    return f"""
import contextlib, io, json
from torch_dedup.cli import main
with contextlib.redirect_stdout(io.StringIO()) as printed:
    main([{command!r}, folder, *["-o", out] * {command == "copy"}, "--key", "text", "--json", *{flags!r}])
unique = json.loads(printed.getvalue().splitlines()[-1])["unique"]
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


class Data(NamedTuple):
    folder: Path
    rows: int
    distinct: int
    slack: int = 0  # By how many records a program's count may differ from that.


def draw_words(count: int) -> list[str]:
    random = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(random.choice(letters, size)) + " " for size in random.integers(2, 10, 20_000)]
    words[40], words[300] = "\n", '"'
    return [words[n % len(words)] for n in random.zipf(1.1, count)]


def write_data(folder: Path, rows: int, width: int) -> Data:
    """Prose-like text with an ID, in both formats; a fifth of the rows repeat another."""
    random = np.random.default_rng(0)
    prose = np.frombuffer("".join(draw_words(2_000_000)).encode(), np.uint8)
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
    return Data(folder, rows, distinct)


def write_documents(folder: Path, rows: int) -> Data:
    """Texts of 300 words. A fifth of them are another with two words changed."""
    random, distinct = np.random.default_rng(0), rows * 4 // 5
    words = draw_words(300 * distinct)
    texts = [words[start : start + 300] for start in range(0, len(words), 300)]
    texts += [
        ["new ", *texts[n][1:150], f"{n} ", *texts[n][151:]] for n in random.permutation(distinct)[: rows - distinct]
    ]
    (folder / "parquet").mkdir()
    for number, ids in enumerate(np.array_split(random.permutation(rows), FILES)):
        table = pa.table({"id": ids + 1, "text": ["".join(texts[n]) for n in ids]})
        pq.write_table(table, folder / f"parquet/{number}.parquet")
    return Data(folder, rows, distinct, rows // 100)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def memory_with_workers(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        if workers := process.children(recursive=True):
            return process.memory_info().rss + sum(worker.memory_full_info().uss for worker in workers)
    return 0


def measure(
    job: str, data: Data, format: str, python: Sequence[str] = (sys.executable,), *, memory: bool = True
) -> Cost:
    out = data.folder / "out"
    out.mkdir()
    os.sync()  # So that no program waits for the disk to take another's output.
    command = [*python, "-c", _PROLOGUE + job + _EPILOGUE, data.folder / format, format, out]
    with tempfile.TemporaryFile("w+") as errors:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, cwd=data.folder)
        while True:
            with suppress(subprocess.TimeoutExpired):
                printed = process.communicate(timeout=0.1)[0]
                break
            peak = max(peak, memory_with_workers(process)) if memory else 0
        seconds = time.perf_counter() - start
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(errors.read()[-2000:])
    unique, kilobytes = map(int, printed.split()[-2:])
    if written := list(out.glob(f"*.{format}")):
        unique = (pl.scan_parquet if format == "parquet" else pl.scan_ndjson)(written).select(pl.len()).collect().item()
    if abs(unique - data.distinct) > data.slack:
        raise RuntimeError(f"{unique} distinct records, not {data.distinct}, from:{job}")
    shutil.rmtree(out)
    return Cost(seconds, max(kilobytes / 1e3, peak / 1e6))


def beside_engines(shape: str, data: Data) -> Iterator[Row]:
    for (format, label), (name, jobs) in product(FORMATS.items(), {"scan": peers.SCAN, "copy": peers.COPY}.items()):
        own = measure(ours(name), data, format)
        theirs = {peer: measure(job, data, format) for peer, job in jobs.items()}
        best = min(theirs.values())
        speed, memory = best.seconds / own.seconds, own.megabytes / best.megabytes
        yield Row(
            f"`{name}`{' to shards' * (name == 'copy')}, {data.rows:,} {shape} rows of {label}",
            str(own),
            "; ".join(f"{peer} {cost}" for peer, cost in theirs.items()),
            f"{speed:.2f}x the faster, {memory:.2f} of its memory",
            "1x, 0.25",
            speed >= 1 and memory <= 0.25,
        )


def beside_pipeline(work: str, job: str, peer: str, peer_job: str, data: Data, bar: int) -> Row:
    python = [os.environ.get("PEERS_PYTHON", sys.executable)]
    own = measure(job, data, "parquet", memory=False).seconds
    if subprocess.run([*python, "-c", "import datatrove, text_dedup"], capture_output=True).returncode:
        return Row(work, f"{own:.1f} s", "not run: set PEERS_PYTHON to a Python with datatrove and text-dedup")
    theirs = measure(peer_job, data, "parquet", python, memory=False).seconds
    return Row(work, f"{own:.1f} s", f"{peer} {theirs:.1f} s", f"{theirs / own:.1f}x", f"{bar}x", theirs / own >= bar)


def tenfold(small: Data, large: Data) -> Row:
    less, more = (measure(ours("copy"), data, "parquet") for data in (small, large))
    ratio, work = more.seconds / less.seconds, f"`copy` to shards, {large.rows:,} short rows against a tenth"
    return Row(
        work, f"{more} against {less}", "", f"{ratio:.1f}x", "12x, in 1 GB", ratio <= 12 and more.megabytes <= 1000
    )


def on_ray(data: Data) -> Row:
    work, flags = f"`copy --to jsonl.gz --ray local`, {data.rows:,} long rows of JSONL", ("--to", "jsonl.gz")
    isolated = [sys.executable, str(ROOT / "scripts/isolated.py"), sys.executable]
    if subprocess.run([*isolated, "-c", "import ray"], capture_output=True).returncode:
        return Row(work, "not run: it needs Ray, and a network namespace to run it in")
    local = measure(ours("copy", *flags), data, "jsonl", memory=False).seconds
    ray = measure(ours("copy", *flags, "--ray", "local"), data, "jsonl", isolated, memory=False).seconds
    return Row(
        work, f"{ray:.1f} s", f"local processes {local:.1f} s", f"{local / ray:.2f}x", "0.8x", local / ray >= 0.8
    )


def run(scale: float) -> list[Row]:
    with scratch() as folder:  # Compiles the kernels, which happens once per install.
        data = write_data(folder, 20_000, 80)._replace(slack=20_000)
        for format, command in product(FORMATS, ("scan", "copy")):
            measure(ours(command, "--near", "0.8"), data, format)
    (short_rows, short_width), (long_rows, long_width) = SHORT, LONG
    with scratch() as folder, scratch() as other:
        data = write_data(folder, int(short_rows * scale), short_width)
        tenth = write_data(other, data.rows // 10, short_width)
        rows = [*beside_engines("short", data), tenfold(tenth, data)]
        work = f"`copy` to shards, {tenth.rows:,} short rows of Parquet"
        rows.append(beside_pipeline(work, ours("copy"), "datatrove", peers.DATATROVE_EXACT, tenth, 2))
    with scratch() as folder:
        data = write_data(folder, int(long_rows * scale), long_width)
        rows += [*beside_engines("long", data), on_ray(data)]
    for peer, count in DOCUMENTS.items():
        with scratch() as folder:
            data = write_documents(folder, int(count * scale))
            work = f"`copy --near 0.8` to shards, {data.rows:,} documents of 300 words"
            rows.append(beside_pipeline(work, ours("copy", "--near", "0.8"), peer, peers.NEAR[peer], data, 10))
    return rows


if __name__ == "__main__":
    main(run)
