"""The table's compiled loops.

A group is two cache lines: 16 control bytes (14 tags and a count), then 14 digests, packed from the
first slot. A digest lies in its home group or a later one, and every group between the two is full.
Removal restores that by moving digests back, so there are no tombstones. The last group of a piece
stays empty, which ends every probe.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from torch_dedup.hashing.native import I8, I64, emit_call, instruction, load_i64, load_u8, prefetch, store_8, store_64
from torch_dedup.hashing.vectors import equal_bytes, lowest_bit
from torch_dedup.kernels import kernel

SLOTS = 14
COUNT_AT = 15
DIGESTS_AT = 16
GROUP_BYTES = 128

# A digest's low bits give its tag and home group, and the next ones its piece. The top 16 play no
# part, so sorted digests spread as well as shuffled ones.
HOME_BITS = 24
PIECE_BITS = 24

# The fields of a table's header.
SIZE, CAPACITY, DIRECTORY, SHIFT, HOMES, LAST_GROUP, SALT, VALUES_AT = range(8)

# Why a walk stopped.
DONE, FULL, CROWDED = range(3)

_AHEAD = 96
_RING = 256
# Random digests pass under four full groups an insert, and the odds of passing n fall as exp(-n / 15).
_USUAL_STEPS = 8
_CROWDED_STEPS = 512
# Winning the GIL back from a busy thread takes milliseconds, so shorter walks keep it.
_LONG_WALK = 1 << 12


class Op(IntEnum):
    INSERT = 0
    INSERT_UNTIL = 1
    CONTAINS = 2
    REMOVE = 3
    ADD = 4
    SUBTRACT = 5
    GET = 6
    SETDEFAULT = 7


@instruction
def _ring(builder: Any) -> Any:
    """The address of `_RING` int64s on the stack."""
    return builder.ptrtoint(cgutils.alloca_once(builder, I64, size=_RING), I64)


@instruction
def _placement(builder: Any, digest: Any, salt: Any) -> Any:
    """The bits that place a digest: the digest itself, unless the table has a salt."""
    result = cgutils.alloca_once_value(builder, digest)
    with builder.if_then(builder.icmp_unsigned("!=", salt, I64(0)), likely=False):
        bits = builder.add(digest, salt)
        for _ in range(2):
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, I64(32))), I64(0x2545F4914F6CDD1D))
        builder.store(builder.xor(bits, builder.lshr(bits, I64(32))), result)
    return builder.load(result)


@instruction
def _home_offset(builder: Any, bits: Any, homes: Any) -> Any:
    scaled = builder.mul(builder.and_(bits, I64((1 << HOME_BITS) - 1)), homes)
    return builder.mul(builder.lshr(scaled, I64(HOME_BITS)), I64(GROUP_BYTES))


@instruction
def _entry(builder: Any, bits: Any, shift: Any) -> Any:
    """The index in the directory."""
    return builder.lshr(builder.and_(bits, I64((1 << (HOME_BITS + PIECE_BITS)) - 1)), shift)


@instruction
def _release_gil(builder: Any) -> Any:
    return builder.ptrtoint(emit_call(builder, "PyEval_SaveThread", I8.as_pointer()), I64)


@instruction
def _acquire_gil(builder: Any, thread: Any) -> None:
    emit_call(builder, "PyEval_RestoreThread", ir.VoidType(), builder.inttoptr(thread, I8.as_pointer()))


@kernel(cache=False, inline="always")
def _prefetch_group(group: int) -> None:
    prefetch(group)
    prefetch(group + 64)


@kernel(cache=False, no_cpython_wrapper=True)
def _erase(group: int, slot: int, piece: int, homes: int, salt: int, values_at: int) -> None:
    source = group
    while True:
        # Fill the hole from a later group if a digest passed this one, or else from this group's end.
        count = load_u8(source + COUNT_AT)
        found = -1
        while count == SLOTS and found < 0:
            source += GROUP_BYTES
            count = load_u8(source + COUNT_AT)
            found = count - 1
            while found >= 0:
                bits = _placement(load_i64(source + DIGESTS_AT + 8 * found), salt)
                if piece + _home_offset(bits, homes) <= group:
                    break
                found -= 1
        if found < 0:
            source = group
            found = load_u8(group + COUNT_AT) - 1
            store_8(group + COUNT_AT, found)
        hole, filler = group + DIGESTS_AT + 8 * slot, source + DIGESTS_AT + 8 * found
        store_8(group + slot, load_u8(source + found))
        store_64(hole, load_i64(filler))
        store_64(hole + values_at, load_i64(filler + values_at))
        if source == group:
            return
        group, slot = source, found


@kernel
def split(header: NDArray[np.int64], piece: int, sibling: int, first: int, end: int) -> None:
    """Give the directory entries from `first` to `end`, and their digests, to the empty `sibling`."""
    directory, shift, homes = header[DIRECTORY], header[SHIFT], header[HOMES]
    salt, values_at = header[SALT], header[VALUES_AT]
    source = piece
    # In place: a digest that stays can only move back, into groups that are already done.
    while header[SIZE] and source <= piece + header[LAST_GROUP]:
        cell = source + DIGESTS_AT
        last = cell + 8 * load_u8(source + COUNT_AT)
        store_8(source + COUNT_AT, 0)
        _prefetch_group(source + 8 * GROUP_BYTES)
        while cell < last:
            digest = load_i64(cell)
            bits = _placement(digest, salt)
            group = piece + (sibling - piece) * (_entry(bits, shift) >= first) + _home_offset(bits, homes)
            while load_u8(group + COUNT_AT) == SLOTS:
                group += GROUP_BYTES
            slot = load_u8(group + COUNT_AT)
            store_8(group + COUNT_AT, slot + 1)
            store_8(group + slot, bits)
            store_64(group + DIGESTS_AT + 8 * slot, digest)
            if values_at:
                store_64(group + DIGESTS_AT + 8 * slot + values_at, load_i64(cell + values_at))
            cell += 8
        source += GROUP_BYTES
    while first < end:
        store_64(directory + 8 * first, sibling)
        first += 1


@kernel
def select(header: NDArray[np.int64], digests: Any, first: int, end: int, out: NDArray[np.uint64]) -> int:
    """Copy the digests of the directory entries from `first` to `end` into `out`, and count them."""
    shift, salt, count = header[SHIFT], header[SALT], np.uint64(0)
    for digest in digests:
        out[count] = digest
        count += np.uint64(
            np.uint64(_entry(_placement(np.int64(digest), salt), shift) - first) < np.uint64(end - first)
        )
    return np.int64(count)  # type: ignore[return-value]


Walk = Callable[[NDArray[np.int64], NDArray[np.uint64], NDArray[Any], int, int], tuple[int, int, int]]


@cache
def walker(op: Op) -> Walk:
    """The loop for one operation, compiled without the branches of the others.

    `walk(header, digests, out, position, listed)` starts at `position` and returns why it stopped, and
    the new `position` and `listed`. `INSERT_UNTIL` has listed that many indices in `out`, and stops when
    `out` is full. For the others `out` has a place for each digest, which holds the input if there is one.
    """
    inserts = op in (Op.INSERT, Op.INSERT_UNTIL, Op.ADD, Op.SETDEFAULT)
    lists = op is Op.INSERT_UNTIL
    ahead = _AHEAD // 2 if lists else _AHEAD  # What it fetches past its last digest is wasted.
    marks_new, marks_found = op is Op.INSERT, op is Op.CONTAINS
    removes, adds, subtracts = op is Op.REMOVE, op is Op.ADD, op is Op.SUBTRACT
    has_values = op in (Op.ADD, Op.SUBTRACT, Op.GET, Op.SETDEFAULT)

    def walk(header: Any, digests: Any, out: Any, position: int, listed: int) -> tuple[int, int, int]:
        size, capacity, directory, shift = header[SIZE], header[CAPACITY], header[DIRECTORY], header[SHIFT]
        homes, last_group, salt, values_at = (
            header[HOMES],
            header[LAST_GROUP],
            header[SALT],
            header[VALUES_AT],
        )
        end = digests.size
        thread = _release_gil() if min(end - position, out.size if lists else end) >= _LONG_WALK else 0
        ring = _ring()  # The home groups of the digests ahead.
        status, fetched = DONE, position
        excess = 0  # Probe steps beyond the usual, carried from insert to insert, so that many long probes add up.
        while position < end:
            if fetched < end:
                bits = _placement(digests[np.uint64(fetched)], salt)
                group = load_i64(directory + 8 * _entry(bits, shift)) + _home_offset(bits, homes)
                store_64(ring + 8 * (fetched & (_RING - 1)), group)
                _prefetch_group(group)
                if has_values:
                    _prefetch_group(group + values_at)
                fetched += 1
                if fetched < position + ahead:
                    continue
                # A home that was asked for a while ago has arrived. If it is full, the probe will go on.
                group = load_i64(ring + 8 * ((position + ahead // 3) & (_RING - 1)))
                if load_u8(group + COUNT_AT) == SLOTS:
                    _prefetch_group(group + GROUP_BYTES)
                    _prefetch_group(group + 2 * GROUP_BYTES)
                    _prefetch_group(group + 3 * GROUP_BYTES)

            here = np.uint64(position)
            digest = np.int64(digests[here])
            bits = _placement(digest, salt)
            group = home = load_i64(ring + 8 * (position & (_RING - 1)))
            steps = excess
            while True:
                count = load_u8(group + COUNT_AT)
                candidates = equal_bytes(group, bits) & ((1 << count) - 1)
                while candidates and load_i64(group + DIGESTS_AT + 8 * lowest_bit(candidates)) != digest:
                    candidates &= candidates - 1
                if candidates or count < SLOTS:
                    break
                group += GROUP_BYTES
                steps += 1
                if steps > _CROWDED_STEPS or group - home + _home_offset(bits, homes) == last_group:
                    break

            if candidates:
                slot = lowest_bit(candidates)
                value = group + DIGESTS_AT + 8 * slot + values_at
                if marks_found:
                    out[here] = True
                if has_values:
                    out[here] = load_i64(value)
                if adds:
                    store_64(value, load_i64(value) + 1)
                if subtracts:
                    store_64(value, load_i64(value) - 1)
                if removes or (subtracts and load_i64(value) == 0):
                    _erase(group, slot, home - _home_offset(bits, homes), homes, salt, values_at)
                    size -= 1
            elif count == SLOTS:
                status = CROWDED
                break
            elif inserts:
                if size >= capacity:
                    status = FULL
                    break
                store_8(group + COUNT_AT, count + 1)
                store_8(group + count, bits)
                store_64(group + DIGESTS_AT + 8 * count, digest)
                size += 1
                excess = steps - _USUAL_STEPS if steps > _USUAL_STEPS else 0
                if marks_new:
                    out[here] = True
                if has_values:
                    store_64(group + DIGESTS_AT + 8 * count + values_at, 1 if adds else out[here])
                if lists:
                    out[np.uint64(listed)] = position
                    listed += 1
                    if listed == out.size:
                        break
            position += 1
        header[SIZE] = size
        if thread:
            _acquire_gil(thread)
        return status, position, listed

    # Its own name gives each loop its own symbol and cache file.
    walk.__qualname__ = f"walk_{op.name.lower()}"
    dispatcher: Any = kernel(nogil=False)(walk)
    digests = types.Array(types.uint64, 1, "C", readonly=True)
    out = types.boolean if marks_new or marks_found else types.int64
    # The entry point skips Numba's choice among signatures. The table checks the arguments itself.
    entry: Walk = dispatcher.compile((types.int64[::1], digests, out[::1], types.int64, types.int64))
    return entry
