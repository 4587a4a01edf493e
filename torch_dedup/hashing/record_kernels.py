"""Hashes lists of plain Python records in compiled loops, through CPython's C API.

The loops hold the GIL, borrow their references and accept only exact built-in types. A record that holds
anything else is left to `values.encode`. Only ASCII strings are asked for their cached UTF-8, which is the
string itself: to any other, CPython would attach a copy for good.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing import native
from torch_dedup.hashing.format import HEADER_SIZE
from torch_dedup.hashing.keys import Field
from torch_dedup.hashing.native import (
    address_of,
    call,
    call_double,
    call_int,
    call_void,
    copy,
    function_address,
    load_i32,
    load_i64,
    load_u8,
    narrow_int64s,
    prefetch,
    put_header,
    store_8,
    store_64,
    word,
)
from torch_dedup.kernels import kernel

Array = NDArray[Any]

_FUNCTIONS = (
    "PyList_GetItem",
    "PyList_Size",
    "PyTuple_GetItem",
    "PyTuple_Size",
    "PyDict_GetItem",
    "PyDict_Next",
    "PyUnicode_AsUTF8AndSize",
    "PyUnicode_AsUTF8String",
    "PyBytes_AsString",
    "PyBytes_Size",
    "PyLong_AsLongLongAndOverflow",
    "PyFloat_AsDouble",
    "Py_DecRef",
    "PyErr_Clear",
)
# Places in the table of addresses that the kernels are given.
_LIST_ITEM, _LIST_SIZE, _TUPLE_ITEM, _TUPLE_SIZE, _DICT_ITEM, _DICT_NEXT, _UTF8, _UTF8_COPY = range(8)
_BYTES_DATA, _BYTES_SIZE, _AS_INT, _AS_FLOAT, _RELEASE, _CLEAR_ERROR, _IS_ASCII, _XXH3 = range(8, 16)
_STR, _BYTES, _INT, _FLOAT, _LIST, _TUPLE, _DICT, _NONE, _TRUE, _FALSE = range(16, 26)
_TYPE_OFFSET = object.__basicsize__ - 8

# Work memory: cells for the C API's results, a stack, the record's encoding, and as much again to spare.
_CELLS = 64
_STACK = 1 << 16
_ROOM = 1 << 20
_MAX_ENTRIES = 256  # Entries are sorted by insertion.
_MAX_DEPTH = 32
_BLOCK = 32
# Not literals, for which Numba would compile a callee again.
_ALONE: Any = np.int64(-1)
_ONE: Any = np.int64(1)

# A value of each kind that the kernels encode by themselves.
_TEXTS = ["", "plain", "é日本😀", "x" * 300, b"", b"\0\xff"]
_NUMBERS = [0, -1, 2**40, 1.5, -0.0, float("nan"), True, False, None, [1, 255], (256, -3), [2**40], [0.5, 2.0]]
_VALUES = [*_TEXTS, *_NUMBERS, [], ["a", None, 1], {"b": 1, "é": {"c": (b"d", "e")}, "a": None}]


def _addresses() -> list[int]:
    """Empty in a Python that lacks one of the functions, or whose objects keep their type elsewhere."""
    objects = (str, bytes, int, float, list, tuple, dict, None, True, False)
    with suppress(AttributeError):
        c_function = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)
        is_ascii = c_function(("PyCFunction_GetFunction", ctypes.pythonapi))("".isascii)
        functions = [function_address(getattr(ctypes.pythonapi, name)) for name in _FUNCTIONS]
        if all(ctypes.c_void_p.from_address(id(each) + _TYPE_OFFSET).value == id(type(each)) for each in _VALUES):
            return [*functions, is_ascii, native.XXH3, *map(id, objects)]
    return []


_API = np.array(_addresses(), np.int64)


def agrees(plain: Callable[[Any, tuple[Field, ...] | None], int], text: bool) -> bool:
    """Whether one of the two kernels gives the digests of `plain` in this Python."""
    values: list[Any] = _TEXTS if text else _VALUES
    trials: list[tuple[list[Any], tuple[Field, ...] | None]] = [
        (values, None),
        ([{"id": 1, "value": value} for value in values], ("value",) if text else ("value", "id")),
        ([kind((1, value)) for value in values for kind in (list, tuple)], (-1,)),
    ]
    return len(_API) > 0 and all(
        hash_rows(rows, fields, text)[0].tolist() == [plain(row, fields) for row in rows] for rows, fields in trials
    )


def hash_rows(
    rows: list[Any], fields: tuple[Field, ...] | None, text: bool, seed: int = 0
) -> tuple[NDArray[np.uint64], list[int]]:
    """The digests, and the rows that have none yet. With `text`, only text and bytes values are hashed."""
    picks = [(id(field), field if type(field) is int and abs(field) < 2**62 else 2**62) for field in fields or ()]
    digests, done = np.empty(len(rows), np.int64), np.zeros(len(rows), np.uint8)
    memory = native.scratch(_CELLS if text else _CELLS + _STACK + 2 * _ROOM)
    (_hash_texts if text else _hash_records)(
        address_of(_API),
        id(rows),
        np.array(picks, np.int64).reshape(-1, 2),
        address_of(memory),
        seed,
        digests,
        done,
    )
    return digests.view(np.uint64), np.flatnonzero(done == 0).tolist()


@kernel(nogil=False)
def _pick(api: int, record: int, field: int, index: int) -> int:
    """The record's field, or 0."""
    kind, value = load_i64(record + _TYPE_OFFSET), 0
    if kind == word(api, _DICT):
        value = call(word(api, _DICT_ITEM), (record, field))
    elif kind == word(api, _LIST) or kind == word(api, _TUPLE):
        shift = _TUPLE_ITEM * (kind == word(api, _TUPLE))
        size = call(word(api, _LIST_SIZE + shift), (record,))
        if -size <= index < size:
            value = call(word(api, _LIST_ITEM + shift), (record, index + size * (index < 0)))
    return value


@kernel(nogil=False)
def _string(api: int, value: int, cell: int) -> tuple[int, int, int]:
    """A text's or bytes' address (else 0), its size, and any reference that the caller must release."""
    kind, owned = load_i64(value + _TYPE_OFFSET), 0
    if kind == word(api, _STR):
        answer = call(word(api, _IS_ASCII), (value, 0))
        call_void(word(api, _RELEASE), (answer,))
        if answer == word(api, _TRUE):
            address = call(word(api, _UTF8), (value, cell))
            return address, load_i64(cell), 0
        value = owned = call(word(api, _UTF8_COPY), (value,))
        if not value:  # A lone surrogate.
            call_void(word(api, _CLEAR_ERROR), (0,))
            return 0, 0, 0
    elif kind != word(api, _BYTES):
        return 0, 0, 0
    return call(word(api, _BYTES_DATA), (value,)), call(word(api, _BYTES_SIZE), (value,)), owned


@kernel(nogil=False)
def _hash_texts(api: int, rows: int, picks: Array, memory: int, seed: int, digests: Array, done: Array) -> None:
    # A block at a time and a step at a time, so that the records' cache misses overlap.
    for first in range(0, len(digests), _BLOCK):
        stop = min(first + _BLOCK, len(digests))
        for row in range(first, stop):
            digests[row] = call(word(api, _LIST_ITEM), (rows, row))
            prefetch(digests[row])
        for row in range(first, stop):
            if len(picks):
                digests[row] = _pick(api, digests[row], picks[0, 0], picks[0, 1])
            for line in range(0, 192, 64):
                prefetch(digests[row] + line)
        for row in range(first, stop):
            if digests[row]:
                address, size, owned = _string(api, digests[row], memory)
                if size > 192 and row + 1 < stop:
                    for line in range(192, min(size, 4096), 64):
                        prefetch(digests[row + 1] + line)
                if address:
                    digests[row], done[row] = call(word(api, _XXH3), (address, size, seed)), 1
                if owned:
                    call_void(word(api, _RELEASE), (owned,))


@kernel(nogil=False)
def _hash_records(api: int, rows: int, picks: Array, memory: int, seed: int, digests: Array, done: Array) -> None:
    start = memory + _CELLS + _STACK
    for row in range(len(digests)):
        record, end = call(word(api, _LIST_ITEM), (rows, row)), start
        for field in range(max(len(picks), 1)):
            value = _pick(api, record, picks[field, 0], picks[field, 1]) if len(picks) else record
            end = _put_value(api, value, memory, end) if value and end else 0
        if end:
            if len(picks) > 1:
                digests[row] = call(word(api, _XXH3), (start, end - start, seed))
            elif fmt.TEXT <= load_u8(start) <= fmt.BYTES:
                digests[row] = call(word(api, _XXH3), (start + HEADER_SIZE, end - start - HEADER_SIZE, seed))
            else:
                digests[row] = call(word(api, _XXH3), (start, end - start, seed + fmt.VALUE_SEED))
            done[row] = 1


@kernel(nogil=False)
def _put_numbers(api: int, items: int, shift: int, count: int, cell: int, target: int) -> int:
    """Writes a list's items (or one object, if `shift` is negative) as 64-bit numbers, and returns their tag.

    Returns 0 unless they are all integers or all floats.
    """
    get, as_int, int_type = word(api, _LIST_ITEM + max(shift, 0)), word(api, _AS_INT), word(api, _INT)
    kind = load_i64((items if shift < 0 else call(get, (items, 0))) + _TYPE_OFFSET)
    if kind != int_type and kind != word(api, _FLOAT):
        return 0
    for index in range(count):
        item = items if shift < 0 else call(get, (items, index))
        if load_i64(item + _TYPE_OFFSET) != kind:
            return 0
        if kind == int_type:
            number = call(as_int, (item, cell))
            if load_i32(cell):
                return 0
        else:
            number = call_double(word(api, _AS_FLOAT), (item,))
            magnitude = number & 0x7FFF_FFFF_FFFF_FFFF
            number = fmt.NAN_BITS if magnitude > 0x7FF0_0000_0000_0000 else number * (magnitude != 0)
        store_64(target + 8 * index, number)
    return fmt.INT if kind == int_type else fmt.FLOAT


@kernel(nogil=False)
def _put_value(api: int, value: int, memory: int, end: int) -> int:
    """Writes a value's frame at `end`, and returns the new end, or 0 if Python must do it."""
    # The stack holds objects to write, and negated, the starts of containers to close.
    bottom = memory + _CELLS
    top, spare, depth = bottom + 8, bottom + _STACK + _ROOM, 0
    store_64(bottom, value)
    while top > bottom:
        top -= 8
        value = load_i64(top)
        if value < 0:
            depth -= 1
            store_64(1 - value, end + value - HEADER_SIZE)
            if load_u8(-value) == fmt.JSON:
                _sort_entries(HEADER_SIZE - value, end, top, spare)
            elif _may_stack(HEADER_SIZE - value, end):
                return 0
            continue
        kind, room = load_i64(value + _TYPE_OFFSET), spare - end - HEADER_SIZE
        if room < 8 or depth > _MAX_DEPTH:
            return 0
        body = end + HEADER_SIZE
        address, size, owned = _string(api, value, memory)
        if address:
            tag = fmt.TEXT if kind == word(api, _STR) else fmt.BYTES
            copy(body, address, min(size, room))
            if owned:
                call_void(word(api, _RELEASE), (owned,))
            if size > room:
                return 0
        elif kind == word(api, _DICT):
            tag, depth = fmt.JSON, depth + 1
            top = _push_entries(api, value, memory, top, end)
        elif kind == word(api, _LIST) or kind == word(api, _TUPLE):
            shift = _TUPLE_ITEM * (kind == word(api, _TUPLE))
            count = call(word(api, _LIST_SIZE + shift), (value,))
            if 8 * count > room:
                return 0
            tag, size = _put_numbers(api, value, shift, count, memory, spare) if count else 0, 8 * count
            if tag:
                tag, size = narrow_int64s(spare, count, body) if tag == fmt.INT else (fmt.FLOATS, size)
                if size == 8 * count:
                    copy(body, spare, size)
            elif top + size + 8 > bottom + _STACK:
                return 0
            else:
                tag, size, depth = fmt.SEQUENCE, 0, depth + 1
                store_64(top, -end)
                for index in range(count):
                    store_64(top + 8 * (count - index), call(word(api, _LIST_ITEM + shift), (value, index)))
                top += 8 * count + 8
        elif value == word(api, _NONE):
            tag = fmt.NULL
        elif value == word(api, _TRUE) or value == word(api, _FALSE):
            tag, size = fmt.BOOL, 1
            store_8(body, value == word(api, _TRUE))
        else:
            tag, size = _put_numbers(api, value, _ALONE, _ONE, memory, body), 8
            if not tag:
                return 0
        if not top:
            return 0
        end = put_header(end, tag, size) + size
    return end


@kernel(nogil=False)
def _push_entries(api: int, mapping: int, memory: int, top: int, start: int) -> int:
    """Returns the new top of the stack, or 0 if the entries do not fit."""
    limit = top + 16 * _MAX_ENTRIES
    if limit + 32 > memory + _CELLS + _STACK:
        return 0
    store_64(top, -start)
    top += 8
    store_64(memory, 0)
    while call_int(word(api, _DICT_NEXT), (mapping, memory, top + 8, top)):
        top += 16 * (load_i64(top) != word(api, _NONE))
        if top > limit:
            return 0
    return top


@kernel(nogil=False)
def _sort_entries(start: int, end: int, order: int, spare: int) -> None:
    """Sorts a mapping's entries. `order` has room for the bounds of each: they were on the stack there."""
    at, last = start, order
    while at < end:
        stop = at + HEADER_SIZE + load_i64(at + 1)
        stop += HEADER_SIZE + load_i64(stop + 1)
        slot = last
        while slot > order:
            other, index = load_i64(slot - 16), 0
            while index < stop - at - 1 and load_u8(at + index) == load_u8(other + index):
                index += 1
            if load_u8(other + index) <= load_u8(at + index):
                break
            copy(slot, slot - 16, 16)
            slot -= 16
        store_64(slot, at)
        store_64(slot + 8, stop - at)
        at, last = stop, last + 16
    at = spare
    for slot in range(order, last, 16):
        copy(at, load_i64(slot), load_i64(slot + 8))
        at += load_i64(slot + 8)
    copy(start, spare, end - start)


@kernel(nogil=False)
def _may_stack(start: int, end: int) -> bool:
    """Whether these items could form a packed sequence or a grid, which `packing` decides."""
    at = start
    while at < end and load_u8(at) >= fmt.BOOL and load_u8(at) != fmt.SEQUENCE:
        at += HEADER_SIZE + load_i64(at + 1)
    return start < at == end
