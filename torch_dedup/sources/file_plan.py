"""Which rows of which files a worker reads, and which of them together. Every worker works this out alike.

Each row of a piece has a ticket, a number below `TICKETS`. A `Part` is the rows whose tickets lie in a range, so a
piece can be divided in any proportion before anyone knows how many rows it has. A `Round` is the parts that are
read at once, and that one bookmark stands for.
"""

import heapq
import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.sources.base import Shard, hash_of
from torch_dedup.sources.formats.base import FILES_MIXED, DataFile

TICKETS = 1 << 31
BUFFER_BYTES = 128 << 20

_UNEVENNESS = 1.03  # A reader may get this much of its fair share, if that saves a second one decoding a round.
_MOST_SWEEPS = 8
_FEW_PIECES = 8
_ROUNDS_WANTED = 4  # For each reader. A resume skips whole rounds only.
_PLENTY = 256  # A random choice of this many pieces mixes as well as all of them.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Piece(NamedTuple):
    file: DataFile
    number: int
    size: int  # Decoded, as estimated.


class Part(NamedTuple):
    piece: int  # Its index in the listing.
    start: int = 0
    stop: int = TICKETS

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == TICKETS


Round = list[Part]


def buffer_bytes(shard: Shard) -> int:
    """The sources of a mixture share the buffer, but an eighth is the least that is of use."""
    return BUFFER_BYTES // min(shard.sources, 8)


def order_seed(shard: Shard) -> int:
    """Tickets, and all else that is random, follow from this."""
    return int(hash_of(shard.seed, shard.pass_index), 16) if shard.shuffle else 0


def tickets(piece: Piece, rows: NDArray[np.int64], shard: Shard) -> NDArray[np.uint64]:
    """Random with a shuffle, and otherwise evenly spread. Checkpoints rest on them, so they must never change."""
    # The folder is left out, so that a copy of the data elsewhere is read in the same order.
    seed = int(hash_of(order_seed(shard), os.path.basename(piece.file.path), piece.file.size, piece.number), 16)
    return (_random_bits if shard.shuffle else _even_bits)(rows, seed) >> np.uint64(33)


def _even_bits(numbers: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    """Steps of the golden ratio, which leave no large gap after any number of steps."""
    return numbers.astype(np.uint64) * _GOLDEN + np.uint64(seed)


def _random_bits(numbers: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    """SplitMix64. NumPy's generators may change between versions, and ranks must agree."""
    bits = _even_bits(numbers, seed)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def plan(pieces: Sequence[Piece], shard: Shard) -> list[Round]:
    """This worker's rounds, in order. Ranks divide first, since none knows how many workers the others have."""
    sizes, buffer = [max(1, piece.size) for piece in pieces], buffer_bytes(shard)
    parts = _shuffled(pieces, sizes, shard) if shard.shuffle and pieces else list(map(Part, range(len(pieces))))
    for reader, readers in (shard.rank, shard.ranks), (shard.worker, shard.workers):
        if not parts:
            return []
        buffers = -(-_weight(parts, sizes) // (buffer * TICKETS))
        rounds = _group(parts, buffers, readers) if shard.shuffle else [[part] for part in parts]
        if buffers == 1 and len(pieces) < _FEW_PIECES:
            # Sizes say little about numbers of rows, and to share all of so little is cheap.
            rounds = [_portion(each, reader, reader + 1, readers) for each in rounds]
        elif readers > 1:
            rounds = list(_deal(rounds, sizes, reader, readers))
        parts = [part for each in rounds for part in each]
    return rounds


def _shuffled(pieces: Sequence[Piece], sizes: list[int], shard: Shard) -> list[Part]:
    """All pieces in a random order. Where there are too few to mix, each is read in several sweeps."""
    total, buffer = sum(sizes), buffer_bytes(shard)
    buffers = -(-total // buffer)
    # A sweep decodes a piece again. That buys a full shuffle for a few buffers of data, and much less for more.
    parts_wanted = 128 if buffers <= 2 * _MOST_SWEEPS else FILES_MIXED
    runs = _runs(pieces, order_seed(shard), min(buffer // 32, total // 4096))
    placed = []
    for run, place in zip(runs, _places(len(runs), order_seed(shard) ^ 1), strict=True):
        for index in run:
            sweeps = max(1, min(_MOST_SWEEPS, buffers, parts_wanted * sizes[index] // total))
            for sweep in range(sweeps):
                part = Part(index, TICKETS * sweep // sweeps, TICKETS * (sweep + 1) // sweeps)
                placed.append(((sweep + place) / sweeps, part))
    return [part for _, part in sorted(placed)]


def _runs(pieces: Sequence[Piece], seed: int, run_bytes: int) -> list[list[int]]:
    """Small pieces of one file stay together, so that its footer is read less often. Which ones is random."""
    draws = _random_bits(np.arange(len(pieces)), seed).tolist()
    runs: list[list[int]] = []
    for _, of_file in groupby(range(len(pieces)), lambda index: pieces[index].file):
        room = 0
        for index in sorted(of_file, key=draws.__getitem__):
            if room <= 0:
                runs.append([])
                room = run_bytes
            runs[-1].append(index)
            room -= pieces[index].size
    return sorted(runs)


def _places(count: int, seed: int) -> list[float]:
    """Random numbers below 1. Those of each sixteenth are spread evenly, so a round draws from all of sorted data."""
    draws = _random_bits(np.arange(2 * count), seed).reshape(2, count) / 2.0**64
    stretches = np.array_split(draws, min(count, FILES_MIXED), axis=1)
    return [
        place
        for order, jitter in stretches
        for place in ((order.argsort(kind="stable") + jitter) / len(order)).tolist()
    ]


def _group(parts: list[Part], buffers: int, readers: int) -> list[Round]:
    """Rounds of about one buffer each, or larger ones where a buffer would hold only a few pieces."""
    pieces = len({part.piece for part in parts})
    wide, narrow = (len(parts) // min(pieces, width) for width in (FILES_MIXED, _FEW_PIECES))
    count = min(buffers, max(wide, min(narrow, _ROUNDS_WANTED * readers)))
    unshared = -(-count // readers) * readers
    if pieces >= _PLENTY * unshared:
        count = unshared
    return [parts[len(parts) * index // count : len(parts) * (index + 1) // count] for index in range(count)]


def _deal(rounds: list[Round], sizes: list[int], reader: int, readers: int) -> Iterator[Round]:
    """Each round goes to the reader that has least. What would be more than its share goes on to the next."""
    weights = [_weight(each, sizes) for each in rounds]
    fair = -(-sum(weights) // readers)
    loads = [(0, each) for each in range(readers)]
    for parts, weight in zip(rounds, weights, strict=True):
        start = 0
        while start < weight:
            load, taker = loads[0]
            stop = weight if load + weight - start <= fair * _UNEVENNESS else start + fair - load
            heapq.heapreplace(loads, (load + stop - start, taker))
            if taker == reader:
                yield _portion(parts, start, stop, weight)
            start = stop


def _weight(parts: list[Part], sizes: list[int]) -> int:
    return sum(sizes[piece] * (stop - start) for piece, start, stop in parts)


def _portion(parts: list[Part], start: int, stop: int, whole: int) -> Round:
    """Of each part, the stretch from `start / whole` to `stop / whole`."""
    cut = (
        Part(piece, low + (high - low) * start // whole, low + (high - low) * stop // whole)
        for piece, low, high in parts
    )
    return [part for part in cut if part.start < part.stop]
