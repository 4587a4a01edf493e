"""One small reader a file format."""

from collections.abc import Iterator
from typing import Protocol

from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.formats import delimited, ipc, jsonl, parquet, text
from torch_dedup.sources.formats.base import DataFile, ReadOptions


class Reader(Protocol):
    def count_pieces(self, file: DataFile, options: ReadOptions) -> int:
        """Into how many pieces the file is cut. Each can be read without the others."""

    def read(self, file: DataFile, piece: int, options: ReadOptions) -> Iterator[Chunk]: ...


READERS: dict[str, Reader] = {
    "arrow": ipc,
    "csv": delimited,
    "jsonl": jsonl,
    "parquet": parquet,
    "text": text,
    "tsv": delimited,
}
