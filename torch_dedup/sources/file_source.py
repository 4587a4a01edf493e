"""Records from Parquet, Arrow, JSONL, CSV, TSV and text files."""

import codecs
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa

from torch_dedup.errors import DedupError, SourceError
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.formats import READERS
from torch_dedup.sources.formats.base import DataFile, ReadOptions
from torch_dedup.sources.formats.listing import list_again, list_files, look_again
from torch_dedup.threads import Pool

PathLike = str | os.PathLike[str]
T = TypeVar("T")

_FORMAT_ALIASES = {"feather": "arrow", "ipc": "arrow", "json": "jsonl", "ndjson": "jsonl", "txt": "text"}


class FileSource:
    """Streams the records of files, as dicts. Ranks and workers split the files, and large files too.

    Args:
        paths: Files, folders, globs or fsspec URLs. They are listed now.
        format: "parquet", "arrow", "jsonl", "csv", "tsv" or "text". By default each file's name tells.
        columns: Read only these.
        schema: Arrow types by column name. Without one, CSV cells are text and JSON is what
            `json.loads` sees.
        delimiter: Of CSV cells. By default whichever of `,` `;` tab and `|` the first rows use.
        header: Whether a CSV file's first row names its columns; or the names, for a file without one.
        quoting: Whether `"` quotes CSV cells. By default it does, but doubtful quotes in a TSV are an error.
        skip_lines: Lines to ignore at the top of each CSV, JSONL or text file.
        encoding: Of CSV, JSONL and text files.
        storage_options: For the fsspec file system of a URL.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        format: str | None = None,
        columns: str | Sequence[str] | None = None,
        schema: pa.Schema | Mapping[str, pa.DataType | str] | None = None,
        delimiter: str | None = None,
        header: bool | Sequence[str] = True,
        quoting: bool | None = None,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.options = ReadOptions(
            columns=None if columns is None else _check_names("columns", columns),
            schema=None if schema is None else _check_schema(schema),
            delimiter=delimiter,
            header=header if isinstance(header, bool) else _check_names("header", header),
            quoting=quoting,
            skip_lines=skip_lines,
            encoding=_check_encoding(encoding),
            storage_options=dict(storage_options or {}),
        )
        if not isinstance(self.options.header, bool) and not any(self.options.header):
            raise SourceError(f"header=[names] must name a column, and is {header!r}.")
        if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
            raise SourceError(f"delimiter= must be one ASCII character, such as ';', not {delimiter!r}.")
        if quoting is not None and not isinstance(quoting, bool):
            raise SourceError(f"quoting= must be True, False or None, not {quoting!r}.")
        if skip_lines < 0:
            raise SourceError(f"skip_lines= must not be negative, and is {skip_lines}.")
        format = format and _FORMAT_ALIASES.get(format.lower(), format.lower())
        if format is not None and format not in READERS:
            raise SourceError(f"There is no format {format!r}. Pass one of {', '.join(READERS)} as format=.")
        patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not patterns:
            raise SourceError("The list of paths is empty. Name a file, a folder or a glob.")
        listed = (list_files(os.fspath(each), format, self.options.storage_options) for each in patterns)
        self.files = list({file.path: file for files in listed for file in files}.values())
        self._pieces = dict(zip(self.files, _for_each(self._count_pieces, self.files), strict=True))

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
        counts = {file: self._pieces[file] if file in self._pieces else self._count_pieces(file) for file in files}
        self.files, self._pieces = files, counts
        return [(file, piece) for file, count in counts.items() for piece in range(count)]

    def read_piece(self, file: DataFile, piece: int, needed: Sequence[str] | None = None) -> Iterator[Chunk]:
        """The piece's records, decoded in the calling thread. Columns that are not `needed` may be absent."""
        options = replace(self.options, needed=frozenset(needed or ()))
        with _naming(file):
            yield from filter(len, READERS[file.format].read(file, piece, options))

    def _count_pieces(self, file: DataFile) -> int:
        with _naming(file):
            return READERS[file.format].count_pieces(file, self.options)

    def _look_again(self, file: DataFile) -> DataFile:
        with _naming(file):
            return look_again(file, self.options.storage_options)


def _for_each(function: Callable[[DataFile], T], files: Sequence[DataFile]) -> list[T]:
    if all(file.is_local for file in files):
        return [function(file) for file in files]
    with Pool(32) as pool:  # Each call is mostly a wait for the store.
        return list(pool.map(function, files))


@contextmanager
def _naming(file: DataFile) -> Iterator[None]:
    try:
        yield
    except DedupError:
        raise
    except Exception as error:
        # Each of fsspec's file systems has errors of its own.
        if file.is_local and not isinstance(error, OSError | UnicodeError | pa.ArrowException):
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
