"""What scans and migrations ask of a catalog."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch_dedup.errors import LogError
from torch_dedup.files.signatures import KINDS

FORMAT = 1
# `probed`: the store has been asked for its checksums. `created_at`: when this version was first seen.
COLUMNS = ("location", "size", "version", "created_at", "file_hash", "probed", *KINDS)
FILES_SCHEMA = (
    "(location BLOB PRIMARY KEY, size INTEGER NOT NULL, version TEXT NOT NULL, created_at TEXT NOT NULL, "
    f"file_hash TEXT, probed INTEGER NOT NULL, {', '.join(f'{kind} TEXT' for kind in KINDS)}) WITHOUT ROWID"
)
Row = tuple[Any, ...]  # The values of COLUMNS.


class Member(NamedTuple):
    """A file as a catalog lists it."""

    location: str
    size: int
    file_hash: str | None
    created_at: str


def newer_format(name: str, found: object) -> LogError:
    return LogError(
        f"The catalog {name} has format {found}, and this release reads {FORMAT}. Upgrade torch_dedup, or "
        "name another catalog."
    )


class Catalog(ABC):
    """Two things in one place: rows on files, and small values that change only by compare-and-swap.

    The rows are a cache and a directory. A row is true of its version for ever, and a lost one costs only
    a second reading, so they are written in batches and without conditions. Scans work in SQL, in a
    private database, and exchange rows with the catalog as queries on it.
    """

    own_files: Sequence[str] = ()

    @abstractmethod
    def attach(self, db: sqlite3.Connection) -> None:
        """Gives `db` a table `catalog.files` that holds every row written before this call."""

    @abstractmethod
    def may_have_changed(self, db: sqlite3.Connection) -> bool:
        """False only if nobody else has written since `attach`."""

    @abstractmethod
    def save(self, db: sqlite3.Connection, query: str) -> None:
        """Writes the rows that the query gives."""

    @abstractmethod
    def forget(self, db: sqlite3.Connection, query: str) -> None:
        """Removes the rows of the locations that the query gives."""

    @abstractmethod
    def get(self, locations: Sequence[bytes]) -> list[Row]:
        """The current rows of those locations that have one."""

    @abstractmethod
    def group(self, file_hash: str) -> Iterator[Row]:
        """The rows with this hash, oldest first. It may lack the very latest, but holds no stale one."""

    @abstractmethod
    def read(self, key: str) -> str | None: ...

    @abstractmethod
    def swap(self, key: str, old: str | None, new: str) -> bool:
        """Atomically sets the value to `new` if it is `old`, and says whether it now is `new`."""

    @abstractmethod
    def close(self) -> None: ...
