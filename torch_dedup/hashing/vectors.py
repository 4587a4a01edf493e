"""SIMD steps that Numba would not find by itself. LLVM splits each vector to suit the processor."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 64
LINE_ENTRIES = 16

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    kind = ir.VectorType(_I32, lanes)
    first = builder.insert_element(kind(None), builder.trunc(value, _I32), _I32(0))
    return builder.shuffle_vector(first, first, kind(None))


def _pointer(builder: Any, address: Any, lanes: int) -> Any:
    return builder.inttoptr(address, ir.VectorType(_I32, lanes).as_pointer())


def _least_products(typing_context: Any, hashes: Any, count: Any, factors: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        hashes, count, factors, target = args
        factors = builder.load(_pointer(builder, factors, LANES), align=4)
        least = cgutils.alloca_once_value(builder, _spread(builder, _I64(-1), LANES))
        with cgutils.for_range(builder, count) as loop:
            value = builder.load(builder.gep(builder.inttoptr(hashes, _I64.as_pointer()), [loop.index]))
            low, high = (_spread(builder, half, LANES) for half in (value, builder.lshr(value, _I64(32))))
            new, old = builder.add(builder.mul(factors, low), high), builder.load(least)
            builder.store(builder.select(builder.icmp_unsigned("<", new, old), new, old), least)
        builder.store(builder.load(least), _pointer(builder, target, LANES), align=4)

    return types.void(*[types.int64] * 4), generate


def _equal_entries(typing_context: Any, line: Any, mask: Any, wanted: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entries = builder.load(_pointer(builder, args[0], LINE_ENTRIES), align=4)
        mask, wanted = (_spread(builder, value, LINE_ENTRIES) for value in args[1:])
        equal = builder.icmp_unsigned("==", builder.and_(entries, mask), wanted)
        return builder.zext(builder.bitcast(equal, ir.IntType(LINE_ENTRIES)), _I64)

    return types.int64(*[types.int64] * 3), generate


def _equal_nibbles(typing_context: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), 64)
        different = builder.xor(*(builder.load(builder.inttoptr(at, kind.as_pointer()), align=1) for at in args))
        halves = (builder.and_(different, kind([mask] * 64)) for mask in (15, -16))
        equal = (builder.bitcast(builder.icmp_unsigned("==", half, kind(None)), _I64) for half in halves)
        return builder.add(*map(builder.ctpop, equal))

    return types.int64(types.int64, types.int64), generate


def _lowest_bit(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), generate


# Arguments are addresses, but for counts and masks.
# For each of LANES uint32 factors, writes the least `factor * low half + high half` of `count` uint64 hashes.
least_products: Any = intrinsic(_least_products)
# One bit for each of a cache line's uint32 entries that equals `wanted` under `mask`.
equal_entries: Any = intrinsic(_equal_entries)
# How many of the 128 nibbles of two runs of 64 bytes are equal.
equal_nibbles: Any = intrinsic(_equal_nibbles)
lowest_bit: Any = intrinsic(_lowest_bit)
