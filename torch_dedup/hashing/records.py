"""Digests of Python records."""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing.format import frame
from torch_dedup.hashing.keys import Field, Key, key_fields, pick
from torch_dedup.hashing.values import encode


def digest(record: Any, key: Key = None) -> int:
    """The 64-bit digest of a record, or of the part of it that `key` selects."""
    return _digest(key(record) if callable(key) else record, key_fields(key))


def digest_records(records: Sequence[Any], key: Key = None) -> NDArray[np.uint64]:
    """`digest` of each record, much faster than one by one."""
    fields = key_fields(key)
    rows = list(map(key, records)) if callable(key) else records if type(records) is list else list(records)
    return _interpreted(rows, fields)


def _digest(record: Any, fields: tuple[Field, ...] | None) -> int:
    if fields is not None:
        if len(fields) > 1:
            return xxh3_64_intdigest(b"".join([frame(encode(pick(record, field))) for field in fields]))
        record = pick(record, fields[0])
    tag, payload = encode(record)
    if tag == fmt.TEXT or tag == fmt.BYTES:
        return xxh3_64_intdigest(payload)
    return xxh3_64_intdigest(frame((tag, payload)), fmt.VALUE_SEED)


def _interpreted(rows: list[Any], fields: tuple[Field, ...] | None) -> NDArray[np.uint64]:
    if fields is None or (len(fields) == 1 and set(map(type, rows)) <= {dict, tuple, list}):
        values: Iterable[Any] = rows if fields is None else map(itemgetter(fields[0]), rows)
        try:
            return np.fromiter(map(xxh3_64_intdigest, map(str.encode, values)), np.uint64, len(rows))
        except (TypeError, LookupError, UnicodeEncodeError):
            pass  # Not all plain text.
    return np.fromiter((_digest(row, fields) for row in rows), np.uint64, len(rows))
