"""Batches as columns, with no Python object for a row."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from torch_dedup.errors import SetupError, SourceError
from torch_dedup.sources.chunks import ArrowChunk, Chunk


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


def stored_tokens(chunk: Chunk) -> list[Any]:
    """The chunk's records for packing. Those in Arrow have only their lists of numbers, as NumPy views."""
    columns = {}
    with suppress(SetupError):  # Their source has a transform of its own.
        if isinstance(chunk.keyed(None), ArrowChunk):
            columns = dict(zip((batch := chunk.arrow()).schema.names, batch.columns, strict=True))
    lists = {name: column for name, column in columns.items() if hasattr(column.type, "value_type")}
    if "input_ids" not in lists or not all(map(_is_plain_list, lists.values())):
        return chunk.records()
    values = [
        (name, column.values.to_numpy().astype(np.int64, copy=False), column.offsets.to_numpy().tolist())
        for name, column in lists.items()
    ]
    return [{name: each[ends[row] : ends[row + 1]] for name, each, ends in values} for row in range(len(chunk))]


def _is_plain_list(column: pa.Array) -> bool:
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    return (
        is_list and pa.types.is_integer(column.type.value_type) and not (column.null_count or column.values.null_count)
    )
