"""How a pass splits the pieces of files among workers, and in which order it reads them."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from torch_dedup.sources.base import Part, Shard, Source
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.file_source import FileSource
from torch_dedup.sources.formats.base import FILES_MIXED, DataFile
from torch_dedup.sources.formats.read_ahead import ReadAhead


class FileShards(Source):
    def __init__(self, files: FileSource) -> None:
        self._files = files

    def parts(self, shard: Shard) -> list[Part]:
        pieces = self._files.pieces()
        order = _shuffle_pieces(pieces, shard) if shard.shuffle else np.arange(len(pieces))
        mine = order[shard.rank :: shard.ranks][shard.worker :: shard.workers].tolist()
        reader = ReadAhead(lambda index: self._read_part(*pieces[index], shard), mine)
        options = self._files.options.describe()
        parts = []
        for position, index in enumerate(mine):
            file, piece = pieces[index]
            version = xxh3_64_hexdigest(f"{file[1:]!a} {options}".encode())
            parts.append(Part(partial(reader.read, position), f"{file.path}#{piece}", version))
        return parts

    def _read_part(self, file: DataFile, piece: int, shard: Shard) -> Iterator[Chunk]:
        chunks = self._files.read_piece(file, piece)
        if not shard.shuffle:
            return chunks
        # The folder is left out, so that a copy of the data elsewhere is shuffled in the same way.
        generator = _generator(shard, f"{os.path.basename(file.path)}#{piece}")
        return (chunk.take(generator.permutation(len(chunk))) for chunk in chunks)


def _shuffle_pieces(pieces: list[tuple[DataFile, int]], shard: Shard) -> NDArray[np.intp]:
    generator, counts = _generator(shard, ""), list(Counter(file for file, _ in pieces).values())
    rounds = np.repeat(generator.permutation(len(counts)) // FILES_MIXED, counts)
    return np.lexsort((generator.permutation(len(rounds)), rounds))


def _generator(shard: Shard, name: str) -> np.random.Generator:
    return np.random.default_rng(xxh3_64_intdigest(ascii((shard.seed, shard.pass_index, name)).encode()))
