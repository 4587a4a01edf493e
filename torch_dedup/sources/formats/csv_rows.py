"""Lines of CSV as rows of cells.

The `csv` module parses them. Arrow's parser is faster, but it lets a stray quote swallow rows, drops the quotes of
`"Stop," she said` without a word, and cannot keep a row that lacks only trailing empty cells.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from typing import Any, NamedTuple

from torch_dedup.sources.formats.lines import MAX_RECORD_BYTES, Block, is_utf8, split_lines

_PLAIN_QUOTES = "If quotes are plain text in this file, pass quoting=False"
OPEN_QUOTE = f"a quote opens a cell and never closes. {_PLAIN_QUOTES}."
STRAY_QUOTE = f"text follows the quote that closes a cell. {_PLAIN_QUOTES}."
SWALLOWED_ROWS = f"a quoted cell spans what looks like several rows. {_PLAIN_QUOTES}; if it is one cell, quoting=True."
NOT_UTF8 = "not UTF-8"

_BLANKS = "".join(map(chr, range(ord(" ") + 1)))
_UNDECODED = re.compile("[\udc80-\udcff]")
_KEPT_SPACE = "\ud800"  # No text holds this.

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES // 2))  # The module has no limit for each reader.

# A row's first line, from 0, and its cells; or in their place, what is wrong with it.
Row = tuple[int, list[str] | str]


class Dialect(NamedTuple):
    delimiter: str
    quoting: bool
    padded: bool = False  # Whether a space follows each delimiter.
    row_delimiters: int | None = None  # A quoted cell of several lines that holds this many has swallowed rows.


def parse(blocks: Iterable[Block], dialect: Dialect) -> Iterator[Row]:
    """The rows that hold more than delimiters and blanks. After a fault it goes on at the next line."""
    if (first := next(blocks := iter(blocks), None)) is None:
        return
    damaged = False

    def decode(block: Block) -> list[str]:
        nonlocal damaged
        lines = split_lines(block.data)
        if is_utf8(block.data):
            return list(map(bytes.decode, lines))
        damaged = True
        return [line.decode(errors="surrogateescape") for line in lines]

    number, blanks = first.line, _BLANKS + dialect.delimiter
    lines: Iterator[str] = chain.from_iterable(map(decode, chain([first], blocks)))
    while True:
        ahead, lines = tee(lines)  # `lines` stays one row behind the reader.
        reader, start, fault = _reader(ahead, dialect), number, None
        try:
            for cells in reader:
                line, count = next(lines), start + reader.line_num - number
                if count > 1:
                    if _swallows_rows(cells, dialect):
                        fault = SWALLOWED_ROWS
                        break
                    line += "".join(islice(lines, count - 1))
                if damaged and _UNDECODED.search(line):
                    yield number, NOT_UTF8
                elif line.lstrip(blanks):
                    yield number, [cell.replace(_KEPT_SPACE, " ") for cell in cells] if dialect.padded else cells
                number += count
        except csv.Error as error:
            fault = STRAY_QUOTE if "expected after" in str(error) else OPEN_QUOTE
            next(lines)
        if fault is None:
            return
        yield number, fault
        number += 1


def _reader(lines: Iterator[str], dialect: Dialect) -> Any:
    if dialect.padded:
        # Only one space is padding, and `skipinitialspace` would take all that start a cell.
        further_space = re.compile(f"(^|(?<={re.escape(dialect.delimiter)} )) ")
        lines = (further_space.sub(_KEPT_SPACE, line) for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoting else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=dialect.padded, strict=True)


def _swallows_rows(cells: list[str], dialect: Dialect) -> bool:
    if dialect.row_delimiters is None:
        return False
    return any(
        ("\n" in cell or "\r" in cell) and cell.count(dialect.delimiter) >= dialect.row_delimiters for cell in cells
    )
