"""Encodes Python's and NumPy's numbers and times."""

import struct
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing.format import Encoded, no_encoding

_INT = struct.Struct("<q").pack
_FLOAT = struct.Struct("<d").pack
_SECONDS_AND_NANOS = struct.Struct("<qq").pack
_NAN = _INT(fmt.NAN_BITS)
_EPOCH = date(1970, 1, 1).toordinal()
NANOS_PER = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_NUMPY_NANOS_PER = NANOS_PER | {"m": 60 * 10**9, "h": 3600 * 10**9, "D": 86400 * 10**9, "W": 604800 * 10**9}


def encode_int(value: int) -> Encoded:
    if -(2**63) <= value < 2**63:
        return fmt.INT, _INT(value)
    return fmt.WIDE_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)


def encode_float(value: float) -> Encoded:
    # Adding zero turns -0.0 into 0.0.
    return fmt.FLOAT, _FLOAT(value + 0.0) if value == value else _NAN


def encode_numpy_float(value: np.floating) -> Encoded:
    double = float(value)
    if value.itemsize > 8 and double == double and double != value:
        raise no_encoding("A float with more than double precision")
    return encode_float(double)


def encode_complex(value: complex) -> Encoded:
    parts = (encode_numpy_float(np.longdouble(part))[1] for part in (value.real, value.imag))
    return fmt.COMPLEX, b"".join(parts)


def encode_decimal(value: Decimal) -> Encoded:
    sign, digits, exponent = value.as_tuple()
    if isinstance(exponent, str):
        return encode_float(float("nan") if value.is_nan() else float(value))
    # Not `normalize()`, which rounds to the precision of the current context.
    kept = len(bytes(digits).rstrip(b"\0"))
    if not kept:
        return fmt.DECIMAL, _INT(0) + b"\0"
    magnitude = int(Decimal((0, digits[:kept], 0)))
    head = _INT(exponent + len(digits) - kept) + bytes([sign])
    return fmt.DECIMAL, head + magnitude.to_bytes((magnitude.bit_length() + 7) // 8, "little")


def encode_date(value: date) -> Encoded:
    return fmt.DATE, _INT(value.toordinal() - _EPOCH)


def encode_time(value: time) -> Encoded:
    if value.tzinfo is not None:
        raise no_encoding("A time of day with a time zone")
    return _span(fmt.TIME, _nanos_of_day(value))


def encode_datetime(value: datetime) -> Encoded:
    nanos = (value.toordinal() - _EPOCH) * 86400 * 10**9 + _nanos_of_day(value)
    offset = value.utcoffset()
    return _span(fmt.DATETIME, nanos) if offset is None else _span(fmt.INSTANT, nanos - _nanos(offset))


def encode_timedelta(value: timedelta) -> Encoded:
    return _span(fmt.DURATION, _nanos(value))


def encode_numpy_time(value: np.datetime64 | np.timedelta64, zoned: bool = False) -> Encoded:
    if np.isnat(value):
        return fmt.NULL, b""
    unit, step = np.datetime_data(value.dtype)
    if isinstance(value, np.timedelta64):
        tag = fmt.DURATION
    elif unit in ("Y", "M", "W", "D"):
        return fmt.DATE, _INT(int(value.astype("datetime64[D]").astype(np.int64)))
    else:
        tag = fmt.INSTANT if zoned else fmt.DATETIME
    if unit not in _NUMPY_NANOS_PER:
        raise no_encoding(f"A value of type {value.dtype}")
    return _span(tag, int(value.astype(np.int64)) * step * _NUMPY_NANOS_PER[unit])


def _nanos_of_day(value: time | datetime) -> int:
    return ((value.hour * 60 + value.minute) * 60 + value.second) * 10**9 + value.microsecond * 1000


def _nanos(value: timedelta) -> int:
    return (value.days * 86400 + value.seconds) * 10**9 + value.microseconds * 1000


def _span(tag: int, nanos: int) -> Encoded:
    seconds, rest = divmod(nanos, 10**9)
    if not -(2**63) <= seconds < 2**63:
        raise no_encoding("A time of more than 2**63 seconds")
    return tag, _SECONDS_AND_NANOS(seconds, rest)
