"""CSV and TSV. Cells are text unless a schema says otherwise, and a file is one piece."""

import re
from collections.abc import Iterator
from functools import reduce
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.arrays import int64_array
from torch_dedup.sources.formats import csv_scan
from torch_dedup.sources.formats.base import DataFile, FileChunk, ReadOptions, select_columns
from torch_dedup.sources.formats.csv_scan import Dialect, Rows, parse
from torch_dedup.sources.formats.lines import MAX_RECORD_BYTES, Block, Place, read_blocks

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100
_SEPARATOR_LINE = re.compile(rb'"?sep=([ -~\t])"?[\r\n]', re.IGNORECASE)  # Excel's.
_PLAIN_QUOTES = "If quotes are plain text in this file, pass quoting=False"
_TITLE = "If the file starts with a title, pass skip_lines="
_FAULTS = {
    csv_scan.OPEN_QUOTE: f"a quote opens a cell and never closes. {_PLAIN_QUOTES}.",
    csv_scan.STRAY_QUOTE: f"text follows the quote that closes a cell. {_PLAIN_QUOTES}.",
    csv_scan.SWALLOWED_ROWS: (
        f"a quoted cell spans what looks like several rows. {_PLAIN_QUOTES}; if it is one cell, quoting=True."
    ),
}


def count_pieces(file: DataFile, options: ReadOptions) -> int:
    return 1  # Whether a line end is inside a cell depends on every quote before it.


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[FileChunk]:
    place, blocks = Place(file, options), read_blocks(file, options)
    if (first := next(blocks, None)) is None:
        return
    delimiter = options.delimiter
    if stated := _SEPARATOR_LINE.match(first.data[:10].tobytes()):
        delimiter = delimiter or stated[1].decode()
        first = Block(first.data[stated.end() :], first.offset + stated.end())
    dialect = _find_dialect(place, first, delimiter or _find_delimiter(place, first))
    names: list[str] = []
    for rows, offset in _parse_blocks(place, chain([first], blocks), dialect):
        skip = 0
        if not names:
            names, skip = _column_names(rows, options), int(options.header is True)
            selected = select_columns(file.path, list(filter(None, names)), options)
        columns = _split_columns(place, rows, offset, names, skip)
        typed = [
            _convert(place, name, columns[name], offset + rows.starts[skip:].astype(np.int64)) for name in selected
        ]
        yield FileChunk(pa.record_batch(typed, names=selected), file.path)


def _find_dialect(place: Place, block: Block, delimiter: str) -> Dialect:
    options = place.options
    dialect = Dialect(delimiter, options.quoting is not False)
    header = parse(block.data, dialect, limit=1).cells.to_pylist()[1:] if options.header is True else []
    return dialect._replace(
        wary=options.quoting is None and delimiter == "\t",  # Many TSV files have no quoting at all.
        padded=bool(header) and all(name.startswith(" ") for name in header),
    )


def _find_delimiter(place: Place, block: Block) -> str:
    """The delimiter that cuts the first row into several cells, and the next rows into as many."""
    usual = "\t" if place.file.format == "tsv" else ","
    widths = {}
    for delimiter in _DELIMITERS:
        dialect = Dialect(delimiter, place.options.quoting is not False)
        rows = parse(block.data, dialect, limit=_SAMPLE_ROWS)
        if not rows.widths.size:
            continue
        widths[delimiter] = rows.widths.tolist() + [0] * (rows.fault == csv_scan.STRAY_QUOTE)
    present = [delimiter for delimiter, counts in widths.items() if counts[0] > 1]
    steady = [delimiter for delimiter in present if len(set(widths[delimiter])) == 1]
    if usual == "\t" and usual in present:
        return usual
    if len(steady) > 1:
        choices = " or ".join(map(repr, steady))
        raise place.error(block.offset, f"the cells could be separated by {choices}. Pass delimiter=.")
    if present:
        return max(steady or present, key=lambda delimiter: widths[delimiter][0])
    for delimiter, counts in widths.items():
        tail = counts[len(counts) // 2 :]
        if delimiter != usual and len(counts) > 2 and len(set(tail)) == 1 and tail[0] > 1:
            raise place.error(
                block.offset,
                f"this row has one cell, but later rows look like {tail[0]} with {delimiter!r} between them. "
                f"{_TITLE}; if it has one column, delimiter={usual!r}.",
            )
    return usual


def _parse_blocks(place: Place, blocks: Iterator[Block], dialect: Dialect) -> Iterator[tuple[Rows, int]]:
    width = 0
    for data, offset in blocks:
        while True:
            if not width and (head := parse(data, dialect._replace(wary=False), limit=1)).widths.size:
                width = int(head.widths[0])
            rows = parse(data, dialect, width=width)
            if rows.widths.size:
                yield rows, offset
            if not rows.fault:
                break
            held = [data[rows.end :]]
            offset += rows.end
            if rows.fault == csv_scan.OPEN_QUOTE and held[0].size < MAX_RECORD_BYTES // 2:
                # The cell goes on in the next block. Doubling keeps the work on a long one linear.
                for block in blocks:
                    held.append(block.data)
                    if sum(map(len, held)) >= 2 * held[0].size:
                        break
            if len(held) == 1:
                raise place.error(offset, _FAULTS[rows.fault])
            data = np.concatenate(held)


def _column_names(rows: Rows, options: ReadOptions) -> list[str]:
    """One name a cell. A column whose name is empty must be empty too."""
    if options.header is False:
        return [f"column_{i}" for i in range(rows.widths[0])]
    if options.header is not True:
        return list(options.header)
    names = [name.strip() for name in rows.cells[: rows.widths[0]].to_pylist()]
    return [names[0] or "column_0", *names[1:]]  # pandas gives its index no name.


def _split_columns(place: Place, rows: Rows, offset: int, names: list[str], skip: int) -> dict[str, pa.Array]:
    widths = rows.widths[skip:].astype(np.int64)
    first_cells = np.cumsum(rows.widths)[skip:] - widths
    needed = max(i for i, name in enumerate(names) if name) + 1
    ends = np.frombuffer(rows.cells.buffers()[1], np.int32)

    def holds_text(start: int, stop: int | NDArray[np.int64]) -> NDArray[np.bool_]:
        first, last = (first_cells + np.minimum(widths, cell) for cell in (start, stop))
        return np.asarray(ends[last] > ends[first])

    # Spreadsheets add empty cells and columns, which do no harm.
    ragged = (widths < needed) | holds_text(len(names), widths)
    wrong = reduce(np.logical_or, (holds_text(i, i + 1) for i, name in enumerate(names) if not name), ragged)
    for row in np.flatnonzero(wrong)[:1]:
        problem = (
            "a cell is in a column that the header does not name. If a title is above the header, pass skip_lines=."
        )
        if ragged[row]:
            problem = (
                f"the row has {widths[row]} cells, not {needed}. Mend it, or check delimiter=, header= and "
                f"quoting=. {_TITLE}."
            ).replace("has 1 cells", "has 1 cell")
        raise place.error(offset + int(rows.starts[skip + row]), problem)
    wanted = set(place.options.columns or filter(None, names))
    return {name: rows.cells.take(int64_array(first_cells + i)) for i, name in enumerate(names) if name in wanted}


def _convert(place: Place, name: str, cells: pa.Array, offsets: NDArray[np.int64]) -> pa.Array:
    schema = place.options.schema
    if schema is None or name not in schema.names:
        return cells
    import pyarrow.compute as pc

    wanted = schema.field(name).type
    if wanted not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    try:
        return cells.cast(wanted)
    except pa.ArrowException as error:
        for offset, cell in zip(offsets.tolist(), cells, strict=True):
            try:
                cell.cast(wanted)
            except pa.ArrowException:
                problem = f"{cell.as_py()!r:.80} in column {name!r} is not {wanted}. Mend it, or change schema=."
                raise place.error(offset, problem) from error
        raise
