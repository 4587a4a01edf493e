"""Counts the duplicates in files."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from torch_dedup.errors import DigestError, SetupError, SourceError
from torch_dedup.hashing import Key, describe_key, digest, key_columns
from torch_dedup.offline.buckets import Buckets, Digests, Integers
from torch_dedup.offline.hints import SAMPLE_ROWS, HintFinder
from torch_dedup.offline.inputs import Files, Inputs
from torch_dedup.offline.parallel import in_order
from torch_dedup.offline.previews import preview
from torch_dedup.offline.report import FileCount, Repeat, ScanReport, Stretch
from torch_dedup.sources.chunks import Chunk
from torch_dedup.tables import DigestCounter

_MOST_STRETCHES = 120
_CHUNKS_AHEAD = 256  # Only their digests wait, so a thread can get far into a file that cannot be cut.
_BLANKS: tuple[Any, ...] = (None, "", b"", [])


class _Leader(NamedTuple):
    times: int
    position: int  # Of its first copy.
    digest: int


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

    def hash_piece(piece: int) -> Iterator[tuple[int, Digests, list[Digests]]]:
        for chunk in inputs.read(piece, names):
            yield piece, chunk.digests(key), finder.digests(chunk)

    piece_sizes = np.zeros(len(inputs.pieces), np.int64)
    chunks = in_order(hash_piece, range(len(inputs.pieces)), threads=inputs.threads, ahead=_CHUNKS_AHEAD)
    with Buckets() as buckets:
        with closing(chunks), inputs.progress("scan", progress) as advance:
            for piece, digests, partial_digests in chunks:
                buckets.add(digests)
                finder.add(digests, partial_digests)
                piece_sizes[piece] += len(digests)
                advance(piece, buckets.records)
        hints = finder.finish()
        file_sizes = np.zeros(len(inputs.paths), np.int64)
        np.add.at(file_sizes, inputs.file_of_piece, piece_sizes)
        tally = _Tally(file_sizes, _blank_digests(key, names or list(sample[0] if sample else ())), top)
        tally.count(buckets, inputs)

    records, duplicates = buckets.records, int(tally.by_file.sum())
    previews = _read_previews(inputs, key, np.cumsum(piece_sizes), [each.position for each in tally.leaders])
    starts = range(0, records, tally.stretch)
    return ScanReport(
        key=describe_key(key),
        records=records,
        unique=records - duplicates,
        duplicates=duplicates,
        null_keys=int(tally.blanks[0]),
        empty_keys=int(tally.blanks[1:].sum()),
        excluded=None if exclude is None else tally.excluded,
        excluded_unique=None if exclude is None else tally.excluded_unique,
        files=list(map(FileCount, inputs.paths, file_sizes.tolist(), tally.by_file.tolist())),
        most_repeated=[Repeat(n, f"{value:016x}", previews[position]) for n, position, value in tally.leaders],
        hints=hints,
        repeat_counts=dict(sorted(tally.repeat_counts.items())),
        stream=list(map(Stretch, (min(tally.stretch, records - n) for n in starts), tally.by_stretch.tolist())),
    )


class _Tally:
    def __init__(self, file_sizes: Integers, blank_digests: Digests, top: int) -> None:
        self._file_ends, self._blank_digests, self._top = np.cumsum(file_sizes), blank_digests, top
        self.stretch = _round_up(int(file_sizes.sum()) / _MOST_STRETCHES)
        self.by_file: Integers = np.zeros(len(file_sizes), np.int64)
        self.by_stretch: Integers = np.zeros(_MOST_STRETCHES, np.int64)
        self.blanks: Integers = np.zeros(len(blank_digests), np.int64)
        self.repeat_counts: Counter[int] = Counter()
        self.leaders: list[_Leader] = []
        self.excluded = self.excluded_unique = 0

    def count(self, buckets: Buckets, inputs: Inputs) -> None:
        def count_group(group: range) -> Iterator[tuple[Digests, Integers, Integers, Integers, Integers]]:
            digests, positions = buckets.read(group)
            counter = DigestCounter()
            counter.reserve(min(len(digests), 1 << 20))
            first = counter.add(digests) == 0
            distinct, blanks = digests[first], counter.get(self._blank_digests)
            yield distinct, counter.get(distinct), positions[first], positions[~first], blanks

        with closing(in_order(count_group, buckets.groups(), threads=inputs.threads, ahead=2)) as groups:
            for distinct, times, first_positions, duplicate_positions, blanks in groups:
                self.blanks += blanks
                self._add_duplicates(duplicate_positions)
                self._add_distinct(distinct, times, first_positions)
                overlap = times[inputs.excluded(distinct)]
                self.excluded += int(overlap.sum())
                self.excluded_unique += len(overlap)

    def _add_duplicates(self, positions: Integers) -> None:
        files = np.searchsorted(self._file_ends, positions, side="right")
        self.by_file += np.bincount(files, minlength=len(self.by_file))
        self.by_stretch += np.bincount(positions // self.stretch, minlength=_MOST_STRETCHES)

    def _add_distinct(self, digests: Digests, times: Integers, positions: Integers) -> None:
        repeated = np.flatnonzero(times > 1)
        values, sizes = np.unique(times[repeated], return_counts=True)
        self.repeat_counts += Counter(dict(zip(values.tolist(), sizes.tolist(), strict=True)))
        self.repeat_counts += Counter({1: len(times) - len(repeated)})
        if self.leaders and len(self.leaders) == self._top:
            repeated = repeated[times[repeated] >= self.leaders[-1].times]
        best = repeated[np.lexsort((positions[repeated], -times[repeated]))[: self._top]]
        self.leaders += map(_Leader, times[best].tolist(), positions[best].tolist(), digests[best].tolist())
        self.leaders = sorted(self.leaders, key=lambda each: (-each.times, each.position))[: self._top]


def _round_up(number: float) -> int:
    """The first of 1, 2, 5, 10, 20... that is not less."""
    return next(n for power in range(19) for lead in (1, 2, 5) if (n := int(lead * 10**power)) >= number)


def _blank_digests(key: Key, names: list[str]) -> Digests:
    """First the digest of a key that is all null, then those of the other keys that hold nothing."""
    if not names:
        return np.array(list(dict.fromkeys(map(digest, _BLANKS))), np.uint64)
    mixed = len(names) <= 4
    digests = []
    for row in product(_BLANKS, repeat=len(names)) if mixed else ([blank] * len(names) for blank in _BLANKS):
        try:
            digests.append(digest(dict(zip(names, row, strict=True)), key))
        except DigestError:  # The key takes no such value, so no record had one.
            digests.append(0)
    return np.array(list(dict.fromkeys(digests)), np.uint64)


def _first_records(inputs: Inputs) -> list[dict[str, Any]]:
    chunk = inputs.first_chunk()
    return _to_records(chunk, np.arange(min(len(chunk), SAMPLE_ROWS))) if chunk else []


def _read_previews(inputs: Inputs, key: Key, piece_ends: Integers, positions: list[int]) -> dict[int, str]:
    wanted: dict[int, list[int]] = defaultdict(list)
    for position in sorted(positions, reverse=True):
        wanted[int(np.searchsorted(piece_ends, position, side="right"))].append(position)

    def read_again(piece: int) -> Iterator[tuple[int, str]]:
        start, left = int(piece_ends[piece - 1]) if piece else 0, wanted[piece]
        for chunk in inputs.read(piece, key_columns(key)):
            while left and left[-1] < start + len(chunk):
                records = _to_records(chunk, np.array([left[-1] - start]))
                yield left.pop(), preview(records[0], key) if records else "(Python cannot represent it)"
            if not left:
                return
            start += len(chunk)
        raise SourceError(f"{inputs.pieces[piece][0].path} changed during the scan. Scan again.")

    with closing(in_order(read_again, wanted, threads=inputs.threads, ahead=len(positions) + 1)) as previews:
        return dict(previews)


def _to_records(chunk: Chunk, rows: Integers) -> list[dict[str, Any]]:
    """None of them if one has no Python form, such as a date past the year 9999. They still have digests."""
    try:
        return chunk.take(rows).records()
    except SourceError:
        return []
