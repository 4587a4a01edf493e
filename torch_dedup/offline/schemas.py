"""One Arrow schema for records that came with several."""

from collections.abc import Iterable

import pyarrow as pa

from torch_dedup.errors import SourceError
from torch_dedup.sources.chunks import Chunk

USE_JSONL = "Copy to a .jsonl file instead, or make the types agree with schema=."
_TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view()


def as_batch(chunk: Chunk) -> pa.RecordBatch:
    try:
        return chunk.arrow()
    except SourceError as error:
        raise SourceError(f"{error} Or copy to a .jsonl file instead.") from error


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """A schema that holds the rows of all these. Its metadata is kept only if they all agree."""
    distinct: list[pa.Schema] = []
    for schema in schemas:
        if not distinct:
            distinct = [schema]
        elif not schema.equals(distinct[0]):
            # A column that one of them lacks will hold nulls.
            both = [pa.schema([field.with_nullable(True) for field in each]) for each in (distinct[0], schema)]
            try:
                distinct = [pa.unify_schemas(both, promote_options="permissive")]
            except pa.ArrowException as error:
                raise SourceError(f"The records do not fit one Parquet schema ({error}). {USE_JSONL}") from error
    return distinct[0] if distinct else pa.schema([])


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The batch with a schema that `unify` gave."""
    if batch.schema.equals(schema):
        return batch
    try:
        return pa.RecordBatch.from_arrays([_column(batch, field) for field in schema], schema=schema)
    except pa.ArrowException as error:
        raise SourceError(f"The records do not fit one Parquet schema ({error}). {USE_JSONL}") from error


def _column(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    if field.name not in batch.schema.names:
        return pa.nulls(batch.num_rows, field.type)
    column = batch.column(field.name)
    if _changes_values(column.type, field.type):
        raise pa.ArrowInvalid(f"column {field.name!r} would change from {column.type} to {field.type}")
    return column.cast(field.type)


def _changes_values(old: pa.DataType, new: pa.DataType) -> bool:
    """Arrow's safe cast rounds decimals to floats, and turns text into bytes."""
    if pa.types.is_dictionary(old) and pa.types.is_dictionary(new):
        return _changes_values(old.value_type, new.value_type)
    if pa.types.is_map(old):
        return _changes_values(old.key_type, new.key_type) or _changes_values(old.item_type, new.item_type)
    if pa.types.is_struct(old):
        return any(_changes_values(field.type, new.field(field.name).type) for field in old)
    if old.num_fields:
        return any(_changes_values(old.field(i).type, new.field(i).type) for i in range(old.num_fields))
    return (pa.types.is_decimal(old) and not pa.types.is_decimal(new)) or (
        old in _TEXT_TYPES and new not in _TEXT_TYPES
    )
