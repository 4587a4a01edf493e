"""A hash of all that a function can read, to tell whether it will decide as it did before a checkpoint."""

import inspect
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from xxhash import xxh3_64_hexdigest

from torch_dedup.errors import DigestError
from torch_dedup.hashing.code import CONSTANTS, globals_of, parts_of
from torch_dedup.hashing.records import digest

_MOST_VALUES = 5000
# Their functions depend on their arguments alone, as far as a filter goes.
_PLAIN_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"numpy", "pyarrow", "torch", "torch_dedup", "xxhash"}
_SPECIAL_METHODS = ("__call__", "__contains__", "__getattr__", "__getitem__", "__iter__", "__len__")
_ABSENT = object()


class _Unknown(Exception):
    """A value that cannot be looked into, such as a model."""


def describe_state(function: Any) -> str | None:
    """None if it may read something that cannot be looked into. Files and the environment are not covered."""
    names = set(_SPECIAL_METHODS)
    try:
        # Of a module, class or object, only the attributes that some code names count. Each round may find more code.
        while True:
            known = len(names)
            parts = _walk(function, names)
            if len(names) == known:
                return xxh3_64_hexdigest(ascii(parts).encode())
    except _Unknown:
        return None


def _walk(function: Any, names: set[str]) -> list[Any]:
    parts, waiting, seen = [], [function], {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, CONSTANTS):
            parts.append(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            if len(seen) > _MOST_VALUES:
                raise _Unknown
            if isinstance(value, CodeType):  # Its texts too, which it may pass to `getattr`.
                names.update(value.co_names, (each for each in value.co_consts if isinstance(each, str)))
            waiting += _inner_values(value, names)
    return parts


def _inner_values(value: Any, names: set[str]) -> list[Any]:
    if isinstance(value, FunctionType):
        return [value.__qualname__, *parts_of(value)[1:]] if _is_plain(value) else parts_of(value) + globals_of(value)
    if isinstance(value, BuiltinFunctionType):
        return [value.__qualname__, value.__self__]
    if inner := parts_of(value):
        return inner
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, ModuleType | type):
        return [value.__name__] if _is_plain(value) else _attributes(value, names)
    if inspect.isroutine(value):  # Compiled code: it may read state that no attribute shows.
        if not _is_plain(getattr(value, "__objclass__", value)):
            raise _Unknown
        return [value.__name__]
    if isinstance(value, Namespace | SimpleNamespace) or (hasattr(value, "__dict__") and _is_written_in_python(value)):
        return _attributes(value, names)
    with suppress(DigestError):
        return [digest([value])]
    if isinstance(value, Mapping | list):
        return list(value.items() if isinstance(value, Mapping) else value)
    if callable(value) and _is_plain(type(value)) and not hasattr(value, "parameters"):
        return [repr(value)]  # Such as `itemgetter("text")`.
    raise _Unknown


def _attributes(owner: Any, names: set[str]) -> list[Any]:
    found = ((name, inspect.getattr_static(owner, name, _ABSENT)) for name in sorted(names))
    return [(name, value) for name, value in found if value is not _ABSENT]


def _is_plain(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return module.partition(".")[0] in _PLAIN_LIBRARIES


def _is_written_in_python(value: Any) -> bool:
    """Whether all of an object's state is in attributes that its own class's code names."""
    bases = type(value).__mro__[:-1]
    files = (getattr(sys.modules.get(base.__module__), "__file__", None) or ".py" for base in bases)
    return (
        not any(map(_is_plain, bases))
        and not hasattr(value, "__slots__")
        and all(each.endswith(".py") for each in files)
    )
