"""The options that say what to read, which `scan`, `copy` and `log find` share."""

import argparse
import atexit
import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch_dedup.errors import DedupError

if TYPE_CHECKING:
    from torch_dedup.hashing import Key
    from torch_dedup.sources.file_source import FileSource

# How to say on the command line what an error says in Python; the longer first.
_FLAGS = {
    "header=[names] and skip_lines=1": "--names and --skip-lines 1",
    "header=[names]": "--names",
    "exclude_key=": "--key",
    "FileSource has a schema=": "--schema is given",
    "quoting=False": "--no-quoting",
    "quoting=True": "--quoting",
    "overwrite=True": "--overwrite",
    "header=True": "--header",
    "header=False": "--no-header",
    "header=": "--no-header",
    "quoting=": "--no-quoting",
    "skip_lines=": "--skip-lines",
    **{f"{name}=": f"--{name}" for name in ("columns", "delimiter", "encoding", "format", "key", "schema")},
    **{f"{name}=": f"--{name}" for name in ("exclude", "threads", "top")},
}


def add_paths(parser: argparse.ArgumentParser) -> None:
    about = "files, folders, globs or URLs: Parquet, Arrow, JSONL, CSV, TSV or text, plain, gzip or zstd"
    parser.add_argument("paths", nargs="+", metavar="PATH", help=about)


def add_options(parser: argparse.ArgumentParser, *, exclude: str) -> None:
    about = "a column that makes records equal; repeat it for several (default: the whole record)"
    parser.add_argument("--key", action="append", metavar="COLUMN", help=about)
    about = "compare text regardless of letter case, white space and Unicode form"
    parser.add_argument("--normalize", action="store_true", help=about)
    about = f"data, a log or a checkpoint: {exclude}; may be repeated"
    parser.add_argument("--exclude", action="append", metavar="PATH", help=about)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one a core")
    add_reading_options(parser)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    add = group.add_argument
    add("--format", metavar="NAME", help="parquet, arrow, jsonl, csv, tsv or text (default: by each name)")
    add("--columns", action="extend", type=_names, metavar="A,B", help="read only these; may be repeated")
    about = "a column's Arrow type, as in id=int64; may be repeated"
    add("--schema", action="append", type=_typed, metavar="NAME=TYPE", help=about)
    add("--encoding", default="utf-8", metavar="NAME", help="of CSV, JSONL and text (default: utf-8)")
    add("--skip-lines", type=int, default=0, metavar="N", help="lines to ignore at the top of each file")
    add("--delimiter", metavar="CHAR", help=r"of CSV cells; \t is a tab (default: found from the first rows)")
    add("--header", action="store_const", const=True, help="the first CSV row names the columns, even if like data")
    add("--no-header", action="store_true", help="the first CSV row is data; columns are column_0, ...")
    add("--names", type=_names, metavar="A,B", help="the same, with these names for the columns")
    add = group.add_mutually_exclusive_group().add_argument
    add("--quoting", action="store_const", const=True, help='" quotes CSV cells')
    add("--no-quoting", action="store_const", const=False, dest="quoting", help='" is plain text')


def open_inputs(arguments: argparse.Namespace) -> tuple["FileSource", "Key", list[Any] | None]:
    """The files to read, the key, and what to exclude."""
    if "numpy" not in sys.modules:  # Otherwise this process is someone else's, and it is too late.
        _tune_process()
    from torch_dedup.hashing import normalized_text
    from torch_dedup.offline.inputs import Several

    source = open_files(arguments.paths, arguments)
    excluded = [each for path in arguments.exclude or () for each in _open_excluded(path, arguments, source)]
    return source, normalized_text(arguments.key) if arguments.normalize else arguments.key, Several(excluded) or None


def open_files(paths: list[str], arguments: argparse.Namespace) -> "FileSource":
    from torch_dedup.sources.file_source import FileSource

    schema = arguments.schema and dict(arguments.schema)
    if schema and len(schema) < len(set(arguments.schema)):
        raise DedupError("--schema gives one column two types. Leave one out.")
    return FileSource(paths, format=arguments.format, columns=arguments.columns, schema=schema, **_layout(arguments))


def _layout(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "delimiter": "\t" if arguments.delimiter == r"\t" else arguments.delimiter,
        "header": arguments.names or (False if arguments.no_header else arguments.header),
        "quoting": arguments.quoting,
        "skip_lines": arguments.skip_lines,
        "encoding": arguments.encoding,
    }


def _open_excluded(path: str, arguments: argparse.Namespace, source: "FileSource") -> Iterator[Any]:
    from torch_dedup.sources.file_source import FileSource
    from torch_dedup.sources.formats.listing import classify, list_files
    from torch_dedup.wal import is_history

    if is_history(path):
        yield path
        return
    # --format overrides the names of excluded files only if it overrides the same in the inputs.
    promised = classify(path)[0]
    forced = promised is None or any(classify(file.path)[0] == promised for file in source.files)
    format = arguments.format if forced else None
    files = list_files(path, format and source.files[0].format, {})
    formats = dict.fromkeys(file.format for file in files)
    for format in formats:
        # The title or the encoding of a CSV input would drop or garble the records of a JSONL test set.
        layout = _layout(arguments) if any(file.format == format for file in source.files) else {}
        columns, schema = arguments.columns, dict(arguments.schema or ())
        if arguments.key:  # Excluded data needs no other column, and a line of text stands for the key.
            schema = {name: type for name, type in schema.items() if name in arguments.key}
            columns = list(dict.fromkeys(arguments.key)) if (columns or schema) and format != "text" else None
        paths = [path] if len(formats) == 1 else [file.path for file in files if file.format == format]
        yield FileSource(paths, format=format, columns=columns, schema=schema or None, **layout)


@contextmanager
def naming_flags() -> Iterator[None]:
    """Makes errors name `--skip-lines` where they would name `skip_lines=`."""
    try:
        yield
    except DedupError as error:
        option = rf"(?<!\S)({'|'.join(map(re.escape, _FLAGS))})(?![\w/])('?)"
        message = re.sub(option, lambda match: _FLAGS[match[1]] + (match[2] and " '"), str(error))
        raise DedupError(message) from error


def _tune_process() -> None:
    # Numba makes so many objects that looking through them for cycles doubles the time to start and end.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin at first.
    if sys.platform == "linux" and os.uname().machine == "x86_64":
        # Arrow's default allocator keeps some 50 MB a thread unused.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "jemalloc")


def _names(text: str) -> list[str]:
    return text.split(",")


def _typed(text: str) -> tuple[str, str]:
    name, equals, type = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"give a name and a type, as in id=int64, not {text!r}")
    return name, type
