"""Text files as blocks of whole lines in UTF-8, and what becomes of the lines that are bad."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from torch_dedup.errors import SourceError
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.formats.base import CHUNK_BYTES, PIECE_BYTES, DataFile, ReadOptions, open_bytes

C = TypeVar("C", bound=Chunk)

MAX_RECORD_BYTES = 1 << 30
_MOST_BYTES_FOR_A_WARNING = 256 << 20
_LINE_END = re.compile(rb"\r\n|\n|\r|\Z")

# A byte that the encoding lacks becomes invalid UTF-8, so that one check finds it and its line.
codecs.register_error("torch_dedup.mark", lambda error: ("\udcff", error.end))


class Place(NamedTuple):
    """Where a piece starts. Lines are counted from there, so that only errors pay for counting those before."""

    file: DataFile
    options: ReadOptions
    start: int = 0

    def name(self, line: int) -> str:
        if self.start:
            line += sum(map(_count_lines, _whole_lines(self.file, self.options, 0, self.start)))
        return f"{self.file.path}, line {line + 1}"

    def error(self, line: int, problem: str) -> SourceError:
        return SourceError(f"{self.name(line)}: {problem}")

    def warn(self, line: int, problem: str) -> None:
        if self.options.may_warn((self.file.path, self.start, line)):
            far = self.start > _MOST_BYTES_FOR_A_WARNING
            name = f"{self.file.path}, line {line + 1} from byte {self.start} on" if far else self.name(line)
            self.options.warn(f"{name}: {problem}")


class BadLines:
    """Raises at the first bad line, or with `on_bad_lines="skip"` reports and counts them."""

    def __init__(self, place: Place) -> None:
        self.place, self._count = place, 0

    def add(self, line: int, problem: str) -> None:
        if not self.place.options.skip_bad_lines:
            raise self.place.error(line, f"{problem} To leave such lines out, pass on_bad_lines='skip' to FileSource.")
        self.place.warn(line, f"skipped, since {problem}")
        self._count += 1

    def counted_in(self, chunk: C) -> C:
        """The chunk, with the number of lines that were skipped since the last one."""
        chunk.bad_lines, self._count = self._count, 0
        return chunk


class Block(NamedTuple):
    data: bytes
    line: int  # The number of its first line in the piece, from 0.


def piece_sizes(file: DataFile, options: ReadOptions) -> list[int]:
    """Large files are cut by bytes, where a line can be found without reading what is before it."""
    whole = file.compression or options.encoding != "utf-8" or options.skip_lines
    count = 1 if whole else max(1, round(file.size / PIECE_BYTES))
    return [file.decompressed_size // count] * count


def read_piece(file: DataFile, piece: int, options: ReadOptions) -> tuple[Place, Iterator[Block]]:
    """The lines that start in this piece. A line ends with LF, CRLF or CR, keeps its end, and may be invalid UTF-8."""
    pieces = len(piece_sizes(file, options))
    start, stop = file.size * piece // pieces, file.size * (piece + 1) // pieces
    place = Place(file, options, start)
    return place, read_blocks(place, stop if piece + 1 < pieces else None)


def read_blocks(place: Place, stop: int | None = None) -> Iterator[Block]:
    line, skip = 0, place.options.skip_lines
    for data in _whole_lines(place.file, place.options, place.start, stop):
        if not line and not place.start:
            data = _check_start(place, data)
        if line < skip:
            lines = split_lines(data)
            data, line = b"".join(lines[skip - line :]), min(skip, line + len(lines))
        if data:
            yield Block(data, line)
            line += _count_lines(data)


def read_text(file: DataFile, options: ReadOptions, start: int = 0) -> Iterator[bytes]:
    """The file in UTF-8, cut anywhere."""
    with open_bytes(file, options) as raw:
        if start:
            raw.seek(start)
        reads = iter(lambda: raw.read(CHUNK_BYTES), b"")
        if options.encoding == "utf-8":
            yield from reads
        else:
            try:
                for text in codecs.iterdecode(reads, options.encoding, "torch_dedup.mark"):
                    yield text.encode(errors="surrogatepass")
            except UnicodeError as error:  # UTF-16 and UTF-32 insist on a byte order mark.
                raise SourceError(f"{file.path} is not {options.encoding} text ({error}). Change encoding=.") from error


def split_lines(data: bytes) -> list[bytes]:
    """Each with its end. `readlines` is the faster, but knows only LF."""
    return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def wrong_encoding(options: ReadOptions) -> str:
    return (
        f"this is not {options.encoding} text. Pass encoding=, such as 'cp1252' or 'utf-16' for a file from Windows; "
        "a compressed file's name must end in .gz, .zst or the like."
    )


def _check_start(place: Place, data: bytes) -> bytes:
    """Drops the byte order mark. UTF-16 has no good line, so it is refused even where bad ones are skipped."""
    # ASCII in UTF-16 is valid UTF-8, with a zero after or before each letter.
    zeros = len(data) >= 4 and any(data[i] and not any(data[1 - i : 64 : 2]) for i in (0, 1))
    if zeros or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise place.error(0, wrong_encoding(place.options))
    return data.removeprefix(codecs.BOM_UTF8)


def _count_lines(data: bytes) -> int:
    count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # Ten times as fast as `bytes.count`.
    return count + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else count


def _whole_lines(file: DataFile, options: ReadOptions, start: int, stop: int | None) -> Iterator[bytes]:
    """The lines that start from `start` on and before `stop`, about `CHUNK_BYTES` at a time."""
    offset = max(0, start - 1)  # The byte before tells whether a line starts at `start`.
    held = [b""]
    for data, following in pairwise(chain(read_text(file, options, offset), [b""])):
        # A CR at the very end may be half of a CRLF.
        end = (data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1) if following else len(data)
        if end or held[-1].endswith(b"\r"):
            block, held = b"".join([*held, memoryview(data)[:end]]), []
            first = _line_end(block, 0) if offset < start else 0
            yield block[first : None if stop is None else _line_end(block, stop - 1 - offset)]
            offset += len(block)
        held.append(data[end:])
        unfinished = sum(map(len, held))
        if stop is not None and (offset >= stop or (offset < start and offset + unfinished > stop)):
            return
        if unfinished > MAX_RECORD_BYTES:
            raise SourceError(f"{file.path} has a line of over 1 GiB, at byte {offset}. Check format=, or split it.")


def _line_end(data: bytes, position: int) -> int:
    found = _LINE_END.search(data, position)
    assert found is not None
    return found.end()
