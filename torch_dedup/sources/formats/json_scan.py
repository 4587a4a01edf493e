"""Checks JSON lines and notes where each value is, without building Python objects.

The scanner accepts a subset of what `json.loads` does. It calls any other line odd, be it wrong or merely
unusual (NaN, half a surrogate pair, deep nesting), and leaves it to `json.loads`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.kernels import kernel
from torch_dedup.sources.formats.search import CR, LF, QUOTE, SPACE, TAB, Bytes, copy_bytes, find, widen

Ints = NDArray[np.int32]

# The kinds of value. A wide integer is one that may not fit into 64 bits.
NULL, BOOL, INT, FLOAT, TEXT, OBJECT, LIST, WIDE = range(8)
KINDS = 8
# The columns of a tape. A container's END is the token after its last; an object holds name, value, name...
KIND, START, END = range(3)

_MAX_DEPTH = 32
_MAX_INT_DIGITS = 4300  # Python refuses longer ones.
_BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _DOT, _ZERO, _NINE = b"\\,:-+.09"
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST, _CLOSE_LIST = b"{}[]"
_E, _F, _N, _T, _U = b"efntu"
_LOWER_CASE = 0x20
_TRUE, _FALSE, _NULL = (np.frombuffer(word, np.uint8) for word in (b"true", b"false", b"null"))
_ESCAPES = np.zeros(256, np.uint8)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -1, np.int32)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


class Tape(NamedTuple):
    data: Bytes
    tokens: Ints
    roots: Ints  # Each line's token, or -1 if the line is odd.


def line_offsets(data: Bytes) -> Ints:
    """Where each line that is not blank starts, and where the last one ends."""
    offsets = np.empty(data.size // 2 + 2, np.int32)
    return offsets[: _line_offsets(data, offsets) + 1].copy()


def scan(data: Bytes, offsets: Ints) -> Tape:
    # A token takes two bytes or more, but for the brackets that open a line that is then found odd.
    tokens = np.empty((data.size // 2 + 2 * _MAX_DEPTH, 3), np.int32)
    roots = np.empty(offsets.size - 1, np.int32)
    _scan(data, offsets, tokens, roots, np.empty(_MAX_DEPTH, np.int32))
    return Tape(data, tokens, roots)


@kernel(forceinline=True)
def _skip_blanks(data: Bytes, at: int, end: int) -> int:
    while at < end and data[at] <= SPACE and data[at] in (SPACE, LF, CR, TAB):
        at += 1
    return at


@kernel
def _line_offsets(data: Bytes, offsets: Ints) -> int:
    count, at = 0, _skip_blanks(data, 0, data.size)
    while at < data.size:
        offsets[count] = at
        count += 1
        at = _skip_blanks(data, find(data, at, data.size, LF, CR, 0), data.size)
    offsets[count] = data.size
    return count


@kernel(forceinline=True)
def _code_unit(data: Bytes, at: int, end: int) -> int:
    """The value of the `\\uXXXX` at `at`; negative if there is none."""
    if at + 6 > end or data[at] != _BACKSLASH or data[at + 1] != _U:
        return -1
    return int(_HEX[data[at + 2]] << 12 | _HEX[data[at + 3]] << 8 | _HEX[data[at + 4]] << 4 | _HEX[data[at + 5]])


@kernel(forceinline=True)
def _closing_quote(data: Bytes, at: int, end: int) -> int:
    while True:
        at = find(data, at, end, QUOTE, _BACKSLASH, SPACE)
        if at + 1 >= end or data[at] < SPACE:
            return -1
        if data[at] == QUOTE:
            return at
        if _ESCAPES[data[at + 1]]:
            at += 2
            continue
        unit = _code_unit(data, at, end)
        at += 6
        if unit >> 10 == 0xD800 >> 10 and _code_unit(data, at, end) >> 10 == 0xDC00 >> 10:
            at += 6
        elif unit < 0 or 0xD800 <= unit < 0xE000:
            return -1


@kernel(forceinline=True)
def _skip_digits(data: Bytes, at: int, end: int) -> int:
    """Past one digit or more, or else `end`, where no value can stop: the line's brace is still open."""
    start = at
    while at < end and _ZERO <= data[at] <= _NINE:
        at += 1
    return at if at > start else end


@kernel(forceinline=True)
def _number(data: Bytes, at: int, end: int) -> tuple[int, int]:
    first = at + (data[at] == _MINUS)
    at = first + 1 if first < end and data[first] == _ZERO else _skip_digits(data, first, end)
    digits = at - first
    kind = INT if digits < 19 or (digits == 19 and data[first] < _NINE) else WIDE
    if at < end and data[at] == _DOT:
        kind, at = FLOAT, _skip_digits(data, at + 1, end)
    if at + 1 < end and data[at] | _LOWER_CASE == _E:
        kind, at = FLOAT, _skip_digits(data, at + 1 + (data[at + 1] in (_MINUS, _PLUS)), end)
    return kind, at if digits <= _MAX_INT_DIGITS else end


@kernel(forceinline=True)
def _skip_word(data: Bytes, at: int, end: int, word: Bytes) -> int:
    for i in range(word.size):
        if at + i >= end or data[at + i] != word[i]:
            return end
    return at + word.size


@kernel(forceinline=True)
def _note(tokens: Ints, count: int, kind: int, start: int, end: int) -> int:
    tokens[count, KIND], tokens[count, START], tokens[count, END] = kind, start, end
    return count + 1


@kernel(forceinline=True)
def _scan_line(data: Bytes, at: int, end: int, tokens: Ints, count: int, stack: Ints) -> int:
    """The number of tokens once this line's are added, or -1 if it is odd."""
    depth, in_object = 0, False
    if data[at] != _OPEN_OBJECT:
        return -1
    while True:
        if in_object:
            close = _closing_quote(data, at + 1, end) if at < end and data[at] == QUOTE else -1
            if close < 0:
                return -1
            count = _note(tokens, count, TEXT, at + 1, close)
            at = _skip_blanks(data, close + 1, end)
            if at == end or data[at] != _COLON:
                return -1
            at = _skip_blanks(data, at + 1, end)
        if at == end:
            return -1
        byte, start = data[at], at
        if byte == QUOTE:
            close = _closing_quote(data, at + 1, end)
            if close < 0:
                return -1
            count, at = _note(tokens, count, TEXT, at + 1, close), close + 1
        elif byte in (_OPEN_OBJECT, _OPEN_LIST):
            if depth == _MAX_DEPTH:
                return -1
            stack[depth], in_object = count, byte == _OPEN_OBJECT
            depth += 1
            count = _note(tokens, count, OBJECT if in_object else LIST, at, 0)
            at = _skip_blanks(data, at + 1, end)
            if at == end or data[at] != (_CLOSE_OBJECT if in_object else _CLOSE_LIST):
                continue
        else:
            if byte == _N:
                kind, at = NULL, _skip_word(data, at, end, _NULL)
            elif byte == _T:
                kind, at = BOOL, _skip_word(data, at, end, _TRUE)
            elif byte == _F:
                kind, at = BOOL, _skip_word(data, at, end, _FALSE)
            else:
                kind, at = _number(data, at, end)
            count = _note(tokens, count, kind, start, at)
        at = _skip_blanks(data, at, end)
        while at < end and data[at] == (_CLOSE_OBJECT if in_object else _CLOSE_LIST):
            depth -= 1
            tokens[stack[depth], END] = count
            at = _skip_blanks(data, at + 1, end)
            if not depth:
                return count if at == end else -1
            in_object = tokens[stack[depth - 1], KIND] == OBJECT
        if at == end or data[at] != _COMMA:
            return -1
        at = _skip_blanks(data, at + 1, end)


@kernel
def _scan(data: Bytes, offsets: Ints, tokens: Ints, roots: Ints, stack: Ints) -> None:
    count = 0
    for line in range(roots.size):
        after = _scan_line(data, widen(offsets[line]), widen(offsets[line + 1]), tokens, count, stack)
        roots[line] = -1 if after < 0 else count
        count = max(count, after)


@kernel
def unescape(data: Bytes, tokens: Ints, values: Ints, text: Bytes, offsets: Ints) -> None:
    """Writes the text of these tokens in Arrow's layout. -1 stands for no token."""
    offsets[0] = written = 0
    for row in range(values.size):
        at = end = 0
        if values[row] >= 0:
            at, end = tokens[values[row], START], tokens[values[row], END]
        while at < end:
            stop = find(data, at, end, _BACKSLASH, _BACKSLASH, 0)
            copy_bytes(text, written, data, at, stop - at)
            written += stop - at
            if stop == end:
                break
            at, point = stop + 2, widen(_ESCAPES[data[stop + 1]])
            if not point:
                at, point = stop + 6, _code_unit(data, stop, end)
                if 0xD800 <= point < 0xDC00:
                    at, point = at + 6, 0x10000 + ((point & 0x3FF) << 10 | _code_unit(data, at, end) & 0x3FF)
            following = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
            text[written] = point >> 6 * following | 0xFF80 >> following if following else point
            for i in range(following):
                text[written + following - i] = 0x80 | point >> 6 * i & 0x3F
            written += following + 1
        offsets[row + 1] = written
