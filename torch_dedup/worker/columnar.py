"""Batches as columns, with no Python object for a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from torch_dedup.errors import SourceError


def to_columns(batches: Sequence[pa.RecordBatch], output: str) -> Any:
    batch = batches[0]
    if len(batches) > 1:
        tables = [pa.Table.from_batches([batch]) for batch in batches]
        try:
            (batch,) = pa.concat_tables(tables, promote_options="permissive").combine_chunks().to_batches()
        except (pa.ArrowException, ValueError) as error:
            raise SourceError(
                f"The rows of one batch do not fit into common columns ({error}). Give every file the same "
                "types, and keep a batch under 2 GB."
            ) from error
    if output == "arrow":
        return batch
    return {name: _to_tensor(name, column) for name, column in zip(batch.schema.names, batch.columns, strict=True)}


def _to_tensor(name: str, column: pa.Array) -> Any:
    """Numbers, and lists of them, become a tensor. Other columns stay Arrow arrays."""
    values, shape = column, [len(column)]
    ragged = nulls = False
    while True:
        nulls |= values.null_count > 0
        if isinstance(values, pa.FixedShapeTensorArray) and not nulls:
            tensors = values.to_numpy_ndarray()
            return torch.from_numpy(np.array(tensors).reshape(*shape, *tensors.shape[1:]))
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        elif hasattr(values.type, "value_type") and hasattr(values, "flatten"):
            lengths = pc.min_max(pc.list_value_length(values)).as_py()
            ragged |= lengths["min"] != lengths["max"]
            shape.append(lengths["max"] or 0)
            values = values.flatten()
        else:
            break
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type) or pa.types.is_boolean(values.type)):
        return column
    if ragged or nulls:
        raise SourceError(
            f"Column {name!r} has {'nulls' if nulls else 'lists of different lengths'}, so it cannot be a tensor. "
            "Leave it out with columns=, or use output='arrow' and convert it in transform=."
        )
    return torch.from_numpy(np.array(values.to_numpy(zero_copy_only=False)).reshape(shape))
