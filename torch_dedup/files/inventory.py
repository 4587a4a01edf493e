"""One job's private picture of its sources, joined with what the catalog knows."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from torch_dedup.files.catalogs.base import COLUMNS, Catalog
from torch_dedup.files.entry import Entry, decode, encode
from torch_dedup.files.locations import inside
from torch_dedup.files.report import Problems
from torch_dedup.files.signatures import KINDS
from torch_dedup.files.stores import Stores

# The columns that `entry_of` takes.
ENTRY = ", ".join(("location", "size", "version", *KINDS))
_SAVE_ROWS = 20_000


def entry_of(row: Sequence[Any]) -> Entry:
    return Entry(decode(row[0]), row[1], row[2], {k: v for k, v in zip(KINDS, row[3:], strict=False) if v})


def _literal(location: bytes) -> str:
    return f"x'{location.hex()}'"


class Inventory:
    """Tables:

    - `listed`: the files of the sources.
    - `asides`: their folders and links.
    - `work`: those files (`mine`), and the catalog's other files of the same sizes, with their signatures.
    """

    def __init__(self, roots: list[str], stores: Stores, catalog: Catalog, *, trust_crc64: bool) -> None:
        self.roots, self.stores, self.catalog, self.trust_crc64 = roots, stores, catalog, trust_crc64
        self.skipped = Problems()
        self.db = self.skipped.db
        self.saved = 0
        self._hash = "'sha256:' || sha256"
        if trust_crc64:
            self._hash = f"coalesce('crc64nvme:' || crc64nvme, {self._hash})"
        self.db.executescript(f"""
            CREATE TABLE listed (location, size, version);
            CREATE TABLE asides (location, kind, detail);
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
        def aside(location: str, kind: str, detail: str | int | None) -> None:
            if kind == "skipped":
                self.skipped.add(location, detail)
            else:
                value = encode(detail) if isinstance(detail, str) else detail
                self.db.execute("INSERT INTO asides VALUES (?, ?, ?)", (encode(location), kind, value))

        self.db.execute("BEGIN")
        for root in self.roots:
            self.db.executemany("INSERT INTO listed VALUES (?, ?, ?)", self.stores.at(root).walk(root, aside))
        self.db.execute("COMMIT")
        for own in map(encode, self.catalog.own_files):
            if any(start <= own < end for start, end in self._spans):
                self.db.execute("INSERT INTO failed VALUES (?)", [own])

    def load(self, *, remote_peers: bool) -> None:
        self.catalog.attach(self.db)
        kinds = ", ".join(KINDS)
        self.db.execute("DELETE FROM work")
        self.db.execute(
            f"""INSERT INTO work
            SELECT l.location, l.size, l.version, {kinds}, coalesce(created_at, ?), coalesce(probed, 0), 1,
                probed IS NULL OR file_hash IS NOT {self._hash}
            FROM listed l LEFT JOIN catalog.files USING (location, size, version)
            WHERE l.location NOT IN failed""",
            [time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())],
        )
        ends = [b"", *(end for span in self._spans for end in span), b"\xff" if remote_peers else b"s3://"]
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
            self.catalog.save(self.db, f"SELECT {', '.join(COLUMNS)} FROM work WHERE {condition}")
            self.saved += self.db.execute(f"UPDATE work SET unsaved = 0 WHERE {condition}").rowcount

    def save_all(self) -> None:
        # In pieces, so that other workers are not locked out for long.
        [(last,)] = self.db.execute("SELECT coalesce(max(rowid), 0) FROM work")
        for start in range(1, last + 1, _SAVE_ROWS):
            self.save(f"rowid >= {start} AND rowid < {start + _SAVE_ROWS}")

    def forget_vanished(self) -> None:
        within = self._within(self._spans)
        [(surplus,)] = self.db.execute(
            f"SELECT (SELECT count(*) FROM {within}) != (SELECT count(*) FROM work WHERE mine)"
        )
        if surplus or self.saved:
            self.catalog.forget(
                self.db, f"SELECT location FROM {within} WHERE location NOT IN (SELECT location FROM work)"
            )

    def totals(self) -> tuple[int, int, int, int]:
        """The number of files and of distinct ones, their bytes, and the bytes of the duplicates."""
        [(files, size)] = self.db.execute("SELECT count(*), coalesce(sum(size), 0) FROM work WHERE mine")
        self.db.executescript("""
            DROP TABLE IF EXISTS groups;
            CREATE TABLE groups AS SELECT size, file_hash, count(*) AS files FROM work
            WHERE mine AND file_hash IS NOT NULL GROUP BY size, file_hash HAVING files > 1
        """)
        [(repeats, saved)] = self.db.execute(
            "SELECT coalesce(sum(files - 1), 0), coalesce(sum((files - 1) * size), 0) FROM groups"
        )
        return files, files - repeats, size, saved
