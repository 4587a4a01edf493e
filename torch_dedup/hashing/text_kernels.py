"""Normalizes many texts at once.

Arrow's Unicode tables are not Python's, so its string functions would disagree with the path for records.
Here a kernel handles ASCII, and Python handles the rest, whatever rows it came from. That is exact, because
no ASCII character combines with what precedes it.
"""

import re

import numpy as np

from torch_dedup.hashing.format import TEXT
from torch_dedup.hashing.frames import Frames, Ints
from torch_dedup.hashing.native import address_of, copy, load_i64, load_u8, scratch, store_8, store_64
from torch_dedup.hashing.normalize import NormalizedText
from torch_dedup.kernels import kernel

_WIDE_SPACES = [space for space in map(chr, range(0x80, 0x3001)) if space.isspace()]
# Python is quick over text that is already normal, so one odd character must not spoil the whole column.
_PIECE = re.compile(r".{1,256}[^\0]*", re.DOTALL)
_ONES = 0x0101_0101_0101_0101
_HIGH_BITS = 0x80 * _ONES - 2**64
_SPACE = 32


def normalize_texts(texts: Frames, key: NormalizedText) -> Frames:
    size = int(texts.sizes.sum())
    runs = scratch(2 * size)  # At worst, a separator for each byte.
    runs_size = _copy_runs(texts.addresses, texts.sizes, address_of(runs))
    folded = "".join(map(key.fold, _PIECE.findall(str(runs[:runs_size].data, "utf-8", "surrogateescape"))))
    if key.whitespace:
        for space in _WIDE_SPACES:
            folded = folded.replace(space, " ")
    new_runs = np.frombuffer(folded.encode("utf-8", "surrogateescape"), np.uint8)
    data, offsets = scratch(size + len(new_runs)), np.zeros(len(texts) + 1, np.int64)
    target = address_of(data)
    _splice(texts.addresses, texts.sizes, address_of(new_runs), key.case, key.whitespace, target, offsets)
    return Frames.between(TEXT, offsets + target, data)


@kernel
def _next_run(start: int, stop: int) -> tuple[int, int]:
    """The first run of other bytes than ASCII, with the character before it, which an accent may join."""
    first = start
    while first + 8 <= stop and load_i64(first) & _HIGH_BITS == 0:
        first += 8
    while first < stop and load_u8(first) < 0x80:
        first += 1
    last = first
    while last < stop and load_u8(last) >= 0x80:
        last += 1
    # Zero separates runs, and nothing joins it.
    return first - (start < first < stop and load_u8(first - 1) != 0), last


@kernel
def _copy_runs(addresses: Ints, sizes: Ints, target: int) -> int:
    end = target
    for row in range(len(sizes)):
        start, stop = addresses[row], addresses[row] + sizes[row]
        while start < stop:
            first, start = _next_run(start, stop)
            if first < start:
                copy(end, first, start - first)
                store_8(end + start - first, 0)
                end += start - first + 1
    return end - target


@kernel
def _splice(addresses: Ints, sizes: Ints, runs: int, case: bool, whitespace: bool, target: int, offsets: Ints) -> None:
    end = target
    for row in range(len(sizes)):
        start, stop, row_start = addresses[row], addresses[row] + sizes[row], end
        while start < stop:
            first, last = _next_run(start, stop)
            copy(end, start, first - start)
            end += first - start
            if first < last:
                while load_u8(runs):
                    store_8(end, load_u8(runs))
                    end, runs = end + 1, runs + 1
                runs += 1
            start = last
        end = _tidy_ascii(row_start, end, case, whitespace)
        offsets[row + 1] = end - target


@kernel
def _tidy_ascii(start: int, stop: int, case: bool, whitespace: bool) -> int:
    """Lowers and collapses in place, and returns the new end."""
    end, at, after_space = start, start, True
    while at < stop:
        if at + 8 <= stop:
            # Eight bytes at once, if they hold no control character and no space that must go.
            word = load_i64(at)
            low, ascii_bytes = word & ~_HIGH_BITS, ~word & _HIGH_BITS
            controls = ascii_bytes & ~(low + (0x80 - _SPACE) * _ONES)
            spaces = ascii_bytes & ~(low + (0x7F - _SPACE) * _ONES)
            if not whitespace or controls | (spaces & (spaces << 8 | 0x80 * after_space)) == 0:
                capitals = ascii_bytes & (low + (0x80 - 65) * _ONES) & ~(low + (0x7F - 90) * _ONES)
                store_64(end, word | (capitals >> 2) & (0x20 * _ONES * case))
                end, at, after_space = end + 8, at + 8, spaces < 0
                continue
        byte = load_u8(at)
        at += 1
        space = whitespace and (9 <= byte <= 13 or 28 <= byte <= _SPACE)
        if not (space and after_space):
            store_8(end, _SPACE if space else byte | 0x20 * (case and 65 <= byte <= 90))
            end += 1
        after_space = space
    return end - (whitespace and after_space and end > start)
