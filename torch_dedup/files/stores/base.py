"""What scans and migrations ask of a place that holds files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from threading import Event, Lock
from typing import NamedTuple

from torch_dedup.errors import DedupError, SourceError
from torch_dedup.files.entry import Entry, FileError

CHUNK_BYTES = 1 << 20

# Told of whatever a walk meets besides files: (location, "folder", mode), (location, "link", target) or
# (location, "skipped", reason).
OnOther = Callable[[str, str, str | int | None], None]


class Missing(SourceError):
    """There is nothing at a location that was to be listed."""


class Taken(FileError):
    """Something else is at a location that was to be written, or in the way of it."""


class Collided(FileError):
    """Two conditional writes met, and this one should be made again."""


class Attributes(NamedTuple):
    mode: int | None = None
    mtime_ns: int | None = None


class Store(ABC):
    def __init__(self, stop: Event) -> None:
        self.bytes_read = 0
        self._stop, self._lock = stop, Lock()

    def count(self, bytes_read: int) -> None:
        with self._lock:
            self.bytes_read += bytes_read

    def check_stop(self) -> None:
        if self._stop.is_set():
            raise DedupError("The job was stopped.")

    @abstractmethod
    def walk(self, root: str, on_other: OnOther) -> Iterator[tuple[bytes, int, str]]:
        """The encoded location, size and version of each file at or under `root`."""

    @abstractmethod
    def stat(self, location: str) -> Entry | None:
        """The file that is there now, with the signatures that the store keeps for it."""

    @abstractmethod
    def read(self, entry: Entry, limit: int | None = None) -> Iterator[bytes]:
        """This version's bytes, or the first `limit`. Raises `Changed` rather than end on another's."""

    @abstractmethod
    def create(
        self, root: str, path: str, chunks: Iterable[bytes], size: int, algorithm: str, attributes: Attributes
    ) -> Entry:
        """A durable, checked file, which appears whole or not at all. Never overwrites: raises `Taken`."""

    @abstractmethod
    def can_hold(self, root: str, path: str) -> bool:
        """Whether this store can have a file of that name, and it would lie inside `root`."""

    @abstractmethod
    def create_folder(self, root: str, path: str, mode: int | None) -> None: ...

    def create_link(self, root: str, path: str, target: str) -> None:
        raise FileError(f"is a symbolic link to {target}, which only a local folder can hold")

    def attributes(self, version: str) -> Attributes:
        return Attributes()

    def tidy(self, root: str) -> None:
        """Removes what killed writers have left unfinished."""
        return
