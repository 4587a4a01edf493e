"""Finds the groups of equal files."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple

from torch_dedup.files.catalogs import open_catalog
from torch_dedup.files.entry import decode
from torch_dedup.files.inventory import Inventory, Peers
from torch_dedup.files.locations import Location, is_remote, outermost
from torch_dedup.files.report import Problems, database_errors
from torch_dedup.files.stores import Stores

_ROUNDS = 3


class Group(NamedTuple):
    file_hash: str
    size: int
    locations: list[str]


class Scan(NamedTuple):
    files: int
    unique: int
    duplicates: int
    bytes: int
    bytes_saved: int
    bytes_read: int
    skipped: Problems

    def groups(self) -> Iterator[Group]:
        """Each set of two or more equal files, the largest files first."""
        for file_hash, size, locations in self.streamed_groups():
            yield Group(file_hash, size, list(locations))

    def streamed_groups(self) -> Iterator[tuple[str, int, Iterator[str]]]:
        """`groups` for those too long to hold. Read each one's locations before the next, as with `groupby`."""
        for (file_hash, size), rows in groupby(self.skipped.db.execute("SELECT * FROM hashed"), itemgetter(0, 1)):
            locations = map(decode, map(itemgetter(2), rows))
            first = next(locations)
            if second := next(locations, None):
                yield file_hash, size, chain((first, second), locations)


def scan(
    sources: Location | Iterable[Location],
    *,
    catalog: Location | None = None,
    trust_crc64: bool = False,
    create_table: bool = False,
) -> Scan:
    """Finds the equal files in these folders and prefixes, and records them in the catalog."""
    roots = outermost(sources)
    with database_errors(), closing(open_catalog(catalog, create_table=create_table)) as opened:
        inventory = Inventory(roots, Stores(), opened, trust_crc64=trust_crc64)
        inventory.list_sources()
        totals = inventory.recall()
        if totals is None:
            compare_listed(inventory, peers_for(roots, catalog))
            totals = inventory.totals()
            inventory.remember(totals)
        inventory.db.execute("DETACH catalog")
        skip_links(inventory)
    return Scan(*totals, inventory.stores.bytes_read, inventory.skipped)


def peers_for(roots: list[str], catalog: Location | None) -> Peers:
    # With the default catalog, a scan of local folders has no reason to reach for S3.
    return "all" if catalog is not None or any(map(is_remote, roots)) else "local"


def compare_listed(inventory: Inventory, peers: Peers) -> None:
    """Compares the listed files, so that equal ones, and only those, share a size and a `file_hash`."""
    from torch_dedup.files.comparison import Comparison  # Imports are much of a scan that finds nothing changed.

    inventory.unpack()
    # A worker that has written looks again. Of two that run at once, at least one then sees the other's files.
    for _ in range(_ROUNDS):
        saved = inventory.saved
        inventory.load(peers=peers)
        Comparison(inventory).run()
        inventory.save_all()
        if inventory.saved == saved or not inventory.catalog.may_have_changed(inventory.db):
            break
    inventory.forget_vanished()


def skip_links(inventory: Inventory) -> None:
    for location, target in inventory.db.execute("SELECT location, detail FROM others WHERE kind = 'link'"):
        inventory.skipped.add(decode(location), f"is a symbolic link to {decode(target)}, and was not followed")
