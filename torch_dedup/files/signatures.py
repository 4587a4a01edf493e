"""Signatures of a file's content, as lower-case hex."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import xxhash

from torch_dedup.errors import SetupError

# The checksums that S3 can store, strongest first.
ALGORITHMS = ("sha256", "sha1", "md5", "crc64nvme", "crc32c", "crc32")
# "prefix" is XXH3-64 of the first PREFIX_BYTES. Catalogs store it, so both are part of their format.
KINDS = (*ALGORITHMS, "prefix")
PREFIX_BYTES = 16 * 1024


def proof(trust_crc64: bool) -> str:
    """The signature whose equality is taken to prove two contents equal."""
    return "crc64nvme" if trust_crc64 else "sha256"


def algorithm_named(name: str) -> str:
    algorithm = name.lower().replace("-", "").replace("_", "")
    if algorithm not in ALGORITHMS:
        raise SetupError(f"Unknown algorithm {name!r}. Choose one of {', '.join(ALGORITHMS)}.")
    return algorithm


class Hasher:
    """Several signatures of one stream."""

    def __init__(self, kinds: Iterable[str]) -> None:
        self._states = {kind: _factory(kind)() for kind in kinds}

    def update(self, chunk: bytes) -> None:
        for state in self._states.values():
            state.update(chunk)

    def copy(self) -> "Hasher":
        twin = Hasher(())
        twin._states = {kind: state.copy() for kind, state in self._states.items()}
        return twin

    def signatures(self) -> dict[str, str]:
        return {kind: state.hexdigest() for kind, state in self._states.items()}


def signatures_of(chunks: Iterable[bytes], kinds: Iterable[str]) -> dict[str, str]:
    hasher = Hasher(kinds)
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.signatures()


class _Crc:
    def __init__(self, function: Callable[[bytes, int], int], digits: int, value: int = 0) -> None:
        self._function, self._digits, self._value = function, digits, value

    def update(self, chunk: bytes) -> None:
        self._value = self._function(chunk, self._value)

    def copy(self) -> "_Crc":
        return _Crc(self._function, self._digits, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:0{self._digits}x}"


def prefix_of(head: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(head)


class _Prefix:
    def __init__(self, head: bytes = b"") -> None:
        self._head = head

    def update(self, chunk: bytes) -> None:
        self._head += chunk[: PREFIX_BYTES - len(self._head)]

    def copy(self) -> "_Prefix":
        return _Prefix(self._head)

    def hexdigest(self) -> str:
        return prefix_of(self._head)


@cache
def _factory(kind: str) -> Callable[[], Any]:
    if kind == "prefix":
        return _Prefix
    if kind == "crc32":
        import zlib

        return partial(_Crc, zlib.crc32, 8)
    if kind in ("crc32c", "crc64nvme"):
        try:
            from awscrt import checksums
        except ImportError as error:
            raise SetupError(f"Computing {kind.upper()} needs awscrt. Install the `aws` extra.") from error
        return partial(_Crc, getattr(checksums, kind), 8 if kind == "crc32c" else 16)
    import hashlib

    return partial(getattr(hashlib, kind), usedforsecurity=kind == "sha256")
