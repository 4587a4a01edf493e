"""Rows as lines of JSON."""

import json
from datetime import date, time
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import SourceError
from torch_dedup.kernels import kernel
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.formats.json_scan import Ints, line_offsets
from torch_dedup.sources.formats.jsonl import JsonChunk
from torch_dedup.sources.formats.search import LF, SPACE, Bytes, copy_bytes


class JsonLines(NamedTuple):
    data: Bytes
    offsets: Ints

    @classmethod
    def of(cls, chunk: Chunk) -> "JsonLines":
        if isinstance(chunk, JsonChunk) and not chunk.projection:
            return cls(*chunk.text())
        text = "\n".join(map(_ENCODER.encode, chunk.records()))
        # Half a surrogate pair has no UTF-8, and this spells it as JSON does.
        data = np.frombuffer(text.encode(errors="backslashreplace"), np.uint8)
        return cls(data, line_offsets(data))

    def join(self, rows: NDArray[np.int64]) -> Bytes:
        """These lines, each ending in one LF."""
        joined = np.empty(self.data.size + 1, np.uint8)
        return joined[: _join(self.data, self.offsets, rows, joined)]


def _as_text(value: object) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    raise SourceError(
        f"JSON cannot hold {type(value).__name__} values. Copy to a .parquet file, or leave their column out "
        "with columns=."
    )


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_text)


@kernel(_nrt=False)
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
