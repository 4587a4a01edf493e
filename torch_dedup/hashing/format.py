"""The constants of the encoding. Logs store digests, so a change to any of them needs a new version."""

import struct
from collections.abc import Iterable

from torch_dedup.errors import DigestError

ENCODING_VERSION = 1

# A frame is a tag, its payload's length as a little-endian u64, and the payload.
HEADER = struct.Struct("<BQ")
HEADER_SIZE = HEADER.size

NULL = 0
TEXT = 1
BYTES = 2
JSON = 3
INT = 4
FLOAT = 5
BOOL = 6
SEQUENCE = 7
# Packed sequences. Integers take the first of the three that holds them all.
UINT8S = 8
INT32S = 9
INT64S = 10
FLOATS = 11
BOOLS = 12
GRID = 13
WIDE_INT = 14
DECIMAL = 15
DATE = 16
TIME = 17
DATETIME = 18
INSTANT = 19
DURATION = 20
INTERVAL = 21
UUID = 22
IMAGE = 23
SET = 24
COMPLEX = 25

NAN_BITS = 0x7FF8_0000_0000_0000

# One framed value has a seed of its own, so that it differs from the bytes that spell its frame.
VALUE_SEED = 1
# Added to both seeds, it gives a second 64 bits of a record, for where a digest alone is not proof enough.
CHECK_SEED = 0x1E37_79B9_7F4A_7C15

MAX_DEPTH = 100

# A tag and its payload.
Encoded = tuple[int, bytes]


def frame(encoded: Encoded) -> bytes:
    tag, payload = encoded
    return HEADER.pack(tag, len(payload)) + payload


def join_frames(items: Iterable[Encoded]) -> bytes:
    """Copies each payload only once."""
    return b"".join([part for tag, payload in items for part in (HEADER.pack(tag, len(payload)), payload)])


def no_encoding(what: str) -> DigestError:
    return DigestError(
        f"{what} has no stable encoding, so it cannot be hashed. Pass key= with the fields that identify a "
        "record, or with a function that returns text, bytes, numbers or containers of them."
    )


def too_deep() -> DigestError:
    return DigestError(
        f"A record is nested more than {MAX_DEPTH} levels deep, or contains itself. Pass key= with the "
        "fields that identify a record."
    )
