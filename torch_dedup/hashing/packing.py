"""Packs sequences and rectangular nests of numbers, the same way whatever held them."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing.format import HEADER, HEADER_SIZE, Encoded, join_frames

_DTYPES: dict[int, np.dtype[Any]] = {
    fmt.UINT8S: np.dtype("u1"),
    fmt.INT32S: np.dtype("<i4"),
    fmt.INT64S: np.dtype("<i8"),
    fmt.FLOATS: np.dtype("<f8"),
    fmt.BOOLS: np.dtype("?"),
}
_NAN = np.array(fmt.NAN_BITS).view(np.float64)


def canonical_floats(array: NDArray[Any]) -> NDArray[np.float64]:
    """A copy in doubles that has one zero and one NaN."""
    with np.errstate(invalid="ignore"):  # A signalling NaN warns.
        doubles: NDArray[np.float64] = np.add(array, 0.0, dtype=np.float64, order="C")
    nans = np.isnan(array)
    if nans.any():
        doubles[nans] = _NAN
    return doubles


def pack_array(array: NDArray[Any]) -> Encoded | None:
    """The encoding of an array that is not empty, or None if its items cannot be packed."""
    parts = pack_in_parts(array)
    return parts and (parts[0], parts[1] + parts[2].data)


def pack_in_parts(array: NDArray[Any]) -> tuple[int, bytes, NDArray[Any]] | None:
    """The tag, and the payload as its first bytes and its numbers, which may be the array itself."""
    kind = array.dtype.kind
    if kind in "iu":
        tag = _integer_tag(array)
        if tag is None:
            return None
    elif kind == "f" and array.itemsize <= 8:
        tag, array = fmt.FLOATS, canonical_floats(array)
    elif kind == "b":
        tag, array = fmt.BOOLS, array.view(np.uint8) != 0
    else:
        return None
    array = np.ascontiguousarray(array, _DTYPES[tag])
    return (tag, b"", array) if array.ndim == 1 else (fmt.GRID, _grid_head(array.shape, tag, array), array)


def pack_ints(items: Sequence[int]) -> Encoded | None:
    """The encoding of Python integers, or None if one needs more than 64 bits."""
    try:
        return fmt.UINT8S, bytes(items)
    except ValueError:
        pass
    for tag, code in ((fmt.INT32S, "i"), (fmt.INT64S, "q")):
        try:
            return tag, struct.Struct(f"<{len(items)}{code}").pack(*items)
        except struct.error:
            pass
    return None


def join_items(items: list[Encoded]) -> Encoded:
    """The encoding of a sequence, from those of its items."""
    tags = {tag for tag, _ in items}
    if tags == {fmt.INT}:
        packed = pack_array(np.frombuffer(b"".join([payload for _, payload in items]), "<i8"))
    elif tags == {fmt.FLOAT} or tags == {fmt.BOOL}:
        packed = fmt.FLOATS if fmt.FLOAT in tags else fmt.BOOLS, b"".join([payload for _, payload in items])
    elif tags == {fmt.GRID} or (tags and tags <= _DTYPES.keys()):
        packed = _stack(items)
    else:
        packed = None
    return packed or (fmt.SEQUENCE, join_frames(items))


def _integer_tag(array: NDArray[Any]) -> int | None:
    if array.dtype == np.uint8:
        return fmt.UINT8S
    # One pass tells it all unless a value is negative.
    low = high = int(np.bitwise_or.reduce(array, axis=None))
    if low < 0:
        low, high = int(array.min()), int(array.max())
    if low >= 0 and high < 256:
        return fmt.UINT8S
    if low >= -(2**31) and high < 2**31:
        return fmt.INT32S
    return fmt.INT64S if high < 2**63 else None


def _grid_head(shape: Sequence[int], tag: int, numbers: NDArray[Any]) -> bytes:
    return struct.pack(f"<BQ{len(shape)}qBQ", fmt.INT64S, 8 * len(shape), *shape, tag, numbers.nbytes)


def _stack(items: list[Encoded]) -> Encoded | None:
    shapes, tags, parts = zip(*map(_unpack, items), strict=True)
    widest = max(tags)
    if len(set(shapes)) > 1 or (widest > fmt.INT64S and min(tags) != widest):
        return None
    numbers = np.concatenate(parts, dtype=_DTYPES[widest])
    return fmt.GRID, _grid_head((len(items), *shapes[0]), widest, numbers) + numbers.data


def _unpack(item: Encoded) -> tuple[tuple[int, ...], int, NDArray[Any]]:
    tag, payload = item
    if tag != fmt.GRID:
        flat = np.frombuffer(payload, _DTYPES[tag])
        return flat.shape, tag, flat
    shape_size = HEADER.unpack_from(payload)[1]
    shape = struct.unpack_from(f"<{shape_size // 8}q", payload, HEADER_SIZE)
    tag = payload[HEADER_SIZE + shape_size]
    return shape, tag, np.frombuffer(payload, _DTYPES[tag], offset=2 * HEADER_SIZE + shape_size)
