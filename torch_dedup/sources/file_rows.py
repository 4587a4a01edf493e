"""Chunks whose rows know which file they came from, also once they are shuffled with others."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from torch_dedup.errors import DedupError
from torch_dedup.hashing import Key
from torch_dedup.sources.chunks import ArrowChunk, Chunk
from torch_dedup.sources.file_plan import Piece
from torch_dedup.sources.file_source import FileSource
from torch_dedup.sources.formats.base import DataFile, open_bytes

T = TypeVar("T")

PIECE_ROWS = 1 << 36  # A row's ID is its piece's index in the listing times this, plus its number in the piece.


class Origins:
    """Finds a row by its ID. That may read much, and is for error messages."""

    def __init__(self, files: FileSource, pieces: Sequence[Piece]) -> None:
        self.files, self.pieces = files, pieces
        self._lengths: dict[tuple[DataFile, int], int] = {}
        self._rows: dict[int, Chunk] = {}

    def describe(self, row_id: int) -> str:
        index, row = divmod(row_id, PIECE_ROWS)
        file, number, _ = self.pieces[index]
        try:
            return f"{file.path}, row {self._rows_before(file, number) + row}"
        except (DedupError, OSError, pa.ArrowException):  # What comes before it in the file may be damaged.
            return file.path

    def _rows_before(self, file: DataFile, piece: int) -> int:
        if file.format == "parquet":
            with open_bytes(file, self.files.options) as raw:
                footer = pq.read_metadata(raw)
            return sum(footer.row_group(group).num_rows for group in range(piece))
        for earlier in range(piece):
            if (file, earlier) not in self._lengths:
                self._lengths[file, earlier] = sum(map(len, self.files.read_piece(file, earlier)))
        return sum(self._lengths[file, earlier] for earlier in range(piece))

    def read_again(self, row_id: int) -> Chunk:
        """The row as its file's reader gives it."""
        if row_id not in self._rows:
            index, row = divmod(row_id, PIECE_ROWS)
            for chunk in self.files.read_piece(self.pieces[index].file, self.pieces[index].number):
                if row < len(chunk):
                    self._rows[row_id] = chunk.take(np.array([row]))
                    break
                row -= len(chunk)
        return self._rows[row_id]


class FileRows(Chunk):
    def __init__(self, rows: Chunk, ids: NDArray[np.int64], origins: Origins) -> None:
        self.rows, self.ids, self.origins = rows, ids, origins

    def __len__(self) -> int:
        return len(self.ids)

    def digests(self, key: Key) -> NDArray[np.uint64]:
        return self._read(lambda rows: rows.digests(key))

    def take(self, rows: NDArray[np.int64]) -> Self:
        return type(self)(self.rows.take(rows), self.ids[rows], self.origins)

    def records(self) -> list[Any]:
        return self._read(lambda rows: rows.records())

    def arrow(self) -> pa.RecordBatch:
        return self._read(lambda rows: rows.arrow())

    def locate(self, row: int) -> str:
        return self.origins.describe(self.ids.item(row))

    def keyed(self, key: Key) -> Chunk:
        keyed = self.rows.keyed(key)
        return keyed if isinstance(keyed, ArrowChunk) else type(self)(keyed, self.ids, self.origins)

    def _read(self, function: Callable[[Chunk], T]) -> T:
        return function(self.rows)


class MixedRows(FileRows):
    """Rows that were copied together from several chunks, and have lost the paths and lines that errors name."""

    def _read(self, function: Callable[[Chunk], T]) -> T:
        try:
            return function(self.rows)
        except DedupError as error:
            failure = error
        suspects = np.arange(len(self))
        while len(suspects) > 1:
            first, second = np.array_split(suspects, 2)
            suspects = first if self._fails(function, first) else second
        if len(suspects) and self._fails(function, suspects):
            function(self.origins.read_again(self.ids.item(suspects.item(0))))  # Raises the error in full.
        raise failure

    def _fails(self, function: Callable[[Chunk], object], rows: NDArray[np.int64]) -> bool:
        try:
            function(self.rows.take(rows))
        except DedupError:
            return True
        return False
