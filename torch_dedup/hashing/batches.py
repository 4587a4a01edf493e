"""Digests of Arrow rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError
from torch_dedup.hashing.keys import Key, key_fields
from torch_dedup.hashing.records import digest_records

# Rows are encoded a slice at a time, so that the intermediate arrays stay small and in the cache.
_SLICE_ROWS = 16_384
_SLICE_BYTES = 4 << 20


def digest_batch(arrow_data: Any, key: Key = None) -> NDArray[np.uint64]:
    """`digest` of each row of a RecordBatch, Table, Array or ChunkedArray.

    A key function is called with each row as Python values, unless it has a method `arrow`. That takes a
    record batch or an array, and returns Arrow data that holds the function's result for each row.
    """
    key_fields(key)
    parts = [_digest_rows(rows, key) for rows in _slices(arrow_data)]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint64), *parts])


def _slices(data: Any) -> Iterator[Any]:
    import pyarrow as pa

    if not isinstance(data, pa.RecordBatch | pa.Table | pa.Array | pa.ChunkedArray) or not data.is_cpu:
        raise DigestError(
            "digest_batch takes a pyarrow RecordBatch, Table, Array or ChunkedArray in main memory, not this "
            f"{type(data).__name__}. For a Python record, use digest."
        )
    chunks = data.to_batches() if isinstance(data, pa.Table) else getattr(data, "chunks", [data])
    for chunk in chunks:
        step = _SLICE_ROWS
        if chunk.get_total_buffer_size() > _SLICE_BYTES:
            step = min(step, max(16, _SLICE_BYTES * len(chunk) // _size(chunk)))
        for start in range(0, len(chunk), step):
            yield chunk.slice(start, step)


def _size(chunk: Any) -> int:
    try:
        return max(int(chunk.nbytes), 1)
    except (TypeError, NotImplementedError):  # pyarrow cannot size a slice of every type.
        return int(chunk.get_total_buffer_size())


def _digest_rows(rows: Any, key: Key) -> NDArray[np.uint64]:
    if callable(key):
        if not hasattr(key, "arrow"):
            return digest_records(rows.to_pylist(), key)
        digests = digest_batch(key.arrow(rows))
        if len(digests) != len(rows):
            raise DigestError(f"key.arrow must keep every row, but made {len(digests)} of {len(rows)}.")
        return digests

    # These load Numba, which a process that only sees Python records may never need.
    import pyarrow as pa

    from torch_dedup.hashing.arrow_layout import pick_column
    from torch_dedup.hashing.arrow_values import encode_array
    from torch_dedup.hashing.frames import hash_fields, hash_values

    if fields := key_fields(key):
        columns = [encode_array(pick_column(rows, field)) for field in fields]
        return hash_fields(columns) if len(columns) > 1 else hash_values(columns[0])
    if not isinstance(rows, pa.RecordBatch):
        return hash_values(encode_array(rows))
    if not rows.num_columns:
        return digest_records([{}]).repeat(len(rows))
    return hash_fields([encode_array(column, 1) for column in rows.columns], rows.schema.names)
