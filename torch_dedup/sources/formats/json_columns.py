"""Arrow columns from scanned JSON lines, with each value's type exactly as `json.loads` sees it.

A column takes its commonest kind of value. A line with another kind there is marked odd, never converted,
so no line's digest depends on its neighbours.
"""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.kernels import kernel
from torch_dedup.sources.formats import json_scan
from torch_dedup.sources.formats.json_scan import END, KIND, LIST, OBJECT, START, Ints, Tape
from torch_dedup.sources.formats.search import Bytes

Flags = NDArray[np.bool_]

# Objects with more names than this are maps, which do not belong in columns.
_MAX_FIELDS = 256
_MAX_ARRAYS = 2048
_MINUS, _ZERO, _T = b"-0t"


class _TooSparse(Exception):
    """Columns would be mostly nulls, and cost more than `json.loads`."""


class Columns:
    """`batch` has a row for each line, which is right unless the line is `odd`."""

    def __init__(self, tape: Tape, names: Sequence[str] | None = None, *, required: bool = False) -> None:
        """Takes only `names`, if given. With `required`, a line that lacks one of them is odd."""
        self._data, self._tokens = tape.data, tape.tokens
        self._cells_left = 2 * tape.data.size + 4096
        self._arrays_left = _MAX_ARRAYS
        self.odd: Flags = tape.roots < 0
        lines = np.arange(tape.roots.size, dtype=np.int32)
        try:
            fields = self._fields(tape.roots, lines, names)
            if required:
                for name in names or ():
                    self.odd |= fields[name] < 0 if name in fields else True
            arrays = {name: self._array(values, lines) for name, values in fields.items()}
        except _TooSparse:
            arrays = {}
        if not arrays:
            self.odd[:] = True
        self.batch: pa.RecordBatch = pa.record_batch(arrays)

    def _fields(self, objects: Ints, lines: Ints, wanted: Sequence[str] | None = None) -> dict[str, Ints]:
        """For each name in these objects, the token of its value in each, or -1."""
        room = min(_MAX_FIELDS, self._cells_left // max(1, objects.size))
        spellings, values = np.empty(room, np.int32), np.empty((room, objects.size), np.int32)
        count = _find_fields(self._data, self._tokens, objects, lines, self.odd, spellings, values)
        self._cells_left -= count * objects.size
        fields: dict[str, Ints] = {}
        for field, (_, start, end) in enumerate(self._tokens[spellings[:count]].tolist()):
            name = json.loads(self._data[start - 1 : end + 1].tobytes())
            if name in fields:  # The same name, escaped in another way.
                self.odd[lines[values[field] >= 0]] = True
            else:
                fields[name] = values[field]
        return fields if wanted is None else {name: fields[name] for name in wanted if name in fields}

    def _array(self, values: Ints, lines: Ints) -> pa.Array:
        self._arrays_left -= 1
        if self._arrays_left < 0:
            raise _TooSparse
        tokens, size = self._tokens, values.size
        counts = np.zeros(json_scan.KINDS, np.int64)
        kind, kept, span = _keep_commonest(tokens, values, lines, self.odd, counts)
        if not kept:
            return pa.nulls(size)
        valid = pa.py_buffer(np.packbits(values >= 0, bitorder="little")) if kept < size else None

        def build(type: pa.DataType, *buffers: NDArray[np.generic], children: list[pa.Array] | None = None) -> pa.Array:
            return pa.Array.from_buffers(type, size, [valid, *map(pa.py_buffer, buffers)], children=children)

        if kind == json_scan.INT:
            integers = np.empty(size, np.int64)
            _parse_integers(self._data, tokens, values, integers)
            return build(pa.int64(), integers)
        if kind == json_scan.BOOL:
            truth = self._data[tokens[np.maximum(values, 0), START]] == _T
            return build(pa.bool_(), np.packbits(truth, bitorder="little"))
        if kind == OBJECT:
            children = {name: self._array(field, lines) for name, field in self._fields(values, lines).items()}
            struct = pa.struct([(name, child.type) for name, child in children.items()])
            return build(struct, children=list(children.values()))
        offsets = np.empty(size + 1, np.int32)
        if kind == LIST:
            items = np.empty(span, np.int32)
            _find_items(tokens, values, items, offsets)
            child = self._array(items[: offsets[-1]], np.repeat(lines, np.diff(offsets)))
            return build(pa.list_(child.type), offsets, children=[child])
        text = np.empty(span, np.uint8)
        json_scan.unescape(self._data, tokens, values, text, offsets)
        array = build(pa.string(), offsets, text)
        return array.cast(pa.float64()) if kind == json_scan.FLOAT else array


@kernel(forceinline=True)
def _after(tokens: Ints, token: int) -> int:
    return int(tokens[token, END]) if tokens[token, KIND] in (OBJECT, LIST) else token + 1


@kernel(forceinline=True)
def _spelled_alike(data: Bytes, tokens: Ints, first: int, second: int) -> bool:
    a, b = tokens[first, START], tokens[second, START]
    size = tokens[first, END] - a
    if size != tokens[second, END] - b:
        return False
    i = 0
    while i < size and data[a + i] == data[b + i]:
        i += 1
    return bool(i == size)


@kernel
def _find_fields(
    data: Bytes, tokens: Ints, objects: Ints, lines: Ints, odd: Flags, spellings: Ints, values: Ints
) -> int:
    count = 0
    for row in range(objects.size):
        if objects[row] < 0:
            continue
        name, field = objects[row] + 1, 0
        while name < tokens[objects[row], END]:
            # Names mostly come in the same order, so the search starts after the last one found.
            for _ in range(count):
                field = field if field < count else 0
                if _spelled_alike(data, tokens, name, spellings[field]):
                    break
                field += 1
            else:
                if count == spellings.size:
                    odd[lines[row]] = True
                    break
                field, spellings[count] = count, name
                count += 1
                for other in range(objects.size):
                    values[field, other] = -1
            values[field, row] = name + 1  # As in json.loads, the last of two equal names wins.
            name, field = _after(tokens, name + 1), field + 1
    return count


@kernel
def _keep_commonest(
    tokens: Ints, values: Ints, lines: Ints, odd: Flags, counts: NDArray[np.int64]
) -> tuple[int, int, int]:
    """Sets other values to -1. Gives the kind, how many have it, and their size in bytes or tokens."""
    for token in values:
        if token >= 0:
            counts[tokens[token, KIND]] += 1
    kind = json_scan.BOOL
    for other in range(json_scan.BOOL, json_scan.WIDE):
        kind = other if counts[other] > counts[kind] else kind
    span = 0
    for row in range(values.size):
        token = values[row]
        if token >= 0 and tokens[token, KIND] == kind:
            span += tokens[token, END] - (token if kind in (OBJECT, LIST) else tokens[token, START])
        elif token >= 0:
            odd[lines[row]] |= tokens[token, KIND] != json_scan.NULL
            values[row] = -1
    return kind, counts[kind], span


@kernel
def _find_items(tokens: Ints, lists: Ints, items: Ints, offsets: Ints) -> None:
    offsets[0] = count = 0
    for row in range(lists.size):
        item = lists[row] + 1
        while lists[row] >= 0 and item < tokens[lists[row], END]:
            items[count] = item
            item, count = _after(tokens, item), count + 1
        offsets[row + 1] = count


@kernel
def _parse_integers(data: Bytes, tokens: Ints, values: Ints, integers: NDArray[np.int64]) -> None:
    for row in range(values.size):
        number = 0
        if values[row] >= 0:
            start = tokens[values[row], START]
            negative = data[start] == _MINUS
            for at in range(start + negative, tokens[values[row], END]):
                number = number * 10 + (data[at] - _ZERO)
            number = -number if negative else number
        integers[row] = number
