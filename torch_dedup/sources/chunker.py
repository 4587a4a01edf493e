"""Cuts a stream into chunks that are bounded in records, bytes and the time it takes to read them."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.errors import SourceError
from torch_dedup.sources.chunks import ArrowChunk, Chunk, RecordChunk

MAX_RECORDS = 8192
MAX_BYTES = 8 << 20
MAX_SECONDS = 0.01
_MAX_STRIDE = 512
_MAX_ARROW_ROWS = 1 << 16
_PROOFS = 6
_BULK = (Chunk, pa.RecordBatch, pa.Table)


class Chunker:
    """`items` are single records, or else chunks and Arrow data."""

    def __init__(self, items: Iterable[Any], digests: Callable[[Chunk], NDArray[np.uint64]]) -> None:
        self._items, self._digests = iter(items), digests
        self._chunks: Iterator[Chunk] | None = None
        self._started = self._ended = False
        self._stride = 1  # The clock and a record's size are looked at once in this many records.
        # A record that is hashed before and after each read, until enough others have proved to be separate.
        self._witness: RecordChunk | None = None
        self._proofs = 0
        self._failure: Exception | None = None
        self.appetite = MAX_RECORDS

    def read(self, size: int) -> Chunk | None:
        records: list[Any] = []
        if not self._started:
            self._started = True
            records += islice(self._items, 1)
            if records and isinstance(records[0], _BULK):
                self._chunks = bulk_chunks(chain(records, self._items))
            elif records:
                self._witness = RecordChunk(records[:1])
        if self._chunks is not None:
            chunk = next(self._chunks, None)
            self.appetite = len(chunk or ())
            return chunk
        if self._failure is not None:
            raise self._failure
        before = None if self._witness is None else self._digests(self._witness)[0]
        try:
            self._read_records(records, min(size, MAX_RECORDS))
        except Exception as error:
            if not records:
                raise
            self._failure = error
        if before is not None and records:
            self._check_witness(before, RecordChunk(records[-1:]))
        return RecordChunk(records) if records else None

    def _read_records(self, records: list[Any], size: int) -> None:
        begun = now = perf_counter()
        budget = MAX_BYTES
        while len(records) < size and budget > 0 and now - begun < MAX_SECONDS and not self._ended:
            stride, before, then = min(self._stride, size - len(records)), len(records), now
            records.extend(islice(self._items, stride))
            self._ended = len(records) - before < stride
            if len(records) == before:
                return
            each, now = _bytes_of(records[-1]), perf_counter()
            budget -= stride * each
            self.appetite = max(1, min(MAX_RECORDS, MAX_BYTES // each))
            quick = now - then < MAX_SECONDS / 8
            self._stride = max(1, min(2 * self._stride if quick else stride // 2, _MAX_STRIDE, self.appetite // 8))

    def _check_witness(self, before: np.uint64, latest: RecordChunk) -> None:
        assert self._witness is not None
        if self._digests(self._witness)[0] != before:
            raise SourceError(
                "A record's key changed while later records were read. Either the source reuses one object or "
                "buffer, and must yield a copy of it each time, or the key function is not a function of the "
                "record alone."
            )
        self._proofs += int(self._digests(latest)[0] != before)
        self._witness = latest if self._proofs < _PROOFS else None


def bulk_chunks(items: Iterable[Any]) -> Iterator[Chunk]:
    for item in items:
        if not isinstance(item, _BULK):
            raise SourceError(f"The source gave Arrow batches and then a {type(item).__name__}. Give only one kind.")
        if isinstance(item, Chunk):
            yield from filter(len, [item])
            continue
        for batch in item.to_batches() if isinstance(item, pa.Table) else [item]:
            rows = min(_MAX_ARROW_ROWS, MAX_BYTES * len(batch) // max(1, batch.nbytes)) or 1
            yield from (ArrowChunk(batch.slice(start, rows)) for start in range(0, len(batch), rows))


def _bytes_of(value: Any, depth: int = 0) -> int:
    """A rough size, quickly: long containers are judged by their first items."""
    if isinstance(value, str | bytes | int | float) or depth > 8:
        return sys.getsizeof(value)
    if isinstance(value, dict | Mapping | list | tuple):
        items = list(islice(value.values() if isinstance(value, Mapping) else value, 32))
        if len(items) > 8 and not isinstance(value, Mapping) and isinstance(items[0], int | float):
            return 40 * len(value)
        return 64 + sum(_bytes_of(item, depth + 1) for item in items) * len(value) // max(1, len(items))
    if isinstance(size := getattr(value, "nbytes", None), int | np.integer):
        return 128 + int(size)
    if hasattr(value, "getbands"):  # A PIL image.
        return 4 * int(value.width * value.height) + 128
    if dataclasses.is_dataclass(value):
        return _bytes_of([getattr(value, field.name, None) for field in dataclasses.fields(value)], depth)
    return sys.getsizeof(value) + _bytes_of(getattr(value, "__dict__", 0), depth + 4)
