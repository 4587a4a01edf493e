"""CSV and TSV. Cells are text unless a schema says otherwise, and a file is one piece."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from torch_dedup.sources.chunks import as_indices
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
    dialect = _dialect(delimiter or _find_delimiter(place, first), options)
    names: list[str] = []
    for rows, offset in _parse_blocks(place, chain([first], blocks), dialect):
        skip = 0
        if not names:
            names, skip = _column_names(rows, options), int(options.header is True)
            named = [name for name in names if name]
            if not named or (skip and len(named) * 2 < len(names)):
                raise place.error(offset, f"most of the header's cells are empty. {_TITLE}.")
            selected = select_columns(file.path, named, options)
        columns = _split_columns(place, rows, offset, names, skip)
        typed = [
            _convert(place, name, columns[name], offset + rows.starts[skip:].astype(np.int64))
            for name in selected
        ]
        yield FileChunk(pa.record_batch(typed, names=selected), file.path)


def _dialect(delimiter: str, options: ReadOptions) -> Dialect:
    # Many TSV files are written with no quoting at all.
    return Dialect(delimiter, options.quoting is not False, options.quoting is None and delimiter == "\t")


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
    """One name a cell. Those of the empty cells that end a header are empty."""
    if not isinstance(options.header, bool):
        return list(options.header)
    names = [name.strip() if options.header else "" for name in rows.cells[: rows.widths[0]].to_pylist()]
    last = max((i for i, name in enumerate(names) if name), default=-1) if options.header else len(names)
    return [name or (f"column_{i}" if i < last else "") for i, name in enumerate(names)]


def _split_columns(place: Place, rows: Rows, offset: int, names: list[str], skip: int) -> dict[str, pa.Array]:
    widths = rows.widths.astype(np.int64)
    first_cells = np.cumsum(widths) - widths
    needed = len(names) - names.count("")
    if (widths != needed).any():
        # Spreadsheets end rows with empty cells, which do no harm.
        ends = np.frombuffer(rows.cells.buffers()[1], np.int32)
        surplus = ends[first_cells + widths] > ends[first_cells + np.minimum(widths, needed)]
        if (wrong := np.flatnonzero((widths < needed) | surplus)).size:
            row = wrong[0]
            raise place.error(
                offset + int(rows.starts[row]),
                f"expected {needed} cells and found {widths[row]}. Mend the row, or check delimiter=, header= "
                f"and quoting=. {_TITLE}.",
            )
    wanted = set(place.options.columns or names)
    cells = first_cells[skip:]
    return {
        name: rows.cells.take(as_indices(cells + i))
        for i, name in enumerate(names[:needed])
        if name in wanted
    }


def _convert(place: Place, name: str, cells: pa.Array, offsets: np.ndarray) -> pa.Array:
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
                problem = (
                    f"{cell.as_py()!r:.80} in column {name!r} is not {wanted}. Mend it, or change schema=."
                )
                raise place.error(offset, problem) from error
        raise
