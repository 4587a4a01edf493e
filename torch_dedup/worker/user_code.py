"""Calls the user's functions on records. An exception says which record it was, and how to get past it."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch

from torch_dedup.errors import SourceError, stray_stop_iteration
from torch_dedup.hashing import Key, digest
from torch_dedup.sources.chunks import Chunk

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_DEPTH = 64


def apply(function: Callable[[Any], Any], option: str, chunk: Chunk, records: Iterable[Any], key: Key) -> list[Any]:
    """`function` of each of the chunk's `records`."""
    results = []
    try:
        for record in records:
            results.append(function(record))
    except Exception as error:
        blame(error, option, chunk, len(results), key)
    return results


def blame_first_failure(error: Exception, function: Callable[[Chunk], object], option: str, chunk: Chunk) -> NoReturn:
    """`function` has raised `error` for the whole chunk. Finds the record by halving."""
    low, high = 0, len(chunk)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            function(chunk.take(np.arange(low, middle)))
            low = middle
        except Exception:
            high = middle
    try:
        chunk.take(np.array([low])).records()
    except Exception as unreadable:
        if isinstance(unreadable, SourceError):  # A bad line, which no filter would get to see.
            raise error from error.__cause__
    blame(error, option, chunk, low, None)


def blame(error: Exception, option: str, chunk: Chunk, row: int, key: Key) -> NoReturn:
    place, remedy = "", "filter="
    with suppress(Exception):  # The record may be as unfit for this as it was for the user's function.
        record = chunk.take(np.array([row]))
        place = f" in {where}" if (where := record.locate(0)) else ""
        place += f", whose digest is {record.digests(key)[0]}"
        # A filter gets the record as the user does, which is not always what was hashed.
        argument = "" if key is None else ", key" if callable(key) else f", {key!r}"
        remedy = f"filter=lambda record: torch_dedup.digest(record{argument}) != {digest(record.records()[0], key)}"
    advice = "Let filter= return False for it" if option == "filter" else f"Pass {remedy}"
    failure = stray_stop_iteration(f"{option}=") if isinstance(error, StopIteration) else error
    failure.add_note(f"torch_dedup: {option}= failed on a record{place}. {advice} to leave it out, also at a resume.")
    raise failure from (error.__cause__ if failure is error else error)


def own_copy(value: Any, depth: int = _DEPTH) -> Any:
    """A record that may be edited. Editing the source's own would change its digest for the next pass."""
    kind = type(value)
    if kind in _IMMUTABLE or not depth:
        return value
    if kind is dict:
        return {name: each if type(each) in _IMMUTABLE else own_copy(each, depth - 1) for name, each in value.items()}
    if kind is list or kind is tuple:
        is_flat = set(map(type, value)) <= _IMMUTABLE
        return kind(value if is_flat else [own_copy(each, depth - 1) for each in value])
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray | set | bytearray) or hasattr(value, "getbands"):  # The last is a PIL image.
        return _copy_of_data(value)
    if isinstance(value, MutableMapping | list | tuple | SimpleNamespace) or dataclasses.is_dataclass(value):
        with suppress(TypeError, copy.Error):  # It may hold an open file or a lock.
            return copy.deepcopy(value)
    return value


def _copy_of_data(value: Any) -> Any:
    # An image that is still in its file is opened anew for each pass, and a copy would lose its format and frames.
    return value if getattr(value, "fp", None) is not None else value.copy()
