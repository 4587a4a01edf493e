"""A strict CSV parser. Arrow's lets a stray quote swallow rows, and cannot name the line of a fault."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.kernels import kernel
from torch_dedup.sources.formats.lines import strings
from torch_dedup.sources.formats.search import CR, LF, QUOTE, SPACE, Bytes, copy_bytes, find

NO_FAULT, OPEN_QUOTE, STRAY_QUOTE, SWALLOWED_ROWS = range(4)


class Dialect(NamedTuple):
    delimiter: str
    quoting: bool
    wary: bool = False  # Whether to refuse a quoted cell that looks like several rows.
    padded: bool = False  # Whether a space follows each delimiter.


class Rows(NamedTuple):
    cells: pa.StringArray
    widths: NDArray[np.int32]  # The number of cells in each row.
    starts: NDArray[np.int32]  # Where each row starts in the text.
    end: int  # Where parsing stopped: at the start of the row with the fault, if there is one.
    fault: int


def parse(data: Bytes, dialect: Dialect, *, width: int = 0, limit: int | None = None) -> Rows:
    """Up to `limit` rows, without those that hold nothing but delimiters and blanks."""
    limit = data.size if limit is None else limit
    text, offsets = np.empty(data.size, np.uint8), np.empty(data.size + 2, np.int32)
    widths, starts = np.empty((2, min(limit, data.size)), np.int32)
    suspect = max(width - 1, 0) if dialect.wary else data.size
    quote = QUOTE if dialect.quoting else -1
    rows, cells, end, fault = _parse(
        data, ord(dialect.delimiter), quote, suspect, dialect.padded, text, offsets, widths, starts
    )
    return Rows(strings(text, offsets[: cells + 1]), widths[:rows], starts[:rows], end, fault)


@kernel
def _parse(
    data: Bytes,
    delimiter: int,
    quote: int,
    suspect: int,
    padded: bool,
    text: Bytes,
    offsets: NDArray[np.int32],
    widths: NDArray[np.int32],
    starts: NDArray[np.int32],
) -> tuple[int, int, int, int]:
    """`suspect` is the number of delimiters from which a quoted cell of several lines is a fault."""
    size = data.size
    offsets[0] = position = written = rows = cells = 0
    while position < size and rows < widths.size:
        row_start, first_cell, blank = position, cells, True
        while True:
            if position < size and data[position] == quote:
                blank, delimiters, breaks = False, 0, 0
                position += 1
                while True:
                    end = find(data, position, size, QUOTE, delimiter, CR + 1)
                    if end == size:
                        return rows, first_cell, row_start, OPEN_QUOTE
                    copy_bytes(text, written, data, position, end + 1 - position)
                    written += end + 1 - position
                    position = end + 1
                    if data[end] != QUOTE:
                        delimiters += data[end] == delimiter
                        breaks += data[end] == LF or data[end] == CR
                    elif position < size and data[position] == QUOTE:
                        position += 1
                    else:
                        written -= 1
                        break
                if position < size and data[position] != delimiter and data[position] not in (LF, CR):
                    return rows, first_cell, row_start, STRAY_QUOTE
                if breaks and delimiters >= suspect:
                    return rows, first_cell, row_start, SWALLOWED_ROWS
            else:
                end = find(data, position, size, delimiter, delimiter, CR + 1)
                while end < size and data[end] != delimiter and data[end] not in (LF, CR):
                    end = find(data, end + 1, size, delimiter, delimiter, CR + 1)
                copy_bytes(text, written, data, position, end - position)
                written += end - position
                while blank and position < end:
                    blank = data[position] <= SPACE
                    position += 1
                position = end
            cells += 1
            offsets[cells] = written
            position += 1
            if position > size or data[position - 1] != delimiter:
                break
            position += padded and position < size and data[position] == SPACE
        if blank:
            cells, written = first_cell, offsets[first_cell]
        else:
            widths[rows], starts[rows] = cells - first_cell, row_start
            rows += 1
    return rows, cells, min(position, size), NO_FAULT
