"""Digests of Python records."""

import functools
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing.format import HEADER, frame, join_frames
from torch_dedup.hashing.keys import Field, Key, apply_key, key_fields, pick
from torch_dedup.hashing.normalize import NormalizedText
from torch_dedup.hashing.packing import pack_in_parts
from torch_dedup.hashing.values import as_array, encode

# The kernels are several times faster, but cost a moment to load and seconds to compile. So a process
# turns to them only once it has spent about as long without them as loading them takes.
_PATIENCE_SECONDS = 0.25
_PATIENCE_WITH_NUMBA_SECONDS = 0.01
_MIN_KERNEL_ROWS = 32
_STREAMED_BYTES = 1 << 16
_ARRAY_BLOCK_ROWS = 256
_TEXT_BLOCK_CHARACTERS = 1 << 20
_PLAIN = frozenset({str, bytes, int, float, bool, type(None), list, tuple, dict})
_interpreted_seconds = 0.0


def digest(record: Any, key: Key = None) -> int:
    """The 64-bit digest of a record, or of the part of it that `key` selects."""
    fields = key_fields(key)
    return _digest(apply_key(key, [record])[0] if callable(key) else record, fields)


def digest_records(records: Sequence[Any], key: Key = None, *, seed: int = 0) -> NDArray[np.uint64]:
    """`digest` of each record, much faster than one by one. Another `seed` gives unrelated digests."""
    global _interpreted_seconds
    fields = key_fields(key)
    rows = records if type(records) is list else list(records)
    if callable(key) and not isinstance(key, NormalizedText):
        rows, key = apply_key(key, rows), None
    if len(rows) >= _MIN_KERNEL_ROWS and _kernels_pay():
        return _normalized(rows, key, seed) if isinstance(key, NormalizedText) else _compiled(rows, fields, seed)
    started = time.thread_time()
    digests = _interpreted(list(map(key, rows)) if callable(key) else rows, fields, seed)
    _interpreted_seconds += time.thread_time() - started
    return digests


def _kernels_pay() -> bool:
    patience = _PATIENCE_WITH_NUMBA_SECONDS if "numba" in sys.modules else _PATIENCE_SECONDS
    # The kernels borrow references, which is safe only under the GIL.
    return _interpreted_seconds > patience and getattr(sys, "_is_gil_enabled", lambda: True)()


@functools.cache
def _kernel_agrees(text: bool) -> bool:
    """The kernels read Python's objects in memory, which another release of Python or Numba could upset."""
    from torch_dedup.hashing.record_kernels import agrees

    if not (agreed := agrees(_digest, text)):
        warnings.warn(
            "torch_dedup's compiled hashing fails its self-test with this Python and Numba, so records are hashed "
            "in plain Python. The digests are the same, but take several times as long.",
            stacklevel=2,
        )
    return agreed


def _digest(record: Any, fields: tuple[Field, ...] | None, seed: int = 0) -> int:
    if fields is not None:
        if len(fields) > 1:
            return xxh3_64_intdigest(join_frames([encode(pick(record, field)) for field in fields]), seed)
        record = pick(record, fields[0])
    if type(record) not in _PLAIN and (array := as_array(record)) is not None:
        if array.nbytes >= _STREAMED_BYTES and (parts := pack_in_parts(array)):
            return _streamed(*parts, seed)
        record = array
    tag, payload = encode(record)
    if tag == fmt.TEXT or tag == fmt.BYTES:
        return xxh3_64_intdigest(payload, seed)
    if len(payload) < _STREAMED_BYTES:
        return xxh3_64_intdigest(frame((tag, payload)), seed + fmt.VALUE_SEED)
    return _streamed(tag, b"", payload, seed)


def _streamed(tag: int, head: bytes, rest: Any, seed: int) -> int:
    """Hashes a large payload where it lies, since a copy would cost more than the hash."""
    state = xxh3_64(HEADER.pack(tag, len(head) + memoryview(rest).nbytes) + head, seed + fmt.VALUE_SEED)
    state.update(rest)
    return state.intdigest()


def _interpreted(rows: list[Any], fields: tuple[Field, ...] | None, seed: int) -> NDArray[np.uint64]:
    if fields is None or (len(fields) == 1 and set(map(type, rows)) <= {dict, tuple, list}):
        values: Iterable[Any] = rows if fields is None else map(itemgetter(fields[0]), rows)
        try:
            return np.fromiter(map(xxh3_64_intdigest, map(str.encode, values), repeat(seed)), np.uint64, len(rows))
        except (TypeError, LookupError, UnicodeEncodeError):
            pass  # Not all plain text.
    return np.fromiter((_digest(row, fields, seed) for row in rows), np.uint64, len(rows))


def _compiled(rows: list[Any], fields: tuple[Field, ...] | None, seed: int) -> NDArray[np.uint64]:
    # The first record only chooses the way. Every way gives the same digests.
    first = rows[0]
    values = [pick(first, field) for field in fields] if fields else [first]
    if not fields and type(first) in (dict, tuple):
        kinds = set(map(type, first.values() if type(first) is dict else first))
    else:
        kinds = set(map(type, values))
    if np.ndarray in kinds or getattr(sys.modules.get("torch"), "Tensor", None) in kinds:
        from torch_dedup.hashing.record_columns import hash_array_records

        parts = [(block, hash_array_records(block, fields, seed)) for block in _blocks(rows, _ARRAY_BLOCK_ROWS)]
        return np.concatenate([_interpreted(block, fields, seed) if part is None else part for block, part in parts])
    text = len(values) == 1 and type(values[0]) in (str, bytes)
    if not kinds <= _PLAIN or not _kernel_agrees(text):
        return _interpreted(rows, fields, seed)

    from torch_dedup.hashing.record_kernels import hash_rows

    if fields and type(first) not in _PLAIN:
        rows = [{field: pick(row, field) for field in fields} for row in rows]
    digests, left = hash_rows(rows, fields, text, seed)
    if left:
        digests[left] = _interpreted([rows[row] for row in left], fields, seed)
    return digests


def _normalized(rows: list[Any], key: NormalizedText, seed: int) -> NDArray[np.uint64]:
    texts = rows if key.fields is None else [pick(row, key.fields[0]) for row in rows]
    if len(key.fields or ()) > 1 or set(map(type, texts)) != {str}:
        return _compiled(list(map(key, rows)), None, seed)

    from torch_dedup.hashing.frames import Frames, hash_values
    from torch_dedup.hashing.text_kernels import normalize_texts

    parts = []
    for block in _blocks(texts, 1 + _TEXT_BLOCK_CHARACTERS * len(texts) // (1 + sum(map(len, texts)))):
        encoded = Frames.of_payloads(fmt.TEXT, [text.encode("utf-8", "surrogatepass") for text in block])
        parts.append(hash_values(normalize_texts(encoded, key), seed))
    return np.concatenate(parts)


def _blocks(rows: list[Any], size: int) -> list[list[Any]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
