"""Regroups rows between two stages, through files.

A task sorts its rows into numbered buckets and writes them a block at a time. A task of the next stage reads
its buckets out of every block. So neither holds more than a few blocks in memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.offline.folders import ByteRange, Folder
from torch_dedup.offline.job import Task

Rows = NDArray[np.void]
Integers = NDArray[np.int64]

_BLOCK_ROWS = 1 << 19
MOST_BUCKETS = 4096
_LEAST_TASK_ROWS, _MOST_TASK_ROWS = 1 << 17, 1 << 22
_TASKS = 64  # Between those two sizes, a stage has this many.


class Block(NamedTuple):
    name: str
    bounds: bytes  # The row at which each bucket starts, and the end, as uint32.


class Spill:
    """What one task sends."""

    def __init__(self, task: Task, buckets: int) -> None:
        self._task, self._buckets = task, buckets
        self._rows: list[Rows] = []
        self._numbers: list[NDArray[Any]] = []
        self._held = 0
        self._blocks: list[Block] = []

    def add(self, rows: Rows, buckets: NDArray[Any]) -> None:
        self._rows.append(rows)
        self._numbers.append(buckets.astype(np.min_scalar_type(self._buckets)))  # NumPy sorts small types by radix.
        self._held += len(rows)
        if self._held >= _BLOCK_ROWS:
            self.finish()

    def finish(self) -> list[Block]:
        if self._held:
            numbers = np.concatenate(self._numbers)
            name, opened = self._task.create()
            with opened as file:
                file.write(join(self._rows).take(np.argsort(numbers, kind="stable")).view(np.uint8).data)
            bounds = np.cumsum(np.append(0, np.bincount(numbers, minlength=self._buckets)))
            self._blocks.append(Block(name, bounds.astype("<u4").tobytes()))
        self._rows, self._numbers, self._held = [], [], 0
        return self._blocks


class Exchange:
    """What all tasks of a stage have sent. The rows of one bucket keep the order in which they were added."""

    def __init__(self, folder: Folder, dtype: np.dtype[np.void], buckets: int, blocks: list[Block]) -> None:
        self._folder, self.dtype, self._names = folder, dtype, [block.name for block in blocks]
        self._bounds = np.frombuffer(b"".join(block.bounds for block in blocks), "<u4").reshape(-1, buckets + 1)
        self.sizes: Integers = np.diff(self._bounds.sum(axis=0, dtype=np.int64))

    def partitions(self) -> list[range]:
        """Runs of buckets, each a task's worth."""
        rows = min(max(_LEAST_TASK_ROWS, int(self.sizes.sum()) // _TASKS), _MOST_TASK_ROWS)
        return split(self.sizes.tolist(), rows)

    def read(self, buckets: range) -> Iterator[Rows]:
        """About a block at a time, since one bucket may be huge: all copies of a record are in the same."""
        spans, width = self._bounds[:, [buckets.start, buckets.stop]].astype(np.int64), self.dtype.itemsize
        blocks = np.flatnonzero(spans[:, 1] > spans[:, 0])
        ranges = [ByteRange(self._names[block], *(spans[block] * width).tolist()) for block in blocks.tolist()]
        for run in split([each.stop - each.start for each in ranges], _BLOCK_ROWS * width):
            yield np.frombuffer(bytearray().join(self._folder.read_ranges(ranges[run.start : run.stop])), self.dtype)

    def read_bucket(self, bucket: int) -> Rows:
        return join([np.empty(0, self.dtype), *self.read(range(bucket, bucket + 1))])


def split(sizes: list[int], target: int) -> list[range]:
    """Cuts a list into runs. Each ends as soon as its sizes add up to `target`."""
    runs, start, total = [], 0, 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= target or stop == len(sizes):
            runs.append(range(start, stop))
            start, total = stop, 0
    return runs


def join(parts: list[Rows]) -> Rows:
    """`np.concatenate` would copy one field at a time."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def make_rows(dtype: np.dtype[np.void], count: int, **columns: Any) -> Rows:
    rows = np.zeros(count, dtype)
    for name, values in columns.items():
        rows[name] = values
    return rows


def bucket_of(hashes: NDArray[np.uint64], buckets: int) -> NDArray[np.uint64]:
    """Mixed first: the tables need the bits of a bucket's digests to vary."""
    return (hashes * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)
