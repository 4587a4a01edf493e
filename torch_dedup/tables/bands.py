"""Finds, among the records that were added, one that is equal or similar to another.

A band is a few bytes of a sketch, and leads to the first record that had them: their owner. A later record
with the same bytes takes more of them, until it has a key that nobody owns. So a record has one entry a band,
a template cannot make a search long, and records on a template are still told apart by what is their own.

An owner never changes, and is confirmed against its sketch. So what a search finds depends only on the records
and their order, and not on the size of the table, which is simply built again when it is full.

Each band has its own cache lines of 16 entries, and so have the digests. An entry holds a record's number plus
one, and in the bits that this leaves, a part of its key's hash. A full line spills into the next.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.hashing.native import copy, load_i32, load_i64, load_u8, prefetch, store_8, store_32, store_64
from torch_dedup.hashing.sketches import BINS, SKETCH_BYTES
from torch_dedup.hashing.vectors import LINE_ENTRIES, equal_entries, equal_nibbles, lowest_bit
from torch_dedup.kernels import kernel

Array = NDArray[Any]

LINE_BYTES = 4 * LINE_ENTRIES
RECORDS_PER_LINE = 14
AHEAD = 4  # Records whose lines are on their way from memory.
EQUAL = BINS + 1  # In place of a number of equal bins: the digests are equal.

# The fields of a table's header. First numbers, then addresses.
COUNT, ENTERED, BANDS, BAND_BYTES, LINES, NUMBER_MASK, NEEDED, MOST_NEEDED, RELATED = range(9)
ORDERS, KEYS, ENTRIES, SKETCHES, DIGESTS, NEEDS = range(9, 15)
HEADER_FIELDS = 15

_I: Any = np.int64
_U: Any = np.uint64
_MULTIPLIER = _U(0x9E3779B97F4A7C15)
_ALL: Any = _I(-1)  # Not a literal, for which Numba would compile a callee again.


@kernel
def judge(header: Array, digests: Array, sketches: Array, wanted: int, add: bool, found: Array) -> tuple[int, int]:
    """Searches for each record, and with `add`, adds it if nothing is found. Stops after `wanted` of those.

    The rows of `found` get: the records for which nothing was found, those for which a similar one was, and for
    each record its partner's number or -1, and their equal bins. Returns the lengths of the first two.
    """
    first, new, similar = _I(sketches.ctypes.data), 0, 0
    for row in range(-AHEAD + 1, len(digests)):
        ahead = row + AHEAD - 1
        if ahead < len(digests):
            _start(header, _I(digests[ahead]), first + ahead * SKETCH_BYTES, ahead)
        if row < 0:
            continue
        if new == wanted:
            break
        digest, sketch = _I(digests[row]), first + row * SKETCH_BYTES
        partner, bins, related = _find_digest(header, digest, row), EQUAL, 0
        if partner < 0:
            partner, bins, related = _search(header, sketch, row, header[COUNT])
        found[2, row], found[3, row] = partner, bins
        if partner < 0:
            found[0, new] = row
            new += 1
            if add:
                copy(header[SKETCHES] + header[COUNT] * SKETCH_BYTES, sketch, SKETCH_BYTES)
                store_64(header[DIGESTS] + header[COUNT] * 8, digest)
                header[COUNT] += 1
                _enter(header, row, related)
        elif bins != EQUAL:
            found[1, similar] = row
            similar += 1
    return new, similar


@kernel
def enter_stored(header: Array, stop: int) -> None:
    """Makes the entries of records that are stored but have none, up to the number `stop`."""
    first = header[ENTERED]
    for number in range(first - AHEAD + 1, stop):
        ahead = number + AHEAD - 1
        if ahead < stop:
            _start(header, load_i64(header[DIGESTS] + ahead * 8), header[SKETCHES] + ahead * SKETCH_BYTES, ahead)
        if number >= first:
            _enter(header, number, _search(header, header[SKETCHES] + number * SKETCH_BYTES, number, number)[2])


@kernel
def remove_newest(header: Array, count: int) -> None:
    """No entry has spilled past the newest record's, so clearing those leaves the table as it was before."""
    for _ in range(count):
        number = header[COUNT] - 1
        sketch = header[SKETCHES] + number * SKETCH_BYTES
        _start(header, load_i64(header[DIGESTS] + number * 8), sketch, number)
        _search(header, sketch, number, number)
        for band in range(header[BANDS] + 1):
            key = load_i64(_keys(header, number) + 8 * band)
            if key:
                store_32(_place_of(header, band, key, _tag(header, key) | number + 1), 0)
        header[COUNT] = header[ENTERED] = number


@kernel(inline="always")
def _keys(header: Array, row: int) -> Any:
    """Where a record's keys wait: one for each band, then its digest's. 0 stands for none."""
    return header[KEYS] + (row & AHEAD - 1) * (header[BANDS] + 1) * 8


@kernel(inline="always")
def _home(header: Array, band: int, key: int) -> Any:
    line = _I((_U(key) >> _U(32)) * _U(header[LINES]) >> _U(32))
    return header[ENTRIES] + (band * header[LINES] + line) * LINE_BYTES


@kernel(inline="always")
def _next_line(header: Array, band: int, line: int) -> Any:
    size = header[LINES] * LINE_BYTES
    return line + LINE_BYTES - size * (line + LINE_BYTES == header[ENTRIES] + (band + 1) * size)


@kernel(inline="always")
def _tag(header: Array, key: int) -> Any:
    return key & ~header[NUMBER_MASK]


@kernel
def _scramble(value: int) -> Any:
    mixed = _U(value) * _MULTIPLIER
    mixed = (mixed ^ mixed >> _U(32)) * _MULTIPLIER
    return _I(mixed ^ mixed >> _U(32) | _U(1))


@kernel
def _extend(key: int, sketch: int, order: int, start: int, stop: int) -> Any:
    """Adds more of a sketch's bytes to a key."""
    value = _U(key)
    for place in range(start, stop):
        value = value * _U(257) + _U(load_u8(sketch + load_u8(order + place)))
    return _scramble(_I(value))


@kernel
def _start(header: Array, digest: int, sketch: int, row: int) -> None:
    """Works out a record's shortest keys, and asks for their lines."""
    keys, bits = _keys(header, row), 0
    for place in range(0, SKETCH_BYTES, 8):
        bits |= load_i64(sketch + place)
    for band in range(header[BANDS]):
        key = _extend(_ALL, sketch, header[ORDERS] + band * SKETCH_BYTES, _ALL + 1, header[BAND_BYTES]) if bits else 0
        store_64(keys + 8 * band, key)
        prefetch(_home(header, band, key))
    store_64(keys + 8 * header[BANDS], _scramble(digest))
    prefetch(_home(header, header[BANDS], _scramble(digest)))


@kernel
def _find_digest(header: Array, digest: int, row: int) -> Any:
    key = load_i64(_keys(header, row) + 8 * header[BANDS])
    line = _home(header, header[BANDS], key)
    while True:
        hits = equal_entries(line, ~header[NUMBER_MASK], _tag(header, key))
        while hits:
            number = (load_i32(line + 4 * lowest_bit(hits)) & header[NUMBER_MASK]) - 1
            if number >= 0 and load_i64(header[DIGESTS] + number * 8) == digest:
                return number
            hits &= hits - 1
        if not load_i32(line + LINE_BYTES - 4):
            return -1
        line = _next_line(header, header[BANDS], line)


@kernel(inline="always")
def _find_owner(header: Array, band: int, key: int, sketch: int, size: int, after: int) -> Any:
    """The owner of the band's first `size` bytes, or -1. It came `after` the owner of the next shorter key."""
    order, line = header[ORDERS] + band * SKETCH_BYTES, _home(header, band, key)
    while True:
        hits = equal_entries(line, ~header[NUMBER_MASK], _tag(header, key))
        while hits:
            number = (load_i32(line + 4 * lowest_bit(hits)) & header[NUMBER_MASK]) - 1
            if number > after:
                other, place = header[SKETCHES] + number * SKETCH_BYTES, 0
                while place < size:
                    byte = load_u8(order + place)
                    if load_u8(sketch + byte) != load_u8(other + byte):
                        break
                    place += 1
                if place == size:
                    return number
            hits &= hits - 1
        if not load_i32(line + LINE_BYTES - 4):
            return -1
        line = _next_line(header, band, line)


@kernel
def _search(header: Array, sketch: int, row: int, count: int) -> tuple[int, int, int]:
    """Compares a sketch with the owners of its keys among the first `count` records.

    Returns the most similar one that is near enough (or -1), their equal bins, and how often it met a related
    record. Leaves each band's shortest key that has no owner in place of the first.
    """
    keys, partner, most, related, last = _keys(header, row), -1, 0, 0, -1
    for band in range(header[BANDS]):
        key, size, owner = load_i64(keys + 8 * band), header[BAND_BYTES], _ALL
        while key:
            owner = _find_owner(header, band, key, sketch, size, owner)
            if not 0 <= owner < count:
                break
            bins = equal_nibbles(sketch, header[SKETCHES] + owner * SKETCH_BYTES)
            if bins > most and bins >= header[NEEDED] and bins >= load_u8(header[NEEDS] + owner):
                partner, most = owner, bins
            if bins >= header[RELATED] and owner != last:
                related, last = related + 1, owner
            longer = min(size + 1 + size // 4, SKETCH_BYTES)
            key = _extend(key, sketch, header[ORDERS] + band * SKETCH_BYTES, size, longer) if size < longer else 0
            size = longer
        store_64(keys + 8 * band, key)
    return partner, most, related


@kernel(inline="always")
def _place_of(header: Array, band: int, key: int, entry: int) -> Any:
    """The address of the first such entry from the key's line on."""
    line = _home(header, band, key)
    while not equal_entries(line, _ALL, entry):
        line = _next_line(header, band, line)
    return line + 4 * lowest_bit(equal_entries(line, _ALL, entry))


@kernel
def _enter(header: Array, row: int, related: int) -> None:
    """Makes the next record the owner of the keys that `_search` left."""
    keys, number = _keys(header, row), header[ENTERED]
    for band in range(header[BANDS] + 1):
        key = load_i64(keys + 8 * band)
        if key:
            store_32(_place_of(header, band, key, 0), _tag(header, key) | number + 1)
    # A record on a template will be compared with many others on it, and one of so many estimates is too high
    # by chance. So the more related records it met, the more bins a later one must share with it.
    store_8(header[NEEDS] + number, min(header[NEEDED] + related // 2, header[MOST_NEEDED]))
    header[ENTERED] = number + 1
