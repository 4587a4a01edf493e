"""Plain text: each line, even an empty one, is a record `{"text": line}`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from torch_dedup.sources.formats.base import DataFile, ReadOptions, apply_schema, select_columns
from torch_dedup.sources.formats.file_chunk import FileChunk
from torch_dedup.sources.formats.lines import BadLines, is_utf8, piece_sizes, read_piece, wrong_encoding

__all__ = ["piece_sizes", "read"]


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[FileChunk]:
    select_columns(file.path, ["text"], options)
    place, blocks = read_piece(file, piece, options)
    bad = BadLines(place)
    for data, first in blocks:
        lines = data.splitlines()
        if not is_utf8(data):
            for number, line in enumerate(lines, first):
                if not is_utf8(line):
                    bad.add(number, wrong_encoding(options))
            lines = list(filter(is_utf8, lines))
        batch = apply_schema(file.path, pa.record_batch([_strings(lines)], names=["text"]), options.schema)
        yield bad.counted_in(FileChunk(batch, file.path, options))


def _strings(lines: list[bytes]) -> pa.StringArray:
    """`pa.array(lines)`, but that imports pandas wherever it is installed."""
    offsets = np.zeros(len(lines) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, lines), np.int32, len(lines)), out=offsets[1:])
    return pa.Array.from_buffers(pa.string(), len(lines), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(lines))])
