"""Copies each distinct content once, and records every file as a reference to its copy."""

import json
import os
import random
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from torch_dedup.files.catalogs import open_catalog
from torch_dedup.files.copying import Copy, intact
from torch_dedup.files.election import Election
from torch_dedup.files.entry import Changed, FileError, decode, encode
from torch_dedup.files.inventory import ENTRY, Inventory, entry_of
from torch_dedup.files.locations import Location, check_writable, inside, is_remote, normalized
from torch_dedup.files.manifest import FOLDER, Line, Manifest, copy_of, reference
from torch_dedup.files.report import Problems, database_errors, rows
from torch_dedup.files.scanning import compare_listed, peers_for
from torch_dedup.files.signatures import KINDS, algorithm_named
from torch_dedup.files.stores import Stores
from torch_dedup.files.stores.base import Taken
from torch_dedup.threads import map_ahead

THREADS = 8


class Migration(NamedTuple):
    files: int
    unique: int
    duplicates: int
    bytes: int
    bytes_saved: int
    bytes_read: int
    copied: int  # By this run; in a dry run, what it would copy.
    bytes_copied: int
    skipped: Problems


def migrate(
    source: Location,
    destination: Location,
    *,
    catalog: Location | None = None,
    trust_crc64: bool = False,
    algorithm: str = "crc64nvme",
    dry_run: bool = False,
    create_table: bool = False,
) -> Migration:
    """Gives the destination one verified copy of each content, and a manifest. Run it again to finish or
    update a migration, or several times at once to share the work."""
    source, destination, algorithm = normalized(source), normalized(destination), algorithm_named(algorithm)
    check_writable(destination, read=source)
    stores = Stores()
    with database_errors(), closing(open_catalog(catalog, create_table=create_table)) as opened:
        inventory = Inventory([source], stores, opened, trust_crc64=trust_crc64)
        manifest = Manifest(inventory.db, stores, destination, algorithm)
        manifest.refresh()
        inventory.list_sources()
        compare_listed(inventory, peers_for([source], catalog))
        inventory.db.execute("DETACH catalog")
        job = _Job(inventory, manifest, algorithm, dry_run)
        job.run()
        totals = inventory.totals()
    return Migration(*totals, stores.bytes_read, job.copied, job.bytes_copied, inventory.skipped)


class _Job:
    """Tables: `plan` has each file's content and its valid line in the manifest, `placed` each content's copy."""

    def __init__(self, inventory: Inventory, manifest: Manifest, algorithm: str, dry_run: bool) -> None:
        self.copied = self.bytes_copied = 0
        self._inventory, self._manifest, self._dry_run = inventory, manifest, dry_run
        self._db, self._stores, self._root = inventory.db, inventory.stores, manifest.root
        [self._source] = inventory.roots
        one_file = self._db.execute("SELECT 1 FROM listed WHERE location = ?", [encode(self._source)]).fetchall()
        self._base = (self._source.rpartition("/")[0] or "/") if one_file else self._source
        if not dry_run:
            self._create_private_folders()
        self._identity = manifest.identity(create=not dry_run) or "none"
        self._election = Election(
            self._stores,
            inventory.catalog,
            self._root,
            self._identity,
            algorithm=algorithm,
            trust_crc64=inventory.trust_crc64,
        )

    def run(self) -> None:
        shared = " + ".join(f"{1 << bit} * (count({kind}) = count(*))" for bit, kind in enumerate(KINDS))
        self._db.executescript(f"""
            CREATE TABLE plan (id INTEGER PRIMARY KEY, content, line, error, changed);
            INSERT INTO plan (id, content, line)
            SELECT work.rowid, size || '/' || coalesce(file_hash, work.rowid), line FROM work
            LEFT JOIN manifest ON manifest.location = work.location AND json_extract(line, '$.version') = version
                AND json_extract(line, '$.size') = size
                AND ({self._inventory.trust_crc64} OR json_extract(line, '$.trusted') IS NULL)
            WHERE mine;
            CREATE TABLE placed (content PRIMARY KEY, copy) WITHOUT ROWID;
            CREATE TABLE sizes (size INTEGER PRIMARY KEY, kinds);
            INSERT INTO sizes SELECT size, {shared} FROM work WHERE mine GROUP BY size;
        """)
        if self._dry_run:
            self._place_all()
            return
        with self._election.heartbeat:
            self._seat_earlier_copies()
            self._place_all()
        if number := self._manifest.append(self._source, self._base, self._lines()):
            self._inventory.catalog.swap(f"{self._identity}/manifest/{number}", None, "seated")
        self._stores.at(self._root).tidy(self._root)

    def _path(self, location: str) -> str:
        return location[len(inside(self._base)) :]

    def _create_private_folders(self) -> None:
        """What a folder kept from other users must not be open to them in its copy, or in the manifest."""
        store, mode = self._stores.at(self._root), None
        for location, mode in self._db.execute(
            f"SELECT location, detail FROM others WHERE kind = 'folder' AND ~detail & {0o055} ORDER BY location"
        ):
            path = self._path(decode(location))
            if not path or (store.can_hold(self._root, path) and not path.lower().startswith(FOLDER)):
                with suppress(Taken):
                    store.create_folder(self._root, path, mode)
        if mode is not None and not is_remote(self._root) and store.can_hold(self._root, f"{FOLDER}/id"):
            with suppress(Taken, PermissionError):  # Writing the manifest will tell.
                store.create_folder(self._root, FOLDER, 0o700)
                os.chmod(inside(self._root) + FOLDER, 0o700)  # An earlier run may have had nothing to hide.

    def _seat_earlier_copies(self) -> None:
        """Tells the catalog of copies that were made with another one, or before it was deleted."""
        catalog = self._inventory.catalog

        def seat(row: tuple[str]) -> None:
            with suppress(FileError):
                if copy := intact(self._stores, self._root, copy_of(json.loads(row[0]))):
                    cheap = [kind for kind in KINDS if kind in copy.signatures and is_remote(self._root)]
                    self._election.place(copy.entry(self._root), copy.path, cheap, made=copy)

        for number in range(1, self._manifest.count + 1):
            key = f"{self._identity}/manifest/{number}"
            if catalog.read(key) is None:
                lines = self._db.execute(
                    """SELECT line FROM (
                        SELECT number, line FROM manifest WHERE kind = 'copy' UNION ALL SELECT * FROM superseded
                    ) WHERE number = ? GROUP BY json_extract(line, '$.copy')""",
                    [number],
                )
                for _ in map_ahead(seat, lines, THREADS, ahead=256, stop=self._stores.stop):
                    pass
                catalog.swap(key, None, "seated")

    def _place_all(self) -> None:
        # When a file cannot be copied, the next round tries its duplicates, more of them each time.
        width = 1
        while self._fill_queue(width):
            width *= 4
            results = map_ahead(self._place, rows(self._db, "queue"), THREADS, ahead=1024, stop=self._stores.stop)
            with closing(results):
                for row, outcome, is_new in results:
                    if isinstance(outcome, FileError):
                        self._db.execute(
                            "UPDATE plan SET error = ?, changed = ? WHERE id = ?",
                            (encode(str(outcome)), isinstance(outcome, Changed), row[0]),
                        )
                    else:
                        self._db.execute("REPLACE INTO placed VALUES (?, ?)", (row[1], json.dumps(outcome)))
                        self.copied += is_new
                        self.bytes_copied += is_new * row[5]
        # An unreadable file that is proven equal to a copy needs no reading.
        self._db.execute(
            """CREATE TABLE lost AS SELECT id, error FROM plan
            WHERE error IS NOT NULL AND (changed OR content NOT IN (SELECT content FROM placed))"""
        )
        for row, error in rows(self._db, "lost"):
            self._inventory.drop(row, decode(error))

    def _fill_queue(self, width: int) -> bool:
        """`width` files of each content that has no copy yet. Neighbours stay together, in runs whose order
        differs from worker to worker, so that workers seldom want the same seat at once."""
        self._db.executescript(f"""
            DROP TABLE IF EXISTS queue;
            CREATE TABLE queue AS SELECT id, content, line, kinds, {ENTRY} FROM (
                SELECT id, content, row_number() OVER (PARTITION BY content ORDER BY line IS NULL, location) AS turn
                FROM plan JOIN work ON work.rowid = id
                WHERE error IS NULL AND content NOT IN (SELECT content FROM placed)
            ) JOIN plan USING (id, content) JOIN work ON work.rowid = id JOIN sizes USING (size) WHERE turn <= {width}
            ORDER BY (id / 16 + 1) * {random.SystemRandom().randrange(1, 1 << 31)} % {(1 << 31) - 1}, id
        """)
        return bool(self._db.execute("SELECT 1 FROM queue LIMIT 1").fetchall())

    def _place(self, row: Any) -> tuple[Any, Copy | FileError | None, bool]:
        line, shared, entry = row[2], row[3], entry_of(row[4:])
        cheap = [kind for bit, kind in enumerate(KINDS) if shared >> bit & 1]
        try:
            if line and (copy := intact(self._stores, self._root, copy_of(json.loads(line)))):
                return row, copy, False
            return row, *self._election.place(entry, self._path(entry.location), cheap, dry_run=self._dry_run)
        except FileError as error:
            return row, error, False

    def _lines(self) -> Iterator[Line]:
        store, trusted = self._stores.at(self._source), self._inventory.trust_crc64
        for location, version, known, text in self._db.execute(
            "SELECT location, version, line, copy FROM plan JOIN work ON work.rowid = id JOIN placed USING (content)"
        ):
            copy = Copy(*json.loads(text))
            if not known or copy_of(json.loads(known))[:3] != copy[:3]:
                yield reference(decode(location), version, copy, store.attributes(version), trusted)
        for location, kind, detail in self._db.execute("SELECT * FROM others"):
            if kind == "link":
                yield {"location": decode(location), "link": decode(detail)}
            else:
                yield {"location": decode(location), kind: True} | ({} if detail is None else {"mode": detail})
        for location, reason in self._inventory.skipped:
            yield {"location": location, "skipped": reason}
