"""Shuffles the rows between two bookmarks, in bounded memory.

Each row goes into a random bucket, and a bucket is shuffled as it leaves. That is a true shuffle of all rows that are
held together, and it never needs a second copy of them all.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from torch_dedup.sources.chunks import ArrowChunk
from torch_dedup.sources.file_rows import FileRows
from torch_dedup.sources.formats.base import CHUNK_BYTES, DataFile, longest_entry
from torch_dedup.sources.formats.jsonl import JsonChunk
from torch_dedup.sources.joining import join
from torch_dedup.sources.marks import Bookmark, Skip

_BUCKETS = 16
_ID_BYTES = 8
_OBJECT_BYTES = 48
_MOST_GATHERED = 1024  # Chunks, whose own objects count in no size.


class Held(NamedTuple):
    chunk: FileRows
    size: int


def hold(chunk: FileRows, file: DataFile) -> Held:
    """The chunk with its size. Sizes decide the order, so the length of the file's path must not count."""
    rows = chunk.rows
    if isinstance(rows, JsonChunk):
        size = sum(map(len, rows.lines())) + _OBJECT_BYTES * len(rows)
    elif file.format == "documents":
        size = (file.decompressed_size + 2 * _OBJECT_BYTES) * len(rows)
    elif isinstance(rows, ArrowChunk):
        # A dictionary stores a value once, and a record or a digest takes all of it each time.
        size = rows.batch.nbytes + len(rows) * sum(map(longest_entry, rows.batch.columns))
    else:
        values = (value for record in rows.records() for value in record.values())
        size = sum(2 * _OBJECT_BYTES + (len(value) if isinstance(value, bytes) else 0) for value in values)
    return Held(chunk, size + _ID_BYTES * len(rows))


def shuffle(items: Iterable[Held | Bookmark | Skip], limit: int, seed: int) -> Iterator[FileRows | Bookmark | Skip]:
    """A full buffer lets its fullest bucket go, and a bookmark all. A `Skip` may only follow another mark.

    Rows leave at the pace at which new ones come in. So reading never pauses, and the old rows and the new fill the
    buffer only once.
    """
    leaving: Iterator[tuple[FileRows | Bookmark, int]] = iter(())
    buffer: _Buffer | None = None
    surplus = 0
    for item in items:
        if isinstance(item, Held):
            # Seeded by its first row, so that it does not matter what was skipped before.
            buffer = buffer or _Buffer(limit, [seed, *item.chunk.ids[:1].tolist()])
            buffer.add(item)
            surplus += item.size
            while surplus > 0 and (left := next(leaving, None)):
                surplus -= left[1]
                yield left[0]
            while buffer.size > limit:
                yield from (each for each, _ in leaving)
                leaving, surplus = buffer.pop_fullest(), 0
            continue
        yield from (each for each, _ in leaving)
        if isinstance(item, Skip):
            yield item
        else:
            leaving, buffer, surplus = chain(buffer.pop_all() if buffer else (), [(item, 0)]), None, 0
    yield from (each for each, _ in leaving)


class _Buffer:
    def __init__(self, limit: int, seed: list[int]) -> None:
        self.size = 0
        self._chunk_bytes = min(CHUNK_BYTES, limit // _BUCKETS)
        self._generator = np.random.default_rng(seed)
        self._buckets: list[list[Held]] = [[] for _ in range(_BUCKETS)]
        self._gathered: list[Held] = []  # Small chunks are joined before they are cut up.
        self._gathered_size = 0

    def add(self, held: Held) -> None:
        self._gathered.append(held)
        self.size += held.size
        self._gathered_size += held.size
        if 2 * self._gathered_size >= self._chunk_bytes or len(self._gathered) == _MOST_GATHERED:
            self._scatter()

    def _scatter(self) -> None:
        if not self._gathered:
            return
        joined, size = join([each.chunk for each in self._gathered]), self._gathered_size
        self._gathered, self._gathered_size = [], 0
        draws = self._generator.integers(_BUCKETS, size=len(joined), dtype=np.uint8)
        shares = [(bucket, np.flatnonzero(draws == number)) for number, bucket in enumerate(self._buckets)]
        # Bad lines without a row join other rows.
        shares = [share for share in shares if len(share[1])] or [(max(self._buckets, key=_size), np.arange(0))]
        self.size -= size
        for bucket, rows in shares:
            bucket.append(Held(joined.take(rows), size * len(rows) // max(1, len(joined))))
            self.size += bucket[-1].size
        bucket[-1].chunk.bad_lines = joined.bad_lines

    def pop_fullest(self) -> Iterator[Held]:
        self._buckets.sort(key=_size)
        fullest, self._buckets[-1] = self._buckets[-1], []
        self.size -= _size(fullest)
        return self._shuffled(fullest)

    def pop_all(self) -> Iterator[Held]:
        """A bucket that was emptied lately has only the latest rows, so each small one leaves with a large one."""
        self._scatter()
        self._buckets.sort(key=_size)
        while self._buckets:
            yield from self._shuffled(self._buckets.pop() + self._buckets.pop(0))

    def _shuffled(self, held: list[Held]) -> Iterator[Held]:
        if not held:
            return iter(())
        joined, size = join([each.chunk for each in held]), _size(held)
        count = max(1, min(len(joined), -(-size // self._chunk_bytes)))
        order = np.array_split(self._generator.permutation(len(joined)), count)
        chunks = [Held(joined.take(rows), size // count) for rows in order]
        chunks[0].chunk.bad_lines = joined.bad_lines
        return iter(chunks)


def _size(held: list[Held]) -> int:
    return sum(each.size for each in held)
