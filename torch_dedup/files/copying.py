"""Verified copies between any two stores."""

from collections.abc import Iterator
from typing import NamedTuple

from torch_dedup.files.entry import Changed, Entry, FileError
from torch_dedup.files.locations import inside, is_remote
from torch_dedup.files.signatures import ALGORITHMS, Hasher
from torch_dedup.files.stores import Stores
from torch_dedup.files.stores.base import Attributes, Collided


class Copy(NamedTuple):
    """A file at a destination. Its path is relative, so that the destination may move."""

    path: str
    size: int
    version: str
    signatures: dict[str, str]

    def entry(self, root: str) -> Entry:
        return Entry(inside(root) + self.path, self.size, self.version, self.signatures)


def strongest(signatures: dict[str, str]) -> str | None:
    return next((algorithm for algorithm in ALGORITHMS if algorithm in signatures), None)


def find(stores: Stores, root: str, path: str) -> Entry | None:
    """The file at this path, if it really lies in `root`."""
    return stores.stat(inside(root) + path) if stores.at(root).can_hold(root, path) else None


def intact(stores: Stores, root: str, copy: Copy) -> Copy | None:
    """The copy as it is now, if it still has its content. It is read only if it has been touched."""
    found = find(stores, root, copy.path)
    if found is None or found.size != copy.size:
        return None
    if found.version != copy.version:
        kind = strongest(copy.signatures)
        if kind is None or stores.signature(found, kind) != copy.signatures[kind]:
            return None
    return copy._replace(version=found.version)


def transfer(
    stores: Stores, entry: Entry, root: str, path: str, *, algorithm: str, proof: str, attributes: Attributes
) -> Copy:
    """Copies a file to a free path, and checks the copy against all that is known of the content."""
    attempts = 0
    while True:
        try:
            if is_remote(entry.location) and is_remote(root):
                made = _on_server(stores, entry, inside(root) + path, algorithm)
            else:
                chunks = _checked(stores, entry, {proof, strongest(entry.signatures) or proof})
                made = stores.at(root).create(root, path, chunks, entry.size, algorithm, attributes)
            return Copy(path, made.size, made.version, made.signatures | entry.signatures)
        except Collided:
            attempts += 1
            if attempts == 4:
                raise


def _checked(stores: Stores, entry: Entry, kinds: set[str]) -> Iterator[bytes]:
    if is_remote(entry.location) and not strongest(entry.signatures):
        stores.probe(entry)
        kinds.add(strongest(entry.signatures) or "prefix")
    hasher = Hasher({"prefix", *kinds})
    for chunk in stores.read(entry):
        hasher.update(chunk)
        yield chunk
    # This raises before the stream ends, and so before the store publishes the file.
    entry.learn(hasher.signatures())


def _on_server(stores: Stores, entry: Entry, location: str, algorithm: str) -> Entry:
    from torch_dedup.files.stores.s3 import S3Store, etag

    store = stores.at(location)
    assert isinstance(store, S3Store)
    # The request pins only the ETag, and some servers ignore even that, so look before and after.
    stores.probe(entry)
    made = store.copy(entry, location, algorithm)
    stores.probe(entry)
    if etag(made) != etag(entry) and not made.signatures.keys() & entry.signatures.keys():
        kind = strongest(made.signatures) or strongest(entry.signatures) or "sha256"
        for side in (entry, made):
            stores.signature(side, kind)
    if made.differs_from(entry.signatures):
        raise Changed(f"its copy {location} has another checksum; delete that copy, and run again")
    if not strongest(made.signatures | entry.signatures):
        # Without any checksum, nobody could verify the copy later.
        try:
            stores.compute(made, ["sha256"])
        except FileError as error:
            raise FileError(f"its copy {location} cannot be checked: {error}") from error
    return made
