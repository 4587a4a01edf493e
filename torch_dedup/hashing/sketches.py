"""Sketches: 64 bytes a record, from which the similarity of two records is estimated.

A sketch has 128 bins of four bits. Each bin is decided by one of the key's shingles, chosen by hash, so two
sketches agree in about the share of bins that the keys have of shingles in common. docs/internals/sketch-format.md
defines the format.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from torch_dedup.hashing.frames import Frames, Ints
from torch_dedup.hashing.vectors import LANES, least_products
from torch_dedup.hashing.words import SHINGLE_WORDS, Hashes, hash_shingles, split_words
from torch_dedup.kernels import kernel

Sketches = NDArray[np.uint8]

# Logs store sketches, so any change to words, shingles or bins needs a new version of the log.
SKETCH_BYTES = 64
BINS = 128
CHANCE = 1 / 16  # That two bins agree although different shingles decided them.

_U: Any = np.uint64
_U32: Any = np.uint32
_FACTORS = np.array([xxh3_64_intdigest(bytes([each])) & 0xFFFF_FFFF | 1 for each in range(BINS)], np.uint32)
_EMPTY = _U32(0xFFFF_FFFF)
_SCRAMBLER = _U32(0x9E3779B1)


def sketch_keys(keys: Frames) -> Sketches:
    """A key of fewer than five words gets a sketch of zeros, which is near nothing."""
    sketches = np.zeros((len(keys), SKETCH_BYTES), np.uint8)
    bins, spares = np.empty(BINS, np.uint32), np.empty(BINS, np.uint32)
    for words in split_words(keys):
        shingles = np.empty(len(words.hashes), np.uint64)
        _sketch(words.hashes, words.bounds, words.rest, _FACTORS, shingles, bins, spares, sketches[words.rows])
    return sketches


def similarity_of(equal_bins: Any) -> NDArray[np.float64]:
    """The estimated Jaccard index of two sketches that agree in so many bins."""
    estimates: NDArray[np.float64] = np.maximum((equal_bins / BINS - CHANCE) / (1 - CHANCE), 0.0)
    return estimates


def bins_needed(threshold: float) -> int:
    """The fewest equal bins whose similarity reaches `threshold`."""
    return math.ceil(BINS * (CHANCE + (1 - CHANCE) * threshold) - 1e-9)


@functools.cache
def band_layout(threshold: float) -> tuple[int, NDArray[np.uint8]]:
    """How many of a sketch's bytes make a band, and for each band an order of all bytes, which starts with those.

    Were the bands independent, a pair 0.1 above the threshold would share none three times in a thousand. The many
    bands of a low threshold overlap, which makes that about two in a hundred at 0.5.
    """
    size = 4 if threshold >= 0.75 else 3
    shared = (CHANCE + (1 - CHANCE) * min(threshold + 0.1, 0.9)) ** (2 * size)
    count = max(12, math.ceil(math.log(0.003) / math.log(1 - shared)))
    orders = []
    for band in range(count):
        # Bands overlap only once the sketch is used up. Each further round takes the bytes in another order.
        round_number, place = divmod(band, SKETCH_BYTES // size)
        first = np.roll(_shuffled(round_number), -place * size)[:size].tolist()
        orders.append(first + [byte for byte in _shuffled(count + band) if byte not in first])
    return size, np.array(orders, np.uint8)


def band_keys(sketches: Sketches, threshold: float) -> Hashes:
    """A key for each row and band. Rows that reach `threshold` likely share one. A sketch of zeros has keys of 0."""
    size, orders = band_layout(threshold)
    keys: Hashes = np.tile(np.arange(1, len(orders) + 1, dtype=np.uint64), (len(sketches), 1))
    for place in range(size):
        keys = keys << _U(8) | sketches[:, orders[:, place]]
    keys *= _U(0x9E3779B97F4A7C15)
    keys ^= keys >> _U(32)
    keys[~sketches.any(axis=1)] = 0
    return keys


def _shuffled(seed: int) -> list[int]:
    return sorted(range(SKETCH_BYTES), key=lambda byte: xxh3_64_intdigest(bytes([byte]), seed))


@kernel
def _sketch(
    words: Hashes,
    bounds: Ints,
    rests: Hashes,
    factors: Any,
    shingles: Hashes,
    bins: Any,
    spares: Any,
    sketches: Sketches,
) -> None:
    for row in range(len(rests)):
        count = bounds[row + 1] - bounds[row] - SHINGLE_WORDS + 1
        if count <= 0:
            continue
        hash_shingles(words[bounds[row] : bounds[row + 1]], rests[row], shingles)
        for each in range(BINS):
            bins[each] = _EMPTY
        # Each shingle competes for one bin, which is quick and samples them without replacement.
        for index in range(count):
            chosen = shingles[index] >> _U(57)
            bins[chosen] = min(bins[chosen], _U32(shingles[index]))
        empty = 0
        for each in range(BINS):
            empty += bins[each] == _EMPTY
        # For a bin that none chose, all compete, under a hash of that bin's own.
        for first in range(0, BINS if empty else 0, LANES):
            least_products(shingles.ctypes.data, count, factors[first:].ctypes.data, spares[first:].ctypes.data)
        for each in range(BINS):
            winner = spares[each] if bins[each] == _EMPTY else bins[each]
            bins[each] = _U32(winner * _SCRAMBLER) >> _U32(28)
        sketch = sketches[row]
        for byte in range(SKETCH_BYTES):
            sketch[byte] = bins[byte] | bins[byte + SKETCH_BYTES] << _U32(4)
