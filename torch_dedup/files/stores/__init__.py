"""Local folders and S3 behind one object, which picks the store by location."""

from collections.abc import Iterable, Iterator
from threading import Event, Lock

from torch_dedup.files.entry import Changed, Entry
from torch_dedup.files.locations import is_remote
from torch_dedup.files.signatures import PREFIX_BYTES, signatures_of
from torch_dedup.files.stores.base import Store
from torch_dedup.files.stores.local import LocalStore


class Stores:
    """Shared by the threads of one job, and never across a fork."""

    def __init__(self, *, read_links: bool = False) -> None:
        self.stop = Event()
        self.local = LocalStore(self.stop, read_links=read_links)
        self._remote: Store | None = None
        self._lock = Lock()

    @property
    def bytes_read(self) -> int:
        return self.local.bytes_read + (self._remote.bytes_read if self._remote else 0)

    def at(self, location: str) -> Store:
        if not is_remote(location):
            return self.local
        with self._lock:
            if self._remote is None:
                from torch_dedup.files.stores.s3 import S3Store

                self._remote = S3Store(self.stop)
            return self._remote

    def stat(self, location: str) -> Entry | None:
        return self.at(location).stat(location)

    def read(self, entry: Entry, limit: int | None = None) -> Iterator[bytes]:
        return self.at(entry.location).read(entry, limit)

    def probe(self, entry: Entry) -> None:
        """Learns the signatures that the store keeps."""
        current = self.stat(entry.location)
        if current is None or current.version != entry.version:
            raise Changed
        entry.learn(current.signatures)

    def compute(self, entry: Entry, kinds: Iterable[str]) -> None:
        """Learns these signatures by reading."""
        kinds = set(kinds)
        entry.learn(signatures_of(self.read(entry, PREFIX_BYTES if kinds == {"prefix"} else None), kinds))

    def signature(self, entry: Entry, kind: str) -> str:
        """By the cheapest means: known already, kept by the store, or computed."""
        if kind not in entry.signatures and kind != "prefix" and is_remote(entry.location):
            self.probe(entry)
        if kind not in entry.signatures:
            self.compute(entry, [kind])
        return entry.signatures[kind]
