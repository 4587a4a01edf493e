"""Parquet: a piece is a row group."""

from collections.abc import Iterator
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from torch_dedup.sources.formats.base import (
    CHUNK_BYTES,
    DataFile,
    FileChunk,
    ReadOptions,
    apply_schema,
    open_bytes,
    select_columns,
)

_SAMPLE_ROWS = 16
_MAX_CHUNK_ROWS = 1 << 16


@lru_cache(maxsize=64)
def _footer_slot(file: DataFile) -> list[pq.FileMetaData]:
    """Holds a recent file's footer, which would otherwise be parsed again for each row group."""
    return []


def _open(raw: pa.NativeFile, file: DataFile) -> pq.ParquetFile:
    slot = _footer_slot(file)
    opened = pq.ParquetFile(
        raw,
        metadata=slot[0] if slot else None,
        # Without these two, a whole column of a row group is read into memory at once.
        buffer_size=1 << 18 if file.is_local else 4 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    slot[:] = [opened.metadata]
    return opened


def _select(file: DataFile, names: list[str], options: ReadOptions) -> list[str]:
    return select_columns(file.path, names + [name for name, _ in file.partition if name not in names], options)


def count_pieces(file: DataFile, options: ReadOptions) -> int:
    with open_bytes(file, options) as raw:
        opened = _open(raw, file)
        _select(file, opened.schema_arrow.names, options)
        return int(opened.num_row_groups)


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[FileChunk]:
    with open_bytes(file, options) as raw:
        opened = _open(raw, file)
        names = opened.schema_arrow.names
        selected = _select(file, names, options)
        stored = [name for name in selected if name in names] if selected != names else names
        for batch in _sized_batches(opened, piece, None if stored == names else stored):
            for name, value in file.partition:
                if name not in names:
                    batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
            # To Parquet the name "a.b" also means the field b of a column a.
            batch = batch if selected == names else batch.select(selected)
            yield FileChunk(apply_schema(file.path, batch, options.schema), file.path)


def _sized_batches(opened: pq.ParquetFile, group: int, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    """Batches of about `CHUNK_BYTES`.

    The footer's sizes are those after dictionary encoding, which hides large repeated values. So the rows
    decoded last say how many to decode next, starting from a small sample.
    """
    metadata = opened.metadata.row_group(group)
    if not metadata.num_rows:
        return
    least_width = max(1, metadata.total_byte_size // metadata.num_rows) if columns is None else 1
    first_rows = max(1, min(_SAMPLE_ROWS, CHUNK_BYTES // least_width))
    held: list[pa.RecordBatch] = []
    batches = opened.iter_batches(first_rows, row_groups=[group], columns=columns, use_threads=False)
    limit = first_rows
    for batch in batches:
        width = max(least_width, batch.get_total_buffer_size() // max(1, batch.num_rows))
        limit = min(limit * 256, _MAX_CHUNK_ROWS)
        opened.reader.set_batch_size(max(1, min(CHUNK_BYTES // width, limit)))
        held.append(batch)
        if sum(each.get_total_buffer_size() for each in held) >= CHUNK_BYTES // 8:
            yield _join(held)
    if held:
        yield _join(held)


def _join(held: list[pa.RecordBatch]) -> pa.RecordBatch:
    batch = held[0] if len(held) == 1 else pa.concat_batches(held)
    held.clear()
    return batch
