"""Digests: Arrow columns to a keep mask against Polars, and Python records against hand-written loops."""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from benchmarks.report import Row, main
from torch_dedup.hashing import Key, digest_batch, digest_records, normalized_text
from torch_dedup.index import DigestSet

CHUNK = 4096
RNG = np.random.default_rng(0)


def race(*contenders: Callable[[], Any]) -> list[float]:
    """The least CPU time of each, over all its threads, in alternating runs."""
    best = [float("inf")] * len(contenders)
    for _ in range(3):
        for place, contender in enumerate(contenders):
            started = time.process_time()
            contender()
            best[place] = min(best[place], time.process_time() - started)
    return best


def compare(work: str, count: int, ours: Any, peer_name: str, peer: Any, bar: float | None = None) -> Row:
    our_time, peer_time = race(ours, peer)
    ratio = peer_time / our_time
    return Row(
        work,
        f"{count / our_time / 1e6:.3g} M rows/s",
        f"{peer_name} {count / peer_time / 1e6:.3g}",
        f"{ratio:.1f}x",
        f"{bar:g}x" if bar else "",
        ratio >= bar if bar else None,
    )


def repeated(distinct: Any, count: int) -> Any:
    rows = np.concatenate([np.arange(len(distinct)), RNG.integers(len(distinct), size=count - len(distinct))])
    return distinct.take(RNG.permutation(rows))


def texts(count: int, size: int) -> pa.Array:
    letters = RNG.integers(ord("a"), ord("z") + 1, count * size, np.uint8)
    letters[3::7] = ord(" ")
    buffers = [None, pa.py_buffer(np.arange(count + 1) * size), pa.py_buffer(letters)]
    return pa.Array.from_buffers(pa.large_string(), count, buffers)


def tokens(count: int, dtype: type) -> pa.Array:
    offsets = np.concatenate([[0], RNG.integers(256, 768, count).cumsum()])
    return pa.LargeListArray.from_arrays(offsets, RNG.integers(50_000, size=offsets[-1], dtype=dtype))


def columns(count: int) -> pa.Table:
    numbers = {"id": RNG.integers(2**40, size=count), "score": RNG.random(count)}
    return pa.table({"prompt": texts(count, 80), "answer": texts(count, 200), **numbers})


def against_polars(work: str, table: pa.Table, key: Key, expression: pl.Expr, bar: float | None = None) -> Row:
    frame = pl.DataFrame(table)

    def ours() -> Any:
        return DigestSet().insert(digest_batch(table, key))

    def peer() -> Any:
        return frame.select(expression.is_first_distinct()).to_series().to_numpy()

    if not np.array_equal(ours(), peer()):
        raise AssertionError(f"{work}: the masks differ")
    return compare(f"Arrow to keep mask: {work}", len(table), ours, "Polars", peer, bar)


def arrow_rows(scale: float) -> Iterator[Row]:
    def table(make: Callable[[int], Any], count: int, duplicates: float = 0.2) -> pa.Table:
        count = max(int(count * scale), 20)
        rows = repeated(make(int(count * (1 - duplicates))), count)
        return rows if isinstance(rows, pa.Table) else pa.table({"x": rows})

    x = pl.col("x")
    for label, size, count in (("80 B", 80, 2_000_000), ("2 KB", 2048, 200_000)):
        for share in (0, 0.2, 0.9):
            data = table(partial(texts, size=size), count, share)
            yield against_polars(f"{label} text, {share:.0%} duplicates", data, "x", x, bar=3)
    for dtype in (np.int32, np.int64):
        data = table(partial(tokens, dtype=dtype), 40_000)
        yield against_polars(f"512 token IDs, {dtype.__name__}", data, "x", x)
    data = table(lambda count: texts(count, 100_000).cast(pa.large_binary()), 3000)
    yield against_polars("100 KB binary", data, "x", x)
    data = table(columns, 500_000)
    yield against_polars("2 text columns", data, ["prompt", "answer"], pl.struct("prompt", "answer"))
    yield against_polars("whole rows of 4 columns", data, None, pl.struct(pl.all()))
    tidy = x.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars()
    yield against_polars("2 KB text, normalized", table(partial(texts, size=2048), 10_000), normalized_text("x"), tidy)


def against_loop(work: str, records: list[Any], key: Key, loop: Callable[[list[Any]], list[int]]) -> Row:
    chunks = [records[start : start + CHUNK] for start in range(0, len(records), CHUNK)]
    return compare(
        f"Python records to digests: {work}",
        len(records),
        lambda: [digest_records(chunk, key) for chunk in chunks],
        "xxhash by hand",
        lambda: [loop(chunk) for chunk in chunks],
    )


def record_rows(scale: float) -> Iterator[Row]:
    import torch

    xxh3 = xxh3_64_intdigest
    many, few = int(500_000 * scale) + 20, int(10_000 * scale) + 20
    for label, size, count in (("80 B", 80, many), ("2 KB", 2048, 10 * few)):
        records = pa.table({"text": texts(count, size)}).to_pylist()
        yield against_loop(f"{label} text", records, "text", lambda rows: [xxh3(r["text"].encode()) for r in rows])
    yield against_loop(
        "whole dicts of 4 fields",
        columns(10 * few).to_pylist(),
        None,
        lambda rows: [xxh3(json.dumps(row, sort_keys=True).encode()) for row in rows],
    )
    yield against_loop("integers", list(range(many)), None, lambda rows: [xxh3(r.to_bytes(8)) for r in rows])
    lists = tokens(few, np.int64).to_pylist()
    yield against_loop("512 token IDs", lists, None, lambda rows: [xxh3(struct.pack(f"{len(r)}i", *r)) for r in rows])
    tensors = [torch.from_numpy(np.array(ids)) for ids in lists]
    yield against_loop("tensors of 512 token IDs", tensors, None, lambda rows: [xxh3(r.numpy()) for r in rows])
    yield against_loop(
        "2 KB text, normalized",
        records[:few],
        normalized_text("text"),
        lambda rows: [
            xxh3(" ".join(unicodedata.normalize("NFKC", r["text"]).casefold().split()).encode()) for r in rows
        ],
    )


START_UP = """
import time, numpy, pyarrow
batch = pyarrow.record_batch({"text": ["a"], "id": [1], "tokens": [[1000]]})
records = batch.to_pylist() * 1000
started = time.process_time()
from torch_dedup.hashing import digest_batch, digest_records
digest_batch(batch, "text"), digest_batch(batch)
for _ in range(50):
    digest_records(records, "text"), digest_records(records)
print(time.process_time() - started)
"""


def start_up_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        for label in ("compiling", "from the cache"):
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            seconds = float(subprocess.check_output([sys.executable, "-c", START_UP], env=environment))
            yield Row(f"First digests of Arrow rows and Python records, {label}", f"{seconds:.2f} s")


def run(scale: float) -> list[Row]:
    return [*arrow_rows(scale), *record_rows(scale), *start_up_rows()]


if __name__ == "__main__":
    main(run)
