"""Encodes an Arrow array of any type as `values.encode` would encode its rows, with no Python per row."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.arrays import int64_array
from torch_dedup.hashing import arrow_layout as layout
from torch_dedup.hashing import format as fmt
from torch_dedup.hashing.format import MAX_DEPTH, no_encoding, too_deep
from torch_dedup.hashing.frames import (
    Frames,
    Ints,
    join_fields,
    join_items,
    pack_grids,
    running_total,
    steps,
)
from torch_dedup.hashing.native import address_of
from torch_dedup.hashing.normalize import NormalizedText
from torch_dedup.hashing.packing import canonical_floats
from torch_dedup.hashing.scalars import NANOS_PER
from torch_dedup.hashing.text_kernels import normalize_texts

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
_INLINE_VIEW_SIZE = 12


def encode_array(array: Any, depth: int = 0, form: NormalizedText | None = None) -> Frames:
    """`depth` is the number of containers around the array's rows. `form` normalizes all text but a map's keys."""
    if array.null_count == len(array):
        return Frames.nulls(len(array))
    if isinstance(array, pa.ExtensionArray):
        return _extension(array, depth, form)
    frames = _encode_slots(array, depth, form)
    if array.null_count:
        frames.blank(~layout.valid_rows(array))
    return frames


def _encode_slots(array: Any, depth: int, form: NormalizedText | None) -> Frames:
    kind = array.type
    if kind in TEXT_TYPES:
        texts = _strings(array, fmt.TEXT)
        return texts if form is None else normalize_texts(texts, form)
    if kind in BINARY_TYPES:
        return _strings(array, fmt.BYTES)
    if layout.is_number(kind):
        return _numbers(layout.numbers(array))
    if pa.types.is_decimal(kind):
        return _decimals(array)
    if pa.types.is_fixed_size_binary(kind):
        return _fixed_width(array, fmt.BYTES)
    if kind == pa.month_day_nano_interval():
        return _fixed_width(array, fmt.INTERVAL)
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return _times(array)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _gather(*layout.coded_rows(array), depth, form)
    if pa.types.is_union(kind):
        return _union(array, depth, form)
    if depth >= MAX_DEPTH:
        raise too_deep()
    if pa.types.is_struct(kind):
        if not kind.num_fields:
            return Frames.between(fmt.JSON, steps(0, 0, len(array)), None)
        fields = [encode_array(array.field(index), depth + 1, form) for index in range(kind.num_fields)]
        return join_fields(fmt.JSON, fields, [field.name for field in kind])
    if pa.types.is_map(kind):
        return _map(array, depth + 1, form)
    if isinstance(kind, layout.LISTS):
        items, offsets = layout.list_items(array)
        return _regular_numbers(items, offsets) or join_items(encode_array(items, depth + 1, form), offsets)
    raise no_encoding(f"The Arrow type {kind}")


def _extension(array: Any, depth: int, form: NormalizedText | None) -> Frames:
    frames = encode_array(layout.unwrap(array), depth, form)
    present = frames.tags != fmt.NULL
    if array.type.extension_name == "arrow.uuid":
        frames.tags[present] = fmt.UUID
    elif array.type.extension_name == "arrow.bool8":
        frames.put(present, _numbers(layout.numbers(array.storage)[present] != 0))
    return frames


def _strings(array: Any, tag: int) -> Frames:
    if array.type in (pa.string_view(), pa.binary_view()):
        return _views(array, tag)
    data = array.buffers()[2] or pa.py_buffer(b"")
    bounds = layout.checked_offsets(array, array.type in (pa.large_string(), pa.large_binary()), data.size)
    bounds += data.address
    return Frames.between(tag, bounds, array)


def _views(array: Any, tag: int) -> Frames:
    views = layout.slots(array, "4i4")
    sizes = views[:, 0].astype(np.int64) * layout.valid_rows(array)
    addresses = steps(address_of(views) + 4, 16, len(array))[:-1]
    outside = np.flatnonzero(sizes > _INLINE_VIEW_SIZE)
    data = np.array([(buffer.address, buffer.size) for buffer in array.buffers()[2:]], np.int64).reshape(-1, 2)
    homes, starts = views[outside, 2], views[outside, 3]
    if sizes.min() < 0 or ((homes < 0) | (homes >= len(data)) | (starts < 0)).any():
        raise layout.damaged(array)
    if (starts + sizes[outside] > data[homes, 1]).any():
        raise layout.damaged(array)
    addresses[outside] = data[homes, 0] + starts
    return Frames(np.full(len(array), tag, np.uint8), addresses, sizes, [array])


def _fixed_width(array: Any, tag: int) -> Frames:
    width = array.type.byte_width
    start = array.buffers()[1].address + array.offset * width if width else 0
    return Frames.between(tag, steps(start, width, len(array)), array)


def _numbers(numbers: NDArray[Any]) -> Frames:
    if numbers.dtype.kind == "b":
        return Frames.of_rows(fmt.BOOL, numbers)
    if numbers.dtype.kind == "f":
        return Frames.of_rows(fmt.FLOAT, canonical_floats(numbers))
    frames = Frames.of_rows(fmt.INT, numbers.astype(np.int64, copy=False))
    if numbers.dtype == np.uint64 and (wide := numbers >= 2**63).any():
        padded = np.zeros((wide.sum(), 9), np.uint8)  # The ninth byte holds the sign.
        padded[:, :8] = numbers[wide].view(np.uint8).reshape(-1, 8)
        frames.put(wide, Frames.of_rows(fmt.WIDE_INT, padded))
    return frames


def _times(array: Any) -> Frames:
    kind = array.type
    ticks = layout.numbers(array).astype(np.int64)
    if pa.types.is_date(kind):
        return Frames.of_rows(fmt.DATE, ticks if pa.types.is_date32(kind) else ticks // 86_400_000)
    if pa.types.is_timestamp(kind):
        tag = fmt.INSTANT if kind.tz else fmt.DATETIME
    else:
        tag = fmt.TIME if pa.types.is_time(kind) else fmt.DURATION
    per_second = 10**9 // NANOS_PER[kind.unit]
    seconds = ticks // per_second
    return Frames.of_rows(tag, np.stack([seconds, (ticks - seconds * per_second) * NANOS_PER[kind.unit]], 1))


def _decimals(array: Any) -> Frames:
    width = array.type.byte_width
    # 32-bit limbs, lowest first, in 64-bit cells that leave room for carries.
    limbs = layout.slots(array, f"({width // 4},)u4").T.astype(np.uint64, order="C")
    negative = limbs[-1] >= 2**31
    carry = negative.astype(np.uint64)
    flip = carry * np.uint64(2**32 - 1)
    for limb in limbs:
        carry, limb[:] = np.divmod((limb ^ flip) + carry, np.uint64(2**32))
    nonzero = limbs.any(axis=0)
    exponents = np.where(nonzero, -array.type.scale, 0).astype(np.int64)
    rows = np.flatnonzero(nonzero)
    while len(rows):  # Each round takes one trailing zero from the rows that have one.
        tenths, rest = limbs[:, rows], np.zeros(len(rows), np.uint64)
        for limb in tenths[::-1]:
            limb[:], rest = np.divmod(rest << np.uint64(32) | limb, np.uint64(10))
        rows = rows[rest == 0]
        limbs[:, rows] = tenths[:, rest == 0]
        exponents[rows] += 1
    magnitudes = limbs.T.astype(np.uint32, order="C").view(np.uint8)
    heads = exponents.view(np.uint8).reshape(-1, 8), negative.view(np.uint8)[:, None]
    frames = Frames.of_rows(fmt.DECIMAL, np.hstack([*heads, magnitudes]))
    frames.sizes -= np.where(nonzero, (magnitudes[:, ::-1] != 0).argmax(axis=1), width)
    return frames


def _gather(values: Any, rows: Ints, depth: int, form: NormalizedText | None) -> Frames:
    values, rows = layout.used_values(values, rows)
    return encode_array(values, depth, form).take(rows)


def _union(array: Any, depth: int, form: NormalizedText | None) -> Frames:
    codes = layout.slots(array, np.int8)
    frames = Frames.nulls(len(array))
    for index, code in enumerate(array.type.type_codes):
        rows = np.flatnonzero(codes == code)
        places = layout.slots(array, np.int32, 2)[rows].astype(np.int64) if array.type.mode == "dense" else rows
        frames.put(rows, _gather(array.field(index), places, depth, form))
    return frames


def _map(array: Any, depth: int, form: NormalizedText | None) -> Frames:
    import pyarrow.compute as pc

    items, offsets = layout.list_items(array)
    names, values = encode_array(items.field(0), depth), encode_array(items.field(1), depth, form)
    kept = values.tags != fmt.NULL
    offsets = running_total(kept)[offsets]
    entries = join_fields(fmt.JSON, [names.take(kept), values.take(kept)])
    buffers = [None, pa.py_buffer(running_total(entries.sizes)), pa.py_buffer(entries.owners[0])]
    unsorted = pa.Array.from_buffers(pa.large_binary(), len(entries), buffers)
    rows = int64_array(np.repeat(np.arange(len(array)), np.diff(offsets)))
    table = pa.RecordBatch.from_arrays([rows, unsorted], ["row", "entry"])
    ordered = unsorted.take(pc.sort_indices(table, [("row", "ascending"), ("entry", "ascending")]))
    bounds = layout.slots(ordered, np.int64, extra=1)[offsets]
    return Frames.between(fmt.JSON, bounds + (ordered.buffers()[2].address if len(ordered) else 0), ordered)


def _regular_numbers(items: Any, offsets: Ints) -> Frames | None:
    """The short way for token IDs and tensors: lists of numbers with no nulls and one inner shape."""
    inner_shape = []
    while isinstance(items.type, layout.LISTS) and len(items) and not items.null_count:
        items, inner_offsets = layout.list_items(items)
        size = int(inner_offsets[1])
        if not size or (np.diff(inner_offsets) != size).any():
            return None
        inner_shape.append(size)
        offsets = offsets * size
    if not layout.is_number(items.type) or items.null_count:
        return None
    return pack_grids(layout.numbers(items), offsets, inner_shape)
