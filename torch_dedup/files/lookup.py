"""Questions about one file or one content."""

import os
import re
from collections.abc import Iterator
from contextlib import closing

from torch_dedup.errors import SourceError
from torch_dedup.files.catalogs import open_catalog
from torch_dedup.files.catalogs.base import Member, Row
from torch_dedup.files.entry import FileError, decode, encode
from torch_dedup.files.locations import Location, is_remote, normalized
from torch_dedup.files.report import database_errors
from torch_dedup.files.signatures import algorithm_named
from torch_dedup.files.stores import Stores

_HASH = re.compile("(?:sha256:)?([0-9a-f]{64})|(?:crc64nvme:)?([0-9a-f]{16})")


def _file(location: Location) -> str:
    text = os.fspath(location)
    return text if is_remote(text) and "/" in text[5:-1] else normalized(text)


def signature(location: Location, algorithm: str = "crc64nvme") -> str:
    """A file's checksum in hex: the one S3 stores if it covers the whole object, and otherwise computed."""
    stores, name = Stores(), _file(location)
    try:
        entry = stores.stat(name) if name.count("/") > 2 or not is_remote(name) else None
        if entry is None:
            raise FileError("there is no file there")
        if (kind := algorithm_named(algorithm)) not in entry.signatures:
            stores.compute(entry, [kind])
    except FileError as error:
        raise SourceError(f"{name}: {error}.") from error
    return entry.signatures[kind]


def duplicates(location_or_hash: Location, *, catalog: Location | None = None) -> Iterator[Member]:
    """The catalog's files that are equal to this one, itself included, or that have this hash."""
    asked = os.fspath(location_or_hash)
    with database_errors(), closing(open_catalog(catalog, must_exist=True)) as opened:
        own = next(iter(opened.get([encode(_file(asked))])), None)
        if own is not None:
            seen = False
            for row in opened.group(own[4]) if own[4] else ():
                if row[1] == own[1]:  # Contents of two sizes may share a CRC.
                    seen = seen or row[0] == own[0]
                    yield _member(row)
            if not seen:
                yield _member(own)
            return
        match = _HASH.fullmatch(asked.lower())
        if not match:
            raise SourceError(
                f"The catalog has no file {_file(asked)}. Scan its folder with this catalog first, or give a "
                "hash as a scan prints it."
            )
        file_hash = f"sha256:{match[1]}" if match[1] else f"crc64nvme:{match[2]}"
        found = False
        for row in opened.group(file_hash):
            found = True
            yield _member(row)
        if not found:
            raise SourceError(
                f"The catalog has no file with the hash {file_hash}. A scan hashes only files that may have a "
                "twin; ask for any other by its location."
            )


def _member(row: Row) -> Member:
    return Member(decode(row[0]), row[1], row[4], row[3])
