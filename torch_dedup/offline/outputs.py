"""Writes chunks of records in each format that `copy` knows."""

import bz2
import codecs
import gzip
import io
import lzma
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from torch_dedup.errors import SourceError
from torch_dedup.offline.json_lines import json_lines
from torch_dedup.offline.schemas import USE_JSONL, as_batch, conform
from torch_dedup.sources.chunks import Chunk, without_provenance
from torch_dedup.sources.formats.base import DataFile, ReadOptions, open_bytes

_GROUP_BYTES = 8 << 20
_MEMBER_BYTES = 4 << 20
# Arrow's own limit suits far larger row groups. Under it, a column of IDs would be hashed to its end for nothing.
_DICTIONARY_BYTES = 1 << 18
_COMPRESSORS: dict[str, Callable[[bytearray], bytes]] = {
    "bz2": bz2.compress,
    "gzip": partial(gzip.compress, compresslevel=6, mtime=0),
    "lz4": partial(pa.compress, codec="lz4", asbytes=True),
    "xz": lzma.compress,
    "zstd": partial(pa.compress, codec="zstd", asbytes=True),
}


class Form(NamedTuple):
    format: str  # A reader's. Here "json" is one array, "arrow" is a stream, and "feather" has a footer.
    compression: str | None = None
    in_folders: frozenset[str] = frozenset()  # Columns that stay in the folders' names, as in `lang=en/`.


def shard_form(file: DataFile, options: ReadOptions, chosen: Form | None, records: int) -> Form:
    """Unless one is chosen, the form in which programs that read this file can read its shard."""
    format = chosen.format if chosen else file.format
    if file.partition and format == "parquet":
        with open_bytes(file, options) as raw:
            return Form(format, in_folders=frozenset(dict(file.partition)) - set(pq.read_schema(raw).names))
    if chosen:
        return chosen
    if format in ("arrow", "json"):  # Two kinds of file go by each of these names.
        with open_bytes(file, options) as raw:
            start = raw.read(4096)
        if format == "arrow":
            format = "feather" if start.startswith(b"ARROW1") else "arrow"
        elif options.records_field is None and not start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            format = "jsonl" if records > 1 else "json"  # A lone object might be taken for a holder of records.
    return Form(format, file.compression)


def write(chunks: Iterable[Chunk], file: BinaryIO, form: Form, schema: pa.Schema | None) -> None:
    """A table has `schema`, or else that of its first chunk."""
    sink: Any = _Compressed(file, _COMPRESSORS[form.compression]) if form.compression else file
    if form.format in _RECORD_WRITERS:
        _RECORD_WRITERS[form.format](chunks, sink)
    else:
        batches: Iterator[pa.RecordBatch] = (as_batch(chunk) for chunk in chunks)
        if schema is None:
            first = next(batches)
            schema, batches = first.schema, chain([first], batches)
        if stored := [field for field in schema if field.name not in form.in_folders]:
            schema = pa.schema(stored, schema.metadata)
        _TABLE_WRITERS[form.format]((conform(batch, schema) for batch in batches), sink, schema)
    if form.compression:
        sink.end_member()


def write_parquet(batches: Iterable[pa.RecordBatch], file: BinaryIO, schema: pa.Schema) -> None:
    try:
        with pq.ParquetWriter(file, schema, dictionary_pagesize_limit=_DICTIONARY_BYTES) as writer:
            held, size = [], 0
            for batch in batches:
                held.append(batch)
                size += batch.get_total_buffer_size()
                if size >= _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(held, schema))
                    held, size = [], 0
            if held:
                writer.write_table(pa.Table.from_batches(held, schema))
    except pa.ArrowException as error:
        raise SourceError(f"Parquet cannot hold these records ({error}). {USE_JSONL}") from error


def _write_batches(new_writer: Any, batches: Iterable[pa.RecordBatch], file: BinaryIO, schema: pa.Schema) -> None:
    try:
        with new_writer(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    except pa.ArrowException as error:
        raise SourceError(f"The records cannot be written in their format ({error}). Choose one with to=.") from error


def _new_csv(delimiter: str, file: BinaryIO, schema: pa.Schema) -> Any:
    from pyarrow import csv

    return csv.CSVWriter(file, schema, write_options=csv.WriteOptions(delimiter=delimiter))


def _write_json_lines(chunks: Iterable[Chunk], file: BinaryIO) -> None:
    for chunk in chunks:
        file.write(b"\n".join([*json_lines(chunk), b""]))


def _write_json_array(chunks: Iterable[Chunk], file: BinaryIO) -> None:
    for number, chunk in enumerate(chunks):
        file.write((b",\n" if number else b"[\n") + b",\n".join(json_lines(chunk)))
    file.write(b"\n]\n")


def _write_texts(end: str, chunks: Iterable[Chunk], file: BinaryIO) -> None:
    for chunk in chunks:
        file.write("".join([f"{_required(record, 'text')}{end}" for record in chunk.records()]).encode())


def _write_tar(chunks: Iterable[Chunk], file: BinaryIO) -> None:
    with tarfile.open(fileobj=file, mode="w|") as archive:
        for sample in (sample for chunk in chunks for sample in chunk.records()):
            for suffix, data in without_provenance(sample).items():
                member = tarfile.TarInfo(f"{_required(sample, '__key__')}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def _required(record: dict[str, Any], field: str) -> Any:
    if field not in record:
        raise SourceError(
            f"The input's format needs the field {field!r}. Add it to columns=, or choose another with to=."
        )
    return record[field]


class _Compressed(io.RawIOBase):
    """In all these formats, compressed members may follow each other. So such files can be joined as they are."""

    def __init__(self, file: BinaryIO, compress: Callable[[bytearray], bytes]) -> None:
        self._file, self._compress, self._held = file, compress, bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if len(self._held) >= _MEMBER_BYTES:
            self.end_member()
        self._held += data
        return len(data)

    def end_member(self) -> None:
        self._file.write(self._compress(self._held))
        self._held = bytearray()


_RECORD_WRITERS: dict[str, Callable[[Iterable[Chunk], BinaryIO], None]] = {
    "documents": partial(_write_texts, ""),
    "json": _write_json_array,
    "jsonl": _write_json_lines,
    "tar": _write_tar,
    "text": partial(_write_texts, "\n"),
}
_TABLE_WRITERS: dict[str, Callable[[Iterable[pa.RecordBatch], BinaryIO, pa.Schema], None]] = {
    "arrow": partial(_write_batches, pa.ipc.new_stream),
    "csv": partial(_write_batches, partial(_new_csv, ",")),
    "feather": partial(
        _write_batches, partial(pa.ipc.new_file, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True))
    ),
    "parquet": write_parquet,
    "tsv": partial(_write_batches, partial(_new_csv, "\t")),
}
