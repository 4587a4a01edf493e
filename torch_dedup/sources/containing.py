"""Excludes records that hold a benchmark's items somewhere inside them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SetupError
from torch_dedup.hashing import Key, check_key
from torch_dedup.hashing.frames import Ints
from torch_dedup.hashing.key_values import encode_records
from torch_dedup.index.items import ItemIndex
from torch_dedup.sources.adapt import as_source
from torch_dedup.sources.base import Shard
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.file_source import FileSource
from torch_dedup.sources.keys import encoded_keys, key_values

_SAMPLE = 64
_WORD = re.compile("[!-~]+")


@dataclass(frozen=True)
class _Items:
    values: list[Any]
    index: ItemIndex


class Containing:
    """For `exclude=`: the records whose key contains one of these items, such as a benchmark's questions.

    Letter case, punctuation, a template that the items share and a changed word in a long item hide nothing.

    Args:
        source: The items: a list, a file, a dataset or any other source. It is read once, when first needed.
        key: The part of an item to look for. It is needed if the items have several fields.
    """

    def __init__(self, source: Any, key: Key = None) -> None:
        check_key(key)
        if isinstance(source, list | tuple) and source and all(map(_names_a_file, source)):
            raise SetupError(
                f"Containing was given texts that name files, such as {source[0]!r}. To look for what the files "
                "hold, pass `Path`s or FileSource([...])."
            )
        self.source, self.key = source, key

    def __repr__(self) -> str:
        return f"Containing({self.name}, key={self.key!r})"

    @property
    def name(self) -> str:
        """What to call the items in a message."""
        source = self.source
        if isinstance(source, FileSource):
            return ", ".join(source.paths[:3]) + ", ..." * (len(source.paths) > 3)
        return os.fspath(source) if isinstance(source, str | os.PathLike) else f"a {type(source).__name__}"

    @property
    def item_count(self) -> int:
        """Items with the same words count once."""
        return len(self._items.index.numbers)

    @property
    def without_shingles(self) -> int:
        """How many items are too short, or all template, and so match only a record with just their words."""
        return self._items.index.without_shingles

    @property
    def fingerprint(self) -> str:
        """Equal for equal sets of items, whatever their order and file."""
        return f"containing {self._items.index.fingerprint}"

    def check_key_holds_text(self, chunk: Chunk, key: Key) -> None:
        """Refuses a key that is only an ID or a URL of the records, and would hide the text beside it."""
        if key is None or self.without_shingles == self.item_count:
            return
        first = chunk.take(np.arange(min(len(chunk), _SAMPLE)))
        keys = key_values(first.keyed(key), key)
        if all(map(_is_one_word, keys)) and not all(map(_is_one_word, first.keyed(None).records())):
            raise SetupError(
                f"{self!r} looks in the key, which holds values such as {keys[0]!r}, so it would find nothing. "
                "Name the field that holds the text with exclude_key=."
            )

    def matches(self, chunk: Chunk, key: Key) -> NDArray[np.bool_]:
        """Whether each record's `key` contains an item."""
        found = np.zeros(len(chunk), np.bool_)
        found[self.pairs(chunk, key)[0]] = True
        return found

    def pairs(self, chunk: Chunk, key: Key) -> tuple[Ints, Ints]:
        """A record's row and an item's number for each item that a record contains, in order of rows.

        An item's number is its position in the source. Of items with the same words, the first is named.
        """
        return self._items.index.search(encoded_keys(chunk.keyed(key), key))

    def texts(self, numbers: Iterable[int]) -> list[str]:
        """These items, for a report."""
        return [as_text(self._items.values[number]) for number in numbers]

    @cached_property
    def _items(self) -> _Items:
        values: list[Any] = []
        try:
            for chunk in as_source(self.source).chunks(Shard(whole=True)):
                values += key_values(chunk.keyed(self.key), self.key)
            keys = encode_records(values)
        except DigestError as error:
            raise DigestError(f"In the items of {self.name}: {error}") from error
        if self.key is None and values and isinstance(values[0], Mapping) and len(values[0]) > 1:
            raise SetupError(
                f"The items of {self!r} have the fields {', '.join(map(repr, values[0]))}, and a record rarely "
                "holds them all. Name the one to look for, such as the question, with key=. A list names several."
            )
        index = ItemIndex(keys) if values else None
        if index is None or not len(index.numbers):
            raise SetupError(f"{self!r} has no item with any words, so it would exclude nothing. Check it and key=.")
        return _Items(values, index)


def _is_one_word(value: Any) -> bool:
    """Whether each field is a number, or ASCII text without a space."""
    has_fields = isinstance(value, list | tuple) and len(value) <= 4  # A longer one may be token IDs.
    fields = value.values() if isinstance(value, Mapping) else value if has_fields else [value]
    return all(
        _WORD.fullmatch(field) if isinstance(field, str) else isinstance(field, Number | UUID | date | None)
        for field in fields
    )


def _names_a_file(item: Any) -> bool:
    return isinstance(item, str) and os.path.isfile(item)


def as_text(value: Any) -> str:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return " ".join(as_text(item) for item in value if item is not None)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
