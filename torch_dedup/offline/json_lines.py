"""Rows as lines of JSON."""

import json
from datetime import date, time
from decimal import Decimal
from uuid import UUID

import pyarrow as pa

from torch_dedup.errors import SourceError
from torch_dedup.sources.chunks import ArrowChunk, Chunk
from torch_dedup.sources.formats.jsonl import JsonChunk


def json_lines(chunk: Chunk) -> list[bytes]:
    """One line a row, without its end. Lines of a JSONL file stay as they are."""
    if isinstance(chunk, JsonChunk) and not chunk.projection:
        return chunk.lines()
    try:
        records = (_with_times_as_text(chunk.batch) if isinstance(chunk, ArrowChunk) else chunk).records()
        # Half a surrogate pair has no UTF-8, and this spells it as JSON does.
        return [_ENCODER.encode(record).encode(errors="backslashreplace") for record in records]
    except SourceError:
        raise
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise _no_json(f"these ({error})") from error


def _with_times_as_text(batch: pa.RecordBatch) -> Chunk:
    """Python's times stop at microseconds."""
    for number, field in enumerate(batch.schema):
        if field.type == pa.time64("ns"):
            batch = batch.set_column(number, field.name, batch.column(number).cast(pa.string()))
        elif "time64[ns]" in str(field.type):
            raise _no_json(field.type)
    return ArrowChunk(batch)


def _no_json(kind: object) -> SourceError:
    return SourceError(
        f"JSON cannot hold {kind} values. Copy to a .parquet file, or leave their column out with columns=."
    )


def _as_text(value: object) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    raise _no_json(type(value).__name__)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_text)
