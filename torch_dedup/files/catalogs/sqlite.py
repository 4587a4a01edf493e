"""A catalog in one SQLite file, for any number of processes on one machine."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from threading import Lock

from torch_dedup.errors import LogError
from torch_dedup.files.catalogs.base import FILES_SCHEMA, FORMAT, Catalog, Row, newer_format

BUSY_SECONDS = 600
_APPLICATION = int.from_bytes(b"tddf")
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS files {FILES_SCHEMA};
    CREATE INDEX IF NOT EXISTS by_hash ON files (file_hash, created_at) WHERE file_hash IS NOT NULL;
    CREATE TABLE IF NOT EXISTS elections (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""


class SqliteCatalog(Catalog):
    def __init__(self, path: str) -> None:
        self._path = path
        self.own_files = [path + suffix for suffix in ("", "-wal", "-shm", "-journal")]
        self._lock = Lock()
        self._seen = 0
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            # SQLite takes a file of one byte for an empty one, and would write over it.
            if os.path.isfile(path) and os.path.getsize(path) == 1:
                raise sqlite3.DatabaseError("file is not a database")
            self._db = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            self._prepare()
        except sqlite3.Error as error:
            raise LogError(f"Cannot use {path} as a catalog: {error}. Name another file.") from error

    def _prepare(self) -> None:
        application, found, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION:
            raise sqlite3.DatabaseError("it is another program's database")
        if tables and found != FORMAT:
            raise newer_format(self._path, found)
        self._db.execute("PRAGMA synchronous = NORMAL")
        while not tables:
            try:
                self._db.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
                return
            except sqlite3.OperationalError as error:
                # Changing the journal mode does not wait for another process that is doing the same.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                time.sleep(0.01)

    def attach(self, db: sqlite3.Connection) -> None:
        if not db.execute("SELECT 1 FROM pragma_database_list WHERE name = 'catalog'").fetchall():
            db.execute("ATTACH ? AS catalog", [os.fsencode(self._path)])
            db.executescript("PRAGMA catalog.synchronous = NORMAL; PRAGMA catalog.cache_size = -16000")
        [(self._seen,)] = db.execute("PRAGMA catalog.data_version")

    def may_have_changed(self, db: sqlite3.Connection) -> bool:
        return db.execute("PRAGMA catalog.data_version").fetchall() != [(self._seen,)]

    def save(self, db: sqlite3.Connection, query: str) -> None:
        db.execute(f"INSERT OR REPLACE INTO catalog.files {query}")

    def forget(self, db: sqlite3.Connection, query: str) -> None:
        db.execute(f"DELETE FROM catalog.files WHERE location IN ({query})")

    def get(self, locations: Sequence[bytes]) -> list[Row]:
        marks = ",".join("?" * len(locations))
        with self._lock:
            return self._db.execute(f"SELECT * FROM files WHERE location IN ({marks})", locations).fetchall()

    def group(self, file_hash: str) -> Iterator[Row]:
        return self._db.execute("SELECT * FROM files WHERE file_hash = ? ORDER BY created_at, location", [file_hash])

    def read(self, key: str) -> str | None:
        with self._lock:
            rows = self._db.execute("SELECT value FROM elections WHERE key = ?", [key]).fetchall()
        return rows[0][0] if rows else None

    def swap(self, key: str, old: str | None, new: str) -> bool:
        with self._lock:
            if old is None:
                changed = self._db.execute("INSERT OR IGNORE INTO elections VALUES (?, ?)", (key, new))
            else:
                changed = self._db.execute(
                    "UPDATE elections SET value = ? WHERE key = ? AND value = ?", (new, key, old)
                )
        return changed.rowcount == 1 or self.read(key) == new

    def close(self) -> None:
        with self._lock:
            self._db.close()
