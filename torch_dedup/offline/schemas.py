"""One Arrow schema for records that came with several."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from torch_dedup.errors import SourceError
from torch_dedup.sources.chunks import Chunk

USE_JSONL = "Copy to a .jsonl file instead, or make the types agree with schema=."
_FEATURES = b"huggingface"
_RICH_FEATURE = re.compile(r'"_type": "(?!(Value|List|LargeList|Sequence)")')
_TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view()


def as_batch(chunk: Chunk) -> pa.RecordBatch:
    try:
        return chunk.arrow()
    except SourceError as error:
        raise SourceError(f"{error} Or copy to a .jsonl file instead.") from error


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """A schema that holds the rows of all these. If they differ, only `datasets`' features remain as metadata."""
    unified = None
    for schema in schemas:
        if unified is None:
            unified = schema
        elif not schema.equals(unified) or _features(schema) != _features(unified):
            both = [_loosened(unified, schema), _loosened(schema, unified)]
            metadata = _joined_features(_features(unified), _features(schema))
            try:
                unified = pa.unify_schemas(both, promote_options="permissive").with_metadata(metadata)
            except pa.ArrowException as error:
                raise SourceError(f"The records do not fit one Parquet schema ({error}). {USE_JSONL}") from error
    return pa.schema([]) if unified is None else unified


def _features(schema: pa.Schema) -> dict[str, Any]:
    """Those that say more than a column's type, such as that it holds images, or the names of its labels."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
        features = json.loads(schema.metadata[_FEATURES])["info"]["features"]
        return {name: feature for name, feature in features.items() if _RICH_FEATURE.search(json.dumps(feature))}
    return {}


def _joined_features(first: dict[str, Any], second: dict[str, Any]) -> dict[bytes, str]:
    for name in first.keys() & second.keys():
        if first[name] != second[name]:
            raise SourceError(
                f"The files give the column {name!r} different features, such as other names for its labels, so one "
                "schema would change what it means. Copy to a folder without to=, or leave it out with columns=."
            )
    return {_FEATURES: json.dumps({"info": {"features": first | second}})} if first or second else {}


def _loosened(schema: pa.Schema, other: pa.Schema) -> pa.Schema:
    """A column that the other lacks will hold nulls, and one that it has as plain values is no dictionary."""
    plain = {field.name for field in other if not pa.types.is_dictionary(field.type)}
    fields = (
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) and field.name in plain else field
        for field in schema
    )
    return pa.schema([field.with_nullable(True) for field in fields])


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
    if pa.types.is_dictionary(old):
        return _changes_values(old.value_type, new.value_type if pa.types.is_dictionary(new) else new)
    if pa.types.is_map(old):
        return _changes_values(old.key_type, new.key_type) or _changes_values(old.item_type, new.item_type)
    if pa.types.is_struct(old):
        return any(_changes_values(field.type, new.field(field.name).type) for field in old)
    if old.num_fields:
        return any(_changes_values(old.field(i).type, new.field(i).type) for i in range(old.num_fields))
    return (pa.types.is_decimal(old) and not pa.types.is_decimal(new)) or (
        old in _TEXT_TYPES and new not in _TEXT_TYPES
    )
