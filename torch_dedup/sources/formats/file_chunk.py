"""The chunk that most readers yield."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SourceError
from torch_dedup.hashing import Key, key_columns, needs_records
from torch_dedup.sources.chunks import PROVENANCE, ArrowChunk, Chunk
from torch_dedup.sources.contents import with_contents
from torch_dedup.sources.formats.base import ReadOptions
from torch_dedup.sources.formats.media import column_readers


class FileChunk(ArrowChunk):
    """Rows that can name their file in an error."""

    def __init__(self, batch: pa.RecordBatch, path: str, options: ReadOptions) -> None:
        super().__init__(batch)
        self.path, self._options = path, options

    def digests(self, key: Key) -> NDArray[np.uint64]:
        try:
            keyed = self.keyed(key)
            return super().digests(key) if keyed is self else keyed.digests(key)
        except DigestError as error:
            raise SourceError(f"{self.path}: {error}") from error

    def keyed(self, key: Key) -> Chunk:
        schema = self.batch.schema
        if self._options.version_1:
            if key is None and "__key__" in schema.names:
                return ArrowChunk(self.batch.select([name for name in schema.names if name not in PROVENANCE]))
            return self
        readers = column_readers((schema.metadata or {}).get(b"huggingface"))
        if not readers or needs_records(key):  # A function gets what the user gets.
            return self
        return with_contents(
            self.batch, {name: readers[name] for name in key_columns(key) or readers if name in readers}
        )

    def take(self, rows: NDArray[np.int64]) -> "FileChunk":
        return type(self)(super().take(rows).batch, self.path, self._options)

    def records(self) -> list[Any]:
        try:
            return super().records()
        except (KeyError, OverflowError, ValueError) as error:
            raise SourceError(
                f"{self.path} holds a value that Python cannot represent ({error}). Leave its column out "
                "with columns=, or give it another type with schema=."
            ) from error
