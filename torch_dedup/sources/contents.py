"""`datasets` stores an image, audio or the like as `{"bytes", "path"}`, and JSON as text. Their contents are compared.

A *reader* says how to get at the contents of one column. It has the shape of the column's feature: a dict for a
struct, `[reader]` for a list, a function for an encoded value, and None for any other.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.hashing import Key
from torch_dedup.sources.chunks import ArrowChunk, Chunk, RecordChunk


class FileReader:
    """Gives a file's bytes: those in the row, or else those that `read` finds at its path."""

    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read = read

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        data, path = value.get("bytes"), value.get("path")
        return self._read(path) if data is None and path is not None else data


def with_contents(batch: pa.RecordBatch, readers: Mapping[str, Any]) -> Chunk:
    """The rows with the contents of these columns. A column that holds all its files' bytes stays in Arrow."""
    left = {}
    for name in readers.keys() & batch.schema.names:
        column = batch.column(name)
        if isinstance(readers[name], FileReader) and pa.types.is_struct(column.type) and "bytes" in column.type.names:
            embedded = column.flatten()[column.type.get_field_index("bytes")]
            if embedded.null_count == column.null_count:
                batch = batch.set_column(batch.schema.get_field_index(name), name, embedded)
                continue
        left[name] = readers[name]
    return Contents(ArrowChunk(batch), left) if left else ArrowChunk(batch)


class Contents(Chunk):
    """Rows whose files are read when they are hashed, one row's at a time."""

    def __init__(self, rows: Chunk, readers: dict[str, Any]) -> None:
        self._rows, self._readers = rows, readers

    def __len__(self) -> int:
        return len(self._rows)

    def digests(self, key: Key) -> NDArray[np.uint64]:
        each = (RecordChunk([_content(self._readers, row)]) for row in self._rows.records())
        return np.array([row.digests(key)[0] for row in each], np.uint64)

    def take(self, rows: NDArray[np.int64]) -> "Contents":
        return Contents(self._rows.take(rows), self._readers)

    def records(self) -> list[Any]:
        return [_content(self._readers, row) for row in self._rows.records()]

    def arrow(self) -> pa.RecordBatch:
        return RecordChunk(self.records()).arrow()


def _content(reader: Any, value: Any) -> Any:
    if reader is None or value is None:
        return value
    if callable(reader):
        return reader(value)
    if isinstance(reader, dict) and isinstance(value, Mapping):
        return {name: _content(reader.get(name), item) for name, item in value.items()}
    if isinstance(reader, list) and isinstance(value, list):
        return [_content(reader[0], item) for item in value]
    if isinstance(reader, list) and isinstance(reader[0], dict):
        # Before its version 4, `datasets` stored a `Sequence` of structs as a struct of lists.
        return _content({name: [each] for name, each in reader[0].items()}, value)
    return value
