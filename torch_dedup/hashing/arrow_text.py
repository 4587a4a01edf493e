"""The bulk path of `normalized_text`.

Arrow's Unicode tables are not Python's, so its string functions would disagree with the path for records.
Here a kernel handles ASCII, and Python handles all other text of a column in one call. That is exact, because
no ASCII character combines with what precedes it.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from torch_dedup.hashing import arrow_layout as layout
from torch_dedup.hashing.arrow_values import BINARY_TYPES, TEXT_TYPES, encode_array
from torch_dedup.hashing.format import MAX_DEPTH, too_deep
from torch_dedup.hashing.frames import Ints
from torch_dedup.hashing.native import address_of, copy, load_i64, load_u8, scratch, store_8, store_64
from torch_dedup.hashing.normalize import NormalizedText, not_text
from torch_dedup.kernels import kernel

_WIDE_SPACES = [space for space in map(chr, range(0x80, 0x3001)) if space.isspace()]
_ONES = 0x0101_0101_0101_0101
_HIGH_BITS = 0x80 * _ONES - 2**64
_SPACE = 32


def normalize_rows(rows: Any, key: NormalizedText) -> Any:
    if isinstance(rows, pa.Table | pa.ChunkedArray):
        chunks = rows.to_batches() if isinstance(rows, pa.Table) else rows.chunks
        return pa.chunked_array([normalize_rows(chunk, key) for chunk in chunks] or [pa.nulls(0)])
    if key.fields is None:
        array = rows.to_struct_array() if isinstance(rows, pa.RecordBatch) else rows
    elif len(key.fields) == 1:
        array = layout.pick_column(rows, key.fields[0])
    else:
        columns = [layout.pick_column(rows, field) for field in key.fields]
        array = pa.StructArray.from_arrays(columns, [str(place) for place in range(len(columns))])
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if (kind in BINARY_TYPES or pa.types.is_fixed_size_binary(kind)) and array.null_count < len(array):
        raise not_text()
    return _normalize(array, key, 0)


def _normalize(array: Any, key: NormalizedText, depth: int) -> Any:
    kind = array.type
    if depth > MAX_DEPTH:
        raise too_deep()
    if not _holds_text(kind):
        return array
    if isinstance(array, pa.ExtensionArray):
        return _normalize(layout.unwrap(array), key, depth)
    if kind in TEXT_TYPES:
        return _normalize_text(array, key)
    if pa.types.is_union(kind):
        children = [_normalize(array.field(index), key, depth) for index in range(kind.num_fields)]
        buffers = [None, pa.py_buffer(layout.slots(array, np.int8))]
        buffers += [pa.py_buffer(layout.slots(array, np.int32, 2))] if kind.mode == "dense" else []
        kind = pa.union(_fields(kind, children), kind.mode, kind.type_codes)
        return pa.Array.from_buffers(kind, len(array), buffers, children=children)
    valid = layout.validity(array)
    if pa.types.is_struct(kind):
        children = [_normalize(array.field(index), key, depth + 1) for index in range(kind.num_fields)]
        return pa.Array.from_buffers(pa.struct(_fields(kind, children)), len(array), [valid], children=children)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        values, rows = layout.used_values(*layout.coded_rows(array))
        indices = pa.Array.from_buffers(pa.int64(), len(rows), [valid, pa.py_buffer(rows)])
        return pa.DictionaryArray.from_arrays(indices, _normalize(values, key, depth))
    items, offsets = layout.list_items(array)
    if not pa.types.is_map(kind):
        return layout.list_array(_normalize(items, key, depth + 1), offsets, valid)
    children = [items.field(0), _normalize(items.field(1), key, depth + 1)]
    kind = pa.map_(kind.key_type, children[1].type)
    entries = pa.StructArray.from_arrays(children, fields=[kind.key_field, kind.item_field])
    return pa.Array.from_buffers(
        kind, len(array), [valid, pa.py_buffer(offsets.astype(np.int32))], children=[entries]
    )


def _fields(kind: Any, children: list[Any]) -> list[Any]:
    return [pa.field(field.name, child.type) for field, child in zip(kind, children, strict=True)]


def _holds_text(kind: Any) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _holds_text(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _holds_text(kind.value_type)
    return kind in TEXT_TYPES or any(_holds_text(kind.field(index).type) for index in range(kind.num_fields))


def _normalize_text(array: Any, key: NormalizedText) -> Any:
    texts = encode_array(array)
    size = int(texts.sizes.sum())
    runs = scratch(2 * size)  # At worst, a separator for each byte.
    runs_size = _copy_runs(texts.addresses, texts.sizes, address_of(runs))
    folded = key.fold(str(runs[:runs_size].data, "utf-8", "surrogateescape"))
    if key.whitespace:
        for space in _WIDE_SPACES:
            folded = folded.replace(space, " ")
    new_runs = np.frombuffer(folded.encode("utf-8", "surrogateescape"), np.uint8)
    data, offsets = scratch(size + len(new_runs)), np.zeros(len(array) + 1, np.int64)
    _splice(
        texts.addresses, texts.sizes, address_of(new_runs), key.case, key.whitespace, address_of(data), offsets
    )
    buffers = [layout.validity(array), pa.py_buffer(offsets), pa.py_buffer(data[: offsets[-1]])]
    return pa.Array.from_buffers(pa.large_string(), len(array), buffers)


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
def _splice(
    addresses: Ints, sizes: Ints, runs: int, case: bool, whitespace: bool, target: int, offsets: Ints
) -> None:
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
