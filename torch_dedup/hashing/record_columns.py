"""Hashes Python records that hold small arrays or tensors a column at a time, to spread NumPy's overhead."""

import math
import sys
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.hashing.frames import Frames, hash_fields, hash_values, join_items, pack_grids, running_total, steps
from torch_dedup.hashing.keys import Field, pick
from torch_dedup.hashing.values import encode

# Columns are copied, and larger values gain nothing from company.
_MAX_BLOCK_ITEMS = 1 << 20
_MAX_VALUE_BYTES = 1 << 14


def hash_array_records(rows: list[Any], fields: tuple[Field, ...] | None, seed: int) -> NDArray[np.uint64] | None:
    """The digests of a block of arrays, or of records that hold arrays. None if they are too irregular."""
    names, are_tuples = None, not fields and type(rows[0]) is tuple
    if fields:
        columns = [[pick(row, field) for row in rows] for field in fields]
    elif type(rows[0]) is dict:
        names = list(rows[0])
        if not all(type(row) is dict and row.keys() == rows[0].keys() for row in rows):
            return None
        if set(map(type, names)) != {str}:
            return None
        columns = [list(map(itemgetter(name), rows)) for name in names]
    elif are_tuples:
        if set(map(type, rows)) != {tuple} or len(set(map(len, rows))) > 1:
            return None
        columns = list(map(list, zip(*rows, strict=True)))
    else:
        columns = [rows]
    frames = []
    for column in columns:
        if (encoded := _arrays(column) or _small_values(column, int(names is not None or are_tuples))) is None:
            return None
        frames.append(encoded)
    if are_tuples:
        items = Frames.nulls(len(rows) * len(frames))
        for place, encoded in enumerate(frames):
            items.put(np.arange(place, len(items), len(frames)), encoded)
        return hash_values(join_items(items, steps(0, len(frames), len(rows))), seed)
    return hash_values(frames[0], seed) if names is None and len(frames) == 1 else hash_fields(frames, names, seed)


def _arrays(values: list[Any]) -> Frames | None:
    kinds = set(map(type, values))
    torch: Any = sys.modules.get("torch")
    if kinds not in ({np.ndarray}, {getattr(torch, "Tensor", None)}):
        return None
    try:
        shapes = list(map(attrgetter("shape"), values))
        if not any(shapes) and kinds != {np.ndarray}:  # Labels, as a TensorDataset gives them.
            return _small_values(list(map(torch.Tensor.item, values)), 1)
        inner_shapes = {shape[1:] for shape in set(shapes)}
        lengths = np.fromiter(map(itemgetter(0), shapes), np.int64, len(values))
        offsets = running_total(lengths) * math.prod(shapes[0][1:])
        if len(inner_shapes) > 1 or not 0 < offsets[-1] <= _MAX_BLOCK_ITEMS:
            return None
        if len(set(map(attrgetter("dtype"), values))) > 1:  # Joining them would convert values.
            return None
        joined = np.concatenate(values) if kinds == {np.ndarray} else torch.cat(values).numpy(force=True)
    except (IndexError, TypeError, RuntimeError):
        return None  # Scalars, or tensors that NumPy has no layout or type for.
    if joined.dtype.kind not in "biuf" or joined.itemsize > 8 or not joined.dtype.isnative:
        return None
    return pack_grids(joined.ravel(), offsets, shapes[0][1:])


def _small_values(values: list[Any], depth: int) -> Frames | None:
    tags, payloads = [], []
    for value in values:
        tag, payload = encode(value, depth)
        tags.append(tag)
        payloads.append(payload)
        if len(payload) > _MAX_VALUE_BYTES:
            return None
    frames = Frames.of_payloads(0, payloads)
    frames.tags[:] = tags
    return frames
