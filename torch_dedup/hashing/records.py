"""Digests of Python records."""

import sys
import time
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

# The kernels are several times faster, but cost a moment to load and seconds to compile. So a process turns to
# them only once it has spent about as long without them as loading them takes.
_PATIENCE_SECONDS = 0.25
_PATIENCE_WITH_NUMBA_SECONDS = 0.01
_MIN_KERNEL_ROWS = 16
_PLAIN = frozenset({str, bytes, int, float, bool, type(None), list, tuple, dict})
_interpreted_seconds = 0.0


def digest(record: Any, key: Key = None) -> int:
    """The 64-bit digest of a record, or of the part of it that `key` selects."""
    return _digest(key(record) if callable(key) else record, key_fields(key))


def digest_records(records: Sequence[Any], key: Key = None) -> NDArray[np.uint64]:
    """`digest` of each record, much faster than one by one."""
    fields = key_fields(key)
    rows = list(map(key, records)) if callable(key) else records if type(records) is list else list(records)
    if len(rows) < _MIN_KERNEL_ROWS:
        return _interpreted(rows, fields)
    if _kernels_pay():
        return _compiled(rows, fields)
    global _interpreted_seconds
    started = time.thread_time()
    digests = _interpreted(rows, fields)
    _interpreted_seconds += time.thread_time() - started
    return digests


def _kernels_pay() -> bool:
    patience = _PATIENCE_WITH_NUMBA_SECONDS if "numba" in sys.modules else _PATIENCE_SECONDS
    # The kernels borrow references, which is safe only under the GIL.
    return _interpreted_seconds > patience and getattr(sys, "_is_gil_enabled", lambda: True)()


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


def _compiled(rows: list[Any], fields: tuple[Field, ...] | None) -> NDArray[np.uint64]:
    from torch_dedup.hashing.record_kernels import hash_rows

    # The first record only chooses a kernel. Any choice gives the same digests.
    values = [pick(rows[0], field) for field in fields] if fields else rows[:1]
    if not all(type(value) in _PLAIN for value in values):
        return _interpreted(rows, fields)
    if fields and type(rows[0]) not in _PLAIN:
        rows = [{field: pick(row, field) for field in fields} for row in rows]
    digests, left = hash_rows(rows, fields, text=len(values) == 1 and type(values[0]) in (str, bytes))
    if left:
        digests[left] = _interpreted([rows[row] for row in left], fields)
    return digests
