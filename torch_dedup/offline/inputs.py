"""What a scan or a copy reads, and how that is cut into tasks.

A position numbers a record among those of all the files, from 0. A span is a run of pieces that one task reads.
How the work is cut depends on the files alone, so the output does not depend on the workers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from torch_dedup.errors import SourceError
from torch_dedup.hashing import ENCODING_VERSION, Key, check_key
from torch_dedup.hashing.naming import describe_key_and_code
from torch_dedup.offline.exchange import Block, Exchange, Integers, split
from torch_dedup.offline.folders import Folder
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.file_source import FileSource, PathLike

Files = FileSource | PathLike | Iterable[PathLike]

_WORK_VERSION = 1  # Of the files in a job's folder.
_PIECE_COST_BYTES = 1 << 12  # Opening a piece takes time too.
_LEAST_SPAN_BYTES, _MOST_SPAN_BYTES = 8 << 20, 1 << 30
_SPANS = 256  # Between those two sizes, there are this many.
_LEAST_STRETCH_ROWS, _MOST_STRETCH_ROWS = 1 << 17, 1 << 20
_STRETCHES = 64
_SAMPLE_ROWS = 1024


class Inputs:
    def __init__(self, files: Files, key: Key) -> None:
        check_key(key)
        self.key = key
        self.source = files if isinstance(files, FileSource) else FileSource(files)
        self.pieces = self.source.pieces()
        self.files = self.source.files
        counts = Counter(file for file, _ in self.pieces)
        self.first_pieces: Integers = np.cumsum([0, *(counts[file] for file in self.files)])
        self.piece_bytes = [self.source.piece_bytes(*piece) + _PIECE_COST_BYTES for piece in self.pieces]
        self.size = sum(self.piece_bytes)
        self.span_bytes = min(max(_LEAST_SPAN_BYTES, self.size // _SPANS), _MOST_SPAN_BYTES)
        self.spans = split(self.piece_bytes, self.span_bytes)

    def read(self, piece: int, needed: Sequence[str] | None = None) -> Iterator[Chunk]:
        return self.source.read_piece(*self.pieces[piece], needed)

    def sample(self) -> Chunk | None:
        """The first records."""
        chunks = (chunk for piece in range(len(self.pieces)) for chunk in self.read(piece) if len(chunk))
        first = next(chunks, None)
        return first and first.take(np.arange(min(len(first), _SAMPLE_ROWS)))

    def identity(self, sample: Chunk | None, *options: Any) -> str:
        """Equal for two jobs only if one can take up the other's work."""
        # A function also depends on what it refers to, so what it makes of the first records must agree too.
        key = describe_key_and_code(self.key), sample and sample.digests(self.key).tolist()
        files = self.files, self.source.options.describe(), self.first_pieces.tolist(), self.spans
        return xxh3_64_hexdigest(ascii((files, key, options, _WORK_VERSION, ENCODING_VERSION, pa.__version__)).encode())

    def storage_options(self, location: str) -> Mapping[str, Any]:
        """The source's options serve for writing too, unless they are meant for another kind of store."""
        schemes = {file.path.partition("://")[0] for file in self.files if not file.is_local}
        return self.source.options.storage_options if schemes <= {location.partition("://")[0]} else {}


class Layout:
    """The position at which each piece, span and file starts, and after them the end."""

    def __init__(self, inputs: Inputs, piece_rows: list[int]) -> None:
        self.pieces: Integers = np.cumsum([0, *piece_rows])
        self.spans: Integers = self.pieces[[*(span.start for span in inputs.spans), -1]]
        self.files: Integers = self.pieces[inputs.first_pieces]
        self.records = int(self.pieces[-1])
        # Rows are sent to a position by sending them to its stretch, which is a run of so many positions.
        self.stretch = min(max(_LEAST_STRETCH_ROWS, self.records // _STRETCHES + 1), _MOST_STRETCH_ROWS)
        self.stretches = self.records // self.stretch + 1

    def exchange(self, folder: Folder, dtype: np.dtype[np.void], blocks: list[Block]) -> Exchange:
        """For rows that were sent to stretches."""
        return Exchange(folder, dtype, self.stretches, blocks)

    def file_of(self, positions: Integers) -> Integers:
        return np.searchsorted(self.files, positions, side="right") - 1


def changed(path: str) -> SourceError:
    return SourceError(f"{path} changed while it was read. Try again when nothing writes to it.")
