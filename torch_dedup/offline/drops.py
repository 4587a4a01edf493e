"""The records that are left out, as the stages pass them on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.offline.exchange import Block, Exchange

DROP = np.dtype(
    [
        ("position", "<i8"),
        ("kept", "<i8"),  # The position of the record in whose favour it is dropped, or EXCLUDED.
        ("output_row", "<i8"),  # Of that record.
        ("similarity", "<f4"),
        ("equal", "?"),
    ]
)
EXCLUDED = -1


class Drops(NamedTuple):
    """They are sent twice: to the stretch of their own position, and to that of the kept record."""

    by_position: list[Block]
    by_kept: list[Block]


class Mask:
    """Tells which positions are listed in an exchange whose buckets are stretches. It is quick if asked in order."""

    def __init__(self, listed: Exchange, stretch: int) -> None:
        self._listed, self._stretch = listed, stretch
        self._loaded, self._mask = -1, np.empty(0, np.bool_)

    def between(self, start: int, stop: int) -> NDArray[np.bool_]:
        parts = [np.empty(0, np.bool_)]
        while start < stop:
            number, offset = divmod(start, self._stretch)
            if number != self._loaded:
                self._loaded, self._mask = number, np.zeros(self._stretch, np.bool_)
                for rows in self._listed.read(range(number, number + 1)):
                    self._mask[rows["position"] - number * self._stretch] = True
            parts.append(self._mask[offset : offset + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)
