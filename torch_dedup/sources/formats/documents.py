"""Documents: each file is one record, `{"text": its content, "path": its path}`."""

from collections.abc import Iterator

import pyarrow as pa

from torch_dedup.errors import SourceError
from torch_dedup.hashing import Key
from torch_dedup.sources.chunks import ArrowChunk, Chunk
from torch_dedup.sources.formats.base import DataFile, ReadOptions, apply_schema, select_columns
from torch_dedup.sources.formats.file_chunk import FileChunk
from torch_dedup.sources.formats.lines import MAX_RECORD_BYTES, BadLines, Place, read_text, wrong_encoding


def piece_sizes(file: DataFile, options: ReadOptions) -> list[int]:
    return [file.decompressed_size]


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[Chunk]:
    names = select_columns(file.path, ["text", "path"], options)
    bad, content = BadLines(Place(file, options)), bytearray()
    for data in read_text(file, options):
        content += data
        if len(content) > MAX_RECORD_BYTES:
            raise SourceError(f"{file.path} is over 1 GiB long, too long for one record. Check format=, or split it.")
    try:
        # A name that is not UTF-8 has no other spelling in Arrow.
        rows = [{"text": content.decode("utf-8-sig"), "path": file.path.encode(errors="backslashreplace").decode()}]
    except UnicodeDecodeError as error:
        bad.add(content.count(b"\n", 0, error.start), wrong_encoding(options))
        rows = []
    batch = pa.RecordBatch.from_pylist(rows, pa.schema(dict.fromkeys(names, pa.string())))
    yield bad.counted_in(_DocumentChunk(apply_schema(file.path, batch, options.schema), file.path, options))


class _DocumentChunk(FileChunk):
    def keyed(self, key: Key) -> Chunk:
        """No two files have the same path, so with it no two documents would be equal."""
        return ArrowChunk(self.batch.select(["text"])) if key is None and self.batch.num_columns > 1 else self
