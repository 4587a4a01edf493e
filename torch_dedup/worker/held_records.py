"""The records that a worker has offered from one source, and may still be told to put in a batch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torch_dedup.planning.orders import Integers
from torch_dedup.sources.chunks import Chunk


@dataclass(slots=True)
class _Offered:
    chunk: Chunk
    digests: NDArray[np.uint64]
    positions: Integers | None = None  # Set once records were let go; until then they are consecutive.


class HeldRecords:
    def __init__(self) -> None:
        self._held: dict[int, _Offered] = {}  # By the position at which each offer ends, in order.

    def add(self, stop: int, chunk: Chunk, digests: NDArray[np.uint64]) -> None:
        self._held[stop] = _Offered(chunk, digests)

    def _find(self, positions: Integers) -> tuple[_Offered, Integers]:
        """The one offer that has these positions, and their rows in it."""
        first = positions.item(0)
        for stop, held in self._held.items():
            if stop > first:
                if held.positions is None:
                    return held, positions - (stop - len(held.digests))
                return held, held.positions.searchsorted(positions)
        raise LookupError(f"The record at position {first} was let go too early.")

    def chunk(self, positions: Integers) -> Chunk:
        held, rows = self._find(positions)
        return held.chunk.take(rows)

    def digests(self, positions: Integers) -> list[int]:
        held, rows = self._find(positions)
        return held.digests[rows].tolist()  # type: ignore[no-any-return]

    def retain(self, stop: int, positions: Integers) -> int:
        """Let go of one offer's other records, and return their number."""
        if stop not in self._held:
            return 0
        count = len(self._held[stop].digests) - len(positions)
        if len(positions):
            held, rows = self._find(positions)
            self._held[stop] = _Offered(held.chunk.take(rows), held.digests[rows], positions)
        else:
            del self._held[stop]
        return count

    def release(self, position: int) -> None:
        """Let go of the offers that end at or before `position`."""
        while self._held and (stop := next(iter(self._held))) <= position:
            del self._held[stop]
