"""Snappy decompression, over twice as fast on text as that in pyarrow's wheels.

Text compresses to short literals and short copies in no pattern that a processor can predict. So the usual
element is decoded without a branch on its kind, and moves 32 bytes whatever its length.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torch_dedup.kernels import kernel
from torch_dedup.sources.formats.search import Bytes, copy_bytes, little_endian, varint, widen

_LITERAL, _NEAR_COPY, _COPY, _FAR_COPY = range(4)
_MOVE = 32
_MARGIN = 2 * _MOVE + 8


def _describe(tag: int) -> int:
    """For the fast loop: the length, then the high bits of the distance, then a mask for its other bits."""
    kind, size = tag & 3, tag >> 2
    if kind == _NEAR_COPY:
        return (size & 7) + 4 | (tag >> 5 << 8) << 16 | 0xFF << 32
    if kind == _COPY:
        return size + 1 | 0xFFFF << 32
    # A literal is given a distance that passes the check, and the rest one that fails it.
    return size + 1 | (64 << 16 if kind == _LITERAL and size < 60 else 0)


_TAGS = np.array(list(map(_describe, range(256))), np.int64)


@intrinsic  # type: ignore[untyped-decorator]
def _choose(typing_context: Any, condition: Any, first: Any, second: Any) -> Any:
    """`first if condition else second`, which the compiler may not turn into a branch."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chosen = builder.select(*arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _move(typing_context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(each, ir.VectorType(ir.IntType(8), _MOVE).as_pointer()) for each in arguments)
        builder.store(builder.load(start, align=1), to, align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _load(typing_context: Any, address: Any) -> Any:
    """Four bytes, as a little-endian number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded = builder.load(builder.inttoptr(arguments[0], ir.IntType(32).as_pointer()), align=1)
        return builder.zext(loaded, ir.IntType(64))

    return types.int64(types.int64), generate


@kernel
def decompress(data: Bytes, out: Bytes) -> bool:
    """Fills `out` exactly, or else returns False: the data is damaged."""
    stated, at = varint(data, 0)
    written = 0
    source, target = widen(data.ctypes.data), widen(out.ctypes.data)
    while at < data.size:
        if written >= 64:
            reading, writing = source + at, target + written
            last_read, last_write = source + data.size - _MARGIN, target + out.size - _MARGIN
            while reading < last_read and writing < last_write:
                word = _load(reading)
                tag = word & 0xFF
                entry, is_literal = _TAGS[tag], tag & 3 == _LITERAL
                length, distance = entry & 0xFF, entry >> 16 & 0xFFFF | word >> 8 & entry >> 32
                if distance < length or writing - distance < target:
                    break
                start = _choose(is_literal, reading + 1, writing - distance)
                _move(writing, start)
                if length > _MOVE:
                    _move(writing + _MOVE, start + _MOVE)
                writing += length
                reading = _choose(is_literal, reading + 2 + (tag >> 2), reading + 1 + (tag & 3))
            at, written = reading - source, writing - target
        kind, size = widen(data[at] & 3), widen(data[at] >> 2)
        extra = max(0, size - 59) if kind == _LITERAL else 4 if kind == _FAR_COPY else kind
        number = little_endian(data, at + 1, extra)
        at += 1 + extra
        if kind == _LITERAL:
            length = (number if extra else size) + 1
            if at + length > data.size or written + length > out.size:
                return False
            copy_bytes(out, written, data, at, length)
            at += length
        else:
            length, distance = ((size & 7) + 4, size >> 3 << 8 | number) if kind == _NEAR_COPY else (size + 1, number)
            if not 0 < distance <= written or written + length > out.size:
                return False
            done = 0
            while done < length:  # A copy may overlap itself: each step doubles what can be repeated.
                step = min(distance + done, length - done)
                copy_bytes(out, written + done, out, written - distance, step)
                done += step
        written += length
    return bool(at == data.size and written == out.size == stated)
