"""What every reader is given, and the chunk that most of them yield."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SourceError
from torch_dedup.hashing import Key
from torch_dedup.sources.chunks import ArrowChunk

CHUNK_BYTES = 2 << 20
PIECE_BYTES = 16 << 20
FILES_MIXED = 16  # A shuffle mixes the pieces of this many files at a time, whose footers stay in memory.


class DataFile(NamedTuple):
    path: str  # An absolute path, or a URL.
    size: int
    stamp: str  # The time of the last change, or the ETag.
    format: str
    compression: str | None
    partition: tuple[tuple[str, str | None], ...] = ()  # Columns that are in its folders' names.

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.path)


@dataclass(frozen=True)
class ReadOptions:
    columns: tuple[str, ...] | None = None
    schema: pa.Schema | None = None
    delimiter: str | None = None
    header: bool | tuple[str, ...] = True
    quoting: bool | None = None
    skip_lines: int = 0
    encoding: str = "utf-8"
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    needed: frozenset[str] = frozenset()  # If any, a reader may save itself the other columns.

    def describe(self) -> str:
        """Everything that bears on the records, as text that is the same in every process."""
        types = self.schema and [(column.name, str(column.type)) for column in self.schema]
        layout = self.delimiter, self.header, self.quoting, self.skip_lines, self.encoding
        return ascii((self.columns, types, layout))


def locate(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    from fsspec.core import url_to_fs

    try:
        filesystem, path = url_to_fs(url, **storage_options)
    except (ImportError, ValueError) as error:
        raise SourceError(f"{url}: {error}") from error
    return filesystem, path


@contextmanager
def open_bytes(file: DataFile, options: ReadOptions) -> Iterator[pa.NativeFile]:
    """The file's bytes, decompressed. They are seekable unless the file is compressed."""
    if file.is_local:
        raw = pa.OSFile(os.fsencode(file.path))
    else:
        filesystem, path = locate(file.path, options.storage_options)
        # Parquet hops between columns, and Arrow keeps a buffer for each.
        caching = {"cache_type": "none"} if file.format == "parquet" else {"block_size": PIECE_BYTES // 2}
        raw = pa.PythonFile(filesystem.open(path, "rb", **caching), mode="r")
    with raw:
        yield pa.CompressedInputStream(raw, file.compression) if file.compression else raw


def quote_names(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:30])
    return f"{shown} and {len(names) - 30} more" if len(names) > 30 else shown or "none"


def select_columns(path: str, names: Sequence[str], options: ReadOptions) -> list[str]:
    """The columns to read from a file that has these."""
    present = set(names)
    typed = options.schema.names if options.schema else ()
    for option, wanted in (("columns", options.columns or ()), ("schema", typed)):
        for name in wanted:
            if name not in present:
                raise SourceError(
                    f"{path} has no column {name!r}. Its columns are {quote_names(names)}; name only "
                    f"those in {option}=."
                )
    selected = list(options.columns or names)
    if len(present) < len(names) and (twice := [name for name in selected if names.count(name) > 1]):
        raise SourceError(
            f"{path} has several columns named {twice[0]!r}. Leave them out with columns=, or rename them "
            "(for CSV, with header=[names] and skip_lines=1)."
        )
    # A key that names a missing column gets all of them, so that its error can list them.
    return (
        [name for name in selected if name in options.needed]
        if options.needed and options.needed <= set(selected)
        else selected
    )


def apply_schema(path: str, batch: pa.RecordBatch, schema: pa.Schema | None) -> pa.RecordBatch:
    for column in schema or ():
        if (position := batch.schema.get_field_index(column.name)) >= 0:
            try:
                batch = batch.set_column(position, column.name, batch.column(position).cast(column.type))
            except pa.ArrowException as error:
                raise SourceError(
                    f"{path}: column {column.name!r} is not {column.type} ({error}). Change schema=."
                ) from error
    return batch


class FileChunk(ArrowChunk):
    """Rows that can name their file in an error."""

    def __init__(self, batch: pa.RecordBatch, path: str) -> None:
        super().__init__(batch)
        self.path = path

    def digests(self, key: Key) -> NDArray[np.uint64]:
        try:
            return super().digests(key)
        except DigestError as error:
            raise SourceError(f"{self.path}: {error}") from error

    def take(self, rows: NDArray[np.int64]) -> "FileChunk":
        return FileChunk(super().take(rows).batch, self.path)

    def records(self) -> list[Any]:
        try:
            return super().records()
        except (KeyError, OverflowError, ValueError) as error:
            raise SourceError(
                f"{self.path} holds a value that Python cannot represent ({error}). Leave its column out "
                "with columns=, or give it another type with schema=."
            ) from error
