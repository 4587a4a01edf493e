"""CSV and TSV. Cells are text unless a schema says otherwise, and a file is one piece."""

from collections.abc import Iterator
from itertools import chain, islice

import pyarrow as pa

from torch_dedup.sources.formats.base import CHUNK_BYTES, DataFile, ReadOptions, select_columns
from torch_dedup.sources.formats.csv_layout import SAMPLE_ROWS, TITLE, check_header, read_rows
from torch_dedup.sources.formats.csv_rows import NOT_UTF8, Row
from torch_dedup.sources.formats.file_chunk import FileChunk
from torch_dedup.sources.formats.lines import BadLines, Place, read_blocks, wrong_encoding

_UNNAMED = "a cell is in a column that the header does not name"
_NAME_THEM = "To read such cells, name every column with header=[names] and skip_lines=1"


def piece_sizes(file: DataFile, options: ReadOptions) -> list[int]:
    return [file.decompressed_size]  # Whether a line end is inside a cell depends on every quote before it.


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[FileChunk]:
    place = Place(file, options)
    rows = read_rows(place, read_blocks(place))
    if not (sample := list(islice(rows, SAMPLE_ROWS))):
        return
    names, skip = _column_names(place, sample), int(options.header in (None, True))
    selected = select_columns(file.path, list(filter(None, names)), options)
    bad = BadLines(place)
    for lines, cells in _runs(chain(sample[skip:], rows), names, bad):
        columns = [pa.array(cells[names.index(name) :: len(names)], pa.string()) for name in selected]
        batch = pa.record_batch(columns, names=selected)
        yield bad.counted_in(FileChunk(_typed(batch, lines, bad) if options.schema else batch, file.path, options))


def _column_names(place: Place, sample: list[Row]) -> list[str]:
    """One name a cell. A column whose name is empty is not read."""
    options, (line, first) = place.options, sample[0]
    if isinstance(options.header, tuple):
        return list(options.header)
    if isinstance(first, str):
        raise place.error(line, _explain(first, options))
    if options.header is False:
        return [f"column_{i}" for i in range(len(first))]
    names = [name.strip() for name in first]
    rows = [(number, cells) for number, cells in sample[1:] if isinstance(cells, list)]
    if options.header is None and not options.version_1:
        check_header(place, line, names, [cells for _, cells in rows])
    names[0] = names[0] or "column_0"  # pandas gives its index no name.
    # Under a title, the real header and most rows are wider than the title. Skipping them would leave nothing.
    if rows and len(list(filter(None, names))) == 1 and all(any(cells[1:]) for _, cells in rows[:3]):
        raise place.error(rows[0][0], f"the row has {len(rows[0][1])} cells, and the header one name. {TITLE}.")
    stray = [number for number, cells in rows if _has_unnamed_text(cells, names)]
    if stray and not options.columns and (stray[0] == rows[0][0] or len(stray) > len(rows) / 2):
        raise place.error(stray[0], f"{_UNNAMED}. {TITLE}. {_NAME_THEM}; to leave them out, pass columns=.")
    return names


def _has_unnamed_text(cells: list[str], names: list[str]) -> bool:
    return any(cell and not name for cell, name in zip(cells, names, strict=False))


def _explain(fault: str, options: ReadOptions) -> str:
    return wrong_encoding(options) if fault == NOT_UTF8 else fault


def _runs(rows: Iterator[Row], names: list[str], bad: BadLines) -> Iterator[tuple[list[int], list[str]]]:
    """The line numbers and the cells of about `CHUNK_BYTES` of rows at a time, each row as wide as `names`."""
    options, width = bad.place.options, len(names)
    needed = max(i for i, name in enumerate(names) if name) + 1
    watch_unnamed = not all(names) and not options.columns and not isinstance(options.header, tuple)
    lines: list[int] = []
    cells: list[str] = []
    size = 0
    for line, row in rows:
        if isinstance(row, str):
            bad.add(line, _explain(row, options))
            continue
        if len(row) != width:
            # Spreadsheets add and drop empty cells at the end, which does no harm.
            if len(row) < needed or any(row[width:]):
                found = "1 cell" if len(row) == 1 else f"{len(row)} cells"
                advice = f"Mend it, or check delimiter=, header= and quoting=. {TITLE}."
                bad.add(line, f"the row has {found}, not {needed}. {advice}")
                continue
            row = row[:width] + [""] * (width - len(row))
        if watch_unnamed and _has_unnamed_text(row, names):
            bad.place.warn(line, f"{_UNNAMED}, and is left out of the record. {_NAME_THEM}.")
        lines.append(line)
        cells += row
        if (size := size + len("".join(row)) + 4 * width) >= CHUNK_BYTES:
            yield lines, cells
            lines, cells, size = [], [], 0
    yield lines, cells


def _typed(batch: pa.RecordBatch, lines: list[int], bad: BadLines) -> pa.RecordBatch:
    try:
        return _convert(batch, bad.place.options.schema)
    except _NotOfType as error:
        # Arrow does not say which row is at fault, so halves are tried until one is left.
        if (half := len(batch) // 2) > 0:
            return pa.concat_batches([_typed(batch[:half], lines[:half], bad), _typed(batch[half:], lines[half:], bad)])
        name, wanted = error.args
    cell = batch.column(name)[0].as_py()
    bad.add(lines[0], f"{cell!r:.80} in column {name!r} is not {wanted}. Mend it, or change schema=.")
    return _convert(batch[:0], bad.place.options.schema)


class _NotOfType(Exception):
    pass


def _convert(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    import pyarrow.compute as pc

    for name, wanted in zip(schema.names, schema.types, strict=True):
        if (position := batch.schema.get_field_index(name)) < 0:
            continue
        cells = batch.column(position)
        if wanted not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            cells = pc.utf8_trim_whitespace(cells)
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        try:
            batch = batch.set_column(position, name, cells.cast(wanted))
        except pa.ArrowInvalid as error:
            raise _NotOfType(name, wanted) from error
    return batch
