"""From paths, folders, globs and URLs to data files."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from torch_dedup.errors import SourceError
from torch_dedup.sources.formats.base import DataFile
from torch_dedup.sources.formats.splits import check_one_split, without_leftovers
from torch_dedup.sources.formats.storage import local_version, locate, remote_version, version_of_entry, with_retries

_FORMATS = {
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("jsonl", "ndjson"), "jsonl"),
    **dict.fromkeys(("parq", "parquet", "pq"), "parquet"),
    **dict.fromkeys(("tab", "tsv"), "tsv"),
    **dict.fromkeys(("text", "txt"), "text"),
    **{name: name for name in ("csv", "json", "tar")},
}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "lz4": "lz4", "xz": "xz"}
REFERENCES_SUFFIX = ".dedup-refs.parquet"  # Of the table that `torch-dedup copy` writes beside its output.
UNFINISHED_COPY = "000-UNFINISHED-COPY"  # How a file starts that lies in a folder while `copy` moves its shards in.
# What Spark, Hugging Face, operating systems and people leave beside their data.
_NOT_DATA = re.compile(
    r"\..*|~\$.*|.*\.crc|_success|_(common_)?metadata|_(started|committed)_.*|_temporary|__macosx"
    r"|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.(md|rst|txt))?|dataset_infos?\.json"
    rf"|.*{re.escape(REFERENCES_SUFFIX)}",
    re.IGNORECASE,
)
_MANY_FILES = 16
_URL = re.compile(r"[a-z][a-z0-9+.-]+(://|::)", re.IGNORECASE)

_Found = tuple[str, int, str, str]  # Path, size, stamp, and the path's part below what the user named.


def classify(path: str) -> tuple[str | None, str | None]:
    """The format and the compression that a file's name promises."""
    if _URL.match(path):
        path = path.partition("::")[0].partition("?")[0]
    suffixes = os.path.basename(path).lower().replace(".tgz", ".tar.gz").split(".")[1:]
    compression = _COMPRESSIONS[suffixes.pop()] if suffixes and suffixes[-1] in _COMPRESSIONS else None
    return _FORMATS.get(suffixes[-1]) if suffixes else None, compression


def list_files(pattern: str, format: str | None, storage_options: Mapping[str, Any]) -> list[DataFile]:
    """The files that one path, folder or glob stands for, sorted by name."""
    pattern = pattern.removeprefix("file://")
    try:
        find = partial(_find_remote, storage_options=storage_options) if _URL.match(pattern) else _find_local
        listed = with_retries(pattern, lambda: sorted(find(pattern)))
        found = {each[0]: each for each in listed}  # `**` matches folders and their files.
        paths = list(found) if format == "documents" else without_leftovers(list(found), storage_options)
    except SourceError:
        raise
    except Exception as error:  # Each of fsspec's file systems has its own, as for a lack of credentials.
        raise SourceError(f"{pattern} cannot be listed: {error}") from error
    if not paths:
        raise SourceError(f"No data file is at {pattern}. Check the path: a file, a folder or a glob.")
    if format != "documents" and (os.path.isdir(pattern) or not glob.has_magic(pattern)):
        check_one_split(pattern, [below for *_, below in found.values()])
    files = []
    for path, size, stamp, below in map(found.__getitem__, paths):
        folders = below.split("/")[:-1]
        if os.path.basename(path).startswith(UNFINISHED_COPY):
            raise SourceError(f"{os.path.dirname(path)} is an unfinished copy. Run the same `torch-dedup copy` again.")
        promised, compression = classify(path)
        if (chosen := format or promised) is None:
            raise SourceError(
                f"The name of {path} does not tell its format. Pass format= (parquet, arrow, json, jsonl, csv, "
                "tsv, text, tar, or documents for one record a file), or leave it out with a glob such as '*.parquet'."
            )
        if "_delta_log" in folders:
            raise SourceError(
                f"{pattern} holds a Delta table, whose files include deleted rows. Pass the list of its "
                "current files, which deltalake's DeltaTable.file_uris() gives."
            )
        if chosen == "parquet":  # In "x.parquet.gzip" the suffix names the codec of the pages.
            files.append(DataFile(path, size, stamp, chosen, None, _partition(folders)))
        else:
            files.append(DataFile(path, size, stamp, chosen, compression))
    return files


def _partition(folders: list[str]) -> tuple[tuple[str, str | None], ...]:
    """Spark, Hive and Arrow move a column out of the files, into folders named like `lang=en`."""
    pairs = {
        unquote(name): unquote(value) for name, equals, value in (f.partition("=") for f in folders) if name and equals
    }
    return tuple((name, None if value == "__HIVE_DEFAULT_PARTITION__" else value) for name, value in pairs.items())


def look_again(file: DataFile, storage_options: Mapping[str, Any]) -> DataFile:
    """The file with the size and stamp that it has now."""
    size, stamp = local_version(file.path) if file.is_local else remote_version(file.path, storage_options)
    return file._replace(size=size, stamp=stamp)


def list_again(files: list[DataFile], storage_options: Mapping[str, Any]) -> dict[DataFile, DataFile]:
    """`look_again` for those files that share a remote folder with many: one request lists a thousand."""
    folders = defaultdict(list)
    for file in files:
        if not file.is_local and "::" not in file.path and not file.path.startswith("http"):
            folders[file.path.rpartition("/")[0]].append(file)
    fresh = {}
    for url, members in folders.items():
        if len(members) >= _MANY_FILES:
            filesystem, folder = locate(url, storage_options)
            filesystem.invalidate_cache(folder)
            with suppress(OSError):  # Reading may be allowed where listing is not.
                listing = with_retries(url, partial(filesystem.ls, folder, detail=True))
                entries = {entry["name"].rpartition("/")[2]: entry for entry in listing}
                for file in members:
                    if entry := entries.get(file.path.rpartition("/")[2]):
                        size, stamp = version_of_entry(entry)
                        fresh[file] = file._replace(size=size, stamp=stamp)
    return fresh


def is_data(relative_path: str) -> bool:
    return not any(_NOT_DATA.fullmatch(name) for name in relative_path.split("/"))


def _find_local(pattern: str) -> Iterator[_Found]:
    pattern = os.path.expanduser(pattern)
    if os.path.lexists(pattern):
        yield from _walk(os.path.abspath(pattern), "")
        return
    literal = os.path.dirname(re.split(r"[*?[]", pattern)[0])
    for match in glob.glob(pattern, recursive=True):
        if is_data(below := match[len(literal) :]):
            yield from _walk(os.path.abspath(match), below)


def _walk(path: str, below: str, ancestors: tuple[str, ...] = ()) -> Iterator[_Found]:
    if not os.path.isdir(path):
        yield path, *local_version(path), below
    elif (real := os.path.realpath(path)) not in ancestors:
        for name in filter(is_data, os.listdir(path)):
            yield from _walk(os.path.join(path, name), f"{below}/{name}", (*ancestors, real))


def _find_remote(url: str, storage_options: Mapping[str, Any]) -> Iterator[_Found]:
    filesystem, path = locate(url, storage_options)
    filesystem.invalidate_cache()
    if filesystem.isfile(path):
        yield url, *version_of_entry(filesystem.info(path)), ""
        return
    literal = path.rstrip("/")
    if glob.has_magic(path):
        literal = os.path.dirname(re.split(r"[*?[]", path)[0])
        entries = filesystem.glob(path, detail=True)
        for name in [name for name, entry in entries.items() if entry["type"] == "directory"]:
            entries.update(filesystem.find(name, detail=True))
    else:
        entries = filesystem.find(path, detail=True)
    outer = url.partition("::")[2]
    for name, entry in entries.items():
        if entry["type"] != "directory" and not name.endswith("/") and is_data(below := name[len(literal) :]):
            # The links on a web page say nothing about their files.
            version = version_of_entry(filesystem.info(name) if entry.get("size") is None else entry)
            yield filesystem.unstrip_protocol(name) + (outer and f"::{outer}"), *version, below
