"""A hash of a function's code, and of the constants that it reads."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from xxhash import xxh3_64_hexdigest

CONSTANTS = (str, bytes, int, float, type(None), re.Pattern)
_DEPTH = 6


def describe_code(function: Any) -> str:
    """The same in every process of one Python version, wherever the function stands in its file.

    Lists, dicts, sets and objects are left out: they may be caches or counters.
    """
    parts = ascii(list(_constants(function, _DEPTH)))
    return f"{sys.version_info.major}.{sys.version_info.minor}/{xxh3_64_hexdigest(parts.encode())}"


def _constants(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, CONSTANTS):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(ascii(each) for each in value if isinstance(each, CONSTANTS))
    elif depth:
        inner = parts_of(value)
        if isinstance(
            value, FunctionType
        ):  # Another module's functions are left out, so that an upgrade changes nothing.
            inner += [each for each in globals_of(value) if _is_own(each, value)]
        elif callable(value) and not inner:
            inner = [type(value).__call__]
        for each in inner:
            yield from _constants(each, depth - 1)


def _is_own(value: Any, function: FunctionType) -> bool:
    return not callable(value) or getattr(value, "__module__", None) == function.__module__


def parts_of(value: Any) -> list[Any]:
    """What a function, its code or a tuple is made of. Nothing for other values."""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.items()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        return [value.__code__, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *cells]
    return []


def globals_of(function: FunctionType) -> list[Any]:
    return [function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__]


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]
