"""What kernels need to work on memory that others own: loads, stores and calls, by integer address.

Functions' addresses change from run to run, so they reach a kernel as arguments and it stays cacheable.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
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

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def instruction(emit: Callable[..., Any]) -> Any:
    """Lets kernels call `emit(builder, *arguments)`, which writes LLVM IR. Arguments and any result are int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *arguments) or I64(0)

    @wraps(emit)  # Numba reads the number of arguments from the signature.
    def typed(typing_context: Any, *arguments: Any) -> Any:
        return types.int64(*[types.int64] * len(arguments)), generate

    return intrinsic(typed)


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def emit_call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


load_u8 = instruction(lambda builder, address: builder.zext(emit_load(builder, address, I8), I64))
load_i32 = instruction(lambda builder, address: builder.sext(emit_load(builder, address, I32), I64))
load_i64 = instruction(lambda builder, address: emit_load(builder, address, I64))
store_8 = instruction(lambda builder, address, value: emit_store(builder, address, builder.trunc(value, I8)))
store_32 = instruction(lambda builder, address, value: emit_store(builder, address, builder.trunc(value, I32)))
store_64 = instruction(emit_store)


@instruction
def word(builder: Any, table: Any, index: Any) -> Any:
    """An entry of a table of int64s."""
    return builder.load(builder.gep(builder.inttoptr(table, I64.as_pointer()), [index]))


@instruction
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source)]
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@instruction
def prefetch(builder: Any, address: Any) -> None:
    """Asks for a cache line: for reading, into every level of the data cache."""
    line = builder.inttoptr(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


@instruction
def put_header(builder: Any, address: Any, tag: Any, size: Any) -> Any:
    """Returns where the payload goes."""
    emit_store(builder, address, builder.trunc(tag, I8))
    emit_store(builder, builder.add(address, I64(1)), size)
    return builder.add(address, I64(HEADER_SIZE))


def _caller(returned: Any) -> Any:
    def call(typing_context: Any, function: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = cgutils.unpack_tuple(builder, args[1])
            kind = ir.FunctionType(returned, [I64] * len(values))
            result = builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)
            if isinstance(returned, ir.DoubleType):
                return builder.bitcast(result, I64)
            return I64(0) if isinstance(returned, ir.VoidType) else builder.sext(result, I64)

        return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate

    return intrinsic(call)


# Each takes a C function's address and a tuple of word-sized arguments. A double comes back as its bits.
call, call_int = _caller(I64), _caller(I32)
call_double, call_void = _caller(ir.DoubleType()), _caller(ir.VoidType())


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
