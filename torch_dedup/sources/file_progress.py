"""Bookmarks for files. A token lists the parts that it stands for, so a job of any shape can tell what is finished."""

import struct
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from torch_dedup.sources.base import Shard, hash_of
from torch_dedup.sources.file_plan import TICKETS, Part, Piece, Round, order_seed
from torch_dedup.sources.formats.base import DataFile
from torch_dedup.sources.marks import Bookmark, Skip

# A token is the `order_seed`, and then an `_Entry` for each part.
_SEED = struct.Struct("<Q")
_ENTRY = struct.Struct("<QQIII")


class _Entry(NamedTuple):
    path: int  # A hash.
    version: int  # A hash of the file's size and stamp, and of the options.
    piece: int
    start: int
    stop: int

    def overlaps(self, start: int, stop: int) -> bool:
        return self.start < stop and start < self.stop


class Progress:
    """What the checkpoint has finished. `options` describes how the files are read.

    The bookmarks in use have no row in common. Every worker leaves their rows out, and the one that would have read
    a bookmark's first ticket skips it, so its records are counted once.
    """

    def __init__(self, pieces: Sequence[Piece], shard: Shard, options: str) -> None:
        @cache
        def identify(file: DataFile) -> tuple[int, int]:
            return int(hash_of(shard.group, file.path), 16), int(hash_of(file[1:], options, shard.version_1), 16)

        self._pieces, self._identify, self._seed = pieces, identify, order_seed(shard)
        # Each of these is by path and piece.
        self._finished = defaultdict[tuple[int, int], list[_Entry]](list)
        self._outdated = defaultdict[tuple[int, int], list[_Entry]](list)
        self._skips = defaultdict[tuple[int, int], list[tuple[int, Skip]]](list)
        self._warned: set[DataFile] = set()
        versions = dict(identify(piece.file) for piece in pieces) if shard.tokens else {}
        for token in sorted(shard.tokens.values()):
            if shard.token(_name(token)) == token:  # Otherwise another kind of source made it.
                self._add(token, versions)

    def _add(self, token: bytes, versions: dict[int, int]) -> None:
        entries = list(map(_Entry._make, _ENTRY.iter_unpack(token[_SEED.size :])))
        outdated = [entry for entry in entries if versions.get(entry.path) != entry.version]
        for entry in outdated:
            self._outdated[entry.path, entry.piece].append(entry)
        same_tickets = _SEED.unpack_from(token)[0] == self._seed
        if outdated or not (same_tickets or all(entry.stop - entry.start == TICKETS for entry in entries)):
            return
        # Rows get a second bookmark in a launch that cannot use their first, such as one with another seed.
        if any(old.overlaps(new.start, new.stop) for new in entries for old in self._finished[new.path, new.piece]):
            return
        for entry in entries:
            self._finished[entry.path, entry.piece].append(entry)
        self._skips[entries[0].path, entries[0].piece].append((entries[0].start, Skip(_name(token))))

    def _key(self, part: Part) -> tuple[int, int]:
        piece = self._pieces[part.piece]
        return self._identify(piece.file)[0], piece.number

    def skips(self, parts: Round) -> list[Skip]:
        starting = ((part, self._skips.get(self._key(part), ())) for part in parts)
        return [skip for part, skips in starting for ticket, skip in skips if part.start <= ticket < part.stop]

    def unfinished(self, parts: Round) -> Round:
        left = [gap for part in parts for gap in self._gaps(part)]
        for part in left:
            file, outdated = self._pieces[part.piece].file, self._outdated.get(self._key(part), ())
            if file not in self._warned and any(entry.overlaps(part.start, part.stop) for entry in outdated):
                self._warned.add(file)
                warnings.warn(
                    f"{file.path} has changed since the checkpoint, or is read with other options. It is read "
                    "again, and only its new records are trained on.",
                    stacklevel=1,
                )
        return left

    def _gaps(self, part: Part) -> Iterator[Part]:
        start = part.start
        for entry in sorted(self._finished.get(self._key(part), ())):
            if entry.overlaps(part.start, part.stop):
                if start < entry.start:
                    yield Part(part.piece, start, entry.start)
                start = entry.stop
        if start < part.stop:
            yield Part(part.piece, start, part.stop)

    def bookmark(self, parts: Round) -> Bookmark:
        entries = (
            _ENTRY.pack(*self._identify(self._pieces[index].file), self._pieces[index].number, start, stop)
            for index, start, stop in parts
        )
        token = _SEED.pack(self._seed) + b"".join(entries)
        return Bookmark(_name(token), token)


def _name(token: bytes) -> str:
    return xxh3_128_hexdigest(token)
