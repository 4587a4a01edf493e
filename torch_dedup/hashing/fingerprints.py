"""All that the two-stage set needs to know of some records."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Fingerprints(Struct, gc=False):
    """One row a record. Equal records have equal digests, and similar ones have similar sketches."""

    digests: NDArray[np.uint64]
    sketches: NDArray[np.uint8] | None = None

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Fingerprints":
        return Fingerprints(self.digests[rows], None if self.sketches is None else self.sketches[rows])

    @staticmethod
    def join(parts: Sequence["Fingerprints"]) -> "Fingerprints":
        if len(parts) == 1:
            return parts[0]
        digests = np.concatenate([np.empty(0, np.uint64), *(part.digests for part in parts)])
        sketches = [part.sketches for part in parts if part.sketches is not None]
        return Fingerprints(digests, np.concatenate(sketches) if sketches else None)
