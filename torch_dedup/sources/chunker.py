"""Cuts a stream into chunks that are bounded in records, bytes and the time it takes to read them."""

import dataclasses
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa

from torch_dedup.errors import SourceError
from torch_dedup.sources.chunks import ArrowChunk, Chunk, RecordChunk
from torch_dedup.sources.marks import Bookmark, Skip

MAX_RECORDS = 8192
MAX_BYTES = 8 << 20
MAX_SECONDS = 0.01
_MAX_STRIDE = 512
_MAX_ARROW_ROWS = 1 << 16
_BULK = (Chunk, pa.RecordBatch, pa.Table)


class Chunker:
    """`items` are single records, or else chunks and Arrow data with marks between them."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)
        self._is_bulk = False
        self._slices: deque[Chunk | Bookmark | Skip] = deque()  # What is left of the last bulk item.
        self._started = self._ended = False
        self._stride = 1  # The clock and a record's size are looked at once in this many records.
        self._failure: Exception | None = None
        self.most_records = MAX_RECORDS  # How many records one chunk of this source should have at most.

    def read(self, size: int) -> Chunk | Bookmark | Skip | None:
        """About `size` more records, or as many as the source gives at once. None at the end."""
        records: list[Any] = []
        if not self._started:
            self._started = True
            records += islice(self._items, 1)
            if records and isinstance(records[0], (*_BULK, Bookmark, Skip)):
                self._is_bulk, self._items = True, chain(records, self._items)
            elif records:
                return RecordChunk(records)  # By itself, so that a source that reuses its buffer shows at once.
        if self._is_bulk:
            return self._read_bulk()
        if self._failure is not None:
            raise self._failure
        try:
            self._read_records(records, min(size, MAX_RECORDS))
        except Exception as error:
            if not records:
                raise
            self._failure = error  # The records before it come first.
        return RecordChunk(records) if records else None

    @property
    def is_inside_an_item(self) -> bool:
        """Whether the source has given records that `read` has not returned yet."""
        return bool(self._slices)

    def _read_bulk(self) -> Chunk | Bookmark | Skip | None:
        for item in () if self._slices else self._items:
            self._slices += [item] if isinstance(item, Bookmark | Skip) else bulk_chunks([item])
            if self._slices:
                break
        result = self._slices.popleft() if self._slices else None
        if isinstance(result, Chunk):
            self.most_records = max(1, len(result))
        return result

    def _read_records(self, records: list[Any], size: int) -> None:
        begun = now = perf_counter()
        budget = MAX_BYTES
        while len(records) < size and budget > 0 and now - begun < MAX_SECONDS and not self._ended:
            stride, before, then = min(self._stride, size - len(records)), len(records), now
            records.extend(islice(self._items, stride))
            self._ended = len(records) - before < stride
            if len(records) == before:
                return
            each, now = bytes_of(records[-1]), perf_counter()
            budget -= stride * each
            self.most_records = max(1, min(MAX_RECORDS, MAX_BYTES // each))
            quick = now - then < MAX_SECONDS / 8
            self._stride = max(1, min(2 * self._stride if quick else stride // 2, _MAX_STRIDE, self.most_records // 8))


def bulk_chunks(items: Iterable[Any]) -> Iterator[Chunk]:
    for item in items:
        if not isinstance(item, _BULK):
            raise SourceError(f"The source gave Arrow batches and then a {type(item).__name__}. Give only one kind.")
        if isinstance(item, Chunk):
            yield from [item] if len(item) or item.bad_lines else []
            continue
        for batch in item.to_batches() if isinstance(item, pa.Table) else [item]:
            rows = min(_MAX_ARROW_ROWS, MAX_BYTES * len(batch) // max(1, batch.nbytes)) or 1
            yield from (ArrowChunk(batch.slice(start, rows)) for start in range(0, len(batch), rows))


def bytes_of(value: Any, depth: int = 0) -> int:
    """A rough size, quickly: long containers are judged by their first items."""
    if isinstance(value, str | bytes | int | float) or depth > 8:
        return sys.getsizeof(value)
    if isinstance(value, dict | Mapping | list | tuple):
        items = list(islice(value.values() if isinstance(value, Mapping) else value, 32))
        if len(items) > 8 and not isinstance(value, Mapping) and isinstance(items[0], int | float):
            return 40 * len(value)
        return 64 + sum(bytes_of(item, depth + 1) for item in items) * len(value) // max(1, len(items))
    if isinstance(size := getattr(value, "nbytes", None), int | np.integer):
        return 128 + int(size)
    if hasattr(value, "getbands"):  # A PIL image.
        return 4 * int(value.width * value.height) + 128
    if dataclasses.is_dataclass(value):
        return bytes_of([getattr(value, field.name, None) for field in dataclasses.fields(value)], depth)
    return sys.getsizeof(value) + bytes_of(getattr(value, "__dict__", 0), depth + 4)
