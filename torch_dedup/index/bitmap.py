"""A coarse filter that stays in the processor's cache, for picking a few digests out of very many."""

import numpy as np
from numpy.typing import NDArray

from torch_dedup.kernels import kernel
from torch_dedup.tables.digest_tables import Digests

_BITS_PER_DIGEST = 32


class DigestBitmap:
    def __init__(self, digests: Digests) -> None:
        self._words = np.zeros(1 << (len(digests) * _BITS_PER_DIGEST // 64).bit_length(), np.uint64)
        _mark(self._words, digests)

    def filter(self, digests: Digests) -> Digests:
        """All of these that it was made from, and under one in a hundred of the others."""
        out = np.empty(len(digests), np.uint64)
        return out[: _filter(self._words, digests, out)]


@kernel(forceinline=True)
def _place(words: NDArray[np.uint64], digest: np.uint64) -> tuple[np.uint64, np.uint64]:
    """A word's index, and two bits in it."""
    one, low = np.uint64(1), np.uint64(63)
    bits = one << (digest & low) | one << (digest >> np.uint64(6) & low)
    return digest >> np.uint64(12) & np.uint64(words.size - 1), bits


@kernel
def _mark(words: NDArray[np.uint64], digests: Digests) -> None:
    for digest in digests:
        index, bits = _place(words, digest)
        words[index] |= bits


@kernel
def _filter(words: NDArray[np.uint64], digests: Digests, out: Digests) -> int:
    count = 0
    for digest in digests:
        index, bits = _place(words, digest)
        if words[index] & bits == bits:
            out[count] = digest
            count += 1
    return count
