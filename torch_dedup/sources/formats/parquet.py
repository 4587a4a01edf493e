"""Parquet: a piece is a row group."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from torch_dedup.sources.formats.base import (
    CHUNK_BYTES,
    FILES_MIXED,
    DataFile,
    FileChunk,
    ReadOptions,
    apply_schema,
    open_bytes,
    select_columns,
)
from torch_dedup.sources.formats.parquet_text import TextColumn, Unusual, suits

_SAMPLE_ROWS = 16
_MAX_CHUNK_ROWS = 1 << 16


@lru_cache(maxsize=FILES_MIXED)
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
        stored = [name for name in selected if name in names]
        for batch in _read_group(opened, raw if file.is_local else None, piece, stored):
            for name, value in file.partition:
                if name not in names:
                    batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
            # To Parquet the name "a.b" also means the field b of a column a.
            batch = batch if batch.schema.names == selected else batch.select(selected)
            yield FileChunk(apply_schema(file.path, batch, options.schema), file.path)


def _read_group(
    opened: pq.ParquetFile, local: pa.NativeFile | None, group: int, names: list[str]
) -> Iterator[pa.RecordBatch]:
    metadata, schema = opened.metadata.row_group(group), opened.schema_arrow
    if not metadata.num_rows:
        return
    # A store is slower than Snappy, and would take a request for each page.
    texts = _text_columns(local, metadata, schema, names) if local else {}
    width = metadata.total_byte_size // metadata.num_rows if names == schema.names else 0
    done = 0
    try:
        for batch in _sized_batches(_decoder(opened, group, names, texts), width):
            yield batch
            done += batch.num_rows
    except Unusual:
        for batch in _sized_batches(_decoder(opened, group, names, {}), width):
            yield batch.slice(min(done, batch.num_rows))
            done = max(0, done - batch.num_rows)


def _text_columns(
    raw: pa.NativeFile, metadata: pq.RowGroupMetaData, schema: pa.Schema, names: list[str]
) -> dict[str, TextColumn]:
    columns = list(map(metadata.column, range(metadata.num_columns)))
    # A nested column's path has dots, so a name without any is that of a flat one.
    flat = {column.path_in_schema: column for column in columns if "." not in column.path_in_schema}
    fields = (schema.field(name) for name in names if name in flat)
    return {field.name: TextColumn(raw, field, flat[field.name]) for field in fields if suits(field, flat[field.name])}


def _decoder(
    opened: pq.ParquetFile, group: int, names: list[str], texts: dict[str, TextColumn]
) -> Callable[[int], pa.RecordBatch | None]:
    """A function that decodes the next so many rows."""
    others = [name for name in names if name not in texts]
    whole = opened.schema_arrow
    schema = pa.schema(map(whole.field, names), whole.metadata)
    left = opened.metadata.row_group(group).num_rows
    batches: Iterator[pa.RecordBatch] | None = None

    def decode(rows: int) -> pa.RecordBatch | None:
        nonlocal batches, left
        if (rows := min(rows, left)) <= 0:
            return None
        if others:
            batches = batches or opened.iter_batches(rows, [group], others, use_threads=False)
            opened.reader.set_batch_size(rows)
            if (batch := next(batches, None)) is None:
                raise pa.ArrowInvalid(f"row group {group} holds fewer rows than the footer says")
        else:  # Asked for no columns, Arrow would ignore the changes of batch size.
            batch = pa.record_batch([pa.nulls(rows)], [""]).select([])
        left -= len(batch)
        if not texts:
            return batch
        columns = [texts[name].read(len(batch)) if name in texts else batch.column(name) for name in names]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    return decode


def _sized_batches(decode: Callable[[int], pa.RecordBatch | None], least_width: int) -> Iterator[pa.RecordBatch]:
    """Batches of about `CHUNK_BYTES`.

    The footer's sizes are those after dictionary encoding, which hides large repeated values. So the rows
    decoded last say how many to decode next, starting from a small sample.
    """
    held: list[pa.RecordBatch] = []
    limit, width = _SAMPLE_ROWS, least_width
    while (batch := decode(max(1, min(limit, CHUNK_BYTES // max(1, width))))) is not None:
        width = max(least_width, batch.get_total_buffer_size() // max(1, batch.num_rows))
        limit = min(limit * 256, _MAX_CHUNK_ROWS)
        held.append(batch)
        if sum(each.get_total_buffer_size() for each in held) >= CHUNK_BYTES // 8:
            yield _join(held)
    if held:
        yield _join(held)


def _join(held: list[pa.RecordBatch]) -> pa.RecordBatch:
    batch = held[0] if len(held) == 1 else pa.concat_batches(held)
    held.clear()
    return batch
