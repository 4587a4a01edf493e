"""The digests of records that must never be trained on."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SetupError
from torch_dedup.hashing import Key, describe_key, key_columns, key_form
from torch_dedup.hashing.keys import key_fields
from torch_dedup.index import DigestSet
from torch_dedup.sources.adapt import as_source
from torch_dedup.sources.base import Shard
from torch_dedup.sources.chunker import MAX_RECORDS, Chunker
from torch_dedup.sources.chunks import Chunk, RecordChunk
from torch_dedup.sources.kinds import kinds_of
from torch_dedup.wal import is_history, open_history
from torch_dedup.wal.lookup import parse_key


class Exclusion(NamedTuple):
    digests: DigestSet
    kinds: frozenset[str]
    fingerprint: str  # Equal for equal sets.


def load_excluded(exclude: Any, key: Key) -> DigestSet:
    return load_exclusion(exclude, key).digests


def load_exclusion(exclude: Any, key: Key) -> Exclusion:
    """`exclude` is any source, a log folder or checkpoint, or a list of paths to such."""
    digests, total = DigestSet(inherit=False), 0
    kinds: set[str] = set()
    unknown_kinds = False
    paths = isinstance(exclude, list | tuple) and exclude and all(isinstance(item, os.PathLike) for item in exclude)
    for item in exclude if paths else [exclude]:
        history = isinstance(item, str | os.PathLike) and is_history(item)
        unknown_kinds |= history
        for block in _logged(item, key) if history else _hashed(item, key, kinds):
            total += int(block[digests.insert(block)].sum())
    fingerprint = f"{describe_key(key)} {len(digests)} {total % 2**64:x}"
    return Exclusion(digests, frozenset(() if unknown_kinds else kinds), fingerprint)


def _logged(path: Any, key: Key) -> Iterator[NDArray[np.uint64]]:
    for log in open_history(path):
        if not _comparable(log.key, key):
            raise SetupError(
                f"{path} was deduplicated on {log.key}, and cannot be compared on {describe_key(key)}: nothing "
                "would match. Pass the earlier run's key as exclude_key=."
            )
        for block in log.read_own():
            yield block.digests


def _comparable(description: str, key: Key) -> bool:
    """Fields may have other names than in the log, but the same names must be in the same order."""
    try:
        logged = parse_key(description)
    except DigestError:
        return description == describe_key(key)
    theirs, ours = key_columns(logged) or [], key_columns(key) or []
    return key_form(logged) == key_form(key) and (theirs == ours or set(theirs) != set(ours))


def _hashed(source: Any, key: Key, kinds: set[str]) -> Iterator[NDArray[np.uint64]]:
    for part in as_source(source).parts(Shard(whole=True)):
        chunker = Chunker(part.read(), lambda chunk: _with_field(chunk, key).digests(key))
        sampled = 0
        try:
            while (chunk := chunker.read(MAX_RECORDS)) is not None:
                chunk = _with_field(chunk, key)
                yield chunk.digests(key)
                if sampled < MAX_RECORDS:
                    kinds.update(*kinds_of(chunk, key))
                    sampled += len(chunk)
        except DigestError as error:
            raise DigestError(
                f"In {part.file or 'exclude='}: {error} Excluded records need the fields of exclude_key=, or "
                "else of key=."
            ) from error


def _one_field(key: Key) -> str | int | None:
    fields = key_columns(key) or (None if callable(key) else key_fields(key))
    return fields[0] if fields and len(fields) == 1 else None


def _with_field(chunk: Chunk, key: Key) -> Chunk:
    """A list of bare values, or a file of one column, stands for the key's one field whatever it is called."""
    field = _one_field(key)
    if field is None:
        return chunk
    chunk = chunk.keyed(key)
    first = chunk.take(np.zeros(1, np.int64)).records()[0]
    if isinstance(first, str | bytes | int | float):
        return RecordChunk([{field: value} for value in chunk.records()])
    if isinstance(first, Mapping) and len(first) == 1 and field not in first:
        (name,) = first
        return RecordChunk([{field: record[name]} if name in record else record for record in chunk.records()])
    return chunk
