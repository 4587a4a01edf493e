"""Arrow IPC: a piece is a range of a file's batches, or a whole stream."""

from collections.abc import Iterator

import pyarrow as pa

from torch_dedup.sources.formats.base import (
    CHUNK_BYTES,
    MAX_CHUNK_BYTES,
    PIECE_BYTES,
    DataFile,
    ReadOptions,
    apply_schema,
    longest_entry,
    open_bytes,
    select_columns,
)
from torch_dedup.sources.formats.file_chunk import FileChunk

_MAGIC = b"ARROW1"


def piece_sizes(file: DataFile, options: ReadOptions) -> list[int]:
    with open_bytes(file, options) as raw:
        if file.compression or raw.read(len(_MAGIC)) != _MAGIC:
            return [file.decompressed_size]
        opened = pa.ipc.open_file(raw)
        select_columns(file.path, opened.schema.names, options)
        count = _count(file, opened)
        return [file.size // count for _ in range(count)]


def _count(file: DataFile, opened: pa.ipc.RecordBatchFileReader) -> int:
    return int(min(opened.num_record_batches, -(-file.size // PIECE_BYTES)))


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[FileChunk]:
    indexed, mapped = _look_at(file, options)
    with pa.memory_map(file.path) if mapped else open_bytes(file, options) as raw:
        for batch in _batches(raw, file, piece, indexed):
            batch = batch.select(select_columns(file.path, batch.schema.names, options))
            batch.validate()
            rows = CHUNK_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size())
            rows = max(1, min(rows, MAX_CHUNK_BYTES // max(1, sum(map(longest_entry, batch.columns)))))
            for start in range(0, batch.num_rows, rows):
                chunk = batch.slice(start, rows)
                # Nothing has checked the offsets yet, and the kernels that hash will trust them.
                chunk.validate(full=True)
                if mapped:  # A copy, since mapped rows would change with the file.
                    chunk = pa.concat_batches([chunk, chunk.slice(0, 0)])
                yield FileChunk(apply_schema(file.path, chunk, options.schema), file.path, options)


def _look_at(file: DataFile, options: ReadOptions) -> tuple[bool, bool]:
    """Whether the file has an index of its batches, and whether to map it into memory."""
    with open_bytes(file, options) as raw:
        indexed = raw.read(len(_MAGIC)) == _MAGIC
        if file.compression or not file.is_local:
            return indexed, False
        raw.seek(0)
        types = str((pa.ipc.open_file if indexed else pa.ipc.open_stream)(raw).schema.types)
    # A batch may be as large as its file. Mapped, it costs only the pages in use. But a copy of some rows would
    # still point into the file for a dictionary or a view.
    return indexed, "dictionary" not in types and "_view" not in types


def _batches(raw: pa.NativeFile, file: DataFile, piece: int, indexed: bool) -> Iterator[pa.RecordBatch]:
    if indexed and not file.compression:
        opened = pa.ipc.open_file(raw)
        batches, pieces = opened.num_record_batches, _count(file, opened)
        for number in range(batches * piece // pieces, batches * (piece + 1) // pieces):
            yield opened.get_batch(number)
    else:
        if indexed:
            raw.read(8)  # The padded magic; a stream follows it.
        yield from pa.ipc.open_stream(raw)
