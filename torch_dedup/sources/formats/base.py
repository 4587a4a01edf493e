"""What every reader is given: a file, the options, and the file's bytes."""

import io
import lzma
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from torch_dedup.errors import SourceError
from torch_dedup.sources.formats.storage import RemoteFile, Version, check_local

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 2 << 20
MAX_CHUNK_BYTES = 64 << 20  # What a chunk may come to when large rows follow small ones.
PIECE_BYTES = 16 << 20
FILES_MIXED = 16  # A shuffle mixes the pieces of this many files at a time, whose footers stay in memory.
DECOMPRESSION_ERRORS = EOFError, lzma.LZMAError, zstd.ZstdError
_COMPRESSION_RATIO = 4  # Usual for text.
_REQUEST_BYTES = 8 << 20
_MOST_WARNINGS = 10
_TEXT_TYPES = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()


class DataFile(NamedTuple):
    path: str  # An absolute path, or a URL.
    size: int
    stamp: str  # Changes with the content: the ETag, or the mtime and ctime. Copies of a file have other stamps.
    format: str
    compression: str | None
    partition: tuple[tuple[str, str | None], ...] = ()  # Columns that are in its folders' names.

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.path)

    @property
    def version(self) -> Version:
        return Version(self.size, self.stamp)

    @property
    def decompressed_size(self) -> int:
        """An estimate."""
        return self.size * _COMPRESSION_RATIO if self.compression else self.size

    def check_unchanged(self) -> None:
        if self.is_local:  # `RemoteFile` checks each of its reads.
            check_local(self.path, self.version)


@dataclass(frozen=True)
class ReadOptions:
    columns: tuple[str, ...] | None = None
    schema: pa.Schema | None = None
    delimiter: str | None = None
    header: bool | tuple[str, ...] | None = None
    quoting: bool | None = None
    skip_lines: int = 0
    encoding: str = "utf-8"
    records_field: str | None = None
    skip_bad_lines: bool = False
    version_1: bool = False  # See `FileSource.as_of_version_1`.
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    needed: frozenset[str] = frozenset()  # If any, a reader may save itself the other columns.
    warned: set[object] = field(default_factory=set, repr=False, compare=False)

    def describe(self) -> str:
        """Everything that bears on the records, as text that is the same in every process."""
        types = self.schema and [(column.name, str(column.type)) for column in self.schema]
        layout = self.delimiter, self.header, self.quoting, self.skip_lines, self.encoding, self.records_field
        return ascii((self.columns, types, layout, self.skip_bad_lines))

    def may_warn(self, subject: object) -> bool:
        """True once for each subject, and for a few subjects only, so that a damaged file floods no log."""
        if subject in self.warned or len(self.warned) >= _MOST_WARNINGS:
            return False
        self.warned.add(subject)
        return True

    def warn(self, message: str) -> None:
        last = len(self.warned) == _MOST_WARNINGS
        warnings.warn(message + last * " No more such warnings follow for these files.", stacklevel=2)


@contextmanager
def open_bytes(file: DataFile, options: ReadOptions) -> Iterator[pa.NativeFile]:
    """The file's bytes, decompressed. They are seekable unless the file is compressed."""
    if file.is_local:
        raw = pa.OSFile(os.fsencode(file.path))
    else:
        remote = RemoteFile(file.path, file.version, options.storage_options)
        # Parquet hops between columns, and Arrow keeps a buffer for each.
        raw = pa.PythonFile(remote if file.format == "parquet" else io.BufferedReader(remote, _REQUEST_BYTES), "r")
    with raw:
        if file.compression == "xz":
            with lzma.LZMAFile(raw) as unpacked:
                yield pa.PythonFile(unpacked, "r")
                if not unpacked.peek() and raw.read(1):  # `lzma` takes a damaged second stream for the end.
                    raise lzma.LZMAError("what follows the first streams is not xz")
        elif file.compression == "zstd":  # Arrow refuses the windows of `zstd --long=31`, as Pushshift's dumps have.
            with zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31}) as unpacked:
                yield pa.PythonFile(unpacked, "r")
        else:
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


def longest_entry(array: pa.Array) -> int:
    """The size of the longest text in the array's dictionaries, which any number of rows may repeat."""
    if isinstance(array, pa.ExtensionArray):
        return longest_entry(array.storage)
    if isinstance(array, pa.StructArray):
        return max((longest_entry(array.field(i)) for i in range(array.type.num_fields)), default=0)
    if isinstance(array, pa.DictionaryArray) and array.dictionary.type in _TEXT_TYPES:
        import pyarrow.compute as pc

        return int(pc.max(pc.binary_length(array.dictionary)).as_py() or 0)
    return longest_entry(array.values) if hasattr(array, "values") else 0
