"""The options that say what to read, which `scan`, `copy` and `log find` share."""

import argparse
import atexit
import gc
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch_dedup.errors import DedupError
from torch_dedup.printing import printable

if TYPE_CHECKING:
    from torch_dedup.hashing import Key
    from torch_dedup.sources.file_source import FileSource

NO_OVERLAP = (
    "No record equals an excluded one. --exclude compares whole values; to find them inside longer text, "
    "pass --exclude-containing."
)
# How to say on the command line what an error says in Python; the longer first.
_FLAGS = {
    "header=[names] and skip_lines=1": "--names and --skip-lines 1",
    "header=[names]": "--names",
    "fields, or those of exclude_key=": "columns",
    "exclude_key=": "--key",
    "FileSource has a schema=": "--schema is given",
    "quoting=False": "--no-quoting",
    "quoting=True": "--quoting",
    "overwrite=True": "--overwrite",
    "header=True": "--header",
    "header=False": "--no-header",
    "header=": "--no-header",
    "quoting=": "--no-quoting",
    "on_bad_lines='skip' to FileSource": "--on-bad-lines skip",
    "skip_lines=": "--skip-lines",
    **{f"{name}=": f"--{name}" for name in ("columns", "delimiter", "encoding", "format", "key", "schema")},
    **{f"{name}=": f"--{name}" for name in ("exclude", "field", "near", "ray", "scratch", "threads", "to", "top")},
}


def add_paths(parser: argparse.ArgumentParser) -> None:
    about = "files, folders, globs or URLs: Parquet, Arrow, JSON, JSONL, CSV, TSV, text or tar, compressed or not"
    parser.add_argument("paths", nargs="+", metavar="PATH", help=about)


def add_options(parser: argparse.ArgumentParser, *, exclude: str) -> None:
    about = "a column that makes records equal; repeat it for several (default: the whole record)"
    parser.add_argument("--key", action="append", metavar="COLUMN", help=about)
    about = "compare text regardless of letter case, white space and Unicode form"
    parser.add_argument("--normalize", action="store_true", help=about)
    about = "also treat records as duplicates whose keys are this similar, from 0.5 to 1; 0.8 is usual"
    parser.add_argument("--near", type=float, metavar="0.8", help=about)
    about = f"data, a log or a checkpoint: {exclude}; may be repeated"
    parser.add_argument("--exclude", action="append", metavar="PATH", help=about)
    about = "a benchmark, and its column if it has several: the same for records that contain an item; may be repeated"
    parser.add_argument("--exclude-containing", action="append", metavar="PATH[:COLUMN]", help=about)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--threads", type=int, metavar="N", help="cores to use, each in a process (default: all)")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster; 'local' starts one")
    add_reading_options(parser)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    add = group.add_argument
    about = "parquet, arrow, json, jsonl, csv, tsv, text, tar, or documents for one record a file (default: by name)"
    add("--format", metavar="NAME", help=about)
    add("--field", metavar="NAME", help="of a JSON object, which holds the list of records")
    add("--on-bad-lines", choices=("error", "skip"), default="error", help="skip counts them (default: error)")
    add("--columns", action="extend", type=_names, metavar="A,B", help="read only these; may be repeated")
    about = "a column's Arrow type, as in id=int64; may be repeated"
    add("--schema", action="append", type=_typed, metavar="NAME=TYPE", help=about)
    add("--encoding", default="utf-8", metavar="NAME", help="of CSV, JSON and text (default: utf-8)")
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
    from torch_dedup.offline.exclusions import Several

    source = open_files(arguments.paths, arguments)
    excluded = [each for path in arguments.exclude or () for each in _open_excluded(path, arguments, source)]
    excluded += [_open_benchmark(text, arguments, source) for text in arguments.exclude_containing or ()]
    return source, normalized_text(arguments.key) if arguments.normalize else arguments.key, Several(excluded) or None


def open_files(paths: list[str], arguments: argparse.Namespace) -> "FileSource":
    from torch_dedup.sources.file_source import FileSource

    schema = arguments.schema and dict(arguments.schema)
    if schema and len(schema) < len(set(arguments.schema)):
        raise DedupError("--schema gives one column two types. Leave one out.")
    options = {"field": arguments.field, "on_bad_lines": arguments.on_bad_lines, **_layout(arguments)}
    return FileSource(paths, format=arguments.format, columns=arguments.columns, schema=schema, **options)


def _layout(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "delimiter": "\t" if arguments.delimiter == r"\t" else arguments.delimiter,
        "header": arguments.names or (False if arguments.no_header else arguments.header),
        "quoting": arguments.quoting,
        "skip_lines": arguments.skip_lines,
        "encoding": arguments.encoding,
    }


def _layout_for(format: str | None, arguments: argparse.Namespace, source: "FileSource") -> dict[str, Any]:
    """The title or the encoding of a CSV input would drop or garble the records of a JSONL test set."""
    shared = any(file.format == format for file in source.files)
    layout = _layout(arguments) | {"field": arguments.field if format == "json" else None} if shared else {}
    return layout | {"on_bad_lines": arguments.on_bad_lines}


def _open_benchmark(text: str, arguments: argparse.Namespace, source: "FileSource") -> Any:
    from torch_dedup.sources.containing import Containing
    from torch_dedup.sources.file_source import FileSource
    from torch_dedup.sources.formats.listing import classify

    named = not os.path.exists(text) and re.fullmatch(r"(.*[^:]):([^:/]+)", text)
    path, columns = (named[1], _names(named[2])) if named else (text, None)
    items = FileSource(path, **_layout_for(classify(path)[0], arguments, source))
    fields = list(next(iter(items), ()))
    if len(fields) > 1 and not columns:
        raise DedupError(
            f"{path} has the columns {', '.join(map(repr, fields))}. Name the one to look for, as in "
            f"--exclude-containing {path}:{fields[0]}"
        )
    return Containing(items, columns)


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
        layout = _layout_for(format, arguments, source)
        columns, schema = arguments.columns, dict(arguments.schema or ())
        if arguments.key:  # Excluded data needs no other column, and a line of text stands for the key.
            schema = {name: type for name, type in schema.items() if name in arguments.key}
            columns = list(dict.fromkeys(arguments.key)) if (columns or schema) and format != "text" else None
        paths = [path] if len(formats) == 1 else [file.path for file in files if file.format == format]
        yield FileSource(paths, format=format, columns=columns, schema=schema or None, **layout)


def common_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments that `scan` and `copy` both take."""
    return {"near": arguments.near, "threads": arguments.threads, "ray": arguments.ray, "progress": sys.stderr.isatty()}


@contextmanager
def naming_flags() -> Iterator[None]:
    """Makes errors and warnings name `--skip-lines` where they would name `skip_lines=`. A warning is one line."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    except DedupError as error:
        raise DedupError(_with_flags(" ".join([str(error), *getattr(error, "__notes__", ())]))) from error


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    sys.stderr.write(f"torch-dedup: warning: {printable(_with_flags(message))}\n")


def _with_flags(message: object) -> str:
    option = rf"(?<!\S)({'|'.join(map(re.escape, _FLAGS))})(?![\w/])('?)"
    return re.sub(option, lambda match: _FLAGS[match[1]] + (match[2] and " '"), str(message))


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
