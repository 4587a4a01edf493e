"""The formats that `copy` writes. Each encodes segments that can be made in parallel and appended."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from torch_dedup.errors import SourceError
from torch_dedup.offline.json_lines import json_lines
from torch_dedup.sources.chunks import ArrowChunk, Chunk

Bytes = NDArray[np.uint8]

TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view()
_USE_JSONL = "Copy to a .jsonl file instead, or make the types agree with schema=."
# Arrow's own limit suits far larger row groups. Under it, a column of IDs would be hashed to its end for nothing.
_DICTIONARY_BYTES = 1 << 18


class Encoded(NamedTuple):
    data: memoryview
    footer: bytes = b""


class Output(Protocol):
    head: bytes
    segment_bytes: int  # How much to gather, before encoding, for one segment.

    def convert(self, chunk: Chunk) -> Any:
        """The chunk in the form that `select` takes."""

    def select(self, converted: Any, rows: NDArray[np.int64]) -> Any:
        """These rows in the form that `encode` takes, which has `nbytes`."""

    def encode(self, selected: list[Any]) -> Encoded: ...

    def tail(self, segments: list[tuple[int, bytes]]) -> bytes:
        """The end of the file, given each segment's offset and footer."""


class SchemaTooNarrow(Exception):
    """A later chunk has a column or a type that the first lacked."""


class JsonlOutput:
    head = b""
    segment_bytes = 1 << 20

    def __init__(self, compression: str | None) -> None:
        self._compression = compression

    def convert(self, chunk: Chunk) -> list[bytes]:
        return json_lines(chunk)

    def select(self, converted: list[bytes], rows: NDArray[np.int64]) -> Bytes:
        return np.frombuffer(b"".join([converted[row] + b"\n" for row in rows.tolist()]), np.uint8)

    def encode(self, selected: list[Bytes]) -> Encoded:
        return Encoded(self._compress((selected[0] if len(selected) == 1 else np.concatenate(selected)).data))

    def tail(self, segments: list[tuple[int, bytes]]) -> bytes:
        return b"" if segments else bytes(self._compress(memoryview(b"")))

    def _compress(self, data: memoryview) -> memoryview:
        if not self._compression:
            return data
        # Members of gzip and frames of zstd may simply follow each other. Threads cannot share a codec.
        codec = pa.Codec(self._compression, 6 if self._compression == "gzip" else None)
        return memoryview(codec.compress(data, asbytes=True))  # A view of its Buffer has the wrong length.


class ParquetOutput:
    head = b""
    segment_bytes = 8 << 20

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema

    def convert(self, chunk: Chunk) -> pa.RecordBatch:
        batch = as_batch(chunk)
        if not self.schema.names:  # Parquet would keep no rows without a column.
            raise SchemaTooNarrow
        if batch.schema.equals(self.schema):
            return batch
        if not unify([self.schema, batch.schema]).equals(self.schema):
            raise SchemaTooNarrow
        try:
            return pa.RecordBatch.from_arrays([_conform(batch, field) for field in self.schema], schema=self.schema)
        except pa.ArrowException as error:
            raise SourceError(f"The records do not fit one Parquet schema ({error}). {_USE_JSONL}") from error

    def select(self, converted: pa.RecordBatch, rows: NDArray[np.int64]) -> pa.RecordBatch:
        return converted if len(rows) == len(converted) else ArrowChunk(converted).take(rows).batch

    def encode(self, selected: list[pa.RecordBatch]) -> Encoded:
        batches = list(filter(len, selected))
        sink = pa.BufferOutputStream()
        try:
            with pq.ParquetWriter(sink, self.schema, dictionary_pagesize_limit=_DICTIONARY_BYTES) as writer:
                if batches:
                    writer.write_table(pa.Table.from_batches(batches, self.schema))
        except pa.ArrowException as error:
            raise SourceError(f"Parquet cannot hold these records ({error}). {_USE_JSONL}") from error
        return Encoded(memoryview(sink.getvalue().to_pybytes()))

    def tail(self, segments: list[tuple[int, bytes]]) -> bytes:
        return b""

    def join(self, segments: Path, sizes: list[int], joined: Path) -> None:
        """Each segment is a Parquet file of its own, since Arrow cannot take up a file that it did not close."""
        with open(segments, "rb") as file, pq.ParquetWriter(joined, self.schema) as writer:
            for size in sizes:
                writer.write_table(pq.ParquetFile(pa.BufferReader(file.read(size))).read().cast(self.schema))


def as_batch(chunk: Chunk) -> pa.RecordBatch:
    try:
        return chunk.arrow()
    except SourceError as error:
        raise SourceError(f"{error} Or copy to a .jsonl file instead.") from error


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """A schema that holds the rows of all these. Its metadata is kept only if they all agree."""
    distinct: list[pa.Schema] = []
    for schema in schemas:
        if not distinct:
            distinct = [schema]
        elif not schema.equals(distinct[0]):
            # A column that one of them lacks will hold nulls.
            both = [pa.schema([field.with_nullable(True) for field in each]) for each in (distinct[0], schema)]
            try:
                distinct = [pa.unify_schemas(both, promote_options="permissive")]
            except pa.ArrowException as error:
                raise SourceError(f"The records do not fit one Parquet schema ({error}). {_USE_JSONL}") from error
    return distinct[0] if distinct else pa.schema([])


def _conform(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    if field.name not in batch.schema.names:
        return pa.nulls(batch.num_rows, field.type)
    column = batch.column(field.name)
    if _changes_values(column.type, field.type):
        raise pa.ArrowInvalid(f"column {field.name!r} would change from {column.type} to {field.type}")
    return column.cast(field.type)


def _changes_values(old: pa.DataType, new: pa.DataType) -> bool:
    """Arrow's safe cast rounds decimals to floats, and turns text into bytes."""
    if pa.types.is_dictionary(old) and pa.types.is_dictionary(new):
        return _changes_values(old.value_type, new.value_type)
    if pa.types.is_map(old):
        return _changes_values(old.key_type, new.key_type) or _changes_values(old.item_type, new.item_type)
    if pa.types.is_struct(old):
        return any(_changes_values(field.type, new.field(field.name).type) for field in old)
    if old.num_fields:
        return any(_changes_values(old.field(i).type, new.field(i).type) for i in range(old.num_fields))
    return (pa.types.is_decimal(old) and not pa.types.is_decimal(new)) or (old in TEXT_TYPES and new not in TEXT_TYPES)
