"""How a source lets a resume skip records. The token is the source's own: nothing else looks into it."""

from typing import NamedTuple

from xxhash import xxh3_64_intdigest


class Bookmark(NamedTuple):
    """Stands for the records since the last mark. Checkpoints hold it once all of those are trained on or dropped.

    A later bookmark of the same name takes its place, and then stands for its records too.
    """

    name: str
    token: bytes


class Skip(NamedTuple):
    """The source leaves out here the records of the checkpoint's bookmark with this name."""

    name: str


def hash_name(name: str) -> int:
    return xxh3_64_intdigest(name.encode(errors="surrogatepass"))
