"""Finds the groups of equal files."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

from torch_dedup.files.catalogs import open_catalog
from torch_dedup.files.comparison import Comparison
from torch_dedup.files.entry import decode
from torch_dedup.files.inventory import Inventory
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

    def members(self) -> Iterator[tuple[str, int, int, str]]:
        """The hash, size, group size and location of each file that has a twin. Large files come first."""
        for file_hash, size, count, location in self.skipped.db.execute(
            "SELECT file_hash, size, files, location FROM work JOIN groups USING (size, file_hash) WHERE mine "
            "ORDER BY size DESC, file_hash, location"
        ):
            yield file_hash, size, count, decode(location)

    def groups(self) -> Iterator[Group]:
        for (file_hash, size), members in groupby(self.members(), lambda member: member[:2]):
            yield Group(file_hash, size, [member[3] for member in members])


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
        survey(inventory, named_catalog=catalog is not None)
        skip_links(inventory)
        files, unique, size, saved = inventory.totals()
    return Scan(files, unique, files - unique, size, saved, inventory.stores.bytes_read, inventory.skipped)


def survey(inventory: Inventory, *, named_catalog: bool) -> None:
    """Fills the inventory, so that equal files, and only those, share a size and a `file_hash`."""
    inventory.list_sources()
    # With the default catalog, a scan of local folders has no reason to reach for S3.
    remote_peers = named_catalog or any(map(is_remote, inventory.roots))
    # A worker that has written looks again. Of two that run at once, at least one then sees the other's files.
    for _ in range(_ROUNDS):
        saved = inventory.saved
        inventory.load(remote_peers=remote_peers)
        Comparison(inventory).run()
        inventory.save_all()
        if inventory.saved == saved or not inventory.catalog.may_have_changed(inventory.db):
            break
    inventory.forget_vanished()
    inventory.db.execute("DETACH catalog")


def skip_links(inventory: Inventory) -> None:
    for location, target in inventory.db.execute("SELECT location, detail FROM asides WHERE kind = 'link'"):
        inventory.skipped.add(
            decode(location), f"is a symbolic link to {decode(target)}, and was not followed"
        )
