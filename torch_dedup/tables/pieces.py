"""A table's memory: pieces of one huge page each, and the directory that leads to them.

A piece owns a run of directory entries, and the table grows by splitting the piece with the longest
run. Nothing is freed or copied whole, so neither memory nor latency spikes.
"""

import math
import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from torch_dedup.tables import probing
from torch_dedup.tables.probing import CAPACITY, DIRECTORY, GROUP_BYTES, SHIFT, SIZE, SLOTS

_PIECE_BYTES = 2 << 20
# A piece's last groups are home to no digest. They take the overflow, so that probes need not wrap.
_SPARE_GROUPS = 16
_DIGESTS_PER_HOME = SLOTS * 7 / 8
_MOST_HOMES = _PIECE_BYTES // GROUP_BYTES - _SPARE_GROUPS
PIECE_DIGESTS = int(_MOST_HOMES * _DIGESTS_PER_HOME)
# The directory is fine enough that rounding a run's length barely changes how full its piece gets.
_SHORTEST_RUN = 48
_FEWEST_ENTRIES = 8192
_MADV_WIPEONFORK = 18  # Python's mmap module does not name it.


class Pieces:
    def __init__(self, total: int, *, has_values: bool, inherit: bool, salt: int) -> None:
        homes = min(math.ceil(total / _DIGESTS_PER_HOME) + 1, _MOST_HOMES)
        self.can_split = homes == _MOST_HOMES
        self.salt = salt
        self._inherit = inherit
        self._capacity = int(homes * _DIGESTS_PER_HOME)  # Of one piece.
        self._groups = homes + _SPARE_GROUPS
        # Values lie in a second array of the same shape, right after the digests.
        self._shape = (1 + has_values, self._groups, GROUP_BYTES)
        self._unused: list[NDArray[np.uint8]] = []
        self._used: list[NDArray[np.uint8]] = []
        self._directory = np.array([self._take_piece()], np.int64)

        self.header = header = np.zeros(8, np.int64)
        header[CAPACITY] = self._capacity
        header[DIRECTORY] = self._directory.ctypes.data
        header[SHIFT] = probing.HOME_BITS + probing.PIECE_BITS
        header[probing.HOMES] = homes
        header[probing.LAST_GROUP] = (self._groups - 1) * GROUP_BYTES
        header[probing.SALT] = salt
        header[probing.VALUES_AT] = self._groups * GROUP_BYTES * has_values
        if self.can_split:
            self.split_for(total)

    @property
    def nbytes(self) -> int:
        return len(self._used) * math.prod(self._shape) + self._directory.nbytes

    def split_for(self, total: int) -> None:
        """Split pieces until each has room for its share of `total` digests."""
        # With runs spread over a factor of two, the average piece is ln 2 as full as the fullest.
        per_piece = int(self._capacity * math.log(2))
        while True:
            entries = len(self._directory)
            bounds = self._bounds()
            lengths = np.diff(bounds)
            self.header[CAPACITY] = max(len(lengths) * per_piece, self._capacity)
            if total <= self.header[CAPACITY]:
                return
            if lengths.max() < _SHORTEST_RUN or entries < _FEWEST_ENTRIES:
                self._double_directory()
                continue
            missing = -(-total // per_piece) - len(lengths)
            longest = np.argsort(-lengths)[: min(missing, np.count_nonzero(2 * lengths > lengths.max()))]
            for start, end in zip(bounds[longest].tolist(), bounds[longest + 1].tolist(), strict=True):
                # Halving on a logarithmic scale makes that spread. Equal pieces would all fill at once.
                middle = round(math.sqrt((entries + start) * (entries + end))) - entries
                probing.split(self.header, int(self._directory[start]), self._take_piece(), middle, end)

    def shares(self, count: int) -> list[tuple[int, int]]:
        """Up to `count` runs of directory entries, of like lengths, of which no two lead to one piece."""
        bounds = self._bounds()
        cuts = bounds[bounds.searchsorted(np.arange(count + 1) * bounds[-1] // count)]
        return list(pairwise(dict.fromkeys(cuts.tolist())))

    def _bounds(self) -> NDArray[np.intp]:
        directory = self._directory
        return np.concatenate([[0], np.flatnonzero(directory[1:] != directory[:-1]) + 1, [len(directory)]])

    def items(self) -> Iterator[NDArray[np.uint64]]:
        """For each piece that is in use, a row of digests and, if there are values, a row of those."""
        for piece in self._used if self.header[SIZE] else ():
            taken = np.arange(SLOTS) < piece[0, :, probing.COUNT_AT, None]
            yield np.stack([cells[taken] for cells in piece[..., probing.DIGESTS_AT :].view(np.uint64)])

    def _double_directory(self) -> None:
        doubled = np.repeat(self._directory, 2)
        address, shift = doubled.ctypes.data, self.header[SHIFT] - 1
        # No call comes between these, so neither can a KeyboardInterrupt.
        self._directory, self.header[DIRECTORY], self.header[SHIFT] = doubled, address, shift

    def _take_piece(self) -> int:
        if not self._unused:
            # Mapped ahead to keep mappings few. Pages cost nothing until they are touched.
            count = 1 + len(self._used) // 8
            memory = zeroed(count * math.prod(self._shape), huge=self.can_split, inherit=self._inherit)
            self._unused = list(memory.reshape(count, *self._shape))
        self._used.append(self._unused.pop())
        return self._used[-1].ctypes.data


def zeroed(size: int, *, huge: bool, inherit: bool) -> NDArray[np.uint8]:
    alignment = _PIECE_BYTES if huge else 1
    try:
        mapping = mmap.mmap(-1, size + alignment - 1, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(
            f"No memory for {size:,} more bytes of digests ({error}). Allow 16 bytes a distinct record."
        ) from error
    if sys.platform == "linux":
        # Not MADV_DONTFORK: a child that collected the table would unmap whatever it had put there since.
        for advice, wanted in (mmap.MADV_HUGEPAGE, huge), (_MADV_WIPEONFORK, not inherit):
            if wanted:
                with suppress(OSError):  # A kernel may lack either.
                    mapping.madvise(advice)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]
