"""Counts the duplicates in files."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SetupError, SourceError
from torch_dedup.hashing import Key, describe_key, digest, key_columns
from torch_dedup.index import DigestCounter, DigestSet
from torch_dedup.offline.hints import SAMPLE_ROWS, Digests, HintFinder
from torch_dedup.offline.inputs import Files, Inputs
from torch_dedup.offline.parallel import in_order
from torch_dedup.offline.previews import preview
from torch_dedup.offline.report import FileCount, Repeat, ScanReport, Stretch
from torch_dedup.sources.chunks import Chunk

Integers = NDArray[np.int64]

_MOST_STRETCHES = 200
_CHUNKS_AHEAD = 256  # Only their digests wait, so a thread can get far into a file that cannot be cut.
_BLANKS: tuple[Any, ...] = (None, "", b"", [])


class _Hashed(NamedTuple):
    piece: int
    first_row: int  # Within the piece.
    digests: Digests
    for_hints: list[Digests]


def scan(
    files: Files,
    key: Key = None,
    *,
    exclude: Any = None,
    top: int = 10,
    threads: int | None = None,
    progress: bool = False,
) -> ScanReport:
    """Counts the records that training would drop as duplicates.

    Args:
        files: Paths, or a `FileSource` for files that need options.
        key: What makes two records equal, as in training.
        exclude: Data, a log or a checkpoint whose overlap with the files is counted.
        top: How many of the most repeated records to show.
        threads: By default, one a core.
        progress: Whether to draw a bar on standard error.
    """
    if top < 0:
        raise SetupError(f"top= must not be negative, and is {top}.")
    inputs = Inputs(files, key, exclude, threads)
    names = key_columns(key)
    sample = _first_records(inputs) if key is None else []
    finder = HintFinder(sample)

    def hash_piece(piece: int) -> Iterator[_Hashed]:
        row = 0
        for chunk in inputs.read(piece, names):
            yield _Hashed(piece, row, chunk.digests(key), finder.digests(chunk) if sample else [])
            row += len(chunk)

    # Most records occur once, so a set of all and a count of the rest is the smallest that will do.
    seen, repeats = DigestSet(), DigestCounter()
    leaders, stream = _Leaders(top), _Stream()
    per_file = np.zeros((len(inputs.paths), 2), np.int64)
    excluded = excluded_unique = 0
    chunks = in_order(hash_piece, range(len(inputs.pieces)), threads=inputs.threads, ahead=_CHUNKS_AHEAD)
    with closing(chunks), inputs.progress("scan", progress) as advance:
        for piece, first_row, digests, for_hints in chunks:
            new = seen.insert(digests)
            rows = np.flatnonzero(~new)
            repeated = digests[rows]
            leaders.add(repeated, repeats.add(repeated) + 2, piece, rows + first_row)
            stream.add(len(digests), rows)
            finder.add(for_hints, new)
            per_file[inputs.file_of_piece[piece]] += len(digests), len(rows)
            if inputs.excluded is not None:
                overlap = inputs.excluded.contains(digests)
                excluded += int(np.count_nonzero(overlap))
                excluded_unique += int(np.count_nonzero(overlap & new))
            advance(piece, stream.records)

    null, empty = (
        int(seen.contains(blank).sum() + repeats.get(blank).sum())
        for blank in _blank_digests(key, names or list(sample[0] if sample else ()))
    )
    unique = len(seen)
    seen.clear()
    counts, sizes = np.unique(repeats.items()[1] + 1, return_counts=True)
    spread = {1: unique - len(repeats), **dict(zip(counts.tolist(), sizes.tolist(), strict=True))}
    return ScanReport(
        key=describe_key(key),
        records=stream.records,
        unique=unique,
        duplicates=stream.records - unique,
        null_keys=null,
        empty_keys=empty,
        excluded=None if exclude is None else excluded,
        excluded_unique=None if exclude is None else excluded_unique,
        files=[FileCount(path, *pair) for path, pair in zip(inputs.paths, per_file.tolist(), strict=True)],
        most_repeated=leaders.with_previews(inputs, key),
        hints=finder.hints(),
        repeat_counts={count: size for count, size in spread.items() if size},
        stream=stream.stretches(),
    )


def _first_records(inputs: Inputs) -> list[dict[str, Any]]:
    for piece in range(len(inputs.pieces)):
        for chunk in inputs.read(piece):
            return _to_records(chunk, np.arange(min(len(chunk), SAMPLE_ROWS)))
    return []


def _blank_digests(key: Key, names: list[str]) -> tuple[Digests, Digests]:
    """The digests of keys that are all null, and of the others that hold nothing."""
    if not names:
        digests = [digest(blank) for blank in _BLANKS]
    else:
        mixed = len(names) <= 5
        rows = product(_BLANKS, repeat=len(names)) if mixed else ([blank] * len(names) for blank in _BLANKS)
        digests = []
        for row in rows:
            try:
                digests.append(digest(dict(zip(names, row, strict=True)), key))
            except DigestError:  # The key takes no such value, so no record had one.
                digests.append(0)
    return np.array(digests[:1], np.uint64), np.array(list(set(digests) - {digests[0]}), np.uint64)


class _Leaders:
    """The most repeated records so far, and where to read each again. Of equals, the first to get there wins."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._counts: dict[int, int] = {}  # By digest, the highest first.
        self._places: dict[int, tuple[int, int]] = {}

    def add(self, digests: Digests, counts: Integers, piece: int, rows: Integers) -> None:
        floor = min(self._counts.values(), default=np.inf) if len(self._counts) == self._size else 0
        if not (above := np.flatnonzero(counts > floor)).size:
            return
        above = above[np.argsort(-counts[above], kind="stable")]
        highest = np.sort(np.unique(digests[above], return_index=True)[1])
        for i in above[highest[: self._size]].tolist():
            value = digests.item(i)
            self._counts.pop(value, None)
            self._counts[value] = counts.item(i)
            self._places.setdefault(value, (piece, rows.item(i)))
        self._counts = dict(sorted(self._counts.items(), key=lambda item: -item[1])[: self._size])
        self._places = {value: self._places[value] for value in self._counts}

    def with_previews(self, inputs: Inputs, key: Key) -> list[Repeat]:
        wanted: dict[int, dict[int, int]] = defaultdict(dict)
        for value, (piece, row) in self._places.items():
            wanted[piece][row] = value

        def read_again(piece: int) -> Iterator[tuple[int, str]]:
            start = 0
            for chunk in inputs.read(piece, key_columns(key)):
                for row, value in wanted[piece].items():
                    if start <= row < start + len(chunk):
                        yield value, _preview_row(chunk, row - start, key)
                start += len(chunk)
                if start > max(wanted[piece]):
                    return

        with closing(in_order(read_again, wanted, threads=inputs.threads, ahead=self._size + 1)) as found:
            previews = dict(found)
        return [Repeat(count, f"{value:016x}", previews[value]) for value, count in self._counts.items()]


def _preview_row(chunk: Chunk, row: int, key: Key) -> str:
    records = _to_records(chunk, np.array([row]))
    return preview(records[0], key) if records else "(holds a value that Python cannot represent)"


def _to_records(chunk: Chunk, rows: Integers) -> list[dict[str, Any]]:
    """None of them if one has no Python form, such as a date past the year 9999. They still have digests."""
    try:
        return chunk.take(rows).records()
    except SourceError:
        return []


class _Stream:
    """Duplicates by position, in stretches that double in length as the stream grows."""

    def __init__(self) -> None:
        self.records = 0
        self._length = 1
        self._duplicates: Integers = np.zeros(_MOST_STRETCHES, np.int64)

    def add(self, records: int, duplicate_rows: Integers) -> None:
        start, self.records = self.records, self.records + records
        while self.records > self._length * _MOST_STRETCHES:
            self._length *= 2
            self._duplicates = np.pad(self._duplicates.reshape(-1, 2).sum(1), (0, _MOST_STRETCHES // 2))
        self._duplicates += np.bincount((duplicate_rows + start) // self._length, minlength=_MOST_STRETCHES)

    def stretches(self) -> list[Stretch]:
        starts = range(0, self.records, self._length)
        return [
            Stretch(min(self._length, self.records - start), duplicates)
            for start, duplicates in zip(starts, self._duplicates.tolist(), strict=False)
        ]
