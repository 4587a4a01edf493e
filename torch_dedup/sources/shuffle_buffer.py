"""Shuffles the rows between two bookmarks, in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from torch_dedup.sources.chunks import ArrowChunk
from torch_dedup.sources.file_rows import FileRows
from torch_dedup.sources.formats.base import CHUNK_BYTES, DataFile, longest_entry
from torch_dedup.sources.formats.jsonl import JsonChunk
from torch_dedup.sources.joining import join
from torch_dedup.sources.marks import Bookmark, Skip

_ROW_BYTES = 24  # Its ID, twice while it is joined, and its place in the permutation.
_OBJECT_BYTES = 48
_CHUNK_OBJECT_BYTES = 1024


class Held(NamedTuple):
    chunk: FileRows
    size: int


def hold(chunk: FileRows, file: DataFile) -> Held:
    """The chunk in its compact form. Its size decides the order, so the length of the file's path must not count."""
    rows = chunk.rows
    if isinstance(rows, JsonChunk):
        lines = rows.lines()
        size = sum(map(len, lines)) + _OBJECT_BYTES * len(lines)
        chunk = join([chunk])  # Only the lines, also if they were parsed already.
    elif file.format == "documents":
        size = file.decompressed_size * len(rows)
    elif isinstance(rows, ArrowChunk):
        # A dictionary stores a value once, and a record or a digest takes all of it each time.
        size = rows.batch.nbytes + len(rows) * sum(map(longest_entry, rows.batch.columns))
    else:
        values = (value for record in rows.records() for value in record.values())
        size = sum(2 * _OBJECT_BYTES + len(value) * isinstance(value, bytes) for value in values)
    return Held(chunk, size + _ROW_BYTES * len(rows) + _CHUNK_OBJECT_BYTES)


def shuffle(items: Iterable[Held | Bookmark | Skip], limit: int, seed: int) -> Iterator[FileRows | Bookmark | Skip]:
    """A full buffer lets a random half go, and a bookmark all. A `Skip` may only follow another mark.

    Shuffled rows go out at the pace at which new ones come in. So reading never pauses, and both together fill the
    buffer only once.
    """
    ready = deque[tuple[FileRows | Bookmark | Skip, int]]()
    held: list[Held] = []
    size = surplus = 0
    for item in items:
        if isinstance(item, Skip):
            ready.append((item, 0))
            continue
        if isinstance(item, Held):
            held.append(item)
            size, surplus = size + item.size, surplus + item.size
        turns_over = isinstance(item, Bookmark) or size > limit
        while ready and (surplus > 0 or turns_over):
            surplus -= ready[0][1]
            yield ready.popleft()[0]
        if turns_over:
            held = _shuffled(held, size, min(CHUNK_BYTES, limit // 16), seed)
            kept = 0 if isinstance(item, Bookmark) else len(held) // 2
            ready.extend(held[: len(held) - kept])
            del held[: len(held) - kept]
            size, surplus = sum(each.size for each in held), 0
        if isinstance(item, Bookmark):
            ready.append((item, 0))
    while ready:
        yield ready.popleft()[0]


def _shuffled(held: list[Held], size: int, chunk_bytes: int, seed: int) -> list[Held]:
    """Empties `held` as it goes, so that no more than two copies of a row exist."""
    if not held:
        return []
    joined = join([each.chunk for each in held])
    held.clear()
    # Seeded by what it shuffles, so that it does not matter what was skipped before.
    order = np.random.default_rng([seed, *joined.ids[:8].tolist()]).permutation(len(joined))
    count = max(1, min(len(joined), -(-size // chunk_bytes)))
    chunks = [Held(joined.take(rows), size // count) for rows in np.array_split(order, count)]
    chunks[0].chunk.bad_lines = joined.bad_lines
    return chunks
