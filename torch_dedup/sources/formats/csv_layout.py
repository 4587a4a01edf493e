"""What the first rows of a CSV or TSV file say about its delimiter, its quotes and its header."""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise

from torch_dedup.sources.formats.csv_rows import NOT_UTF8, OPEN_QUOTE, STRAY_QUOTE, Dialect, Row, parse
from torch_dedup.sources.formats.lines import Block, Place

TITLE = "If the file starts with a title, pass skip_lines="
SAMPLE_ROWS = 100
_DELIMITERS = ",;\t|"
_BLOCKS_TO_JUDGE_QUOTES = 8
_SEPARATOR_LINE = re.compile(rb'"?sep=([ -~\t])"?(\r\n|\r|\n)', re.IGNORECASE)  # Excel's.
_QUOTED_CELL = re.compile(rb'"[^"]*(""[^"]*)*"')
_NUMBER_OR_DATE = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?|\d{1,4}([-/.])\d\d?\4\d{1,4}([ T]\d.*)?", re.I)


def read_rows(place: Place, blocks: Iterator[Block]) -> Iterator[Row]:
    if (first := next(blocks, None)) is None:
        return iter(())
    options = place.options
    delimiter = options.delimiter
    if stated := _SEPARATOR_LINE.match(first.data):
        delimiter = delimiter or stated[1].decode()
        first = Block(first.data[stated.end() :], first.line + 1)
    dialect = Dialect(delimiter or _find_delimiter(place, first), options.quoting is not False)
    if options.header in (None, True) and len(top := _first_row(first, dialect)) > 1:
        dialect = dialect._replace(padded=all(name.startswith(" ") for name in top[1:]))
    if options.quoting is None and dialect.delimiter == "\t":
        return _read_tsv(chain([first], blocks), dialect)
    return parse(chain([first], blocks), dialect)


def _first_row(block: Block, dialect: Dialect) -> list[str]:
    """Empty if there is none, or it has a fault."""
    _, cells = next(parse([block], dialect), (0, ""))
    return cells if isinstance(cells, list) else []


def _find_delimiter(place: Place, block: Block) -> str:
    """The delimiter that cuts the first row into several cells, and the next rows into as many."""
    usual = "\t" if place.file.format == "tsv" else ","
    widths = {delimiter: _widths(place, block, delimiter) for delimiter in _DELIMITERS}
    present = [delimiter for delimiter, counts in widths.items() if counts and counts[0] > 1]
    steady = [delimiter for delimiter in present if len(set(widths[delimiter])) == 1]
    if usual == "\t" and (usual in present or not widths[usual]):
        return usual
    if len(steady) > 1:
        choices = " or ".join(map(repr, steady))
        raise place.error(block.line, f"the cells could be separated by {choices}. Pass delimiter=.")
    if present:
        return max(steady or present, key=lambda delimiter: widths[delimiter][0])
    for delimiter, counts in widths.items():
        tail = counts[len(counts) // 2 :]
        if delimiter != usual and len(counts) > 2 and len(set(tail)) == 1 and tail[0] > 1:
            raise place.error(
                block.line,
                f"this row has one cell, but later rows look like {tail[0]} with {delimiter!r} between them. "
                f"{TITLE}; if it has one column, delimiter={usual!r}.",
            )
    return usual


def _widths(place: Place, block: Block, delimiter: str) -> list[int]:
    """The number of cells in each of the first rows. A stray quote counts as a last row without any."""
    widths: list[int] = []
    rows = parse([block], Dialect(delimiter, place.options.quoting is not False))
    for cells in islice((cells for _, cells in rows if cells != NOT_UTF8), SAMPLE_ROWS):
        if isinstance(cells, str):
            return widths + [0] * (bool(widths) and cells == STRAY_QUOTE)
        widths.append(len(cells))
    return widths


def _read_tsv(blocks: Iterator[Block], dialect: Dialect) -> Iterator[Row]:
    """Many TSV files have no quoting. That is judged where the first quote is, since it matters only from there on."""
    width = 0
    for block in blocks:
        width = width or len(_first_row(block, dialect) or _first_row(block, dialect._replace(quoting=False)))
        if block.data.startswith(b'"') or re.search(rb'[\t\r\n] ?"', block.data):
            sample = [block, *islice(blocks, _BLOCKS_TO_JUDGE_QUOTES - 1)]
            quoting = not _quotes_are_text(sample, width)
            yield from parse(chain(sample, blocks), dialect._replace(quoting=quoting, row_delimiters=max(0, width - 1)))
            return
        yield from parse([block], dialect)


def _quotes_are_text(sample: list[Block], width: int) -> bool:
    """Whether each line is a whole row if they are, and they are at fault if they are not."""
    rows = [line.split(b"\t") for block in sample for line in block.data.splitlines() if line.strip()]
    if any(len(row) != width for row in rows):
        return False
    cells = [cell for row in rows for cell in row if cell.startswith(b'"')]
    broken = sum(not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    escaped = sum(b'""' in cell[1:-1] and bool(_QUOTED_CELL.fullmatch(cell)) for cell in cells)
    # A writer that quotes leaves doubled quotes, or else quotes whole columns. Then a broken cell is only damage.
    if broken <= escaped or len(cells) - broken >= len(rows) / 2:
        return False
    return any(cells in (OPEN_QUOTE, STRAY_QUOTE) for _, cells in parse(sample, Dialect("\t", quoting=True)))


def check_header(place: Place, line: int, names: list[str], rows: list[list[str]]) -> None:
    """Refuses a first row that is plainly data: one of its names is like the cells below it."""
    if not names[0] or _are_counted(list(filter(_NUMBER_OR_DATE.fullmatch, names)), len(names)):
        return  # pandas gives its index no name.
    rows = [row for row in rows if list(map(str.strip, row)) != names]  # Files that were joined repeat their header.
    for number, name in enumerate(names):
        cells = [cell for row in rows for cell in map(str.strip, row[number : number + 1]) if cell]
        numbers = sum(map(bool, map(_NUMBER_OR_DATE.fullmatch, cells))) if _NUMBER_OR_DATE.fullmatch(name) else 0
        if numbers > 0.9 * len(cells) or cells.count(name) >= max(3, len(cells) / 20):
            raise place.error(
                line,
                f"this row looks like data, not a header: {name!r} is like the cells below it. Pass header=False or "
                "header=[names]; if it does name the columns, header=True.",
            )


def _are_counted(numbers: list[str], width: int) -> bool:
    """Whether these names are years, or count up evenly, as those of features do."""
    if len(numbers) < 2 or not all(number.isdecimal() and len(number) < 10 for number in numbers):
        return False
    values = list(map(int, numbers))
    steps = {second - first for first, second in pairwise(values)}
    years = 1800 < values[0] < values[-1] < 2200
    return min(steps) > 0 and (years or (len(steps) == 1 and len(values) > 2) or values == list(range(width)))
