"""Records from Parquet, Arrow, JSON, CSV, TSV, text and tar files."""

import codecs
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from typing import Any, Literal, TypeVar

import pyarrow as pa

from torch_dedup.errors import DedupError, SourceError
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.formats import READERS
from torch_dedup.sources.formats.base import DECOMPRESSION_ERRORS, DataFile, ReadOptions
from torch_dedup.sources.formats.listing import list_again, list_files, look_again
from torch_dedup.threads import Pool

PathLike = str | os.PathLike[str]
T = TypeVar("T")

_READ_ERRORS = OSError, UnicodeError, pa.ArrowException, tarfile.TarError, *DECOMPRESSION_ERRORS
_FORMAT_ALIASES = {"feather": "arrow", "ipc": "arrow", "ndjson": "jsonl", "txt": "text"}


class FileSource:
    """Streams the records of files, as dicts. Ranks and workers split the files, and large files too.

    Args:
        paths: Files, folders, globs or fsspec URLs. They are listed now.
        format: "parquet", "arrow", "json", "jsonl", "csv", "tsv", "text" or "tar"; by default each file's name
            tells. "documents" makes each file one record, `{"text", "path"}`.
        columns: Read only these.
        schema: Arrow types by column name. Without one, CSV cells are text and JSON is what
            `json.loads` sees.
        field: The field of a JSON object that holds the list of records.
        delimiter: Of CSV cells. By default whichever of `,` `;` tab and `|` the first rows use.
        header: Whether a CSV file's first row names its columns; or the names, for a file without one. By
            default it does, but a first row that looks like data is an error.
        quoting: Whether `"` quotes CSV cells. By default it does, except in a TSV whose quotes are plainly text.
        skip_lines: Lines to ignore at the top of each CSV, JSONL or text file.
        encoding: Of CSV, JSON and text files.
        on_bad_lines: "skip" leaves out, counts and reports the lines that cannot be read.
        storage_options: For the fsspec file system of a URL.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        format: str | None = None,
        columns: str | Sequence[str] | None = None,
        schema: pa.Schema | Mapping[str, pa.DataType | str] | None = None,
        field: str | None = None,
        delimiter: str | None = None,
        header: bool | Sequence[str] | None = None,
        quoting: bool | None = None,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        on_bad_lines: Literal["error", "skip"] = "error",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.options = ReadOptions(
            columns=None if columns is None else _check_names("columns", columns),
            schema=None if schema is None else _check_schema(schema),
            delimiter=delimiter,
            header=header if header is None or isinstance(header, bool) else _check_names("header", header),
            quoting=quoting,
            skip_lines=skip_lines,
            encoding=_check_encoding(encoding),
            records_field=field,
            skip_bad_lines=on_bad_lines == "skip",
            storage_options=dict(storage_options or {}),
        )
        if isinstance(self.options.header, tuple) and not any(self.options.header):
            raise SourceError(f"header=[names] must name a column, and is {header!r}.")
        if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
            raise SourceError(f"delimiter= must be one ASCII character, such as ';', not {delimiter!r}.")
        if quoting is not None and not isinstance(quoting, bool):
            raise SourceError(f"quoting= must be True, False or None, not {quoting!r}.")
        if skip_lines < 0:
            raise SourceError(f"skip_lines= must not be negative, and is {skip_lines}.")
        if field is not None and not isinstance(field, str):
            raise SourceError(f"field= must be the name of one field, not {field!r}.")
        if on_bad_lines not in ("error", "skip"):
            raise SourceError(f"on_bad_lines= must be 'error' or 'skip', not {on_bad_lines!r}.")
        format = format and _FORMAT_ALIASES.get(format.lower(), format.lower())
        if format is not None and format not in READERS:
            raise SourceError(f"There is no format {format!r}. Pass one of {', '.join(READERS)} as format=.")
        patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if isinstance(paths, Set):  # Its order differs from process to process.
            patterns.sort(key=os.fspath)
        if not patterns:
            raise SourceError("The list of paths is empty. Name a file, a folder or a glob.")
        self.paths = [os.fspath(each) for each in patterns]
        listed = (list_files(each, format, self.options.storage_options) for each in self.paths)
        self.files = list({file.path: file for files in listed for file in files}.values())
        if field is not None and not any(file.format in ("json", "jsonl") for file in self.files):
            raise SourceError(f"field= is for JSON files, and {self.files[0].path} is none. Choose with columns=.")
        self._piece_sizes: dict[DataFile, list[int]] = {}
        _for_each(self._measure, self.files)

    def __repr__(self) -> str:
        others = f" and {len(self.files) - 1} more" if len(self.files) > 1 else ""
        return f"FileSource({self.files[0].path!r}{others})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for file, piece in self.pieces():
            for chunk in self.read_piece(file, piece):
                yield from chunk.records()

    def pieces(self) -> list[tuple[DataFile, int]]:
        """Every file as it is now, once for each piece of it, in order."""
        listed = list_again(self.files, self.options.storage_options)
        files = _for_each(lambda file: listed.get(file) or self._look_again(file), self.files)
        sizes = dict(zip(files, _for_each(self._measure, files), strict=True))
        self.files, self._piece_sizes = files, sizes
        return [(file, piece) for file in files for piece in range(len(sizes[file]))]

    def piece_bytes(self, file: DataFile, piece: int) -> int:
        """An estimate of the piece's size once it is decoded, the same in every process."""
        return self._measure(file)[piece]

    def read_piece(self, file: DataFile, piece: int, needed: Sequence[str] | None = None) -> Iterator[Chunk]:
        """The piece's records, read in the calling thread, or an error if the file is no longer as it was listed.

        Columns that are not `needed` may be absent. A chunk is empty only if it counts bad lines.
        """
        options = replace(self.options, needed=frozenset(needed or ()))
        with _reading(file):
            for chunk in READERS[file.format].read(file, piece, options):
                file.check_unchanged()
                if len(chunk) or chunk.bad_lines:
                    yield chunk
                    file.check_unchanged()  # To touch a mapped file that has shrunk would kill the process.

    def as_of_version_1(self) -> "FileSource":
        """A copy whose digests are those in a version 1 log, for a run that continues one. Not public.

        There a `datasets` image counts with its path, and a `__key__` never counts. A first row that looks like data
        is the header, and a JSON object that holds records is one record.
        """
        source = copy(self)
        source.options = replace(self.options, version_1=True)
        return source

    def _measure(self, file: DataFile) -> list[int]:
        if (sizes := self._piece_sizes.get(file)) is None:
            with _reading(file):
                sizes = READERS[file.format].piece_sizes(file, self.options)
            self._piece_sizes[file] = sizes
        return sizes

    def _look_again(self, file: DataFile) -> DataFile:
        try:
            return look_again(file, self.options.storage_options)
        except OSError as error:
            raise SourceError(f"{file.path} was listed, and is no longer there to read ({error!r}).") from error


def _for_each(function: Callable[[DataFile], T], files: Sequence[DataFile]) -> list[T]:
    if all(file.is_local for file in files):
        return [function(file) for file in files]
    with Pool(32) as pool:  # Each call is mostly a wait for the store.
        return list(pool.map(function, files))


@contextmanager
def _reading(file: DataFile) -> Iterator[None]:
    """Makes errors name the file, and blames a change of the file before its content."""
    try:
        file.check_unchanged()
        yield
        file.check_unchanged()
    except Exception as error:
        with suppress(OSError):
            file.check_unchanged()
        # Each of fsspec's file systems has errors of its own.
        if isinstance(error, DedupError | Warning) or (file.is_local and not isinstance(error, _READ_ERRORS)):
            raise
        kind = f"{file.compression}-compressed {file.format}" if file.compression else file.format
        raise SourceError(
            f"{file.path} cannot be read as {kind}: {str(error).strip().rstrip('.')}. Check that the file is "
            "whole, and that its name or format= is right."
        ) from error


def _check_names(option: str, names: str | Sequence[str]) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not listed or not all(isinstance(name, str) for name in listed) or len(set(listed)) < len(listed):
        raise SourceError(f"{option}= must list column names, each once, not {names!r}.")
    return tuple(map(str, listed))


def _check_schema(schema: pa.Schema | Mapping[str, pa.DataType | str]) -> pa.Schema:
    try:
        return pa.schema(schema)
    except (TypeError, ValueError) as error:
        raise SourceError(f"schema= must give Arrow types by name, as in {{'id': 'int64'}}: {error}") from error


def _check_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, UnicodeError) as error:
        raise SourceError(f"There is no encoding {encoding!r}. Pass one such as 'cp1252' as encoding=.") from error
    return codecs.lookup(encoding).name.removesuffix("-sig")
