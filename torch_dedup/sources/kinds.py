"""Coarse types of keyed values, to notice an excluded set whose digests could never match."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from torch_dedup.errors import SetupError
from torch_dedup.hashing import Key
from torch_dedup.hashing.keys import key_fields, pick
from torch_dedup.sources.chunks import Chunk

_SAMPLE = 256


def kinds_of(chunk: Chunk, key: Key) -> list[frozenset[str]]:
    """For the first records, the kind of each value that the key reads."""
    records = chunk.take(np.arange(min(len(chunk), _SAMPLE))).keyed(key).records()
    return [frozenset(_describe(record, key)) for record in records]


def check_comparable(chunk: Chunk, key: Key, excluded: frozenset[str]) -> None:
    kinds = kinds_of(chunk, key)
    if not any(kind <= excluded for kind in kinds):
        raise SetupError(
            f"exclude= could match nothing: its keys hold {_list(excluded)}, and the dataset's hold "
            f"{_list(kinds[0])}. Give both the same fields and types (CSV cells are text unless FileSource has a "
            "schema=), or name the fields to compare with exclude_key=."
        )


def _list(kinds: frozenset[str]) -> str:
    return ", ".join(sorted(kinds))


def _describe(record: Any, key: Key) -> list[str]:
    fields = key_fields(key)
    if fields is not None and len(fields) > 1:
        values = ((f"value {index + 1}", pick(record, field)) for index, field in enumerate(fields))
        return [f"{_kind(value)} as {name}" for name, value in values if value is not None]
    value = pick(record, fields[0]) if fields else key(record) if callable(key) else record
    if isinstance(value, Mapping):
        named = ((name, item) for name, item in value.items() if not str(name).startswith("__"))
        return [f"{_kind(item)} as {name!r}" for name, item in named if item is not None]
    return [] if value is None else [_kind(value)]


def _kind(value: Any) -> str:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, str | bytes | bytearray | memoryview):
        return "text"
    if isinstance(value, Real):
        return "an integer" if isinstance(value, Integral) else "a float"
    return "a compound value"
