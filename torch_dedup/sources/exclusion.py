"""The digests of records that must never be trained on."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SetupError
from torch_dedup.hashing import Key, describe_key, key_columns, key_form
from torch_dedup.hashing.keys import key_fields
from torch_dedup.hashing.naming import describe_key_and_code, other_code, parse_key, same_form, same_key
from torch_dedup.log import is_history, open_history
from torch_dedup.log.steps import Steps
from torch_dedup.sources.adapt import as_source, is_path
from torch_dedup.sources.base import Shard
from torch_dedup.sources.chunker import MAX_RECORDS
from torch_dedup.sources.chunks import Chunk, RecordChunk
from torch_dedup.sources.containing import Containing
from torch_dedup.sources.file_source import FileSource
from torch_dedup.sources.kinds import kinds_of
from torch_dedup.sources.samples import ReuseCheck
from torch_dedup.sources.version_1 import as_version_1_compared
from torch_dedup.tables import DigestSet

_FILE_NAME = re.compile(r".+\.(parquet|arrow|jsonl|json|csv|tsv|txt|ckpt|pt)(\.gz|\.zst)?", re.IGNORECASE)


class Exclusion:
    """`exclude` is any source, a log folder or checkpoint, `Steps`, or a list of such. It is compared on `key`.

    Args:
        other_keys: Of a mixture's other sources.
        renamed: Lets a log's key match fields of other names.
        record_keys: The dataset's own keys, which `Steps` are compared on, if the above may not be.
        only_a_share: Read a source only if it may give this rank other records than rank 0.
        version_1: Make the digests that version 1 made.

    A `Containing` is left to the workers.
    """

    def __init__(
        self,
        exclude: Any,
        key: Key,
        *other_keys: Key,
        renamed: bool = False,
        record_keys: Sequence[Key] = (),
        only_a_share: bool = False,
        version_1: bool = False,
    ) -> None:
        self.digests = DigestSet(inherit=False)
        self._steps = DigestSet(inherit=False) if record_keys else self.digests
        keys = {describe_key_and_code(each): each for each in (key, *other_keys)}
        self._key, self._total = list(keys), 0
        self._share = [np.empty(0, np.uint64)]
        kinds: set[str] = set()
        has_log = False
        for item in _listed(exclude):
            is_log = isinstance(item, str | os.PathLike) and is_history(item)
            has_log |= is_log
            if isinstance(item, Containing) or (only_a_share and (isinstance(item, Steps) or is_path(item))):
                continue
            if isinstance(item, Steps):
                self._add(self._steps, _of_steps(item, record_keys or list(keys.values())))
            elif not only_a_share or as_source(item).shards_itself:
                read = partial(_logged, item, renamed) if is_log else partial(_hashed, item, kinds, version_1)
                for block in _under_every_key(read, keys.values()):
                    (self._share.append if only_a_share else self.add)(block)
        self.kinds = frozenset(() if has_log else kinds)

    def add(self, digests: NDArray[np.uint64]) -> None:
        self._add(self.digests, digests)

    def _add(self, table: DigestSet, digests: NDArray[np.uint64]) -> None:
        self._total += int(digests[table.insert(digests)].sum())

    def matches(self, digests: NDArray[np.uint64], exclusion_digests: NDArray[np.uint64] | None) -> NDArray[np.bool_]:
        """`exclusion_digests` are the records' digests by `exclude_key=`, if that was given."""
        found = self.digests.contains(digests if exclusion_digests is None else exclusion_digests)
        return found if self._steps is self.digests else found | self._steps.contains(digests)

    def share(self) -> NDArray[np.uint64]:
        return np.concatenate(self._share)

    @property
    def fingerprint(self) -> str:
        """Equal for equal sets."""
        return f"{self._key} {len(self.digests)} {self._total % 2**64:x}"


def benchmarks_in(exclude: Any) -> list[Containing]:
    return [item for item in _listed(exclude) if isinstance(item, Containing)]


def _listed(exclude: Any) -> list[Any]:
    """A list is taken for records, unless it holds something that is no record."""
    if not isinstance(exclude, list | tuple) or not exclude:
        return [exclude]
    if {Containing, Steps, FileSource} & set(map(type, exclude)):
        return list(exclude)
    if all(isinstance(item, str) and (_FILE_NAME.fullmatch(item) or _is_folder(item)) for item in exclude):
        raise SetupError(
            f"exclude= lists texts that look like files, such as {exclude[0]!r}. To exclude what the files hold, "
            "pass `Path`s or FileSource([...]). To exclude these very texts, pass them as a set."
        )
    return list(exclude) if is_path(exclude) else [exclude]


def _is_folder(text: str) -> bool:
    return "/" in text and os.path.isdir(text)


def _under_every_key(
    read: Callable[[Key], Iterator[NDArray[np.uint64]]], keys: Iterable[Key]
) -> Iterator[NDArray[np.uint64]]:
    """A key may fail on the excluded records only if another gives the same digests, as any one field does."""
    failures: dict[str, Exception | None] = {}
    for key in keys:
        form = describe_key_and_code(key) if callable(key) and not hasattr(key, "fields") else key_form(key)
        try:
            yield from read(key)
            failures[form] = None
        except Exception as error:
            failures.setdefault(form, error)
    for failure in filter(None, failures.values()):
        raise failure


def _logged(path: Any, renamed: bool, key: Key) -> Iterator[NDArray[np.uint64]]:
    for log in open_history(path):
        if not same_key(log.key, describe_key(key)) and not (renamed and _same_form(log.key, key)):
            raise SetupError(
                f"{path} was deduplicated on {log.key}, and cannot be compared on {describe_key(key)}: nothing "
                "would match. Name this dataset's fields that hold the same values in exclude_key=."
            )
        if other_code(log.key, describe_key_and_code(key)):
            raise SetupError(
                f"{path} was deduplicated with a key function that has the name of this one, but other code, so "
                "its digests may match nothing. Pass that run's function as exclude_key=."
            )
        for block in log.read_own():
            yield block.digests


def _of_steps(steps: Steps, keys: Sequence[Key]) -> NDArray[np.uint64]:
    by_key, ours = steps.digests(), list(map(describe_key, keys))
    matching = [digests for its, digests in by_key.items() if any(same_key(its, k) or same_form(its, k) for k in ours)]
    if not matching:
        raise SetupError(
            f"The steps of {steps.run} were logged under the key {' or '.join(by_key)}, and this dataset has "
            f"{' or '.join(ours)}, so nothing would match. Use that run's key."
        )
    return np.concatenate(matching)


def _same_form(description: str, key: Key) -> bool:
    try:
        logged = parse_key(description)
    except DigestError:
        return False
    reordered = (columns := key_columns(key)) and set(key_columns(logged) or ()) == set(columns)
    return key_form(logged) == key_form(key) and not reordered


def _hashed(source: Any, kinds: set[str], version_1: bool, key: Key) -> Iterator[NDArray[np.uint64]]:
    sampled, reuse = 0, ReuseCheck(key)
    for chunk in as_source(source).chunks(Shard(whole=True, version_1=version_1)):
        try:
            chunk = as_version_1_compared(chunk) if version_1 and key is None else _with_field(chunk, key)
            reuse.check(chunk)
            yield chunk.digests(key)
        except Exception as error:
            error.add_note("This is in the records of exclude=. They need the key's fields, or those of exclude_key=.")
            raise
        if sampled < MAX_RECORDS:
            kinds.update(*kinds_of(chunk, key))
            sampled += len(chunk)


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
