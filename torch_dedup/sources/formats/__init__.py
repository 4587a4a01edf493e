"""One small reader a file format."""

from collections.abc import Iterator
from typing import Protocol

from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.formats import delimited, documents, ipc, json_file, jsonl, parquet, tar, text
from torch_dedup.sources.formats.base import DataFile, ReadOptions


class Reader(Protocol):
    def piece_sizes(self, file: DataFile, options: ReadOptions) -> list[int]:
        """Cuts the file into pieces that can each be read without the others, and estimates their decoded sizes."""

    def read(self, file: DataFile, piece: int, options: ReadOptions) -> Iterator[Chunk]: ...


READERS: dict[str, Reader] = {
    "arrow": ipc,
    "csv": delimited,
    "documents": documents,
    "json": json_file,
    "jsonl": jsonl,
    "parquet": parquet,
    "tar": tar,
    "text": text,
    "tsv": delimited,
}
