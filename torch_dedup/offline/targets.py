"""Where a copy goes: one file, or a folder of shards. Nothing shows there until all of it is written."""

import json
import os
import posixpath
import re
from collections import Counter
from contextlib import suppress

import pyarrow.parquet as pq

from torch_dedup.errors import SetupError
from torch_dedup.offline.folders import Folder
from torch_dedup.offline.inputs import Inputs
from torch_dedup.offline.outputs import Form
from torch_dedup.sources.formats.base import open_bytes
from torch_dedup.sources.formats.listing import REFERENCES_SUFFIX, UNFINISHED_COPY, classify, is_data
from torch_dedup.threads import Pool

FORMS = {
    "parquet": Form("parquet"),
    "jsonl": Form("jsonl"),
    "jsonl.gz": Form("jsonl", "gzip"),
    "jsonl.zst": Form("jsonl", "zstd"),
}
# Hidden, since `datasets` takes every other file of a folder for data. DuckDB and Polars look into hidden folders
# too, so its tables end in .pq, which `**/*.parquet` does not match.
REFERENCES = ".dedup-refs"
_MANIFEST = ".dedup-copy.json"
_WORK = ".partial"
# A store cannot rename a folder. So while the shards are moved in, a file among them makes readers fail.
_MARKER_TEXT = b"\xff This folder is an unfinished copy. Run the same `torch-dedup copy` again.\n"


def open_target(output: str, to: str | None, inputs: Inputs) -> "SingleFile | Shards":
    if to is not None and to not in FORMS:
        raise SetupError(f"to= must be one of {', '.join(FORMS)}, not {to!r}.")
    if not output:
        raise SetupError("The output's name is empty. Name a file or a folder.")
    _check_partitions(inputs)
    # A Path drops its last slash.
    if output.endswith("/") or not posixpath.splitext(output)[1]:
        return Shards(output, to, inputs)
    return SingleFile(output, to, inputs)


class SingleFile:
    def __init__(self, output: str, to: str | None, inputs: Inputs) -> None:
        format, compression = classify(output)
        self.form = Form(format or "", compression)
        if self.form not in FORMS.values():
            raise SetupError(
                f"The output's name must end in .parquet, .jsonl, .jsonl.gz or .jsonl.zst, and is {output}. For a "
                "folder of shards, end it in /."
            )
        if to is not None and FORMS[to] != self.form:
            raise SetupError(f"to= asks for {to}, but the output is {output}. A single file's name gives its format.")
        folder, self._name = posixpath.split(output)
        self._folder = Folder.at(folder, inputs.storage_options(output))
        self.work = self._folder.child(f".{self._name}{_WORK}")  # Hidden, so that it is never read as data.
        self.output = os.path.expanduser(output)
        self.references = self.output + REFERENCES_SUFFIX
        self.needs_schema = self.form.format == "parquet"
        self.identity = "file", self.form

    def check(self, protected: list[str], overwrite: bool) -> None:
        for name in self._name, self._name + REFERENCES_SUFFIX:
            _check_not_an_input([self._folder.path(name)], protected)
            if self._folder.kind(name) == "directory":
                raise SetupError(f"{self._folder.path(name)} is a folder. To write shards there, end its name in /.")
        if self._folder.kind(self._name) and not overwrite:
            raise SetupError(f"{self.output} exists. Name another output, or pass overwrite=True.")

    def publish(self, work: Folder, output: str, references: str) -> None:
        work.publish(references, self._folder, self._name + REFERENCES_SUFFIX)
        work.publish(output, self._folder, self._name)


class Shards:
    """The manifest lists the files that copies have put into the folder. No other file is ever replaced or removed."""

    def __init__(self, output: str, to: str | None, inputs: Inputs) -> None:
        self._folder = Folder.at(output, inputs.storage_options(output))
        for path in inputs.source.paths:
            if _plain_folder(self._folder.location)[:-1].startswith(_plain_folder(path)):
                raise SetupError(
                    f"{output} lies inside the input {path}, and would be read with it. Name another output."
                )
        self._names = [name if to is None else f"{_stem(name)}.{to}" for name in _relative_names(inputs)]
        if twice := [name for name, count in Counter(self._names).items() if count > 1]:
            raise SetupError(f"Several inputs would become {twice[0]}. Rename one, or copy to a single file.")
        if skipped := [name for name in self._names if not is_data(name)]:
            raise SetupError(
                f"The shard {skipped[0]} would be passed over when the folder is read, as hidden files and READMEs "
                "are. Rename its input, or copy to a single file."
            )
        self.form = None if to is None else FORMS[to]
        self.work = self._folder.child(_WORK)
        self.output = os.path.expanduser(output)
        self.references = posixpath.join(self.output, REFERENCES)
        self.needs_schema = to == "parquet"
        self.identity = "shards", to

    def check(self, protected: list[str], overwrite: bool) -> None:
        if self._folder.kind("") == "file" or os.path.isfile(self._folder.location):
            raise SetupError(f"{self.output} is a file. Name another output.")
        present, ours = self._list()
        _check_not_an_input([self._folder.path(name) for name in present], protected)
        names = set(self._names)
        for name in sorted(present - ours):
            if name in names or (classify(name)[0] and not re.search(r"(^|/)\.", name)):
                raise SetupError(
                    f"{self.output} holds {name}, which no copy wrote, and which would be read with the shards. "
                    "Name a new or an empty folder."
                )
        if ours and not overwrite and not any(name.startswith(UNFINISHED_COPY) for name in ours):
            raise SetupError(f"{self.output} holds a finished copy. Name another output, or pass overwrite=True.")

    def publish(self, work: Folder, shards: dict[int, str], references: list[str]) -> None:
        moves = {self._names[file]: name for file, name in shards.items()}
        moves |= {f"{REFERENCES}/{number:05}.pq": name for number, name in enumerate(references)}
        marker = UNFINISHED_COPY + self._names[0].removeprefix(_stem(self._names[0]))
        stale = self._list()[1] - set(moves) - {marker}
        self._put(work, _MANIFEST, json.dumps([*moves, *stale, marker]).encode())
        self._put(work, marker, _MARKER_TEXT)
        with Pool(32) as pool:  # Each call is mostly a wait for the disk or the store.
            list(pool.map(lambda name: work.publish(moves[name], self._folder, name), moves))
            list(pool.map(self._folder.remove, stale))
        self._folder.remove(marker)
        self._put(work, _MANIFEST, json.dumps(list(moves)).encode())

    def _put(self, work: Folder, name: str, data: bytes) -> None:
        work.write("next", data)
        work.publish("next", self._folder, name)

    def _list(self) -> tuple[set[str], set[str]]:
        """The files that are there, and those of them that a copy wrote."""
        present = {name for name in self._folder.names() if not name.startswith(f"{_WORK}/")}
        with suppress(ValueError, TypeError):  # With a damaged manifest, no file counts as ours.
            return present, present.intersection(json.loads(self._folder.read(_MANIFEST) or b"[]"))
        return present, set()


def _check_partitions(inputs: Inputs) -> None:
    """Only the folders below a named path become columns, and a shell names each file that a glob matches."""
    for file, name in zip(inputs.files, _relative_names(inputs), strict=True):
        if file.format == "parquet" and not file.partition and (found := re.search(r"([^/=]+)=[^/]*/", name)):
            with open_bytes(file, inputs.source.options) as raw:
                if inputs.source.options.columns or found[1] in pq.read_schema(raw).names:
                    return
            raise SetupError(
                f"{file.path} has its column {found[1]!r} in a folder's name, which is read only below a path that "
                "you name, so the copy would lack it. Name the folder that holds them all, or quote the glob. To do "
                "without it, list the others with columns=."
            )


def _check_not_an_input(paths: list[str], protected: list[str]) -> None:
    inputs = set(map(_identify, protected))
    for path in paths:
        if _identify(path) in inputs:
            raise SetupError(f"{path} is one of the inputs, which are never overwritten. Name another output.")


def _identify(path: str) -> object:
    """Equal for two names of one file."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return path.rpartition("://")[2]


def _plain_folder(path: str) -> str:
    return (path if "://" in path else os.path.realpath(os.path.expanduser(path))).rstrip("/") + "/"


def _relative_names(inputs: Inputs) -> list[str]:
    """Each file's path below the deepest folder that holds all that the user named."""

    def plain(path: str) -> str:
        if "://" not in path:
            return os.path.abspath(os.path.expanduser(path))
        path = path.partition("::")[0]
        path = path.partition("?")[0] if path.startswith("http") else path
        return posixpath.normpath("/" + path.partition("://")[2].lstrip("/"))

    paths = [plain(file.path) for file in inputs.files]
    folders = {posixpath.dirname(path) for path in paths}
    # A named folder counts even if all its files lie in one folder below it.
    named = (plain(each if os.path.exists(each) else re.split(r"[^/]*[*?[]", each)[0]) for each in inputs.source.paths)
    root = posixpath.commonpath([*folders, *set(named).difference(paths)])
    return [posixpath.relpath(path, root) for path in paths]


def _stem(name: str) -> str:
    """The name without the suffixes that give its format and compression."""
    suffixes = 1 if name.lower().endswith(".tgz") else sum(map(bool, classify(name)))
    return name.rsplit(".", suffixes)[0]
