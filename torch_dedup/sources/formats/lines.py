"""Text files as blocks of whole lines in valid UTF-8, for the formats that are made of lines."""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.errors import SourceError
from torch_dedup.sources.formats.base import CHUNK_BYTES, PIECE_BYTES, DataFile, ReadOptions, open_bytes
from torch_dedup.sources.formats.search import Bytes

MAX_RECORD_BYTES = 1 << 30
_LOOK_BYTES = 1 << 14

# A byte that the encoding lacks becomes invalid UTF-8, so that one check finds it and its line.
codecs.register_error("torch_dedup.mark", lambda error: ("\udcff", error.end))


class Block(NamedTuple):
    data: Bytes
    offset: int  # In the file's text, once decompressed and in UTF-8.


class Place(NamedTuple):
    """Names the line at an offset. That reads the file again, so that only errors pay for counting."""

    file: DataFile
    options: ReadOptions

    def error(self, offset: int, problem: str) -> SourceError:
        line, previous = 1, b""
        for data in _read_text(self.file, self.options):
            data = data[:offset]
            line += data.count(b"\n") + data.count(b"\r") - (previous + data).count(b"\r\n")
            previous = data[-1:]
            if not (offset := offset - len(data)):
                break
        return SourceError(f"{self.file.path}, line {line}: {problem}")


def count_pieces(file: DataFile, options: ReadOptions) -> int:
    """Large files are cut by bytes, where a line can be found without reading what is before it."""
    if file.compression or options.encoding != "utf-8" or options.skip_lines:
        return 1
    return max(1, round(file.size / PIECE_BYTES))


def read_blocks(file: DataFile, options: ReadOptions, piece: int = 0, pieces: int = 1) -> Iterator[Block]:
    """The lines that start in this piece. A line ends with LF, CRLF or CR, and keeps its end."""
    place, skip = Place(file, options), options.skip_lines
    seekable = not file.compression and options.encoding == "utf-8" and file.size
    for data, offset in _cut_file(place, piece, pieces) if seekable else _cut_stream(place):
        start = len(codecs.BOM_UTF8) if not offset and bytes(data[:3]) == codecs.BOM_UTF8 else 0
        if skip:
            skipped = bytes(data[start:]).splitlines(keepends=True)[:skip]
            skip, start = skip - len(skipped), start + sum(map(len, skipped))
        block = Block(np.frombuffer(data, np.uint8)[start:], offset + start)
        _check_encoding(place, block)
        if block.data.size:
            yield block


def strings(data: Bytes, offsets: NDArray[np.int32]) -> pa.StringArray:
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _check_encoding(place: Place, block: Block) -> None:
    data = block.data
    try:
        if data.size and data.max() > 127:
            strings(data, np.array([0, data.size], np.int32)).validate(full=True)
        # ASCII in UTF-16 is valid UTF-8, with a zero after or before each letter.
        if block.offset or data.size < 4 or not any(data[i] and not data[1 - i : 64 : 2].any() for i in (0, 1)):
            return
        position = 0
    except pa.ArrowInvalid:
        try:
            position = len(data.tobytes().decode().encode())
        except UnicodeDecodeError as error:
            position = error.start
    raise place.error(
        block.offset + position,
        f"this is not {place.options.encoding} text. Pass encoding=, such as 'cp1252' or 'utf-16' for a file "
        "from Windows; a compressed file's name must end in .gz or .zst.",
    )


def _too_long(place: Place, offset: int) -> SourceError:
    return place.error(offset, "the line is over 1 GiB long. Check format=, or split it.")


def _cut_file(place: Place, piece: int, pieces: int) -> Iterator[tuple[pa.Buffer, int]]:
    size = place.file.size
    with open_bytes(place.file, place.options) as raw:

        def read(start: int, count: int) -> pa.Buffer:
            raw.seek(start)
            data = raw.read_buffer(count)  # Arrow's allocator reuses its pages; Python's would fault in new ones.
            if len(data) < min(count, size - start):
                raise SourceError(f"{place.file.path} shrank while it was read. Start again.")
            return data

        def next_line(position: int, limit: int) -> int:
            """The first line start from `position` on, or something past `limit` if none is before it."""
            for start in range(position - 1, limit, _LOOK_BYTES):
                window = read(start, _LOOK_BYTES + 1).to_pybytes()
                ends = [end for mark in (b"\n", b"\r") if (end := window.find(mark, 0, _LOOK_BYTES)) >= 0]
                if ends:
                    return min(size, start + min(ends) + 1 + window.startswith(b"\r\n", min(ends)))
                if start - position > MAX_RECORD_BYTES:
                    raise _too_long(place, position)
            return size

        stop = size * (piece + 1) // pieces
        start = next_line(size * piece // pieces, stop) if piece else 0
        while start < stop:
            end = next_line(stop if stop - start < CHUNK_BYTES * 3 // 2 else start + CHUNK_BYTES, size)
            yield read(start, end - start), start
            start = end


def _cut_stream(place: Place) -> Iterator[tuple[bytes, int]]:
    held: list[bytes] = []
    offset = 0
    for data in _read_text(place.file, place.options):
        # A CR at the very end may be half of a CRLF.
        if end := data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1:
            block = b"".join([*held, memoryview(data)[:end]])
            yield block, offset
            offset += len(block)
            held.clear()
        held.append(data[end:])
        if sum(map(len, held)) > MAX_RECORD_BYTES:
            raise _too_long(place, offset)
    yield b"".join(held), offset


def _read_text(file: DataFile, options: ReadOptions) -> Iterator[bytes]:
    with open_bytes(file, options) as raw:
        reads = iter(lambda: raw.read(CHUNK_BYTES), b"")
        if options.encoding == "utf-8":
            yield from reads
        else:
            try:
                for text in codecs.iterdecode(reads, options.encoding, "torch_dedup.mark"):
                    yield text.encode(errors="surrogatepass")
            except UnicodeError as error:  # UTF-16 and UTF-32 insist on a byte order mark.
                raise SourceError(f"{file.path} is not {options.encoding} text ({error}). Change encoding=.") from error
