"""The loops over Arrow rows. A column of frames is three arrays: tags, payload addresses and payload sizes.

Callers size the targets. Nothing here checks bounds.
"""

from typing import Any

from numpy.typing import NDArray

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing.format import HEADER_SIZE
from torch_dedup.hashing.native import (
    call,
    copy,
    load_i32,
    load_i64,
    load_u8,
    narrow_int64s,
    put_header,
    store_8,
    store_32,
    store_64,
)
from torch_dedup.kernels import kernel

Array = NDArray[Any]


@kernel
def hash_values(
    tags: Array, addresses: Array, sizes: Array, scratch: int, xxh3: int, seed: int, digests: Array
) -> None:
    for row in range(len(tags)):
        tag, address, size = tags[row], addresses[row], sizes[row]
        if tag == fmt.TEXT or tag == fmt.BYTES:
            digests[row] = call(xxh3, (address, size, seed))
        else:
            copy(put_header(scratch, tag, size), address, size)
            digests[row] = call(xxh3, (scratch, HEADER_SIZE + size, seed + fmt.VALUE_SEED))


@kernel
def join_fields(
    tags: Array, addresses: Array, sizes: Array, names: Array, target: int, xxh3: int, seed: int, results: Array
) -> None:
    """Concatenates each row's frames. The arrays are indexed by field, then by row.

    `names` holds the bounds of the fields' name frames in memory, and is empty if they have no names.
    With `xxh3`, each row reuses `target` and its result is its digest. Without, its result is where it ends.
    """
    named = len(names) > 0
    end = target
    for row in range(tags.shape[1]):
        if xxh3:
            end = target + HEADER_SIZE * named
        for field in range(tags.shape[0]):
            tag, size = tags[field, row], sizes[field, row]
            if named:
                if tag == fmt.NULL:
                    continue
                copy(end, names[field], names[field + 1] - names[field])
                end += names[field + 1] - names[field]
            end = put_header(end, tag, size)
            copy(end, addresses[field, row], size)
            end += size
        if xxh3:
            if named:
                put_header(target, fmt.JSON, end - target - HEADER_SIZE)
            results[row] = call(xxh3, (target, end - target, seed + fmt.VALUE_SEED * named))
        else:
            results[row] = end


@kernel
def pack_int64s(tags: Array, addresses: Array, sizes: Array, target: int) -> None:
    """Repacks each row of 64-bit integers that fits a narrower type."""
    for row in range(len(tags)):
        tag, size = narrow_int64s(addresses[row], sizes[row] // 8, target)
        if tag != fmt.INT64S:
            tags[row], addresses[row], sizes[row] = tag, target, size
            target += size


@kernel
def pack_int32s(tags: Array, addresses: Array, sizes: Array, target: int) -> None:
    """Repacks each row of 32-bit integers that fits in bytes. Token IDs are let go at a glance."""
    for row in range(len(tags)):
        source, count = addresses[row], sizes[row] // 4
        index = 0
        while index < count and load_i32(source + 4 * index) >> 8 == 0:
            store_8(target + index, load_u8(source + 4 * index))
            index += 1
        if index == count:
            tags[row], addresses[row], sizes[row] = fmt.UINT8S, target, count
            target += count


@kernel
def _width(tag: int) -> int:
    return 4 if tag == fmt.INT32S else 8 if tag == fmt.INT64S or tag == fmt.FLOATS else 1


@kernel
def _as_grid(tag: int, address: int, size: int) -> tuple[int, int, int, int]:
    """A value's dimensions, packed tag, numbers' address and count. The tag is 0 if it is not numeric."""
    if tag == fmt.INT:
        value = load_i64(address)
        packed = fmt.UINT8S if value >> 8 == 0 else fmt.INT32S if value == load_i32(address) else fmt.INT64S
        return 0, packed, address, 1
    if tag == fmt.FLOAT or tag == fmt.BOOL:
        return 0, fmt.FLOATS if tag == fmt.FLOAT else fmt.BOOLS, address, 1
    if fmt.UINT8S <= tag <= fmt.BOOLS:
        return 1, tag, address, size // _width(tag)
    if tag == fmt.GRID:
        shape_size = load_i64(address + 1)
        flat = address + HEADER_SIZE + shape_size
        return shape_size // 8, load_u8(flat), flat + HEADER_SIZE, load_i64(flat + 1) // _width(load_u8(flat))
    return 0, 0, 0, 0


@kernel
def plan_stacks(tags: Array, addresses: Array, sizes: Array, offsets: Array, packed: Array, out: Array) -> None:
    """For each row of items that are numbers or equal grids, finds its packed tag and its size (in `out`)."""
    for row in range(len(packed)):
        first, stop = offsets[row], offsets[row + 1]
        if first == stop:
            continue
        dimensions, widest, _, count = _as_grid(tags[first], addresses[first], sizes[first])
        for item in range(first + 1, stop):
            its_dimensions, tag, _, its_count = _as_grid(tags[item], addresses[item], sizes[item])
            fits = its_dimensions == dimensions and its_count == count
            fits &= tag == widest or (min(tag, widest) > 0 and max(tag, widest) <= fmt.INT64S)
            if fits and dimensions > 1:
                for place in range(HEADER_SIZE, HEADER_SIZE + 8 * dimensions, 8):
                    fits &= load_i64(addresses[item] + place) == load_i64(addresses[first] + place)
            if not fits:
                widest = 0
                break
            widest = max(widest, tag)
        if widest:
            packed[row] = widest
            out[row] = (stop - first) * count * _width(widest)
            if dimensions:
                out[row] += 2 * HEADER_SIZE + 8 * (dimensions + 1)


@kernel
def write_stacks(tags: Array, addresses: Array, sizes: Array, offsets: Array, packed: Array, end: int) -> None:
    """Writes the planned rows one after another, and turns the tags of those with a shape into GRID."""
    for row in range(len(packed)):
        widest, first, stop = packed[row], offsets[row], offsets[row + 1]
        if not widest:
            continue
        width = _width(widest)
        dimensions, _, _, count = _as_grid(tags[first], addresses[first], sizes[first])
        if dimensions:
            packed[row] = fmt.GRID
            end = put_header(end, fmt.INT64S, 8 * (dimensions + 1))
            store_64(end, stop - first)
            if dimensions == 1:
                store_64(end + 8, count)
            else:
                copy(end + 8, addresses[first] + HEADER_SIZE, 8 * dimensions)
            end = put_header(end + 8 * (dimensions + 1), widest, (stop - first) * count * width)
        for item in range(first, stop):
            _, tag, source, _ = _as_grid(tags[item], addresses[item], sizes[item])
            if tag == widest:
                copy(end, source, count * width)
            else:
                for index in range(count):
                    value = load_u8(source + index) if tag == fmt.UINT8S else load_i32(source + 4 * index)
                    if width == 4:
                        store_32(end + 4 * index, value)
                    else:
                        store_64(end + 8 * index, value)
            end += count * width
