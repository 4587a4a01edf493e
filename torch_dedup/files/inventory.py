"""One job's private picture of its sources, joined with what the catalog knows."""

import json
import marshal
import time
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import xxhash

from torch_dedup.files.catalogs.base import COLUMNS, Catalog
from torch_dedup.files.entry import Entry, decode, encode
from torch_dedup.files.locations import inside
from torch_dedup.files.report import Problems, pages
from torch_dedup.files.signatures import KINDS
from torch_dedup.files.stores import Stores

# The columns that `entry_of` takes.
ENTRY = ", ".join(("location", "size", "version", *KINDS))
_SAVE_ROWS = 20_000
# Which of the files that other scans have put in the catalog are compared with ours.
Peers = Literal["none", "local", "all"]


def entry_of(row: Sequence[Any]) -> Entry:
    return Entry(decode(row[0]), row[1], row[2], {k: v for k, v in zip(KINDS, row[3:], strict=False) if v})


class Totals(NamedTuple):
    files: int
    unique: int
    duplicates: int
    bytes: int
    bytes_saved: int


def _packed(values: list[Any]) -> bytes:
    # Never stored beyond the job. Version 2 gives equal bytes for equal values.
    return marshal.dumps(values, 2)


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _literal(location: bytes) -> str:
    return f"x'{location.hex()}'"


class Inventory:
    """Tables:

    - `batches`, and after `unpack` `listed`: the files of the sources.
    - `others`: their folders and links, and the catalog's own files if it lies among them.
    - `work`: those files (`mine`), and the catalog's other files of the same sizes, with their signatures.
    - `hashed`: after `totals`, those of mine that have a hash, with equal ones next to each other.
    """

    def __init__(self, roots: list[str], stores: Stores, catalog: Catalog, *, trust_crc64: bool) -> None:
        self.roots, self.stores, self.catalog, self.trust_crc64 = roots, stores, catalog, trust_crc64
        self.skipped = Problems()
        self.db = self.skipped.db
        self.saved = 0
        self._listing = xxhash.xxh3_128()
        self._key = f"scan/{xxhash.xxh3_128_hexdigest(json.dumps([roots, trust_crc64]).encode())}"
        self._hash = "'sha256:' || sha256"
        if trust_crc64:
            self._hash = f"coalesce('crc64nvme:' || crc64nvme, {self._hash})"
        self.db.executescript(f"""
            CREATE TABLE batches (packed);
            CREATE TABLE listed (location, size, version);
            CREATE TABLE others (location, kind, detail);
            CREATE TABLE failed (location PRIMARY KEY) WITHOUT ROWID;
            CREATE TABLE work ({ENTRY}, created_at, probed, mine, unsaved, file_hash AS ({self._hash}));
        """)
        # Each root is one location, or all that start with it and a slash. "0" follows "/".
        self._spans = sorted(
            span
            for root, start in ((encode(root), encode(inside(root))) for root in roots)
            for span in ((root, root + b"\0"), (start, start[:-1] + b"0"))[root == start :]
        )

    def list_sources(self) -> None:
        def on_other(location: str, kind: str, detail: str | int | None) -> None:
            if kind == "skipped":
                self.skipped.add(location, detail)
            else:
                value = encode(detail) if isinstance(detail, str) else detail
                self.db.execute("INSERT INTO others VALUES (?, ?, ?)", (encode(location), kind, value))

        self.db.execute("BEGIN")
        for root in self.roots:
            values = chain.from_iterable(self.stores.at(root).walk(root, on_other))
            while batch := list(islice(values, 900)):
                packed = _packed(batch)
                self._listing.update(packed)
                self.db.execute("INSERT INTO batches VALUES (?)", [packed])
        self.db.execute("COMMIT")
        for own in map(encode, self.catalog.own_files):
            if any(start <= own < end for start, end in self._spans):
                self.db.execute("INSERT INTO failed VALUES (?)", [own])
                on_other(decode(own), "catalog", None)

    def unpack(self) -> None:
        """Turns the batches into rows, which a scan that finds nothing changed has no need of."""
        self.db.execute("BEGIN")
        for (packed,) in self.db.execute("SELECT * FROM batches"):
            batch = marshal.loads(packed)
            self.db.execute(f"INSERT INTO listed VALUES {','.join(['(?,?,?)'] * (len(batch) // 3))}", batch)
        self.db.execute("DELETE FROM batches")
        self.db.execute("COMMIT")

    def load(self, *, peers: Peers) -> None:
        self.catalog.attach(self.db)
        kinds = ", ".join(KINDS)
        self.db.execute("DELETE FROM work")
        self.db.execute(
            f"""INSERT INTO work
            SELECT l.location, l.size, l.version, {kinds}, coalesce(created_at, ?), coalesce(probed, 0), 1,
                probed IS NULL OR file_hash IS NOT {self._hash}
            FROM listed l LEFT JOIN catalog.files USING (location, size, version)
            WHERE l.location NOT IN failed""",
            [_now()],
        )
        if peers == "none":
            return
        ends = [b"", *(end for span in self._spans for end in span), b"\xff" if peers == "all" else b"s3://"]
        gaps = [(start, min(end, ends[-1])) for start, end in zip(ends[::2], ends[1::2], strict=True)]
        self.db.execute(
            f"""INSERT INTO work
            SELECT {ENTRY}, created_at, probed, 0, file_hash IS NOT {self._hash} FROM {self._within(gaps)}
            WHERE size IN (SELECT size FROM listed) AND location NOT IN failed"""
        )

    def _within(self, spans: Iterable[tuple[bytes, bytes]]) -> str:
        values = ", ".join(f"({_literal(start)}, {_literal(end)})" for start, end in spans)
        return f"(VALUES {values}) CROSS JOIN catalog.files ON location >= column1 AND location < column2"

    def drop(self, row: int, reason: object) -> None:
        """Leaves a file out. Another scan's file is none of this job's business, and goes unmentioned."""
        [(location, mine)] = self.db.execute("SELECT location, mine FROM work WHERE rowid = ?", [row])
        self.db.execute("DELETE FROM work WHERE rowid = ?", [row])
        self.db.execute("INSERT OR IGNORE INTO failed VALUES (?)", [location])
        if mine:
            self.skipped.add(decode(location), reason)

    def save(self, condition: str) -> None:
        condition = f"unsaved AND {condition}"
        if self.db.execute(f"SELECT 1 FROM work WHERE {condition} LIMIT 1").fetchall():
            self.catalog.save(self.db, f"SELECT {', '.join(COLUMNS)} FROM work WHERE {condition} ORDER BY location")
            self.saved += self.db.execute(f"UPDATE work SET unsaved = 0 WHERE {condition}").rowcount

    def save_all(self) -> None:
        # In pieces, so that other workers are not locked out for long.
        [(last,)] = self.db.execute("SELECT coalesce(max(rowid), 0) FROM work")
        for start in range(1, last + 1, _SAVE_ROWS):
            self.save(f"rowid >= {start} AND rowid < {start + _SAVE_ROWS}")

    def forget_vanished(self) -> None:
        """Removes the rows under our roots that this job has no file for."""
        within = self._within(self._spans)
        [(surplus,)] = self.db.execute(
            f"SELECT (SELECT count(*) FROM {within}) != (SELECT count(*) FROM work WHERE mine)"
        )
        if surplus:
            self.catalog.forget(
                self.db, f"SELECT location FROM {within} WHERE location NOT IN (SELECT location FROM work)"
            )

    def totals(self) -> Totals:
        [(files, size)] = self.db.execute("SELECT count(*), coalesce(sum(size), 0) FROM work WHERE mine")
        self._sort_hashed("(SELECT * FROM work WHERE mine)")
        [(repeats, saved)] = self.db.execute(
            """SELECT count(*), coalesce(sum(a.size), 0) FROM hashed a
            JOIN hashed b ON b.rowid = a.rowid + 1 AND b.file_hash = a.file_hash AND b.size = a.size"""
        )
        return Totals(files, files - repeats, repeats, size, saved)

    def _sort_hashed(self, table: str) -> None:
        self.db.executescript(f"""
            DROP TABLE IF EXISTS hashed;
            CREATE TABLE hashed AS SELECT file_hash, size, location FROM {table}
            WHERE +file_hash IS NOT NULL ORDER BY size DESC, file_hash, location
        """)

    def remember(self, totals: Totals) -> None:
        """Lets the next scan stop early, if it lists the same and the catalog still gives the same groups."""
        if not self.db.execute("SELECT 1 FROM failed LIMIT 1").fetchall():
            outcome = json.dumps([self._listing.hexdigest(), self._groups_digest(), totals])
            self.catalog.swap(self._key, self.catalog.read(self._key), outcome)

    def recall(self) -> Totals | None:
        listing, groups, totals = json.loads(self.catalog.read(self._key) or "[0, 0, 0]")
        if listing != self._listing.hexdigest():
            return None
        self.catalog.attach(self.db)
        within = self._within(self._spans)
        if self.db.execute(f"SELECT count(*) FROM {within}").fetchall() != [(totals[0],)]:
            return None
        self._sort_hashed(within)
        return Totals(*totals) if groups == self._groups_digest() else None

    def _groups_digest(self) -> str:
        digest = xxhash.xxh3_128()
        for page in pages(self.db, "hashed"):
            digest.update(_packed(page))
        return digest.hexdigest()
