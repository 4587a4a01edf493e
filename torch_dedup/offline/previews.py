"""Short, printable forms of users' data."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_dedup.errors import SourceError
from torch_dedup.hashing import Key, key_columns
from torch_dedup.offline.inputs import Inputs, Layout, changed
from torch_dedup.offline.job import Job, Task
from torch_dedup.printing import printable
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.containing import as_text
from torch_dedup.sources.keys import key_values

_WIDTH = 100
_MOST_CHARACTERS = 1 << 20


class Shown(NamedTuple):
    preview: str
    text: str  # The key's words, in order.


def read_again(job: Job, stage: str, inputs: Inputs, layout: Layout, positions: Iterable[int]) -> dict[int, Shown]:
    wanted: dict[int, list[int]] = defaultdict(list)
    for position in sorted(set(positions)):
        wanted[int(np.searchsorted(layout.pieces, position, side="right")) - 1].append(position)
    found = job.run(stage, partial(_read_piece, inputs, layout), list(wanted.items()), dict[int, Shown])
    return {position: shown for each in found for position, shown in each.items()}


def _read_piece(inputs: Inputs, layout: Layout, task: Task, wanted: tuple[int, list[int]]) -> dict[int, Shown]:
    piece, positions = wanted
    start, left, shown = int(layout.pieces[piece]), positions[::-1], {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The readers gave theirs in the first stage.
        for chunk in inputs.read(piece, key_columns(inputs.key)):
            while left and left[-1] < start + len(chunk):
                position = left.pop()
                shown[position] = _show(chunk.take(np.array([position - start])), inputs.key)
            if not left:
                return shown
            start += len(chunk)
    raise changed(inputs.pieces[piece][0].path)


def _show(row: Chunk, key: Key) -> Shown:
    if not (records := to_records(row)):
        return Shown("(Python cannot represent it)", "")
    text = as_text(key_values(row.keyed(key), key)[0])[:_MOST_CHARACTERS]
    return Shown(preview(records[0], key), text.encode(errors="backslashreplace").decode())


def to_records(chunk: Chunk) -> list[dict[str, Any]]:
    """None of them if one has no Python form, such as a date past the year 9999. They still have digests."""
    try:
        return chunk.records()
    except SourceError:
        return []


def preview(record: dict[str, Any], key: Key) -> str:
    """The fields of the record that the key reads."""
    names = key_columns(key) or list(record)
    shown = record[names[0]] if len(names) == 1 else {name: record[name] for name in names}
    text = ""
    for word in _spell(shown):
        text += printable(word)
        if len(text) > _WIDTH:
            return text[: _WIDTH - 3] + "..."
    return text


def _spell(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield '"' + value[:_WIDTH].replace("\\", "\\\\").replace('"', '\\"') + '"'
    elif isinstance(value, bytes):
        yield f"<{len(value):,} bytes>"
    elif isinstance(value, Mapping):
        yield "{"
        for position, (name, item) in enumerate(value.items()):
            yield f"{', ' * bool(position)}{str(name)[:_WIDTH]}: "
            yield from _spell(item)
        yield "}"
    elif isinstance(value, list | tuple):
        yield "["
        for position, item in enumerate(value):
            yield ", " * bool(position)
            yield from _spell(item)
        yield "]"
    else:
        yield "null" if value is None else str(value)
