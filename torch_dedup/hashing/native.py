"""What kernels need to work on memory that others own: loads, stores and calls, by integer address.

Functions' addresses change from run to run, so they reach a kernel as arguments and it stays cacheable.
"""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from torch_dedup.hashing.format import HEADER_SIZE, INT32S, INT64S, UINT8S
from torch_dedup.kernels import kernel

_WORD = ir.IntType(64)


def _loader(bits: int, signed: bool) -> Any:
    def load(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = builder.load(builder.inttoptr(args[0], ir.IntType(bits).as_pointer()), align=1)
            return (builder.sext if signed else builder.zext)(value, _WORD)

        return types.int64(types.int64), generate

    return intrinsic(load)


def _storer(bits: int) -> Any:
    def store(typing_context: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            kind = ir.IntType(bits)
            builder.store(builder.trunc(args[1], kind), builder.inttoptr(args[0], kind.as_pointer()), align=1)

        return types.void(types.int64, types.int64), generate

    return intrinsic(store)


def _caller(returned: Any) -> Any:
    def call(typing_context: Any, function: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = cgutils.unpack_tuple(builder, args[1])
            kind = ir.FunctionType(returned, [_WORD] * len(values))
            result = builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)
            if isinstance(returned, ir.DoubleType):
                return builder.bitcast(result, _WORD)
            return _WORD(0) if isinstance(returned, ir.VoidType) else builder.sext(result, _WORD)

        return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate

    return intrinsic(call)


def _copy(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        i32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into every level of the data cache.
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), i32(0), i32(3), i32(1)])

    return types.void(types.int64), generate


def _word(typing_context: Any, table: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], _WORD.as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), generate


def _put_header(typing_context: Any, address: Any, tag: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(builder.trunc(args[1], ir.IntType(8)), builder.inttoptr(args[0], cgutils.voidptr_t))
        builder.store(args[2], builder.inttoptr(builder.add(args[0], _WORD(1)), _WORD.as_pointer()), align=1)
        return builder.add(args[0], _WORD(HEADER_SIZE))

    return types.int64(types.int64, types.int64, types.int64), generate


load_u8, load_i32, load_i64 = _loader(8, False), _loader(32, True), _loader(64, True)
store_8, store_32, store_64 = _storer(8), _storer(32), _storer(64)
# Each takes a C function's address and a tuple of word-sized arguments. A double comes back as its bits.
call, call_int = _caller(_WORD), _caller(ir.IntType(32))
call_double, call_void = _caller(ir.DoubleType()), _caller(ir.VoidType())
copy: Any = intrinsic(_copy)
prefetch: Any = intrinsic(_prefetch)
word: Any = intrinsic(_word)
# Returns where the payload goes.
put_header: Any = intrinsic(_put_header)


@kernel
def narrow_int64s(source: int, count: int, target: int) -> tuple[int, int]:
    """The tag and size of these integers when packed. Writes them to `target`, unless they need 64 bits."""
    bits = shifted_bits = 0
    for index in range(count):
        value = load_i64(source + 8 * index)
        bits |= value
        shifted_bits |= value + 2**31
        store_32(target + 4 * index, value)
    if bits >> 8 == 0:
        for index in range(count):
            store_8(target + index, load_i64(source + 8 * index))
        return UINT8S, count
    return (INT32S, 4 * count) if shifted_bits >> 32 == 0 else (INT64S, 8 * count)


def address_of(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def scratch(size: int) -> NDArray[np.uint8]:
    """Uninitialized memory that starts on a cache line."""
    memory = np.empty(size + 64, np.uint8)
    return memory[-address_of(memory) % 64 :]


def _xxh3(address: int | None, size: int, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(memoryview((ctypes.c_char * size).from_address(address or 1)), seed)


# For wheels of xxhash that export no C functions.
xxh3_through_python = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint64)(_xxh3)


def _find_xxh3() -> int:
    """The C function is not part of xxhash's interface, so it is used only if it gives the same hashes."""
    sample = bytes(range(256)) * 5
    for name in ("XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed"):
        with suppress(AttributeError, OSError):
            function = type(xxh3_through_python)((name, ctypes.CDLL(xxhash._xxhash.__file__)))  # type: ignore[attr-defined]
            if all(
                function(sample, size, size) == xxhash.xxh3_64_intdigest(sample[:size], size) for size in (0, 9, 1280)
            ):
                return function_address(function)
    return function_address(xxh3_through_python)


# uint64 XXH3(address, size, seed)
XXH3 = _find_xxh3()
