"""Digests on disk, grouped by their first byte so that each group can be counted alone.

A set of all the digests would take 15 bytes of memory for each. A group's set is 256 times smaller, stays in
the processor's cache, and shares nothing with the other threads.
"""

import os
import tempfile
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import SetupError
from torch_dedup.kernels import kernel

Digests = NDArray[np.uint64]
Integers = NDArray[np.int64]

_BUCKETS = 256
_BLOCK_ROWS = 1 << 19
_GROUP_ROWS = 1 << 16
_ENTRY = np.dtype([("digest", "u8"), ("row", "u4")])


class Buckets(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.records = 0
        self._file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._held: list[Digests] = []
        self._bounds: list[Integers] = []  # For each block, where in the file each bucket starts.
        self._written = 0

    def add(self, digests: Digests) -> None:
        self._held.append(digests)
        self.records += len(digests)
        if self.records - self._written >= _BLOCK_ROWS:
            self._write_block()

    def groups(self) -> list[range]:
        """Ends the adding. All copies of a digest are in one of these ranges of buckets."""
        self._write_block()
        self._file.flush()
        width = max(1, min(_BUCKETS, _BUCKETS * _GROUP_ROWS // max(1, self.records)))
        return [range(start, min(start + width, _BUCKETS)) for start in range(0, _BUCKETS, width)]

    def read(self, group: range) -> tuple[Digests, Integers]:
        """The group's digests and their positions. Equal digests are in the order in which they were added."""
        spans = np.array([bounds[[0, group.start, group.stop]] for bounds in self._bounds], np.int64).reshape(-1, 3)
        size, descriptor = _ENTRY.itemsize, self._file.fileno()
        parts = [os.pread(descriptor, (stop - start) * size, start * size) for _, start, stop in spans.tolist()]
        entries = np.frombuffer(b"".join(parts), _ENTRY)
        return entries["digest"].copy(), entries["row"] + np.repeat(spans[:, 0], spans[:, 2] - spans[:, 1])

    def _write_block(self) -> None:
        if not self._held:
            return
        digests = np.concatenate(self._held)
        self._held = []
        entries, bounds = np.empty(len(digests), _ENTRY), np.zeros(_BUCKETS + 2, np.int64)
        _sort_into_buckets(digests, entries, bounds)
        try:
            self._file.write(entries.view(np.uint8).data)
        except OSError as error:
            raise SetupError(
                f"A scan needs {_ENTRY.itemsize} bytes a record in {tempfile.gettempdir()} ({error}). Set TMPDIR "
                "to a folder with more room."
            ) from error
        self._bounds.append(bounds[:-1] + self._written)
        self._written = self.records


@kernel
def _sort_into_buckets(digests: Digests, entries: NDArray[np.void], bounds: Integers) -> None:
    """A stable counting sort. Afterwards bucket b starts at `bounds[b]`."""
    for digest in digests:
        bounds[np.int64(digest >> np.uint64(56)) + 2] += 1
    for bucket in range(2, bounds.size):
        bounds[bucket] += bounds[bucket - 1]
    for row in range(digests.size):
        cursor = np.int64(digests[row] >> np.uint64(56)) + 1
        entry = entries[bounds[cursor]]
        entry["digest"], entry["row"] = digests[row], row
        bounds[cursor] += 1
