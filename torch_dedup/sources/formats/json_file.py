"""A `.json` file: an array of records, an object that holds such an array, or objects one after another.

`json` decodes one record at a time from a window that moves through the file. Streaming parsers such as ijson
refuse NaN or change lone surrogates, so the same records would have other digests here than in JSON Lines.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from torch_dedup.errors import SourceError
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.formats import jsonl
from torch_dedup.sources.formats.base import CHUNK_BYTES, DataFile, ReadOptions, quote_names
from torch_dedup.sources.formats.lines import Place, read_text, wrong_encoding

_MAX_VALUE_CHARACTERS = 64 << 20
_LONGEST_TOKEN = 16  # A fault this near the window's end may be a word, number or escape that goes on.
_NOT_BLANK = re.compile(r"[^ \t\r\n]")
_raw_decode = json.JSONDecoder().raw_decode


class _Value(NamedTuple):
    value: Any
    text: str
    line: int


def piece_sizes(file: DataFile, options: ReadOptions) -> list[int]:
    sizes = jsonl.piece_sizes(file, options)
    return sizes if len(sizes) == 1 or _has_lines(file, options) else [file.decompressed_size]


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[Chunk]:
    if piece or _has_lines(file, options):
        return jsonl.read(file, piece, options)
    place = Place(file, options)
    return jsonl.checked(_chunks(place), place)


def _has_lines(file: DataFile, options: ReadOptions) -> bool:
    """Whether this is JSON Lines: an object on a line of its own, with more after it."""
    if options.records_field is not None:
        return False
    if options.skip_lines:
        return True
    window = _Window(Place(file, options))
    if window.peek() != "{":
        return False
    first = window.value()
    return "\n" not in first.text and (options.version_1 or bool(window.peek()))


def _chunks(place: Place) -> Iterator[jsonl.JsonChunk]:
    lines: list[bytes] = []
    numbers, size = [], 0
    for _, text, number in _records(_Window(place), place):
        # No string holds a line end, so an indented record can be put on one line.
        line = text.encode(errors="surrogateescape")
        lines.append(b"".join(map(bytes.strip, line.splitlines())) if "\n" in text or "\r" in text else line)
        numbers.append(number)
        if (size := size + len(line)) >= CHUNK_BYTES:
            yield jsonl.JsonChunk(lines, np.array(numbers, np.int64), place)
            lines, numbers, size = [], [], 0
    yield jsonl.JsonChunk(lines, np.array(numbers, np.int64), place)


def _records(window: "_Window", place: Place) -> Iterator[_Value]:
    if (field := place.options.records_field) is not None:
        while window.peek():
            yield from _field_items(window, place, field)
    elif window.peek() == "[":
        yield from window.items()
        if window.peek():
            raise window.error("more follows the end of the array")
    elif window.peek():
        first = window.value()
        if not window.peek() and (holders := _fields_with_records(first.value)):
            raise SourceError(
                f"{place.file.path} is one JSON object, which seems to hold its records in {quote_names(holders)}. "
                "Name the field that lists them in field=. If it is one record on one line, pass format='jsonl'."
            )
        yield first
        while window.peek():
            yield window.value()


def _fields_with_records(value: Any) -> list[str]:
    """Those that lead to a list of objects. Or all of them, if they could be columns, or records by their IDs."""
    if not isinstance(value, dict):
        return []
    if all(isinstance(item, dict | list) for item in value.values()):
        return list(value)
    return [name for name, item in value.items() if _lists_objects(item)]


def _lists_objects(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_lists_objects, value.values()))
    return isinstance(value, list) and any(isinstance(item, dict) for item in value[:1])


def _field_items(window: "_Window", place: Place, field: str) -> Iterator[_Value]:
    if window.peek() != "{":
        raise place.error(window.line, f"this is no object, so it has no field {field!r}. Leave out field=.")
    names = []
    for _ in window.members("{", "}"):
        names.append(str(window.value().value))
        window.expect(":")
        if names[-1] == field and (window.peek() != "[" or field in names[:-1]):
            raise place.error(window.line, f"the field {field!r} must be there once, and hold a list of records.")
        if window.peek() == "[":  # Other fields may be long lists too.
            yield from (item for item in window.items() if names[-1] == field)
        else:
            window.value()
    if field not in names:
        raise SourceError(f"{place.file.path} has no field {field!r}. Name one of {quote_names(names)} in field=.")


class _Window:
    """The text from the next value on, as much of it as that value needs."""

    def __init__(self, place: Place) -> None:
        self._place = place
        # Bytes that are not UTF-8 pass as they are, for the record that holds them to be refused.
        self._texts = codecs.iterdecode(read_text(place.file, place.options), "utf-8-sig", "surrogateescape")
        self._text, self._position = "", 0
        self.line = 0

    def peek(self) -> str:
        """Moves to the next character that is not blank and returns it, or "" at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._position)):
            self._move(len(self._text))
            if not self._extend():
                return ""
        self._move(found.start())
        return found[0]

    def expect(self, marks: str) -> str:
        if not (mark := self.peek()) or mark not in marks:
            raise self.error(f"Expecting {' or '.join(map(repr, marks))}")
        self._position += 1
        return mark

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops at each member of an array or object, for the caller to read it."""
        self.expect(opening)
        if self.peek() == closing:
            self._position += 1
            return
        yield
        while self.expect("," + closing) == ",":
            yield

    def items(self) -> Iterator[_Value]:
        return (self.value() for _ in self.members("[", "]"))

    def value(self) -> _Value:
        self.peek()
        while True:
            try:
                value, end = _raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut = error.pos + _LONGEST_TOKEN > len(self._text) or error.msg.startswith("Unterminated string")
                if cut and self._extend():
                    continue
                self._move(error.pos)
                raise self.error(error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self.error(str(error)) from error
            if end + _LONGEST_TOKEN <= len(self._text) or not self._extend():
                found = _Value(value, self._text[self._position : end], self.line)
                self._move(end)
                return found

    def error(self, cause: str) -> SourceError:
        ahead = self._text[self._position : self._position + 30]
        if re.match(r".?[\0\udc80-\udcff]", ahead):
            return self._place.error(self.line, wrong_encoding(self._place.options))
        return self._place.error(
            self.line,
            f"this is not JSON ({cause}, at {ahead!r}). Mend the file; if it has a record on each line, pass "
            "format='jsonl'.",
        )

    def _move(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        """At least doubles what is left, which keeps the work on a long value linear. False at the end of the file."""
        parts = [self._text[self._position :]]
        if len(parts[0]) > _MAX_VALUE_CHARACTERS:
            raise self._place.error(
                self.line,
                "this value is over 64 MiB long. If a field of it lists the records, name that in field=; if it is "
                "one record on one line, pass format='jsonl'.",
            )
        for text in self._texts:
            parts.append(text)
            if sum(map(len, parts)) >= 2 * len(parts[0]):
                break
        if len(parts) > 1:
            self._text, self._position = "".join(parts), 0
        return len(parts) > 1
