"""Digests of Arrow rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.hashing.keys import Key
from torch_dedup.hashing.records import digest_records


def digest_batch(arrow_data: Any, key: Key = None) -> NDArray[np.uint64]:
    """`digest` of each row of a RecordBatch, Table, Array or ChunkedArray."""
    return digest_records(arrow_data.to_pylist(maps_as_pydicts="strict"), key)
