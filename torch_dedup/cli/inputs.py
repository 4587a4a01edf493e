"""The options that say what to read, which `scan` and `copy` share."""

import argparse
import atexit
import gc
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch_dedup.errors import DedupError

if TYPE_CHECKING:
    from torch_dedup.sources.file_source import FileSource

# How to say on the command line what an error says in Python; the longer first.
_FLAGS = {
    "header=[names] and skip_lines=1": "--names and --skip-lines 1",
    "exclude_key=": "--key",
    "FileSource has a schema=": "--schema is given",
    "quoting=False": "--no-quoting",
    "quoting=True": "--quoting",
    "overwrite=True": "--overwrite",
    "header=": "--no-header",
    "quoting=": "--no-quoting",
    "skip_lines=": "--skip-lines",
    **{f"{name}=": f"--{name}" for name in ("columns", "delimiter", "encoding", "format", "key", "schema")},
    **{f"{name}=": f"--{name}" for name in ("exclude", "threads", "top")},
}
_PYTHON_OPTION = re.compile(rf"(?<!\S)({'|'.join(map(re.escape, _FLAGS))})(?![\w/])('?)")


def add_paths(parser: argparse.ArgumentParser) -> None:
    about = "files, folders, globs or URLs: Parquet, Arrow, JSONL, CSV, TSV or text, plain, gzip or zstd"
    parser.add_argument("paths", nargs="+", metavar="PATH", help=about)


def add_options(parser: argparse.ArgumentParser, *, exclude: str) -> None:
    about = "a column that makes records equal; repeat it for several (default: the whole record)"
    parser.add_argument("--key", action="append", metavar="COLUMN", help=about)
    about = f"data, a log or a checkpoint: {exclude}; may be repeated"
    parser.add_argument("--exclude", action="append", metavar="PATH", help=about)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one a core")
    add = parser.add_argument_group("reading files").add_argument
    add("--format", metavar="NAME", help="parquet, arrow, jsonl, csv, tsv or text (default: by each name)")
    add("--columns", type=_names, metavar="A,B", help="read only these")
    about = "a column's Arrow type, as in id=int64; may be repeated"
    add("--schema", action="append", type=_typed, metavar="NAME=TYPE", help=about)
    add("--encoding", default="utf-8", metavar="NAME", help="of CSV, JSONL and text (default: utf-8)")
    add("--skip-lines", type=int, default=0, metavar="N", help="lines to ignore at the top of each file")
    add("--delimiter", metavar="CHAR", help=r"of CSV cells; \t is a tab (default: found from the first rows)")
    add("--no-header", action="store_true", help="the first CSV row is data; columns are column_0, ...")
    add("--names", type=_names, metavar="A,B", help="the same, with these names for the columns")
    add("--quoting", action=argparse.BooleanOptionalAction, help='whether " quotes CSV cells')


def open_inputs(arguments: argparse.Namespace) -> tuple["FileSource", list[Any] | None]:
    """The files to read, and what to exclude. Excluded data is read with the same options."""
    if "numpy" not in sys.modules:  # Otherwise this process is someone else's, and it is too late.
        _tune_process()
    from torch_dedup.offline.inputs import Several
    from torch_dedup.sources.file_source import FileSource
    from torch_dedup.sources.formats.listing import classify

    options: dict[str, Any] = {
        "columns": arguments.columns,
        "schema": arguments.schema and dict(arguments.schema),
        "delimiter": "\t" if arguments.delimiter == r"\t" else arguments.delimiter,
        "header": arguments.names or not arguments.no_header,
        "quoting": arguments.quoting,
        "skip_lines": arguments.skip_lines,
        "encoding": arguments.encoding,
    }
    source = FileSource(arguments.paths, format=arguments.format, **options)
    if not arguments.exclude:
        return source, None
    from torch_dedup.wal import is_history

    def open_excluded(path: str) -> Any:
        if is_history(path):
            return path
        # --format overrides the names of excluded files only if it overrides the same in the inputs.
        promised = classify(path)[0]
        forced = promised is None or any(classify(file.path)[0] == promised for file in source.files)
        return FileSource(path, format=arguments.format if forced else None, **options)

    return source, Several(map(open_excluded, arguments.exclude))


@contextmanager
def naming_flags() -> Iterator[None]:
    """Makes errors name `--skip-lines` where they would name `skip_lines=`."""
    try:
        yield
    except DedupError as error:
        message = _PYTHON_OPTION.sub(lambda match: _FLAGS[match[1]] + (match[2] and " '"), str(error))
        raise DedupError(message) from error


def _tune_process() -> None:
    # Numba makes so many objects that looking through them for cycles doubles the time to start and end.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin at first.
    if sys.platform == "linux" and platform.machine() == "x86_64":
        # Arrow's default allocator keeps some 50 MB a thread unused.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "jemalloc")


def _names(text: str) -> list[str]:
    return text.split(",")


def _typed(text: str) -> tuple[str, str]:
    name, equals, type = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"give a name and a type, as in id=int64, not {text!r}")
    return name, type
