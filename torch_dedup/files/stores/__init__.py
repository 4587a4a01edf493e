"""Local folders and S3 behind one object, which picks the store by location."""

from collections.abc import Generator, Iterable, Sequence
from threading import Event, Lock

from torch_dedup.files.entry import Changed, Entry, FileError
from torch_dedup.files.locations import is_remote
from torch_dedup.files.signatures import PREFIX_BYTES, Hasher, signatures_of
from torch_dedup.files.stores.base import Store
from torch_dedup.files.stores.local import LocalStore


class Stores:
    """Shared by the threads of one job, and never across a fork."""

    def __init__(self, *, read_links: bool = False) -> None:
        self.stop = Event()
        self.bytes_read = 0
        self._local = LocalStore(self.stop, read_links=read_links)
        self._remote: Store | None = None
        self._lock = Lock()

    def at(self, location: str) -> Store:
        if not is_remote(location):
            return self._local
        with self._lock:
            if self._remote is None:
                from torch_dedup.files.stores.s3 import S3Store

                self._remote = S3Store(self.stop)
            return self._remote

    def stat(self, location: str) -> Entry | None:
        return self.at(location).stat(location)

    def read(self, entry: Entry, limit: int | None = None) -> Generator[bytes, None, None]:
        with self._lock:
            self.bytes_read += min(entry.size, limit or entry.size)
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

    def compute_together(self, entries: Sequence[Entry], kinds: Sequence[str]) -> list[FileError | None]:
        """`compute` for local files of one size that are probably equal, and each one's error.

        Comparing bytes is ten times as fast as hashing them, so the files are read in step, and one is
        hashed on its own only from where it departs from the others.
        """
        errors: list[FileError | None] = [None] * len(entries)
        readers = [self.read(entry) for entry in entries]
        parties = [(Hasher(kinds), list(range(len(entries))))]
        while parties:
            hasher, members = parties.pop()
            branches: list[tuple[bytes, list[int]]] = []
            for member in members:
                try:
                    chunk = next(readers[member], b"")
                    if not chunk:
                        entries[member].learn(hasher.signatures())
                        continue
                except FileError as error:
                    errors[member] = error
                    continue
                for seen, sharers in branches:
                    if chunk == seen:
                        sharers.append(member)
                        break
                else:
                    branches.append((chunk, [member]))
            for chunk, sharers in branches:
                branch = hasher if sharers is branches[-1][1] else hasher.copy()
                branch.update(chunk)
                parties.append((branch, sharers))
        return errors
