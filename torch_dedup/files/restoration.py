"""Rebuilds the original tree, duplicates and all, from a migration's destination."""

import json
from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

from torch_dedup.files.copying import find, strongest, transfer
from torch_dedup.files.entry import FileError, decode
from torch_dedup.files.locations import Location, check_writable, inside, is_remote, normalized
from torch_dedup.files.manifest import Line, Manifest, copy_of
from torch_dedup.files.report import Problems, database_errors
from torch_dedup.files.signatures import algorithm_named
from torch_dedup.files.stores import Stores
from torch_dedup.files.stores.base import Attributes, Taken
from torch_dedup.threads import map_ahead


class Restoration(NamedTuple):
    files: int  # That are in place now, whichever run wrote them.
    bytes: int
    skipped: Problems


def restore(destination: Location, target: Location, *, algorithm: str = "crc64nvme") -> Restoration:
    """Writes each file of the manifest under `target`. It overwrites nothing, and can be run again."""
    root, target, algorithm = normalized(destination), normalized(target), algorithm_named(algorithm)
    check_writable(target, read=root)
    stores, skipped = Stores(), Problems()
    store = stores.at(target)

    def rebuild(row: tuple[str, str, bool]) -> tuple[Line, FileError | None]:
        kind, line, blocked = row[0], json.loads(row[1]), row[2] and not is_remote(target)
        path = _parts(line["location"])[shared:]
        name = "/".join(path)
        try:
            if kind == "folder":
                if not any(path) or (not blocked and store.can_hold(target, name.removesuffix("/"))):
                    store.create_folder(target, name, line.get("mode"))
            elif blocked or not store.can_hold(target, name):
                where = f"; its content is in {inside(root)}{line['copy']}" if kind == "copy" else ""
                raise FileError(f"has a name that cannot be written inside {target}{where}")
            elif kind == "link":
                store.create_link(target, name, line["link"])
            else:
                _restore_file(stores, root, target, name, line, algorithm)
        except FileError as error:
            return line, error
        return line, None

    files = size = 0
    with database_errors():
        manifest = Manifest(skipped.db, stores, root)
        manifest.require()
        shared = _shared_parts(manifest.sources.values())
        # On a disk, a file `z` leaves no room for `z/b`, be that a key beside it or from an earlier run.
        skipped.db.execute(
            """CREATE TABLE blocked AS SELECT below.location FROM manifest above CROSS JOIN manifest below
            ON below.location >= CAST(above.location || '/' AS BLOB)
                AND below.location < CAST(above.location || '0' AS BLOB)
            WHERE above.kind != 'folder'"""
        )
        # Folders go first, parents before children, for their modes. Links go last, so that none is followed.
        for kind, threads in (("folder", 1), ("copy", 8), ("link", 1)):
            lines = skipped.db.execute(
                "SELECT kind, line, location IN blocked FROM manifest WHERE kind = ? ORDER BY location", [kind]
            )
            with closing(map_ahead(rebuild, lines, threads, ahead=256, stop=stores.stop)) as results:
                for line, error in results:
                    if error:
                        skipped.add(line["location"], error)
                    elif kind == "copy":
                        files, size = files + 1, size + line["size"]
        for location, line in skipped.db.execute("SELECT * FROM omitted"):
            skipped.add(decode(location), f"was skipped by the migration: {json.loads(line)['skipped']}")
    store.tidy(target)
    return Restoration(files, size, skipped)


def _parts(location: str) -> list[str]:
    """Where sources have nothing in common, objects go under `s3/BUCKET`, and files under their full paths."""
    return ["s3", *location[5:].split("/")] if location.startswith("s3://") else location.split("/")[1:]


def _shared_parts(bases: Iterable[str]) -> int:
    count = 0
    for parts in zip(*(_parts(base) for base in bases if base != "/"), strict=False):
        if len(set(parts)) > 1:
            break
        count += 1
    return 0 if "/" in bases else count


def _restore_file(stores: Stores, root: str, target: str, path: str, line: Line, algorithm: str) -> None:
    copy = copy_of(line)
    kind = strongest(copy.signatures) or "sha256"
    name = f"its copy {inside(root)}{copy.path}"
    present = find(stores, target, path)
    if present is None:
        held = find(stores, root, copy.path)
        if held is None:
            raise FileError(f"{name} is missing")
        # A copy on the server is not read on its way, so one that has been touched is checked first.
        if held.version != copy.version and is_remote(root) and is_remote(target):
            stores.signature(held, kind)
        if held.size != copy.size or held.differs_from(copy.signatures):
            raise FileError(f"{name} has another content")
        held.learn(copy.signatures)
        attributes = Attributes(line.get("mode"), line.get("mtime_ns"))
        try:
            transfer(stores, held, target, path, algorithm=algorithm, proof=kind, attributes=attributes)
            return
        except Taken as error:
            present = find(stores, target, path)
            if present is None:
                raise FileError(f"{error}; its content is in {inside(root)}{copy.path}") from error
        except FileError as error:
            raise FileError(f"{name}: {error}") from error
    if present.size != copy.size or stores.signature(present, kind) != copy.signatures[kind]:
        raise FileError(f"another file is at {present.location}, and was left as it is")
