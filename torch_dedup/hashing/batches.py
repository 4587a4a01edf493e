"""Digests of Arrow rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError
from torch_dedup.hashing.format import BYTES
from torch_dedup.hashing.keys import Field, Key, key_fields
from torch_dedup.hashing.normalize import NormalizedText, not_text
from torch_dedup.hashing.records import digest_records

# Rows are encoded a slice at a time, so that the intermediate arrays stay small and in the cache.
_SLICE_ROWS = 16_384
_SLICE_BYTES = 4 << 20


def digest_batch(arrow_data: Any, key: Key = None, *, seed: int = 0) -> NDArray[np.uint64]:
    """`digest` of each row of a RecordBatch, Table, Array or ChunkedArray.

    A key function is called with each row as Python values, unless it has a method `arrow`. That takes a
    record batch or an array, and returns Arrow data that holds the function's result for each row.
    """
    form = key if isinstance(key, NormalizedText) else None
    fields = form.fields if form else key_fields(key)
    parts: list[NDArray[np.uint64]] = []
    for chunk in _chunks(arrow_data):
        if callable(key) and not form:
            parts += _through_function(chunk, key, seed)
        else:
            parts += _through_kernels(chunk, fields, form, seed)
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint64), *parts])


def needs_records(key: Key) -> TypeGuard[Callable[[Any], Any]]:
    """Whether the key is a function that must be called with each row as Python values."""
    return callable(key) and not isinstance(key, NormalizedText) and not hasattr(key, "arrow")


def _chunks(data: Any) -> list[Any]:
    import pyarrow as pa

    if not isinstance(data, pa.RecordBatch | pa.Table | pa.Array | pa.ChunkedArray) or not data.is_cpu:
        raise DigestError(
            "digest_batch takes a pyarrow RecordBatch, Table, Array or ChunkedArray in main memory, not this "
            f"{type(data).__name__}. For a Python record, use digest."
        )
    chunks = data.to_batches() if isinstance(data, pa.Table) else getattr(data, "chunks", [data])
    return [chunk for chunk in chunks if len(chunk)]


def _slices(count: int, copied: Sequence[Any]) -> Iterator[slice]:
    step = _SLICE_ROWS
    if sum(data.get_total_buffer_size() for data in copied) > _SLICE_BYTES:
        step = min(step, max(16, _SLICE_BYTES * count // sum(map(_size, copied))))
    return (slice(start, start + step) for start in range(0, count, step))


def _size(data: Any) -> int:
    try:
        return max(int(data.nbytes), 1)
    except (TypeError, NotImplementedError):  # pyarrow cannot size a slice of every type.
        return max(int(data.get_total_buffer_size()), 1)


def _through_function(chunk: Any, key: Any, seed: int) -> Iterator[NDArray[np.uint64]]:
    for part in _slices(len(chunk), [chunk]):
        rows = chunk[part]
        if hasattr(key, "arrow"):
            digests = digest_batch(key.arrow(rows), seed=seed)
        else:
            digests = digest_records(rows.to_pylist(), key, seed=seed)
        if len(digests) != len(rows):
            raise DigestError(f"key.arrow must keep every row, but made {len(digests)} of {len(rows)}.")
        yield digests


def _through_kernels(
    chunk: Any, fields: tuple[Field, ...] | None, form: NormalizedText | None, seed: int
) -> Iterator[NDArray[np.uint64]]:
    # Imported late: a process that only sees Python records may never need Arrow or Numba.
    import pyarrow as pa

    from torch_dedup.hashing.arrow_layout import pick_column
    from torch_dedup.hashing.arrow_values import BINARY_TYPES, TEXT_TYPES, encode_array
    from torch_dedup.hashing.frames import hash_fields, hash_values

    columns, names = [pick_column(chunk, field) for field in fields] if fields else [chunk], None
    if not fields and isinstance(chunk, pa.RecordBatch):
        columns, names = chunk.columns, chunk.schema.names
    elif form and len(columns) > 1:
        names = [str(place) for place in range(len(columns))]  # As `NormalizedText` names them.
    if not columns:
        yield digest_records([{}], seed=seed).repeat(len(chunk))
        return
    copied = [column for column in columns if form or column.type not in TEXT_TYPES + BINARY_TYPES]
    for part in _slices(len(chunk), copied):
        frames = [encode_array(column[part], 1 if names else 0, form) for column in columns]
        if names or len(frames) > 1:
            yield hash_fields(frames, names, seed)
        elif form and (frames[0].tags == BYTES).any():
            raise not_text()
        else:
            yield hash_values(frames[0], seed)
