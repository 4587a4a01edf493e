"""Reads and builds Arrow arrays through their buffers: `pa.array` and `to_numpy` would import pandas."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from torch_dedup.arrays import int64_array
from torch_dedup.errors import DigestError
from torch_dedup.hashing.frames import Ints, running_total, steps
from torch_dedup.hashing.keys import Field, missing_field

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def slots(array: Any, dtype: DTypeLike, buffer: int = 1, extra: int = 0) -> NDArray[Any]:
    """A view of one of an array's buffers, an item a row. Null rows hold anything."""
    if not len(array):
        return np.zeros(extra, dtype)
    start = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[buffer], dtype, len(array) + extra, start)


def bits(array: Any, buffer: int) -> NDArray[np.bool_]:
    if not len(array):
        return np.zeros(0, bool)
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=first)
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def valid_rows(array: Any) -> NDArray[np.bool_]:
    return bits(array, 0) if array.null_count else np.ones(len(array), bool)


def validity(array: Any) -> Any:
    """The validity buffer for an array of the same rows that starts at offset 0."""
    return pa.py_buffer(np.packbits(bits(array, 0), bitorder="little")) if array.null_count else None


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def numbers(array: Any) -> NDArray[Any]:
    kind = array.type
    if pa.types.is_boolean(kind):
        return bits(array, 1)
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return slots(array, f"{letter}{kind.byte_width}")


def checked_offsets(array: Any, large: bool, limit: int) -> Ints:
    """Kernels trust offsets, and Arrow's readers do not check them."""
    offsets = slots(array, np.int64 if large else np.int32, extra=1).astype(np.int64)
    if offsets[0] < 0 or offsets[-1] > limit or (offsets[1:] < offsets[:-1]).any():
        raise damaged(array)
    return offsets


def damaged(array: Any) -> DigestError:
    return DigestError(f"An Arrow array of type {array.type} points outside its data. Write its file again.")


def list_items(array: Any) -> tuple[Any, Ints]:
    """The items of any kind of list or map, and the offsets of its rows among them."""
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        size = kind.list_size
        return array.values.slice(array.offset * size, len(array) * size), steps(0, size, len(array))
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        sizes = slots(array, np.int32 if pa.types.is_list_view(kind) else np.int64, buffer=2)
        return array.flatten(), running_total(sizes * valid_rows(array))
    items = array.values
    offsets = checked_offsets(array, pa.types.is_large_list(kind), len(items))
    return items.slice(offsets[0], offsets[-1] - offsets[0]), offsets - offsets[0]


def coded_rows(array: Any) -> tuple[Any, Ints]:
    """The values of a dictionary or run-end array, and which of them each row holds. Null rows hold 0."""
    if pa.types.is_dictionary(array.type):
        rows = np.where(valid_rows(array), numbers(array.indices), 0).astype(np.int64)
        if ((rows < 0) | (rows >= max(len(array.dictionary), 1))).any():
            raise damaged(array)
        return array.dictionary, rows
    ends = numbers(array.run_ends)
    return array.values, np.searchsorted(ends, np.arange(array.offset, array.offset + len(array)), "right")


def used_values(values: Any, rows: Ints) -> tuple[Any, Ints]:
    """Drops values that `rows` do not use, so that a small slice does not pay for a large dictionary."""
    if not len(rows):
        return values.slice(0, 0), rows
    low, high = int(rows.min()), int(rows.max())
    if high - low > 2 * len(rows):
        try:
            return values.take(int64_array(rows)), np.arange(len(rows))
        except pa.ArrowNotImplementedError:
            pass
    return values.slice(low, high - low + 1), rows - low


def unwrap(array: Any) -> Any:
    """An extension array as a plain one. A tensor becomes nested lists."""
    kind, storage = array.type, array.storage
    if kind.extension_name == "arrow.fixed_shape_tensor" and kind.shape:
        items, offsets = list_items(storage)
        shape = kind.shape
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            order = np.arange(math.prod(shape)).reshape(shape).transpose(kind.permutation)
            items, shape = items.take(int64_array((offsets[:-1, None] + order.ravel()).ravel())), order.shape
        return _nest(items, np.tile(np.array(shape, np.int64), (len(array), 1)), validity(storage))
    if kind.extension_name == "arrow.variable_shape_tensor" and "permutation" not in str(kind):
        data, shape_rows = storage.flatten()
        shapes = numbers(list_items(shape_rows)[0]).reshape(len(array), shape_rows.type.list_size)
        return _nest(data.flatten(), shapes * valid_rows(storage)[:, None], validity(storage))
    return storage


def _nest(items: Any, shapes: NDArray[Any], valid: Any) -> Any:
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        buffers = [None if axis else valid, pa.py_buffer(running_total(lengths))]
        items = pa.Array.from_buffers(pa.large_list(items.type), len(lengths), buffers, children=[items])
    return items


def pick_column(rows: Any, field: Field) -> Any:
    """One field of each row: a column by name or position, or a list's item by position."""
    if isinstance(rows, pa.ExtensionArray):
        rows = unwrap(rows)
    if isinstance(rows, pa.RecordBatch):
        return rows.column(_position(rows.schema.names, field))
    if rows.null_count:
        raise DigestError(f"key= asks for {field!r}, but a row is null. Drop the null rows first.")
    if pa.types.is_struct(rows.type):
        return rows.field(_position([child.name for child in rows.type], field))
    if isinstance(rows.type, LISTS) and isinstance(field, int):
        items, offsets = list_items(rows)
        places = (offsets[:-1] if field >= 0 else offsets[1:]) + field
        if ((places >= offsets[:-1]) & (places < offsets[1:])).all():
            return items.take(int64_array(places))
    raise DigestError(
        f"key= asks for {field!r}, but a row of type {rows.type} has no such field. Pass a function of the "
        "row, or None for all of it."
    )


def _position(names: list[str], field: Field) -> int:
    if isinstance(field, int) and -len(names) <= field < len(names):
        return field % len(names)
    if isinstance(field, int) or field not in names:
        raise missing_field(field, names)
    if names.count(field) > 1:
        raise DigestError(f"key= asks for {field!r}, but several columns have that name. Pass a position.")
    return names.index(field)
