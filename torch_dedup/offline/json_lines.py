"""Rows as lines of JSON."""

import json
from datetime import date, time
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.errors import SourceError
from torch_dedup.kernels import kernel
from torch_dedup.sources.chunks import Chunk, to_python
from torch_dedup.sources.formats.json_scan import Ints, line_offsets
from torch_dedup.sources.formats.jsonl import JsonChunk
from torch_dedup.sources.formats.lines import strings
from torch_dedup.sources.formats.search import LF, QUOTE, SPACE, Bytes, copy_bytes, find

TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view()


class JsonLines(NamedTuple):
    data: Bytes
    offsets: Ints

    @classmethod
    def of(cls, chunk: Chunk) -> "JsonLines":
        if not isinstance(chunk, JsonChunk):
            data, offsets = _buffers(_encode_batch(chunk.arrow()))
            try:
                strings(data, offsets[[0, -1]]).validate(full=True)  # Parquet's readers take text on trust.
            except pa.ArrowInvalid as error:
                raise _no_json("non-UTF-8 text") from error
            return cls(data, offsets)
        if not chunk.projection:
            return cls(*chunk.text())
        # Half a surrogate pair has no UTF-8, and this spells it as JSON does.
        text = "\n".join(map(_ENCODER.encode, chunk.records())).encode(errors="backslashreplace")
        data = np.frombuffer(text, np.uint8)
        return cls(data, line_offsets(data))

    def join(self, rows: NDArray[np.int64]) -> Bytes:
        """These lines, each ending in one LF."""
        joined = np.empty(self.data.size + len(rows), np.uint8)
        return joined[: _join(self.data, self.offsets, rows, joined)]


def _encode_batch(batch: pa.RecordBatch) -> pa.StringArray:
    import pyarrow.compute as pc

    parts: list[str | pa.Array] = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        parts += f"{',' if parts else '{'}{_ENCODER.encode(name)}:", _encode_column(column)
    return pc.binary_join_element_wise(*parts, "}", "", null_handling="replace", null_replacement="null")


def _encode_column(column: pa.Array) -> pa.StringArray:
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.string())
    if column.type not in TEXT_TYPES and column.type != pa.time64("ns"):  # Python's times stop at microseconds.
        if "time64[ns]" in str(column.type):
            raise _no_json(column.type)
        try:
            return pa.array(map(_ENCODER.encode, to_python(column)), pa.string())
        except SourceError:
            raise
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise _no_json(column.type) from error
    data, offsets = _buffers(column.cast(pa.string()))
    text = np.empty(_ESCAPES.shape[1] * int(offsets[-1] - offsets[0]) + 2 * len(column), np.uint8)
    quoted_offsets = np.empty(len(offsets), np.int64)
    _quote(data, offsets, text, quoted_offsets)
    valid = column.is_valid().buffers()[1] if column.null_count else None
    buffers = [valid, pa.py_buffer(quoted_offsets), pa.py_buffer(text[: quoted_offsets[-1]])]
    return pa.Array.from_buffers(pa.large_string(), len(column), buffers).cast(pa.string())


def _buffers(array: pa.StringArray) -> tuple[Bytes, Ints]:
    _, offsets, data = array.buffers()
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset)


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
# How JSON spells each ASCII character, padded with zeros.
_ESCAPES = np.array([_ENCODER.encode(chr(code))[1:-1] for code in range(128)], "S").view(np.uint8).reshape(128, -1)
_BACKSLASH = ord("\\")


@kernel
def _quote(data: Bytes, offsets: Ints, text: Bytes, quoted_offsets: NDArray[np.int64]) -> None:
    quoted_offsets[0] = written = 0
    for row in range(offsets.size - 1):
        text[written] = QUOTE
        written += 1
        at, end = offsets[row], offsets[row + 1]
        while at < end:
            stop = find(data, at, end, QUOTE, _BACKSLASH, SPACE)
            copy_bytes(text, written, data, at, stop - at)
            written, at = written + stop - at, stop + 1
            for i in range(_ESCAPES.shape[1] if stop < end else 0):
                text[written] = _ESCAPES[data[stop], i]
                written += text[written] != 0
        text[written] = QUOTE
        written += 1
        quoted_offsets[row + 1] = written


@kernel
def _join(data: Bytes, offsets: Ints, rows: NDArray[np.int64], joined: Bytes) -> int:
    written = 0
    for row in rows:
        start, end = offsets[row], offsets[row + 1]
        while data[end - 1] <= SPACE:
            end -= 1
        copy_bytes(joined, written, data, start, end - start)
        written += end - start + 1
        joined[written - 1] = LF
    return written
