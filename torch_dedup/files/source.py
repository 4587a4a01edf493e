"""Each distinct file of some folders or prefixes, as training records."""

import json
import random
from array import array
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from xxhash import xxh3_64_hexdigest

from torch_dedup.errors import SourceError
from torch_dedup.files.catalogs import open_catalog
from torch_dedup.files.entry import Changed, Entry, FileError, decode
from torch_dedup.files.inventory import Inventory
from torch_dedup.files.locations import Location, inside, is_remote, outermost
from torch_dedup.files.report import Problem, database_errors
from torch_dedup.files.scanning import compare_listed, skip_links
from torch_dedup.files.signatures import signatures_of
from torch_dedup.files.stores import Stores
from torch_dedup.sources.base import Shard, Source
from torch_dedup.threads import map_ahead

_AHEAD_FILES = 8
_AHEAD_BYTES = 256 << 20


class DistinctFiles(Source):
    """Yields `{"location": ..., "path": ..., "data": bytes}` for the first file of each group of equal ones.

    It scans when it is made, and passes then read no duplicate. A file that the scan cannot read raises,
    unless `skip_unreadable` is set; `skipped` then lists it. Links to files are read as files.
    """

    def __init__(
        self,
        sources: Location | Iterable[Location],
        *,
        catalog: Location | None = None,
        trust_crc64: bool = False,
        skip_unreadable: bool = False,
    ) -> None:
        self._roots = outermost(sources)
        with database_errors(), closing(open_catalog(catalog)) as opened:
            inventory = Inventory(self._roots, Stores(read_links=True), opened, trust_crc64=trust_crc64)
            inventory.list_sources()
            compare_listed(inventory, "none")
            skip_links(inventory)
            if inventory.skipped and not skip_unreadable:
                first = "; ".join(f"{location} {reason}" for location, reason in islice(inventory.skipped, 3))
                raise SourceError(
                    f"{len(inventory.skipped)} files would be left out: {first}. Mend them, or pass "
                    "skip_unreadable=True."
                )
            self.skipped: list[Problem] = list(inventory.skipped)
            # One buffer rather than a million objects, whose reference counts each forked worker would copy.
            self._packed, self._ends, self._largest = bytearray(), array("Q", [0]), 1
            for location, size, version, file_hash in inventory.db.execute(
                """SELECT min(location), size, version, iif(count(*) > 1, file_hash, NULL) FROM work WHERE mine
                GROUP BY size, coalesce(file_hash, rowid) ORDER BY 1"""
            ):
                self._packed += json.dumps([decode(location), size, version, file_hash]).encode()
                self._ends.append(len(self._packed))
                self._largest = max(self._largest, size)
        if not len(self):
            raise SourceError(f"There are no files in {', '.join(self._roots)}.")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._read(range(len(self)))

    def fingerprint(self, shard: Shard) -> str:
        return xxh3_64_hexdigest(self._packed)

    def read(self, shard: Shard) -> Iterable[Any]:
        order = array("Q", range(len(self)))
        if shard.shuffle:
            random.Random(f"{shard.seed}/{shard.pass_index}").shuffle(order)
        return self._read(order[shard.rank :: shard.ranks][shard.worker :: shard.workers])

    def _read(self, order: Sequence[int]) -> Iterator[dict[str, Any]]:
        # Made here, in the worker: a client's connections do not survive a fork.
        stores = Stores(read_links=True)
        ahead = min(_AHEAD_FILES, _AHEAD_BYTES // self._largest)
        if ahead and any(map(is_remote, self._roots)):
            return map_ahead(partial(self._record, stores), order, ahead, stop=stores.stop)
        return map(partial(self._record, stores), order)

    def _record(self, stores: Stores, index: int) -> dict[str, Any]:
        location, size, version, file_hash = json.loads(self._packed[self._ends[index] : self._ends[index + 1]])
        try:
            try:
                data = b"".join(stores.read(Entry(location, size, version, {})))
            except Changed:
                data = _read_anew(stores, location, file_hash)
        except FileError as error:
            raise SourceError(f"{location}: {error}.") from error
        root = self._roots[bisect(self._roots, inside(location), key=inside) - 1]
        return {
            "location": location,
            "path": location[len(inside(root)) :] or location.rpartition("/")[2],
            "data": data,
        }


def _read_anew(stores: Stores, location: str, file_hash: str | None) -> bytes:
    """A file that was touched since the scan will do, unless it no longer stands for its duplicates."""
    current = stores.stat(location)
    if current is None:
        raise FileError("it has vanished since the scan; make a new DistinctFiles")
    data = b"".join(stores.read(current))
    if file_hash:
        kind, _, value = file_hash.partition(":")
        if signatures_of([data], [kind])[kind] != value:
            raise FileError("it has changed, so its duplicates would be left out; make a new DistinctFiles")
    return data
