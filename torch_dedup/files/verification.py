"""Checks a migration's copies against its manifest, and the manifest against a source."""

import json
from contextlib import closing
from typing import NamedTuple

from torch_dedup.errors import SetupError
from torch_dedup.files.copying import Copy, find, strongest
from torch_dedup.files.entry import FileError, decode, encode
from torch_dedup.files.locations import Location, contains, inside, normalized
from torch_dedup.files.manifest import Manifest, copy_of
from torch_dedup.files.report import Problems, database_errors
from torch_dedup.files.stores import Stores
from torch_dedup.threads import map_ahead


class Verification(NamedTuple):
    files: int
    copies: int
    bytes_read: int
    problems: Problems


def verify(destination: Location, *, source: Location | None = None, trust_crc64: bool = False) -> Verification:
    """Checks that each file in the manifest has a copy with its content, and that none was skipped.

    With `source`, also checks that each file that is there now is in the manifest as it is now.
    """
    root, stores, problems = normalized(destination), Stores(), Problems()
    db = problems.db

    def check(row: tuple[str, str]) -> tuple[str, str | None]:
        return row[0], _fault(stores, root, copy_of(json.loads(row[1])), trust_crc64)

    with database_errors():
        manifest = Manifest(db, stores, root)
        manifest.require()
        db.executescript("""
            CREATE TABLE claims AS
            SELECT location, line, json_extract(line, '$.copy', '$.size', '$.signatures') AS claim
            FROM manifest WHERE kind = 'copy';
            CREATE TABLE faults (claim PRIMARY KEY, reason) WITHOUT ROWID;
        """)
        claims = db.execute("SELECT claim, line FROM claims GROUP BY claim")
        with closing(map_ahead(check, claims, threads=8, ahead=256, stop=stores.stop)) as results:
            for claim, fault in results:
                if fault:
                    db.execute("INSERT INTO faults VALUES (?, ?)", (claim, encode(fault)))
        db.execute("INSERT INTO problems SELECT location, reason FROM claims JOIN faults USING (claim)")
        for location, line in db.execute("SELECT * FROM omitted"):
            problems.add(decode(location), f"was skipped by the migration: {json.loads(line)['skipped']}")
        if source is not None:
            _compare_source(normalized(source), manifest, stores, problems)
        [(files, copies)] = db.execute("SELECT count(*), count(DISTINCT json_extract(line, '$.copy')) FROM claims")
    return Verification(files, copies, stores.bytes_read, problems)


def _fault(stores: Stores, root: str, copy: Copy, trust_crc64: bool) -> str | None:
    name = f"its copy {inside(root)}{copy.path}"
    try:
        found = find(stores, root, copy.path)
        if found is None:
            return f"{name} is missing; migrate again"
        vouched = found.signatures.keys() & copy.signatures.keys() & {"sha256", trust_crc64 and "crc64nvme"}
        if found.size == copy.size and not vouched:
            stores.compute(found, [strongest(copy.signatures) or "sha256"])
    except FileError as error:
        return f"{name}: {error}"
    if found.size != copy.size or found.differs_from(copy.signatures):
        return f"{name} has another content; move it away, and migrate again"
    return None


def _compare_source(source: str, manifest: Manifest, stores: Stores, problems: Problems) -> None:
    if not any(contains(source, known) or contains(known, source) for known in manifest.sources):
        raise SetupError(f"{source} was not migrated to {manifest.root}, only {', '.join(manifest.sources)}.")

    def recorded(location: bytes) -> dict[str, object]:
        row = problems.db.execute("SELECT line FROM manifest WHERE location = ?", [location]).fetchone()
        return json.loads(row[0]) if row else {}

    def on_other(location: str, kind: str, detail: str | int | None) -> None:
        if kind == "skipped":
            problems.add(location, detail)
        elif kind == "link" and recorded(encode(location)).get("link") != detail:
            problems.add(location, "is not in the manifest; migrate again")

    for location, size, version in stores.at(source).walk(source, on_other):
        line = recorded(location)
        if "catalog" not in line and (line.get("size"), line.get("version")) != (size, version):
            fault = "has changed since it was migrated" if line else "is not in the manifest"
            problems.add(decode(location), f"{fault}; migrate again")
