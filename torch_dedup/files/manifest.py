"""The record, at a destination, of where each source file's content is. See docs/internals/files-format.md."""

import json
import os
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from torch_dedup.errors import LogError, SetupError
from torch_dedup.files.copying import Copy
from torch_dedup.files.entry import Changed, FileError, decode, encode
from torch_dedup.files.locations import contains, inside, is_plain
from torch_dedup.files.signatures import ALGORITHMS
from torch_dedup.files.stores import Stores
from torch_dedup.files.stores.base import CHUNK_BYTES, Attributes, Collided, Missing, Taken

FOLDER = ".torch-dedup"
FORMAT = 1
_NAME = "torch-dedup manifest"
_LINE_BYTES = 1 << 20
# Each kind of line, known by the field of that name, and the fields that it must have.
_KINDS: dict[str, dict[str, type]] = {
    "copy": {"copy": str, "size": int, "version": str, "copy_version": str, "signatures": dict},
    "link": {"link": str},
    "folder": {},
    "catalog": {},
    "skipped": {"skipped": str},
}

Line = dict[str, Any]
T = TypeVar("T")


def reference(location: str, version: str, copy: Copy, attributes: Attributes, trusted: bool) -> Line:
    signatures = {kind: copy.signatures[kind] for kind in ALGORITHMS if kind in copy.signatures}
    line = {"location": location, "copy": copy.path, "size": copy.size, "signatures": signatures}
    line |= {"version": version, "copy_version": copy.version}
    line |= {name: value for name, value in attributes._asdict().items() if value is not None}
    return line | ({"trusted": True} if trusted else {})


def copy_of(line: Line) -> Copy:
    return Copy(line["copy"], line["size"], line["copy_version"], line["signatures"])


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        if len(rest) > _LINE_BYTES:
            raise ValueError("a line is longer than 1 MiB")
        yield from filter(bytes.strip, whole)
    if rest.strip():
        yield rest


def _kind(line: Line) -> str:
    kind = next((kind for kind in _KINDS if kind in line), "copy")
    for name, expected in (_KINDS[kind] | {"location": str}).items():
        if not isinstance(line.get(name), expected):
            raise ValueError(f"a line lacks a valid {name!r}")
    if not all(isinstance(value := line.get(name, 0), int) and abs(value) < 1 << 90 for name in Attributes._fields):
        raise ValueError("a line's mode or time is no whole number within range")
    if kind in ("copy", "link") and b"\0" in encode(line[kind]):
        raise ValueError(f"the {kind} {line[kind]!r} is no path")
    if kind == "copy" and not is_plain(line["copy"]):
        raise ValueError(f"the copy {line['copy']!r} lies outside the destination")
    if kind == "copy" and not line["signatures"].keys() & set(ALGORITHMS):
        raise ValueError(f"the copy {line['copy']!r} has no checksum")
    return kind


class Manifest:
    """Numbered files that are never rewritten, merged into tables.

    - `manifest`: the latest line on each location, and the number of its file.
    - `superseded`: the earlier lines on files, whose copies are still there.
    - `omitted`: what the latest run on each source skipped.
    """

    def __init__(self, db: sqlite3.Connection, stores: Stores, root: str, algorithm: str = "crc64nvme") -> None:
        self.root, self._algorithm = root, algorithm
        self.count = 0
        self.sources: dict[str, str] = {}  # Each source, and the folder that its paths are relative to.
        self._db, self._stores = db, stores
        db.executescript("""
            CREATE TABLE manifest (location PRIMARY KEY, kind, number, line) WITHOUT ROWID;
            CREATE TABLE superseded (number, line);
            CREATE TRIGGER keep BEFORE INSERT ON manifest BEGIN
                INSERT INTO superseded SELECT number, line FROM manifest
                WHERE location = new.location AND kind = 'copy';
            END;
            CREATE TABLE omitted (location PRIMARY KEY, line) WITHOUT ROWID;
        """)

    def identity(self, *, create: bool) -> str | None:
        """Names this destination in catalogs. It goes when the destination is emptied, and they forget."""
        location = f"{inside(self.root)}{FOLDER}/id"
        try:
            while (text := self._read(location, b"".join)) is None and create:
                self._create(f"{FOLDER}/id", [f"{os.urandom(16).hex()}\n".encode()], 33)
        except FileError as error:
            raise SetupError(f"Cannot use {self.root} as a destination: {error}.") from error
        return text[:32].decode("ascii", "replace") if text is not None else None

    def _create(self, path: str, chunks: Iterable[bytes], size: int) -> bool:
        """Writes a file, unless another worker is first."""
        store = self._stores.at(self.root)
        if not store.can_hold(self.root, path):
            raise FileError(f"{path} would not lie inside it")
        try:
            store.create(self.root, path, chunks, size, self._algorithm, Attributes())
        except Taken:
            if self._stores.stat(inside(self.root) + path) is None:
                raise
            return False
        except Collided:
            return False
        return True

    def require(self) -> None:
        self.refresh()
        if not self.count:
            raise SetupError(
                f"There is no manifest in {inside(self.root)}{FOLDER}. Name the destination of a migration; if "
                "that was interrupted, run it again."
            )

    def refresh(self) -> None:
        folder = f"{inside(self.root)}{FOLDER}/manifests"
        last = 0
        with suppress(Missing):
            for listed, _, _ in self._stores.at(folder).walk(folder, lambda *_: None):
                if match := re.fullmatch(rb"/([0-9]{6,})\.jsonl", listed[len(encode(folder)) :]):
                    last = max(last, int(match[1]))
        while self.count < last:
            location = f"{folder}/{self.count + 1:06}.jsonl"
            try:
                if self._read(location, self._load) is None:
                    raise ValueError("it is missing, though later ones exist")
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
                raise LogError(
                    f"Cannot read the manifest {location}: {error}. Restore that file, or remove {folder} and "
                    "migrate each source again."
                ) from error
            self.count += 1

    def _read(self, location: str, parse: Callable[[Iterator[bytes]], T]) -> T | None:
        def attempt() -> T | None:
            found = self._stores.stat(location)
            if found is None:
                return None
            parsed = parse(_lines(self._stores.read(found)))
            self._stores.at(location).count(-found.size)  # Reports count files' contents alone.
            return parsed

        try:
            return attempt()
        except Changed:
            # A local file's version moves once more just after it appears, when its staged name goes.
            return attempt()

    def _load(self, lines: Iterator[bytes]) -> int:
        header = json.loads(next(lines, b"{}"))
        if header.get("format") != _NAME:
            raise ValueError("it has no header")
        if header["version"] != FORMAT:
            raise LogError(
                f"A manifest in {self.root} has format {header['version']}, and this release reads {FORMAT}. "
                "Upgrade torch_dedup."
            )
        source = header["source"]
        if not contains(header["base"], source):
            raise ValueError("its source lies outside its base")
        self.sources[source] = header["base"]
        count = 0
        self._db.execute("BEGIN")
        try:
            self._db.execute(f"DELETE FROM omitted WHERE {_under(source)}")
            for text in lines:
                line = json.loads(text)
                kind, location = _kind(line), encode(line["location"])
                if not contains(source, line["location"]):
                    raise ValueError(f"{decode(location)!r} lies outside its source")
                if kind == "skipped":
                    self._db.execute("REPLACE INTO omitted VALUES (?, ?)", (location, json.dumps(line)))
                else:
                    row = (location, kind, self.count + 1, json.dumps(line))
                    self._db.execute("REPLACE INTO manifest VALUES (?, ?, ?, ?)", row)
                count += 1
        finally:
            self._db.execute("COMMIT")
        if count != header["lines"]:
            raise ValueError(f"it has {count} of its {header['lines']} lines")
        return count

    def append(self, source: str, base: str, lines: Iterable[Line]) -> int | None:
        """Adds those of one run's lines that are news, and gives their file's number. Racers get one each."""
        self._db.execute("CREATE TABLE news (location, skipped, line)")
        self._db.execute("BEGIN")
        self._db.executemany(
            "INSERT INTO news VALUES (?, ?, ?)",
            ((encode(line["location"]), "skipped" in line, json.dumps(line)) for line in lines),
        )
        self._db.execute("COMMIT")
        known = "EXISTS (SELECT 1 FROM manifest m WHERE m.location = news.location AND m.line = news.line)"
        skips = "SELECT line FROM news WHERE skipped", f"SELECT line FROM omitted WHERE {_under(source)}"
        while True:
            self.refresh()
            # Once a line is in, a later one on its location is another worker's, and stands.
            self._db.execute(f"DELETE FROM news WHERE {known}")
            [(count, changed)] = self._db.execute(
                f"""SELECT count(*), total(NOT skipped) OR EXISTS ({skips[0]} EXCEPT {skips[1]})
                OR EXISTS ({skips[1]} EXCEPT {skips[0]}) FROM news"""
            )
            if not changed and source in self.sources:
                return None
            header = {"format": _NAME, "version": FORMAT, "source": source, "base": base, "lines": count}
            if self._write(header):
                return self.count + 1

    def _write(self, header: Line) -> bool:
        path = f"{FOLDER}/manifests/{self.count + 1:06}.jsonl"
        with tempfile.TemporaryFile() as file:
            file.write(f"{json.dumps(header)}\n".encode())
            file.writelines(
                f"{line}\n".encode() for (line,) in self._db.execute("SELECT line FROM news ORDER BY location")
            )
            size = file.tell()
            file.seek(0)
            try:
                return self._create(path, iter(lambda: file.read(CHUNK_BYTES), b""), size)
            except FileError as error:
                raise SetupError(f"Cannot write {inside(self.root)}{path}: {error}.") from error


def _under(source: str) -> str:
    whole, start = encode(source).hex(), encode(inside(source)).hex()
    return f"(location = x'{whole}' OR (location >= x'{start}' AND location < x'{start[:-2]}30'))"
