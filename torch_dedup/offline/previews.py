"""Short, printable forms of users' data."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch_dedup.hashing import Key, key_columns
from torch_dedup.printing import printable

_WIDTH = 100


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
