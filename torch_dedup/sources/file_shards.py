"""Files as a source: one worker's rounds of a pass, read, shuffled and bookmarked."""

import heapq
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

import numpy as np
from xxhash import xxh3_64_hexdigest

from torch_dedup.sources import samples
from torch_dedup.sources.base import Shard, Source, hash_of
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.file_plan import TICKETS, Part, Piece, Round, buffer_bytes, order_seed, plan, tickets
from torch_dedup.sources.file_progress import Progress
from torch_dedup.sources.file_rows import PIECE_ROWS, FileRows, Origins
from torch_dedup.sources.file_source import FileSource
from torch_dedup.sources.formats.base import FILES_MIXED, DataFile, ReadOptions, open_bytes
from torch_dedup.sources.marks import Bookmark, Skip
from torch_dedup.sources.read_ahead import read_ahead
from torch_dedup.sources.shuffle_buffer import Held, hold, shuffle

T = TypeVar("T")

_FILES_COMPARED = 64
_BYTES_COMPARED = 4096
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_WINDOWS_BYTES = 256 << 20


class FileShards(Source):
    runs_user_code = False

    def __init__(self, files: FileSource) -> None:
        self._files = files
        self._sample: list[Chunk] | None = None

    def listing(self) -> list[Piece]:
        return [Piece(file, number, self._files.piece_bytes(file, number)) for file, number in self._files.pieces()]

    def extent(self, listing: list[Piece]) -> object:
        return [(os.path.basename(file.path), file.size) for file, _, _ in listing], self._files.options.describe()

    def _pieces(self, shard: Shard) -> list[Piece]:
        return self.listing() if shard.listing is None else shard.listing

    def _origins(self, shard: Shard) -> Origins:
        return Origins(self._files.as_of_version_1() if shard.version_1 else self._files, self._pieces(shard))

    def fingerprint(self, shard: Shard) -> str:
        if shard.ranks == 1:
            return ""  # The workers of a rank have one listing.
        # Folders and times are left out, so that nodes which each have a copy of the same files split them.
        pieces = self._pieces(shard)
        counts = Counter(piece.file for piece in pieces)
        paths = [f"/{file.path}" for file in counts]  # Also a URL then counts as absolute.
        folder = os.path.commonpath(paths)
        names = [(os.path.relpath(f"/{file.path}", folder), file.size, count) for file, count in counts.items()]
        glimpses = [_glimpse(file) for file in list(counts)[:: 1 + len(counts) // _FILES_COMPARED]]
        return hash_of(names, [piece.size for piece in pieces], glimpses, self._files.options.describe())

    def sample(self, shard: Shard) -> list[Chunk]:
        if self._sample is None:
            origins = self._origins(shard)
            chunks = (chunk for file, number, _ in origins.pieces for chunk in origins.files.read_piece(file, number))
            self._sample = [each.take(np.arange(min(len(each), samples.SIZE))) for each in islice(chunks, 1)]
        return self._sample

    def read(self, shard: Shard) -> Iterator[Chunk | Bookmark | Skip]:
        origins = self._origins(shard)
        if not shard.shuffle:
            return read_ahead(self._rounds(origins, shard, _read_parts))
        return read_ahead(shuffle(self._rounds(origins, shard, _read_at_once), buffer_bytes(shard), order_seed(shard)))

    def _rounds(
        self, origins: Origins, shard: Shard, read: Callable[[Origins, Round, Shard], Iterator[T]]
    ) -> Iterator[T | Bookmark | Skip]:
        progress = Progress(origins.pieces, shard, self._files.options.describe())
        for planned in plan(origins.pieces, shard):
            yield from progress.skips(planned)
            if parts := progress.unfinished(planned):
                yield from read(origins, parts, shard)
                yield progress.bookmark(parts)


def _read_parts(origins: Origins, parts: list[Part], shard: Shard) -> Iterator[FileRows]:
    """The rows of these parts of one piece, in their order. Whoever has ticket 0 counts the piece's bad lines."""
    index = parts[0].piece
    piece, counts_bad_lines = origins.pieces[index], any(part.start == 0 for part in parts)
    row = bad_lines = 0
    for chunk in origins.files.read_piece(piece.file, piece.number):
        numbers, row = np.arange(row, row + len(chunk)), row + len(chunk)
        bad_lines += chunk.bad_lines * counts_bad_lines
        mine = FileRows(chunk, numbers + index * PIECE_ROWS, origins)
        if not parts[0].is_whole:
            drawn = tickets(piece, numbers, shard)
            mine = mine.take(np.flatnonzero(np.any([(start <= drawn) & (drawn < stop) for _, start, stop in parts], 0)))
        # Bad lines wait for a row. Right after a bookmark, they would be counted as that bookmark's.
        if len(mine):
            mine.bad_lines, bad_lines = bad_lines, 0
            yield mine
    if bad_lines:  # Then the last chunk had no row to carry them.
        mine.bad_lines = bad_lines
        yield mine


def _read_at_once(origins: Origins, parts: Round, shard: Shard) -> Iterator[Held]:
    """Several pieces are open at a time, and each is read at a pace at which all of them end together."""
    by_file = defaultdict[DataFile, dict[int, list[Part]]](dict)  # A Parquet file's footer is then read once.
    for part in parts:
        by_file[origins.pieces[part.piece].file].setdefault(part.piece, []).append(part)
    waiting = deque(of_piece for of_file in by_file.values() for of_piece in of_file.values())
    most = min(_most_at_once(file, origins.files.options) for file in by_file)
    reading: list[tuple[float, int, float, Iterator[FileRows]]] = []  # A heap, with the least progress first.
    progress = 0.0
    while waiting or reading:
        while waiting and len(reading) < most:
            mine = waiting.popleft()
            index, share = mine[0].piece, sum(stop - start for _, start, stop in mine) / TICKETS
            expected = share * max(1, origins.pieces[index].size)
            heapq.heappush(reading, (progress, index, expected, _read_parts(origins, mine, shard)))
        progress, index, expected, chunks = heapq.heappop(reading)
        if (chunk := next(chunks, None)) is not None:
            held = hold(chunk, origins.pieces[index].file)
            heapq.heappush(reading, (progress + held.size / expected, index, expected, chunks))
            yield held


def _most_at_once(file: DataFile, options: ReadOptions) -> int:
    """How many such files may be open together. One from `zstd --long` takes up to 2 GB, as its header tells."""
    header = b""
    if file.compression == "zstd" and file.decompressed_size * FILES_MIXED > _ZSTD_WINDOWS_BYTES:
        with suppress(OSError), open_bytes(file._replace(compression=None), options) as raw:  # The reader will tell.
            header = raw.read(6)
    if len(header) < 6 or not header.startswith(_ZSTD_MAGIC):
        return FILES_MIXED
    is_one_window = header[4] & 0x20
    window = file.decompressed_size if is_one_window else min(1024 << (header[5] >> 3), file.decompressed_size)
    return max(1, min(FILES_MIXED, _ZSTD_WINDOWS_BYTES // window))


def _glimpse(file: DataFile) -> str:
    """Tells files of one name and size apart: by their two ends, or by what the store says."""
    if not file.is_local:
        return file.stamp
    with open(file.path, "rb") as opened:
        start = opened.read(_BYTES_COMPARED)
        opened.seek(max(0, file.size - _BYTES_COMPARED))
        return xxh3_64_hexdigest(start + opened.read(_BYTES_COMPARED))
