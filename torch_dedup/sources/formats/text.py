"""Plain text: each line, even an empty one, is a record `{"text": line}`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.kernels import kernel
from torch_dedup.sources.formats.base import DataFile, FileChunk, ReadOptions, apply_schema, select_columns
from torch_dedup.sources.formats.lines import count_pieces, read_blocks, strings
from torch_dedup.sources.formats.search import CR, LF, Bytes, copy_bytes, find

__all__ = ["count_pieces", "read"]


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[FileChunk]:
    select_columns(file.path, ["text"], options)
    for data, _ in read_blocks(file, options, piece, count_pieces(file, options)):
        text, offsets = np.empty(data.size, np.uint8), np.empty(data.size + 1, np.int32)
        count = _split(data, text, offsets)
        batch = pa.record_batch([strings(text, offsets[: count + 1].copy())], names=["text"])
        yield FileChunk(apply_schema(file.path, batch, options.schema), file.path)


@kernel
def _split(data: Bytes, text: Bytes, offsets: NDArray[np.int32]) -> int:
    offsets[0] = position = written = count = 0
    while position < data.size:
        end = find(data, position, data.size, LF, CR, 0)
        copy_bytes(text, written, data, position, end - position)
        written += end - position
        count += 1
        offsets[count] = written
        position = end + 2 if end + 1 < data.size and data[end] == CR and data[end + 1] == LF else end + 1
    return count
