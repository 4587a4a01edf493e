"""What the readers' kernels do with bytes: find, copy, and read as numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray

from torch_dedup.kernels import kernel

Bytes = NDArray[np.uint8]

TAB, LF, CR, SPACE, QUOTE = b'\t\n\r "'
_LANES = 32

# Numba makes a float of a variable that is sometimes signed and sometimes not.
widen: Callable[[Any], Any] = np.int64


@intrinsic  # type: ignore[untyped-decorator]
def _matches(typing_context: Any, data: Any, position: Any, first: Any, second: Any, below: Any) -> Any:
    """One bit for each of 32 bytes: whether it is `first`, is `second`, or is less than `below`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), _LANES)
        start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        loaded = builder.load(builder.bitcast(builder.gep(start, [arguments[1]]), vector.as_pointer()), align=1)

        def compare(operator: str, byte: Any) -> Any:
            blank, index = ir.Constant(vector, None), ir.IntType(32)
            one = builder.insert_element(blank, builder.trunc(byte, ir.IntType(8)), index(0))
            everywhere = builder.shuffle_vector(one, blank, ir.Constant(ir.VectorType(index, _LANES), None))
            return builder.icmp_unsigned(operator, loaded, everywhere)

        hits = builder.or_(compare("==", arguments[2]), compare("==", arguments[3]))
        hits = builder.or_(hits, compare("<", arguments[4]))
        return builder.zext(builder.bitcast(hits, ir.IntType(_LANES)), ir.IntType(64))

    return types.int64(data, types.int64, types.int64, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def copy_bytes(typing_context: Any, target: Any, at: Any, source: Any, start: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def pointer(array: int) -> Any:
            data = context.make_array(signature.args[array])(context, builder, arguments[array]).data
            return builder.gep(data, [arguments[array + 1]])

        cgutils.raw_memcpy(builder, pointer(0), pointer(2), arguments[4], 1)
        return context.get_dummy_value()

    return types.void(target, types.int64, source, types.int64, types.int64), generate


@kernel(forceinline=True)
def find(data: Bytes, position: int, end: int, first: int, second: int, below: int) -> int:
    """Where the next `first`, `second` or byte less than `below` is, or else `end`."""
    while position < end and position + _LANES <= data.size:
        hits = _matches(data, position, first, second, below)
        if hits:
            return min(position + int(trailing_zeros(hits)), end)
        position += _LANES
    while position < end:
        byte = data[position]
        if byte in (first, second) or byte < below:
            return position
        position += 1
    return end


@kernel(forceinline=True)
def little_endian(data: Bytes, at: int, size: int) -> int:
    """Bytes past the end count as zeros."""
    number = 0
    for i in range(min(size, data.size - at)):
        number |= widen(data[at + i]) << 8 * i
    return number


@kernel(forceinline=True)
def varint(data: Bytes, at: int) -> tuple[int, int]:
    """A number of up to five bytes of seven bits each, and the position after it."""
    number = 0
    for i in range(min(5, data.size - at)):
        number |= widen(data[at] & 0x7F) << 7 * i
        at += 1
        if data[at - 1] < 0x80:
            break
    return number, at
