"""Runs of records that are hashed together, and become Python objects only if they survive."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.arrays import int64_array
from torch_dedup.errors import SourceError
from torch_dedup.hashing import Key, digest_batch, digest_records, needs_records

# webdataset adds these to say where a sample was found, which is no part of what it is.
PROVENANCE = frozenset({"__key__", "__url__", "__local_path__"})


def samples_only(records: Sequence[Any]) -> Sequence[Any]:
    """Whole records as they are compared: without webdataset's notes of where they were found."""
    try:  # A quick look first, which runs no Python code for each record.
        suspect = any(map(dict.__contains__, records, repeat("__url__")))
    except TypeError:  # Not all are dicts.
        suspect = any(issubclass(kind, Mapping) for kind in set(map(type, records)))
    if not suspect:
        return records
    return [without_provenance(each) if isinstance(each, Mapping) and _is_sample(each) else each for each in records]


def sample_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
    names = batch.schema.names
    return batch.select([name for name in names if name not in PROVENANCE]) if _is_sample(names) else batch


def without_provenance(sample: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in sample.items() if name not in PROVENANCE}


def _is_sample(names: Container[str]) -> bool:
    """Whether webdataset made the record. Other data may have a `__key__` that is part of what it is."""
    return "__key__" in names and "__url__" in names


class Chunk(ABC):
    bad_lines = 0  # Lines that the reader left out while it made this chunk, which may then be empty.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def digests(self, key: Key) -> NDArray[np.uint64]: ...

    @abstractmethod
    def take(self, rows: NDArray[np.int64]) -> "Chunk":
        """These rows, in this order, without holding on to the others."""

    @abstractmethod
    def records(self) -> list[Any]: ...

    @abstractmethod
    def arrow(self) -> pa.RecordBatch: ...

    def locate(self, row: int) -> str | None:
        """Where a record came from, for an error message."""
        return None

    def keyed(self, key: Key) -> "Chunk":
        """The rows as `key` reads them, where that differs from how the user gets them."""
        return self


class RecordChunk(Chunk):
    def __init__(self, records: Sequence[Any]) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def digests(self, key: Key) -> NDArray[np.uint64]:
        return digest_records(samples_only(self._records) if key is None else self._records, key)

    def take(self, rows: NDArray[np.int64]) -> "RecordChunk":
        records = self._records
        return RecordChunk([records[row] for row in rows.tolist()])

    def records(self) -> list[Any]:
        return list(self._records)

    def arrow(self) -> pa.RecordBatch:
        try:
            return pa.RecordBatch.from_struct_array(pa.array(self._records))
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise SourceError(
                f"These records do not fit into Arrow columns ({error}). Give each field one type, or read "
                "them as records."
            ) from error


class ArrowChunk(Chunk):
    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def digests(self, key: Key) -> NDArray[np.uint64]:
        if needs_records(key):
            return digest_records(self.records(), key)
        return digest_batch(sample_columns(self.batch) if key is None else self.batch, key)

    def take(self, rows: NDArray[np.int64]) -> "ArrowChunk":
        indices = int64_array(rows)
        try:
            return ArrowChunk(self.batch.take(indices))
        except pa.ArrowNotImplementedError:
            columns = [_take_any(column, indices) for column in self.batch.columns]
            return ArrowChunk(pa.RecordBatch.from_arrays(columns, schema=self.batch.schema))

    def records(self) -> list[Any]:
        # Column by column is several times faster than the batch's own `to_pylist`.
        records: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for name, column in zip(self.batch.schema.names, self.batch.columns, strict=True):
            for record, value in zip(records, to_python(column), strict=True):
                record[name] = value
        return records

    def arrow(self) -> pa.RecordBatch:
        return self.batch


def _take_any(column: pa.Array, indices: pa.Array) -> pa.Array:
    """Arrow has no `take` for views, which Polars writes, nor for run-end encoding."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    for view, stand_in in plain.items():
        if column.type == view:
            return column.cast(stand_in).take(indices).cast(view)
    try:
        return column.take(indices)
    except pa.ArrowNotImplementedError:
        return pa.concat_arrays([column[:0], *(column.slice(row, 1) for row in indices.to_pylist())])


def to_python(column: pa.Array) -> list[Any]:
    # A map becomes a dict, which has the map's digest. Asking for that slows every other type.
    values: list[Any] = column.to_pylist(maps_as_pydicts="strict" if _holds_map(column.type) else None)
    return values


def _holds_map(type: pa.DataType) -> bool:
    type = getattr(type, "storage_type", type)
    fields = range(type.num_fields)
    return bool(fields) and (pa.types.is_map(type) or any(_holds_map(type.field(i).type) for i in fields))
