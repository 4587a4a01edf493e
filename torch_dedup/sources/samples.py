"""Evidence that records still mean what the log says.

A checkpoint keeps hashes of a few records: of each field, and of the key. If a resume finds the same records with
other keys, the log would recognise none of them. It holds no record itself, since checkpoints get published.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

import numpy as np

from torch_dedup.errors import DigestError, SourceError
from torch_dedup.hashing import Key, digest
from torch_dedup.sources.chunks import Chunk

SIZE = 24
FIRST = 8  # The first records are found again even if the source has grown.
_FIELDS = 64
_CHECKS = 6


class Sample(NamedTuple):
    keys: list[int]  # 0 where the key fails: that is an error once the record is read, unless it is filtered out.
    fields: list[dict[str, int]]


class Finding(Enum):
    SAME = auto()  # The same records have the same keys.
    OTHER_KEYS = auto()  # The same records have other keys.
    PARTLY_SAME = auto()  # The records have a field in common with the earlier ones, but not all.
    UNKNOWN = auto()  # These are other records.


def take_sample(chunks: Iterable[Chunk], key: Key, size: int = SIZE) -> Sample:
    rows = (chunk.take(np.array([row])) for chunk in chunks for row in range(len(chunk)))
    sample = Sample([], [])
    for row in islice(rows, size):
        sample.keys.append(_key_of(row, key))
        sample.fields.append(_fields_of(row))
    return sample


def _key_of(row: Chunk, key: Key) -> int:
    with suppress(Exception):
        return int(row.digests(key)[0])
    return 0


def _fields_of(row: Chunk) -> dict[str, int]:
    hashes = {}
    with suppress(Exception):
        (record,) = row.keyed(None).records()
        fields = (
            record.items() if isinstance(record, Mapping) else enumerate(record if type(record) is tuple else [record])
        )
        for name, value in islice(fields, _FIELDS):
            with suppress(DigestError):
                # Numbers count as their text, so that the cells of a CSV file are recognised under another schema.
                hashes[str(name)] = digest([str(value) if isinstance(value, int | float) else value]) >> 32
    return hashes


def compare(saved: Sample, now: Sample) -> Finding:
    pairs = list(zip(saved.fields, now.fields, strict=False))
    same = [_is_same_record(*pair) for pair in pairs]
    first = pairs[:FIRST]
    # A field that is equal in all records, such as the label of sorted data, tells nothing about them.
    distinctive = [
        name
        for name in (first[0][0] if first else ())
        if all(name in old and old[name] == new.get(name) for old, new in first)
        and (len(first) == 1 or len({old[name] for old, _ in first}) > 1)
    ]
    renamed = bool(first) and not first[0][0].keys() & first[0][1].keys()
    if all(same[:FIRST]) and (distinctive or renamed):
        keys = zip(same, saved.keys, now.keys, strict=False)
        return (
            Finding.OTHER_KEYS
            if any(is_same and old and new and old != new for is_same, old, new in keys)
            else Finding.SAME
        )
    return (
        Finding.PARTLY_SAME if distinctive and saved.keys[: len(first)] != now.keys[: len(first)] else Finding.UNKNOWN
    )


def _is_same_record(old: dict[str, int], new: dict[str, int]) -> bool:
    """Whether they agree in the fields that both have, or in all values under other names."""
    common = old.keys() & new.keys()
    if common and all(old[name] == new[name] for name in common):
        return True
    return bool(old) and sorted(old.values()) == sorted(new.values())


def gained_or_lost_a_field(saved: Sample, now: Sample) -> bool:
    old, new = ({frozenset(fields) for fields in sample.fields} for sample in (saved, now))
    if len(old) != 1 or len(new) != 1:
        return False
    smaller, larger = sorted([*old, *new], key=len)
    return bool(smaller) and smaller < larger


class ReuseCheck:
    """Hashes a chunk's last record again after the next chunk was read, until enough have stayed as they were."""

    def __init__(self, key: Key) -> None:
        self._key, self._checks = key, 0
        self._last: tuple[Chunk, int] | None = None

    def check(self, chunk: Chunk) -> None:
        if self._checks == _CHECKS:
            return
        row = chunk.take(np.array([len(chunk) - 1]))
        now = _key_of(row, self._key)
        if self._last is not None:
            earlier, before = self._last
            if _key_of(earlier, self._key) != before:
                raise SourceError(
                    "A record's key changed while later records were read. Either the source reuses one object or "
                    "buffer, and must yield a copy of it each time, or the key function is not a function of the "
                    "record alone."
                )
            self._checks += now != before
        self._last = (row, now) if self._checks < _CHECKS else None
