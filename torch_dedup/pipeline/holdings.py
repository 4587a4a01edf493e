"""The records that a lane has offered, and may still be told to put in a batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torch_dedup.pipeline.messages import Digests, Integers
from torch_dedup.sources.chunks import Chunk


@dataclass(slots=True)
class _Held:
    stop: int
    chunk: Chunk
    digests: Digests
    positions: Integers | None = None  # Set once records were let go; until then they are consecutive.

    def rows(self, positions: Integers) -> Integers:
        if self.positions is None:
            return positions - (self.stop - len(self.digests))
        return self.positions.searchsorted(positions)


class Holdings:
    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}  # By the position at which each chunk ends, in order.

    def add(self, stop: int, chunk: Chunk, digests: Digests) -> None:
        self._held[stop] = _Held(stop, chunk, digests)

    def _find(self, positions: Integers) -> Iterator[tuple[_Held, Integers]]:
        for stop, held in self._held.items():
            if positions[-1] < stop:
                yield held, held.rows(positions)
                return
            if positions[0] < stop:
                count = positions.searchsorted(stop)
                yield held, held.rows(positions[:count])
                positions = positions[count:]

    def chunks(self, positions: Integers) -> list[Chunk]:
        """The records at these ascending positions."""
        return [held.chunk.take(rows) for held, rows in self._find(positions)]

    def digests(self, positions: Integers) -> list[int]:
        return np.concatenate([held.digests[rows] for held, rows in self._find(positions)]).tolist()  # type: ignore[no-any-return]

    def retain(self, stop: int, positions: Integers) -> int:
        """Let go of one chunk's other records, and return their number."""
        held = self._held.get(stop)
        if held is None:
            return 0
        count = len(held.digests) - len(positions)
        if len(positions):
            rows = held.rows(positions)
            self._held[stop] = _Held(stop, held.chunk.take(rows), held.digests[rows], positions)
        else:
            del self._held[stop]
        return count

    def release(self, position: int) -> None:
        """Let go of the chunks that end at or before `position`."""
        while self._held and (stop := next(iter(self._held))) <= position:
            del self._held[stop]
