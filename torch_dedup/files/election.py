"""Elects one copy of each content at a destination, among any number of workers.

Hashing everything first would mean downloading everything, so the catalog holds a search tree of *seats*
instead. A content goes to the seat named by its size. If that is vacant, a conditional write wins it, and
the winner makes the copy. If it holds an equal copy, that is the answer. Otherwise the seat names a kind of
signature, whose value leads to the next seat.

Equal contents meet the same seats in the same order, so they end at the same one. Nobody passes a seat
until its copy is made and checked, so one that was abandoned has nothing below it, and is vacant again.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch_dedup.errors import DedupError
from torch_dedup.files.catalogs.base import Catalog
from torch_dedup.files.copying import Copy, find, intact, transfer
from torch_dedup.files.entry import Entry, FileError, encode
from torch_dedup.files.heartbeat import Heartbeat
from torch_dedup.files.locations import is_plain, is_remote
from torch_dedup.files.manifest import FOLDER
from torch_dedup.files.signatures import proof
from torch_dedup.files.stores import Stores
from torch_dedup.files.stores.base import Taken
from torch_dedup.files.stores.local import limited_by_folders

_SPARE_NAMES = 4
_FREE = "free"


def _name(text: str) -> str:
    return hashlib.sha256(encode(text)).hexdigest()[:32]


class Election:
    def __init__(
        self, stores: Stores, catalog: Catalog, root: str, identity: str, *, algorithm: str, trust_crc64: bool
    ) -> None:
        self.heartbeat = Heartbeat(catalog)
        self._stores, self._catalog, self._root, self._identity = stores, catalog, root, identity
        self._algorithm, self._trust_crc64, self._proof = algorithm, trust_crc64, proof(trust_crc64)

    def place(
        self,
        entry: Entry,
        path: str,
        cheap: Sequence[str],
        *,
        dry_run: bool = False,
        made: Copy | None = None,
    ) -> tuple[Copy | None, bool]:
        """The copy of this content, and whether this call made it. A dry run gives None for one it would make.

        `cheap` are the kinds of signature that the other files of this size are known to have. `made` is a
        copy that exists already, and only needs a seat.
        """
        origin = _name(f"{entry.location}\0{entry.version}")
        way: dict[str, str] = {}  # The signatures that led to this seat.
        key, pause = f"{self._identity}/size/{entry.size}", 0.002
        while True:
            text = self._catalog.read(key)
            seat = json.loads(text) if text else {}
            if "copy" in seat:
                copy = self._if_equal(key, text, seat, entry, origin)
                if copy:
                    return copy, False
                kind = seat["next"]
                if kind:
                    way[kind] = self._stores.signature(entry, kind)
                key += f"/{kind}:{way[kind]}" if kind else "/again"
            elif dry_run:
                return None, True
            elif self.heartbeat.is_alive(seat.get("worker")):
                if self._stores.stop.wait(pause):
                    raise DedupError("The job was stopped.")
                pause = min(2 * pause, 1)
            elif seat and (left := self._left_behind(seat, entry.size, way)):
                self._catalog.swap(key, text, json.dumps({"copy": left, "next": seat["next"]}))
            else:
                kind = self._next_kind(cheap, way)
                claim = {"worker": self.heartbeat.worker, "origin": origin, "path": path, "next": kind}
                if not self._catalog.swap(key, text, claimed := json.dumps(claim)):
                    continue
                try:
                    copy, is_new = (made, False) if made else self._make(entry, path, origin)
                except FileError:
                    self._catalog.swap(key, claimed, json.dumps(claim | {"worker": None}))
                    raise
                # A file that was adopted on a CRC's word is not known to have this content.
                known = origin if is_new or not self._trust_crc64 else None
                if self._catalog.swap(key, claimed, json.dumps({"copy": copy, "origin": known, "next": kind})):
                    return copy, is_new

    def _next_kind(self, cheap: Sequence[str], way: dict[str, str]) -> str | None:
        if "sha256" in way:
            return None
        if self._trust_crc64:
            # Any other kind would have an object that carries a CRC64NVME downloaded.
            order = ["sha256"] if "sha256" in cheap and "crc64nvme" not in cheap else ["crc64nvme"]
        else:
            order = [*sorted(cheap, key=lambda kind: kind != "prefix"), "prefix"]
        return next((kind for kind in order if kind not in way), "sha256")

    def _if_equal(self, key: str, text: str | None, seat: dict[str, Any], entry: Entry, origin: str) -> Copy | None:
        """The seat's copy, if it has this content. A copy that is lost or spoilt is equal to nothing."""
        recorded = Copy(*seat["copy"])
        if is_remote(entry.location) and not entry.signatures:
            self._stores.probe(entry)
        if entry.differs_from(recorded.signatures):
            return None
        copy = intact(self._stores, self._root, recorded._replace(signatures=dict(recorded.signatures)))
        if copy is None:
            return None
        equal = seat.get("origin") == origin or self._proven_equal(entry, copy.entry(self._root), seat["next"])
        if copy != recorded:
            # Spare the next comer the reading. Losing this race loses nothing else.
            self._catalog.swap(key, text, json.dumps(seat | {"copy": copy}))
        return copy if equal else None

    def _proven_equal(self, entry: Entry, held: Entry, first: str | None = None) -> bool:
        """Tries the kind `first` before the proof. A file at the destination that cannot be read is no match."""
        for kind in (first if first and first != "sha256" else self._proof, self._proof):
            if entry.size != held.size or entry.differs_from(held.signatures):
                return False
            if "sha256" in entry.signatures and "sha256" in held.signatures:
                return True
            try:
                self._stores.signature(held, kind)
            except FileError:
                return False
            self._stores.signature(entry, kind)
        return not entry.differs_from(held.signatures)

    def _left_behind(self, seat: dict[str, Any], size: int, way: dict[str, str]) -> Copy | None:
        """The copy of a worker that died before it could say so.

        Nothing is assumed of its content but what is read from it, so it may as well be a stranger's file.
        """
        for path in self._paths(seat["path"], seat["origin"]):
            found = find(self._stores, self._root, path)
            if found and found.size == size and self._catalog.read(self._path_key(path)) == seat["origin"]:
                with suppress(FileError):
                    if all(self._stores.signature(found, kind) == value for kind, value in way.items()):
                        self._stores.signature(found, self._proof)
                        return Copy(path, size, found.version, found.signatures)
        return None

    def _paths(self, path: str, origin: str) -> Iterator[str]:
        """A copy keeps its path if it can."""
        if is_plain(path) and not path.lower().startswith(FOLDER):
            yield path
        suffix = os.path.splitext(path)[1]
        if not (suffix.isascii() and suffix[1:].isalnum() and len(suffix) < 12):
            suffix = ""
        for spare in range(_SPARE_NAMES):
            yield f"{FOLDER}/copies/{origin[:2]}/{origin}{f'-{spare}' if spare else ''}{suffix}"

    def _path_key(self, path: str) -> str:
        return f"{self._identity}/path/{_name(path)}"

    def _make(self, entry: Entry, wanted: str, origin: str) -> tuple[Copy, bool]:
        attributes = self._stores.at(entry.location).attributes(entry.version)
        attributes = limited_by_folders(attributes, entry.location, wanted.count("/") + 1)
        for path in self._paths(wanted, origin):
            if not self._stores.at(self._root).can_hold(self._root, path):
                continue
            found = find(self._stores, self._root, path)
            # Paths are elected too, since not every server honours the condition on a copy.
            key = self._path_key(path)
            if found is None and (self._catalog.swap(key, None, origin) or self._catalog.swap(key, _FREE, origin)):
                try:
                    return transfer(
                        self._stores,
                        entry,
                        self._root,
                        path,
                        algorithm=self._algorithm,
                        proof=self._proof,
                        attributes=attributes,
                    ), True
                except Taken:
                    found = find(self._stores, self._root, path)
                except FileError:
                    # The file may be mended, and its next version should get its own name.
                    self._catalog.swap(key, origin, _FREE)
                    raise
            # An equal file that is there already will do, unless it is a hard link to the source.
            apart = found and (is_remote(found.location) or found.version != entry.version)
            if found and apart and self._proven_equal(entry, found):
                shared = {} if self._trust_crc64 else entry.signatures
                return Copy(path, found.size, found.version, found.signatures | shared), False
        raise FileError(f"no name in {self._root} is free for its copy")
