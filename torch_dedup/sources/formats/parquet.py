"""Parquet: a piece is a row group."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from torch_dedup.sources.formats.base import (
    CHUNK_BYTES,
    FILES_MIXED,
    MAX_CHUNK_BYTES,
    DataFile,
    ReadOptions,
    apply_schema,
    longest_entry,
    open_bytes,
    select_columns,
)
from torch_dedup.sources.formats.file_chunk import FileChunk

_SAMPLE_ROWS = 16
_MAX_CHUNK_ROWS = 1 << 16
_CAREFUL_ROWS = 64  # How many rows are decoded at a time while the next ones may be of any size.
_FEW_ROWS = 1 << 14  # For a row group up to this size, that costs less than reading its dictionaries first.
_VALUE_BYTES = {"BOOLEAN": 1, "DOUBLE": 8, "INT64": 8, "INT96": 8}  # Others have 4, or an offset of 4.


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    encrypted: bool  # Whether some column is. To ask Arrow about that one would abort the process.


@lru_cache(maxsize=FILES_MIXED)
def _footer_slot(file: DataFile) -> list[_Footer]:
    """Holds the footer of a recent version of a file, which would otherwise be parsed again for each row group."""
    return []


def _footer(raw: pa.NativeFile, file: DataFile) -> _Footer:
    slot = _footer_slot(file) if file.stamp else []
    if not slot:
        metadata = pq.read_metadata(raw)
        # A file with encrypted columns has a signature after its footer, which the stated length includes.
        stated = int.from_bytes(raw.read_at(4, raw.size() - 8), "little")
        file.check_unchanged()
        slot.append(_Footer(metadata, stated != metadata.serialized_size))
    return slot[0]


def _open(raw: pa.NativeFile, file: DataFile, dictionaries: list[str] | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(
        raw,
        metadata=_footer(raw, file).metadata,
        read_dictionary=dictionaries,
        # Without these two, a whole column of a row group is read into memory at once.
        buffer_size=1 << 18 if file.is_local else 4 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _select(file: DataFile, names: list[str], options: ReadOptions) -> list[str]:
    return select_columns(file.path, names + [name for name, _ in file.partition if name not in names], options)


def piece_sizes(file: DataFile, options: ReadOptions) -> list[int]:
    with open_bytes(file, options) as raw:
        opened = _open(raw, file)
        selected = _select(file, opened.schema_arrow.names, options)
        sizes = [opened.metadata.row_group(group).total_byte_size for group in range(opened.num_row_groups)]
        if not any(sizes) or _footer(raw, file).encrypted:
            return sizes
        # One row group stands for all, since a footer may describe a million columns of row groups.
        largest = max(sizes)
        decoded = _decoded_bytes(_leaves(opened, sizes.index(largest), selected))
        return [size * decoded // largest for size in sizes]


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[FileChunk]:
    with open_bytes(file, options) as raw:
        opened = _open(raw, file)
        names = opened.schema_arrow.names
        selected = _select(file, names, options)
        for batch in _joined(_decode(raw, file, opened, piece, [name for name in selected if name in names])):
            for name, value in file.partition:
                if name not in names:
                    batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
            # To Parquet the name "a.b" also means the field b of a column a.
            batch = batch if batch.schema.names == selected else batch.select(selected)
            yield FileChunk(apply_schema(file.path, batch, options.schema), file.path, options)


def _decode(
    raw: pa.NativeFile, file: DataFile, opened: pq.ParquetFile, group: int, names: list[str]
) -> Iterator[pa.RecordBatch]:
    """The row group, in steps of at most about `CHUNK_BYTES`.

    Arrow decodes a number of rows, whatever their size. So the rows decoded last say how many to decode next, and
    steps stay short while the footer or a dictionary shows that larger ones may come.
    """
    if not (total := opened.metadata.row_group(group).num_rows):
        return
    if not names:
        yield pa.record_batch([pa.nulls(total)], [""]).select([])
        return
    expected, most_rows = 0, _CAREFUL_ROWS
    if not _footer(raw, file).encrypted:
        leaves = _leaves(opened, group, names)
        expected = _decoded_bytes(leaves)
        most_rows = MAX_CHUNK_BYTES // max(1, _largest_repeat(raw, file, group, leaves, total))
    rows = min(_SAMPLE_ROWS, CHUNK_BYTES * total // max(1, expected))
    done = decoded = 0
    for batch in opened.iter_batches(max(1, rows), [group], names, use_threads=False):
        yield batch
        size = batch.get_total_buffer_size()
        done, decoded = done + len(batch), decoded + size
        # Bytes that the footer promises, beyond what the remaining rows would hold if they were like those so far.
        unexplained = expected - decoded - 1.25 * (total - done) * decoded / max(1, done)
        rows = min(CHUNK_BYTES * len(batch) // max(1, size), len(batch) * 256, most_rows, _MAX_CHUNK_ROWS)
        opened.reader.set_batch_size(max(1, min(rows, _CAREFUL_ROWS) if unexplained > MAX_CHUNK_BYTES else rows))
    if done != total:
        raise pa.ArrowInvalid(f"row group {group} holds {done} rows, and the footer says {total}")


def _leaves(opened: pq.ParquetFile, group: int, names: list[str]) -> list[pq.ColumnChunkMetaData]:
    """What the footer says about these columns. A nested column is stored as several."""
    metadata, wanted = opened.metadata.row_group(group), set(names)
    return [metadata.column(number) for number, path in enumerate(opened.reader.column_paths) if path[0] in wanted]


def _decoded_bytes(leaves: list[pq.ColumnChunkMetaData]) -> int:
    """Too low for text that repeats, which a dictionary stores once."""
    return sum(
        max(leaf.total_uncompressed_size, leaf.num_values * _VALUE_BYTES.get(leaf.physical_type, 4)) for leaf in leaves
    )


def _largest_repeat(
    raw: pa.NativeFile, file: DataFile, group: int, leaves: list[pq.ColumnChunkMetaData], rows: int
) -> int:
    """The most bytes that a row can take from a dictionary, which the footer's sizes count only once."""
    coded = [leaf for leaf in leaves if leaf.physical_type == "BYTE_ARRAY" and "DICTIONARY" in str(leaf.encodings)]
    bound = max((int(leaf.total_uncompressed_size) for leaf in coded), default=0)
    if rows <= _FEW_ROWS or bound * _MAX_CHUNK_ROWS <= MAX_CHUNK_BYTES:
        return min(bound, MAX_CHUNK_BYTES // _CAREFUL_ROWS)
    paths = [leaf.path_in_schema for leaf in coded]
    first_row = _open(raw, file, paths).iter_batches(1, [group], paths, use_threads=False)
    return max((longest_entry(column) for column in next(first_row, pa.table({})).columns), default=0)


def _joined(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Short steps make one chunk together."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.get_total_buffer_size()) >= CHUNK_BYTES // 4:
            yield held[0] if len(held) == 1 else pa.concat_batches(held)
            held, size = [], 0
    if held:
        yield held[0] if len(held) == 1 else pa.concat_batches(held)
