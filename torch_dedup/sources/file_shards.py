"""How a pass splits the pieces of files among workers, and in which order it reads them."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from torch_dedup.sources import samples
from torch_dedup.sources.base import Shard, Source, hash_of
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.file_source import FileSource
from torch_dedup.sources.formats.base import FILES_MIXED, DataFile
from torch_dedup.sources.marks import Bookmark, Skip
from torch_dedup.sources.read_ahead import read_ahead

Pieces = list[tuple[DataFile, int]]

_FILES_COMPARED = 64
_BYTES_COMPARED = 4096


class FileShards(Source):
    runs_user_code = False

    def __init__(self, files: FileSource) -> None:
        self._files = files
        self._sample: list[Chunk] | None = None

    def listing(self) -> Pieces:
        return self._files.pieces()

    def extent(self, listing: Pieces) -> object:
        return [(os.path.basename(file.path), file.size) for file, _ in listing], self._files.options.describe()

    def _pieces(self, shard: Shard) -> Pieces:
        return self.listing() if shard.listing is None else shard.listing

    def fingerprint(self, shard: Shard) -> str:
        if shard.ranks == 1:
            return ""  # The workers of a rank have one listing.
        # Folders and times are left out, so that nodes which each have a copy of the same files split them.
        counts = Counter(file for file, _ in self._pieces(shard))
        paths = [f"/{file.path}" for file in counts]  # Also a URL then counts as absolute.
        folder = os.path.commonpath(paths)
        names = [(os.path.relpath(f"/{file.path}", folder), file.size, count) for file, count in counts.items()]
        compared = list(counts)[:: 1 + len(counts) // _FILES_COMPARED]
        return hash_of(names, [_glimpse(file) for file in compared], self._files.options.describe())

    def sample(self, shard: Shard) -> list[Chunk]:
        if self._sample is None:
            chunks = (chunk for piece in self._pieces(shard) for chunk in self._read_piece(*piece, shard.everything()))
            self._sample = [each.take(np.arange(min(len(each), samples.SIZE))) for each in islice(chunks, 1)]
        return self._sample

    def read(self, shard: Shard) -> Iterator[Chunk | Bookmark | Skip]:
        pieces = self._pieces(shard)
        order = _shuffle_pieces(pieces, shard) if shard.shuffle else np.arange(len(pieces))
        mine = order[shard.rank :: shard.ranks][shard.worker :: shard.workers].tolist()
        return read_ahead(self._read([pieces[index] for index in mine], shard))

    def _read(self, pieces: Pieces, shard: Shard) -> Iterator[Chunk | Bookmark | Skip]:
        options = self._files.options.describe()
        for file, piece in pieces:
            name, token = f"{shard.group}{file.path}#{piece}", hash_of(file[1:], options, shard.version_1).encode()
            if shard.token(name) == token:
                yield Skip(name)
                continue
            if shard.token(name) is not None:
                warnings.warn(
                    f"{file.path} has changed since the checkpoint, or is read with other options. It is read "
                    "again, and only its new records are trained on.",
                    stacklevel=1,
                )
            yield from self._read_piece(file, piece, shard)
            yield Bookmark(name, token)

    def _read_piece(self, file: DataFile, piece: int, shard: Shard) -> Iterator[Chunk]:
        chunks = (self._files.as_of_version_1() if shard.version_1 else self._files).read_piece(file, piece)
        if not shard.shuffle:
            return chunks
        # The folder is left out, so that a copy of the data elsewhere is shuffled in the same way.
        generator = _generator(shard, f"{os.path.basename(file.path)}#{piece}")
        return (chunk.take(generator.permutation(len(chunk))) for chunk in chunks)


def _glimpse(file: DataFile) -> str:
    """Tells files of one name and size apart: by their two ends, or by what the store says."""
    if not file.is_local:
        return file.stamp
    with open(file.path, "rb") as opened:
        start = opened.read(_BYTES_COMPARED)
        opened.seek(max(0, file.size - _BYTES_COMPARED))
        return xxh3_64_hexdigest(start + opened.read(_BYTES_COMPARED))


def _shuffle_pieces(pieces: Pieces, shard: Shard) -> NDArray[np.intp]:
    generator, counts = _generator(shard, ""), list(Counter(file for file, _ in pieces).values())
    rounds = np.repeat(generator.permutation(len(counts)) // FILES_MIXED, counts)
    return np.lexsort((generator.permutation(len(rounds)), rounds))


def _generator(shard: Shard, name: str) -> np.random.Generator:
    return np.random.default_rng(int(hash_of(shard.seed, shard.pass_index, name), 16))
