"""SIMD steps that Numba would not find by itself. LLVM splits each vector to suit the processor."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from torch_dedup.hashing.native import I8, I32, I64, emit_load, emit_store, instruction

LANES = 64
LINE_ENTRIES = 16


def _spread(builder: Any, value: Any, lanes: int, lane: Any = I32) -> Any:
    """A vector with the low bits of `value` in every lane."""
    first = builder.insert_element(ir.VectorType(lane, lanes)(None), builder.trunc(value, lane), I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def _equal_lanes(builder: Any, first: Any, second: Any) -> Any:
    """An int64 with one bit for each lane in which two vectors are equal."""
    equal = builder.icmp_unsigned("==", first, second)
    return builder.zext(builder.bitcast(equal, ir.IntType(first.type.count)), I64)


@instruction
def least_products(builder: Any, hashes: Any, count: Any, factors: Any, target: Any) -> None:
    """For each of LANES uint32 factors, writes the least `factor * low half + high half` of `count` uint64 hashes."""
    factors = emit_load(builder, factors, ir.VectorType(I32, LANES))
    least = cgutils.alloca_once_value(builder, _spread(builder, I64(-1), LANES))
    with cgutils.for_range(builder, count) as loop:
        value = builder.load(builder.gep(builder.inttoptr(hashes, I64.as_pointer()), [loop.index]))
        low, high = (_spread(builder, half, LANES) for half in (value, builder.lshr(value, I64(32))))
        new, old = builder.add(builder.mul(factors, low), high), builder.load(least)
        builder.store(builder.select(builder.icmp_unsigned("<", new, old), new, old), least)
    emit_store(builder, target, builder.load(least))


@instruction
def equal_bytes(builder: Any, address: Any, wanted: Any) -> Any:
    """One bit for each of the 16 bytes at `address` that equals the low byte of `wanted`."""
    return _equal_lanes(builder, emit_load(builder, address, ir.VectorType(I8, 16)), _spread(builder, wanted, 16, I8))


@instruction
def equal_entries(builder: Any, line: Any, mask: Any, wanted: Any) -> Any:
    """One bit for each of a cache line's uint32 entries that equals `wanted` under `mask`."""
    entries = emit_load(builder, line, ir.VectorType(I32, LINE_ENTRIES))
    masked = builder.and_(entries, _spread(builder, mask, LINE_ENTRIES))
    return _equal_lanes(builder, masked, _spread(builder, wanted, LINE_ENTRIES))


@instruction
def equal_nibbles(builder: Any, first: Any, second: Any) -> Any:
    """How many of the 128 nibbles are equal in the 64 bytes at each of two addresses."""
    kind = ir.VectorType(I8, 64)
    different = builder.xor(emit_load(builder, first, kind), emit_load(builder, second, kind))
    halves = (builder.and_(different, kind([mask] * 64)) for mask in (15, -16))
    return builder.add(*(builder.ctpop(_equal_lanes(builder, half, kind(None))) for half in halves))


@instruction
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)
