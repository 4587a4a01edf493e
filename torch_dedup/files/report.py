"""What a job found. Its lists live in a temporary database, so that they may be of any length."""

import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch_dedup.errors import DedupError
from torch_dedup.files.catalogs.sqlite import BUSY_SECONDS
from torch_dedup.files.entry import decode, encode


class Problem(NamedTuple):
    location: str
    reason: str


class Problems:
    """The files that were skipped or found wrong, in order of location."""

    def __init__(self) -> None:
        # SQLite keeps a nameless database in a file that vanishes with the process.
        self.db = sqlite3.connect("", BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self.db.close)
        self.db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000; PRAGMA temp_store = FILE;"
            "CREATE TABLE problems (location BLOB PRIMARY KEY, reason BLOB) WITHOUT ROWID"
        )

    def add(self, location: str, reason: object) -> None:
        self.db.execute("INSERT OR IGNORE INTO problems VALUES (?, ?)", (encode(location), encode(str(reason))))

    def __len__(self) -> int:
        return int(self.db.execute("SELECT count(*) FROM problems").fetchone()[0])

    def __iter__(self) -> Iterator[Problem]:
        for location, reason in self.db.execute("SELECT * FROM problems ORDER BY location"):
            yield Problem(decode(location), decode(reason))

    def __repr__(self) -> str:
        return f"<{len(self)} files>"


def pages(db: sqlite3.Connection, table: str, size: int = 1000) -> Iterator[list[Any]]:
    """A table's rows in order, with no cursor left open between pages, so that the caller may write."""
    start = 0
    while page := db.execute(f"SELECT * FROM {table} WHERE rowid > ? LIMIT ?", (start, size)).fetchall():
        yield page
        start += size


def rows(db: sqlite3.Connection, table: str) -> Iterator[Any]:
    return (row for page in pages(db, table) for row in page)


@contextmanager
def database_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise DedupError(
            f"SQLite failed: {error}. Check the free space for the catalog and in TMPDIR. A damaged catalog can "
            "be deleted."
        ) from error
