"""A hash of what a function does, as far as its code and the values that it reads show."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from xxhash import xxh3_64_hexdigest

from torch_dedup.errors import DigestError
from torch_dedup.hashing.records import digest

_DEPTH = 6
_CONSTANT = (str, bytes, int, float, type(None), re.Pattern)


def describe_code(function: Any, *, with_state: bool = False) -> str:
    """The same in every process of one Python version, wherever the function stands in its file.

    Lists, dicts, sets and an object's attributes count only `with_state`: they may be caches or counters.
    """
    parts = ascii(list(_parts(function, with_state, _DEPTH)))
    return f"{sys.version_info.major}.{sys.version_info.minor}/{xxh3_64_hexdigest(parts.encode())}"


def _parts(value: Any, with_state: bool, depth: int) -> Iterator[Any]:
    if isinstance(value, _CONSTANT):
        yield value
    elif isinstance(value, frozenset) or (with_state and isinstance(value, list | dict | set)):
        with suppress(DigestError):
            yield digest(value)
    elif depth:
        for inner in _inner_values(value, with_state):
            yield from _parts(inner, with_state, depth - 1)


def _inner_values(value: Any, with_state: bool) -> list[Any]:
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return _read_by(value)
    attributes = list(getattr(value, "__dict__", {}).values()) if with_state and not _is_namespace(value) else []
    return [*attributes, type(value).__call__] if callable(value) else attributes


def _is_namespace(value: Any) -> bool:
    return isinstance(value, type | type(sys))


def _read_by(function: FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)()]
    used = [function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__]
    # Another module's functions are known by name only, so that upgrading a library changes nothing.
    own = [each for each in used if not callable(each) or getattr(each, "__module__", None) == function.__module__]
    return [function.__code__, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *cells, *own]


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]
