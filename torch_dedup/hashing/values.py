"""Encodes any Python value. This is the reference that the compiled paths are tested against."""

import dataclasses
import struct
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing import scalars
from torch_dedup.hashing.format import MAX_DEPTH, Encoded, frame, no_encoding, too_deep
from torch_dedup.hashing.images import encode_image
from torch_dedup.hashing.packing import join_items, pack_array, pack_ints

_Encoder = Callable[[Any, int], Encoded]
_header = fmt.HEADER.pack


def encode(value: Any, depth: int = 0) -> Encoded:
    """`depth` is the number of containers around `value`."""
    kind: type = type(value)
    if kind is str:
        return _text(value)
    if kind is int:
        return scalars.encode_int(value)
    return _encoder_for(kind)(value, depth)


def _text(value: str) -> Encoded:
    try:
        return fmt.TEXT, str.encode(value)
    except UnicodeEncodeError:
        return fmt.TEXT, str.encode(value, "utf-8", "surrogatepass")


def _inside(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise too_deep()
    return depth + 1


def _entries(entries: Iterable[tuple[Any, Any]], depth: int) -> Encoded:
    depth = _inside(depth)
    parts = []
    for name, value in entries:
        tag, payload = encode(value, depth)
        if tag != fmt.NULL:
            head = name_frame(name) if type(name) is str else frame(encode(name, depth))
            parts.append(head + _header(tag, len(payload)) + payload)
    parts.sort()
    return fmt.JSON, b"".join(parts)


@lru_cache(maxsize=256)
def name_frame(name: str) -> bytes:
    return frame(_text(name))


def _mapping(value: Mapping[Any, Any], depth: int) -> Encoded:
    return _entries(value.items(), depth)


def fields_of(record: Any) -> dict[str, Any]:
    """A dataclass's fields, without the deep copy that `asdict` makes."""
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}


def _sequence(value: Iterable[Any], depth: int) -> Encoded:
    depth = _inside(depth)
    items = value if type(value) is list else list(value)
    packed = None
    if items and type(items[0]) is int and set(map(type, items)) == {int}:
        packed = pack_ints(items)
    elif len(items) > 16 and type(items[0]) is float and set(map(type, items)) == {float}:
        packed = pack_array(np.array(items))
    return packed or join_items([encode(item, depth) for item in items])


def _set(value: Iterable[Any], depth: int) -> Encoded:
    depth = _inside(depth)
    return fmt.SET, b"".join(sorted([frame(encode(item, depth)) for item in value]))


def _array(value: Any, depth: int) -> Encoded:
    if value.ndim == 0:
        return encode(value[()], _inside(depth) if value.dtype == object else depth)
    return (pack_array(value) if value.size else None) or _sequence(value, depth)


def _masked_array(value: Any, depth: int) -> Encoded:
    if not np.ma.is_masked(value):
        return _array(np.asarray(value), depth)
    return _sequence(value, depth) if value.ndim else (fmt.NULL, b"")


def _void(value: np.void, depth: int) -> Encoded:
    if value.dtype.names is None:
        return fmt.BYTES, value.tobytes()
    return _entries(((name, value[name]) for name in value.dtype.names), depth)


def _memoryview(value: memoryview, depth: int) -> Encoded:
    if value.ndim == 1 and value.format.lstrip("<>=@!") in ("B", "c"):
        return fmt.BYTES, value.tobytes()
    return _array(np.asarray(value), depth)


def as_array(value: Any) -> Any:
    """A NumPy array with the encoding of `value`, if that is a plain array or a tensor. Otherwise None."""
    kind: type = type(value)
    if kind is np.ndarray:
        return value
    if _encoder_for(kind) is not _tensor or value.is_nested:
        return None
    try:
        # Not `numpy()`, which would leave the user's tensor unable to resize.
        return np.from_dlpack(value.resolve_neg())
    except (TypeError, RuntimeError, BufferError):
        return _converted_tensor(value)


def _tensor(value: Any, depth: int) -> Encoded:
    return _sequence(value.unbind(), depth) if value.is_nested else _array(as_array(value), depth)


def _converted_tensor(value: Any) -> Any:
    """For gradients, other devices, and the layouts and types that NumPy lacks."""
    try:
        plain = (value.dequantize() if value.is_quantized else value).detach().to_dense().cpu()
        plain = plain.cdouble() if plain.is_complex() else plain.double() if plain.is_floating_point() else plain
        return plain.clone().numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise no_encoding(f"A {value.dtype} tensor on device '{value.device}'") from error


def _flat(encoder: Callable[[Any], Encoded]) -> _Encoder:
    return lambda value, depth: encoder(value)


def _null(value: Any, depth: int) -> Encoded:
    return fmt.NULL, b""


# The first match wins: a bool is an int too, a timedelta64 an integer, a datetime a date.
_ENCODERS: list[tuple[type | tuple[type, ...], _Encoder]] = [
    (type(None), _null),
    (str, _flat(_text)),
    (Enum, lambda value, depth: encode(value.value, depth)),
    ((bytes, bytearray), lambda value, depth: (fmt.BYTES, bytes(value))),
    (memoryview, _memoryview),
    ((bool, np.bool_), lambda value, depth: (fmt.BOOL, b"\1" if value else b"\0")),
    ((np.datetime64, np.timedelta64), _flat(scalars.encode_numpy_time)),
    ((int, np.integer), lambda value, depth: scalars.encode_int(int(value))),
    (np.floating, _flat(scalars.encode_numpy_float)),
    (float, _flat(scalars.encode_float)),
    ((complex, np.complexfloating), _flat(scalars.encode_complex)),
    (Decimal, _flat(scalars.encode_decimal)),
    (datetime, _flat(scalars.encode_datetime)),
    (date, _flat(scalars.encode_date)),
    (time, _flat(scalars.encode_time)),
    (timedelta, _flat(scalars.encode_timedelta)),
    (UUID, lambda value, depth: (fmt.UUID, value.bytes)),
    (PurePath, lambda value, depth: _text(str(value))),
    (np.ndarray, lambda value, depth: _array(np.asarray(value), depth)),
    (np.void, _void),
    (Mapping, _mapping),
    (Set, _set),
]

# Looked up by name: if a library is not loaded, no value of its types exists.
_LIBRARY_ENCODERS: list[tuple[str, str, _Encoder]] = [
    ("torch", "Tensor", _tensor),
    ("PIL.Image", "Image", _flat(encode_image)),
    ("collections", "UserString", lambda value, depth: _text(value.data)),
    ("numpy.ma", "MaskedArray", _masked_array),
    ("pandas.api.typing", "NAType", _null),
    ("pandas.api.typing", "NaTType", _null),
    ("pandas", "Timestamp", lambda value, depth: scalars.encode_numpy_time(value.asm8, value.tz is not None)),
    ("pandas", "Timedelta", lambda value, depth: scalars.encode_numpy_time(value.asm8)),
    ("pyarrow", "MonthDayNano", lambda value, depth: (fmt.INTERVAL, struct.pack("<iiq", *value))),
    ("pyarrow", "Buffer", lambda value, depth: (fmt.BYTES, value.to_pybytes())),
]


@lru_cache(maxsize=1024)
def _encoder_for(kind: type) -> _Encoder:
    for module, name, encoder in _LIBRARY_ENCODERS:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return encoder
    for bases, encoder in _ENCODERS:
        if issubclass(kind, bases):
            return encoder
    if dataclasses.is_dataclass(kind):
        return lambda value, depth: _mapping(fields_of(value), depth)
    if issubclass(kind, Sequence):
        return _sequence
    raise no_encoding(f"A value of type {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""))
