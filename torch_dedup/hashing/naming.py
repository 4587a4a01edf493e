"""Describes keys in words that stay the same from run to run, so that a log can tell if its key changed."""

import dataclasses
import inspect
import json
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch_dedup.errors import DedupError, DigestError
from torch_dedup.hashing.code import describe_code
from torch_dedup.hashing.keys import Field, Key, key_fields
from torch_dedup.hashing.normalize import NormalizedText, normalized_text
from torch_dedup.hashing.records import digest
from torch_dedup.hashing.values import fields_of

_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_MAX_NESTING = 8
_CODE = re.compile(r", code (\d+\.\d+)/([0-9a-f]+)$")


def describe_key(key: Key) -> str:
    """A text that is equal for equal keys. A function is known by its name, not by its code."""
    if isinstance(key, NormalizedText):
        return f"normalized_text({_describe_fields(key.fields)}, {key.options})"
    if callable(key):
        return f"function {_describe_callable(key, 0)}"
    return _describe_fields(key_fields(key))


def describe_key_and_code(key: Key) -> str:
    """`describe_key`, and for a function a hash of its code: one lambda has the name of any other."""
    is_function = callable(key) and not isinstance(key, NormalizedText)
    return f"{describe_key(key)}, code {describe_code(key)}" if is_function else describe_key(key)


def same_key(one: str, other: str) -> bool:
    """Whether two descriptions name one key, whatever they say of its code."""
    return without_code(one) == without_code(other)


def without_code(description: str) -> str:
    return _CODE.sub("", description)


def same_form(one: str, other: str) -> bool:
    """Whether two descriptions name fields whose digests can match, whatever those fields are called."""
    try:
        return key_form(parse_key(one)) == key_form(parse_key(other))
    except DigestError:
        return False


def other_code(one: str, other: str) -> bool:
    """Whether two descriptions show different code. That of two versions of Python cannot be compared."""
    first, second = _CODE.search(one), _CODE.search(other)
    return bool(first and second and first[1] == second[1] and first[2] != second[2])


def key_form(key: Key) -> str:
    """A text that is equal for keys whose digests can match, whatever their fields are called."""
    if isinstance(key, NormalizedText):
        return f"normalized_text({_count_fields(key.fields)}, {key.options})"
    return describe_key(key) if callable(key) else _count_fields(key_fields(key))


def key_columns(key: Key) -> list[str] | None:
    """The named columns that a key reads, or None if it may read any."""
    fields = key.fields if isinstance(key, NormalizedText) else key_fields(key)
    if fields is None or not all(isinstance(field, str) for field in fields):
        return None
    return list(dict.fromkeys(map(str, fields)))


def parse_key(description: str) -> Key:
    """The key that `describe_key` described. Raises for a function."""
    found = re.fullmatch(r"normalized_text\((.*), unicode=\w+, case=\w+, whitespace=\w+\)", description)
    listed = re.fullmatch(r"fields? (.*)", found[1] if found else description)
    with suppress(ValueError, RecursionError, DedupError):
        key: Key = json.loads(f"[{listed[1]}]") if listed else None
        key = normalized_like(key, description) if found else key
        if describe_key(key) == description:
            return key
    raise DigestError(
        f"The log's key is {description}, and a log holds no code. Ask from Python, with that function: "
        "torch_dedup.wal.find(checkpoint, records, key=function)."
    )


def normalized_like(fields: Any, description: str) -> Key:
    """`normalized_text(fields)`, with the options of the described key."""
    form, case, whitespace = (option.partition("=")[2] for option in description[:-1].split(", ")[-3:])
    unicode: Any = form != "False" and form
    return normalized_text(fields, unicode=unicode, case=case == "True", whitespace=whitespace == "True")


def _describe_fields(fields: tuple[Field, ...] | None) -> str:
    if fields is None:
        return "the whole record"
    listed = ", ".join(json.dumps(field) for field in fields)
    return f"field {listed}" if len(fields) == 1 else f"fields {listed}"


def _count_fields(fields: tuple[Field, ...] | None) -> str:
    if fields is None:
        return "the whole record"
    return "one field" if len(fields) == 1 else f"{len(fields)} fields"


def _describe_callable(function: Any, depth: int) -> str:
    if isinstance(function, partial):
        arguments = _describe_arguments(function.args, function.keywords, depth)
        return f"{_describe_value(function.func, depth + 1)}({arguments})"
    if isinstance(function, _GETTERS):
        reduced: Any = function.__reduce__()
        maker, args = reduced[:2]
        return f"{_describe_value(maker, depth + 1)}({_describe_arguments(args, {}, depth)})"
    if isinstance(function, NormalizedText):
        return describe_key(function)
    if isinstance(getattr(function, "__qualname__", None), str):
        return str(function.__qualname__)
    name = type(function).__qualname__
    # Other objects' attributes may be counters or caches, which would fail a resume for no reason.
    if dataclasses.is_dataclass(function) and inspect.getattr_static(function, "__dataclass_params__").frozen:
        return f"{name}({_describe_arguments((), fields_of(function), depth)})"
    return name


def _describe_arguments(args: Any, keywords: Mapping[str, Any], depth: int) -> str:
    named = [f"{name}={_describe_value(keywords[name], depth + 1)}" for name in sorted(keywords)]
    return ", ".join([_describe_value(value, depth + 1) for value in args] + named)


def _describe_value(value: Any, depth: int) -> str:
    if depth > _MAX_NESTING:
        return "..."
    if callable(value):
        return _describe_callable(value, depth)
    if isinstance(value, re.Pattern):
        return f"pattern({_describe_arguments((value.pattern, value.flags), {}, depth)})"
    try:
        fingerprint = digest([value])
    except DigestError:
        return type(value).__qualname__
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**64):
        return str(value)
    return json.dumps(value) if type(value) is str and len(value) <= 60 else f"#{fingerprint:016x}"
