"""One version of one file, and what is known of its content."""

from collections.abc import Mapping
from typing import NamedTuple

from torch_dedup.errors import SourceError


class FileError(SourceError):
    """One file cannot be read or written. It is listed as skipped, and the job goes on."""


class Changed(FileError):
    """A file's content is not what was listed or recorded."""

    def __init__(self, reason: str = "changed or vanished after it was listed; run again") -> None:
        super().__init__(reason)


class Entry(NamedTuple):
    location: str
    size: int
    version: str  # Differs whenever the content may.
    signatures: dict[str, str]

    def differs_from(self, signatures: Mapping[str, str]) -> bool:
        return any(self.signatures.get(kind, value) != value for kind, value in signatures.items())

    def learn(self, signatures: Mapping[str, str]) -> None:
        if self.signatures and self.differs_from(signatures):
            raise Changed("its bytes do not match the checksum on record")
        self.signatures.update(signatures)


# SQLite holds locations as bytes, because a local name need not be valid UTF-8.
def encode(location: str) -> bytes:
    return location.encode("utf-8", "surrogateescape")


def decode(location: bytes) -> str:
    return location.decode("utf-8", "surrogateescape")
