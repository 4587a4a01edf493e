"""NumPy integers as an Arrow array."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def int64_array(values: NDArray[Any]) -> pa.Int64Array:
    """`pa.array(values)`, but that imports pandas wherever it is installed."""
    values = np.ascontiguousarray(values, np.int64)
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(values)])
