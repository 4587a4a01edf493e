"""The digests of records that must never be trained on."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SetupError
from torch_dedup.hashing import Key, describe_key, key_columns, key_form
from torch_dedup.hashing.keys import key_fields
from torch_dedup.hashing.naming import parse_key
from torch_dedup.log import is_history, open_history
from torch_dedup.sources.adapt import as_source, is_instance, is_path
from torch_dedup.sources.base import Shard
from torch_dedup.sources.chunker import MAX_RECORDS, Chunker
from torch_dedup.sources.chunks import Chunk, RecordChunk
from torch_dedup.sources.kinds import kinds_of
from torch_dedup.tables import DigestSet

_FILE_NAME = re.compile(r".+\.(parquet|arrow|jsonl|json|csv|tsv|txt|ckpt|pt)(\.gz|\.zst)?", re.IGNORECASE)


class Exclusion:
    """`exclude` is any source, a log folder or checkpoint, or a list of paths to such.

    `renamed` lets a log's key match fields of other names. With `only_a_share`, a source is read only if it may
    give this rank other records than rank 0.
    """

    def __init__(self, exclude: Any, key: Key, *, renamed: bool = False, only_a_share: bool = False) -> None:
        self.digests = DigestSet(inherit=False)
        self._key, self._total = describe_key(key), 0
        self._share = [np.empty(0, np.uint64)]
        kinds: set[str] = set()
        items = _listed(exclude)
        histories = [isinstance(item, str | os.PathLike) and is_history(item) for item in items]
        for item, history in zip(items, histories, strict=True):
            if not only_a_share:
                for block in _logged(item, key, renamed) if history else _hashed(item, key, kinds):
                    self.add(block)
            elif not is_path(item) and as_source(item).shards_itself:
                self._share += _hashed(item, key, kinds)
        self.kinds = frozenset(() if any(histories) else kinds)

    def add(self, digests: NDArray[np.uint64]) -> None:
        self._total += int(digests[self.digests.insert(digests)].sum())

    def share(self) -> NDArray[np.uint64]:
        return np.concatenate(self._share)

    @property
    def fingerprint(self) -> str:
        """Equal for equal sets."""
        return f"{self._key} {len(self.digests)} {self._total % 2**64:x}"


def _listed(exclude: Any) -> list[Any]:
    if is_instance(exclude, "torch_dedup.pipeline.dataset", "DedupIterableDataset"):
        return [exclude.source]
    if not isinstance(exclude, list | tuple) or not exclude:
        return [exclude]
    if all(isinstance(item, str) and (_FILE_NAME.fullmatch(item) or _is_folder(item)) for item in exclude):
        raise SetupError(
            f"exclude= lists texts that look like files, such as {exclude[0]!r}. To exclude what the files hold, "
            "pass `Path`s or FileSource([...]). To exclude these very texts, pass them as a set."
        )
    return list(exclude) if is_path(exclude) else [exclude]


def _is_folder(text: str) -> bool:
    return "/" in text and os.path.isdir(text)


def _logged(path: Any, key: Key, renamed: bool) -> Iterator[NDArray[np.uint64]]:
    for log in open_history(path):
        if log.key != describe_key(key) and not (renamed and _same_form(log.key, key)):
            raise SetupError(
                f"{path} was deduplicated on {log.key}, and cannot be compared on {describe_key(key)}: nothing "
                "would match. Name this dataset's fields that hold the same values in exclude_key=."
            )
        for block in log.read_own():
            yield block.digests


def _same_form(description: str, key: Key) -> bool:
    try:
        logged = parse_key(description)
    except DigestError:
        return False
    reordered = (columns := key_columns(key)) and set(key_columns(logged) or ()) == set(columns)
    return key_form(logged) == key_form(key) and not reordered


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
    """A list of bare values, or the lines of a text file, stand for the key's one field."""
    field = _one_field(key)
    if field is None:
        return chunk
    chunk = chunk.keyed(key)
    first = chunk.take(np.zeros(1, np.int64)).records()[0]
    if isinstance(first, str | bytes | int | float | np.generic):
        return RecordChunk([{field: value} for value in chunk.records()])
    if isinstance(first, Mapping) and list(first) == ["text"] and field != "text":
        return RecordChunk([{field: record["text"]} if "text" in record else record for record in chunk.records()])
    return chunk
