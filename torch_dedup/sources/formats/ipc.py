"""Arrow IPC: a piece is a range of a file's batches, or a whole stream."""

from collections.abc import Iterator

import pyarrow as pa

from torch_dedup.sources.formats.base import (
    CHUNK_BYTES,
    PIECE_BYTES,
    DataFile,
    FileChunk,
    ReadOptions,
    apply_schema,
    open_bytes,
    select_columns,
)

_MAGIC = b"ARROW1"


def count_pieces(file: DataFile, options: ReadOptions) -> int:
    with open_bytes(file, options) as raw:
        if file.compression or raw.read(len(_MAGIC)) != _MAGIC:
            return 1
        opened = pa.ipc.open_file(raw)
        select_columns(file.path, opened.schema.names, options)
        return _count(file, opened)


def _count(file: DataFile, opened: pa.ipc.RecordBatchFileReader) -> int:
    return int(min(opened.num_record_batches, -(-file.size // PIECE_BYTES)))


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[FileChunk]:
    for batch in _batches(file, piece, options):
        batch = batch.select(select_columns(file.path, batch.schema.names, options))
        rows = max(1, CHUNK_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size()))
        for start in range(0, batch.num_rows, rows):
            chunk = batch.slice(start, rows)
            # Nothing has checked the offsets yet, and the kernels that hash will trust them.
            chunk.validate(full=True)
            yield FileChunk(apply_schema(file.path, chunk, options.schema), file.path)


def _batches(file: DataFile, piece: int, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    with open_bytes(file, options) as raw:
        indexed = raw.read(len(_MAGIC)) == _MAGIC
    # A batch may be as large as its file. Mapped, it costs only the pages in use.
    mapped = file.is_local and not file.compression
    with pa.memory_map(file.path) if mapped else open_bytes(file, options) as raw:
        if indexed and not file.compression:
            opened = pa.ipc.open_file(raw)
            batches, pieces = opened.num_record_batches, _count(file, opened)
            for number in range(batches * piece // pieces, batches * (piece + 1) // pieces):
                yield opened.get_batch(number)
        else:
            if indexed:
                raw.read(8)  # The padded magic; a stream follows it.
            yield from pa.ipc.open_stream(raw)
