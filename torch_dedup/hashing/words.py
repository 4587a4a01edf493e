"""Splits keys into hashed words, and words into shingles. docs/internals/sketch-format.md defines both."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing import native
from torch_dedup.hashing.characters import CODE_POINTS, LETTER, MARK, SEPARATOR, character_table
from torch_dedup.hashing.format import HEADER_SIZE, MAX_DEPTH
from torch_dedup.hashing.frames import Frames, Ints
from torch_dedup.hashing.native import call, load_i32, load_i64, load_u8
from torch_dedup.kernels import kernel

Hashes = NDArray[np.uint64]
Array = NDArray[Any]

SHINGLE_WORDS = 5
TEXT, INTEGERS = 1, 2

_I: Any = np.int64
_U: Any = np.uint64
_MIXER = _U(0xD6E8FEB86659FD93)
_NEXT_LETTER = _U(0x9E3779B97F4A7C15)
_NEXT_WORD = _U(0xC2B2AE3D27D4EB4F)
_INTEGER = _U(0x165667B19E3779F9)
_GO_ON, _GIVE_UP = map(np.bool_, (False, True))  # Not literals, for which Numba would compile a callee twice.
_HANGUL = 0xAC00
_WORDS_PER_BYTE = 2  # At most: a character of three bytes can fold to six kana.
_BUFFER_WORDS = 1 << 16  # Few enough to stay in the cache until they are used.


class Words(NamedTuple):
    """The words of some consecutive rows."""

    rows: slice
    hashes: Hashes
    bounds: Ints  # Of each row among `hashes`.
    rest: Hashes  # For each row, a hash of the values that must be equal, such as images. 0 if there are none.
    forms: int  # Which of TEXT and INTEGERS the words came from, as bits.


def split_words(keys: Frames) -> Iterator[Words]:
    """Each part is overwritten by the next."""
    hashes = np.empty(_BUFFER_WORDS + _WORDS_PER_BYTE * int(keys.sizes.max(initial=0)) + 2, np.uint64)
    bounds, rest = np.zeros(len(keys) + 1, np.int64), np.empty(len(keys), np.uint64)
    containers = np.empty((MAX_DEPTH + 4, 2), np.int64)
    table, start = character_table(), 0
    while start < len(keys):
        columns = keys.tags[start:], keys.addresses[start:], keys.sizes[start:]
        count, forms = _split_rows(*columns, table, _ASCII, native.XXH3, containers, hashes, bounds, rest)
        yield Words(slice(start, start + count), hashes[: bounds[count]], bounds[: count + 1], rest[:count], forms)
        start += count


def hash_rows(words: Words) -> Hashes:
    """One hash for each row, which is equal for rows of the same words."""
    hashes = np.empty(len(words.rest), np.uint64)
    _hash_rows(words.hashes, words.bounds, hashes)
    return hashes


@kernel
def _hash_rows(words: Hashes, bounds: Ints, hashes: Hashes) -> None:
    for row in range(len(hashes)):
        total = _NEXT_WORD
        for word in words[bounds[row] : bounds[row + 1]]:
            total = mix(total + word)
        hashes[row] = total


@kernel
def mix(value: Any) -> Any:
    value = (value ^ value >> _U(32)) * _MIXER
    value = (value ^ value >> _U(32)) * _MIXER
    return value ^ value >> _U(32)


@kernel
def hash_shingles(words: Hashes, rest: Any, shingles: Hashes) -> None:
    """Writes a hash for each run of five words. Equal runs hash alike only if `rest` is equal too."""
    for first in range(len(words) - SHINGLE_WORDS + 1):
        total = _U(0)
        for place in range(SHINGLE_WORDS):
            total = total * _NEXT_WORD + words[_U(first + place)]
        shingles[first] = mix(total + rest)


@kernel
def _character(code: Any) -> Any:
    value = _U(code) * _MIXER
    return value ^ value >> _U(32)


@kernel
def _add_syllable(word: Any, syllable: Any) -> Any:
    """Adds the letters that a Hangul syllable decomposes into."""
    last = syllable % _U(28)
    word = word * _NEXT_LETTER + _character(_U(0x1100) + syllable // _U(21 * 28))
    word = word * _NEXT_LETTER + _character(_U(0x1161) + syllable // _U(28) % _U(21))
    return word + (word * (_NEXT_LETTER - _U(1)) + _character(_U(0x11A7) + last)) * _U(last != 0)


def _ascii_table() -> Hashes:
    """For each ASCII character, what a word's hash is multiplied by and what is added. Both are 0 for a separator."""
    values = np.array([ord(chr(code).lower()) * chr(code).isalnum() for code in range(128)], np.uint64) * _MIXER
    return np.concatenate([(values != 0) * _NEXT_LETTER, values ^ values >> _U(32)])


_ASCII = _ascii_table()


@kernel
def _split_rows(
    tags: Array,
    addresses: Ints,
    sizes: Ints,
    table: Array,
    ascii_table: Hashes,
    xxh3: int,
    containers: Array,
    words: Hashes,
    bounds: Ints,
    rests: Hashes,
) -> tuple[int, int]:
    """Stops when the buffer is full. Returns the number of rows that are done, and their forms."""
    count = forms = 0
    for row in range(len(tags)):
        if count > _BUFFER_WORDS:
            return row, forms
        tag, at, size = _I(tags[row]), addresses[row], sizes[row]
        depth = rest = name = 0
        while True:
            if tag in (fmt.JSON, fmt.SEQUENCE, fmt.SET):
                containers[depth, 0], containers[depth, 1] = at + size, tag
                depth, size = depth + 1, 0
            elif tag == fmt.TEXT or (tag == fmt.BYTES and depth == 0):  # Those two have the same digest.
                count, is_text = _split_text(at, at + size, _GO_ON, table, ascii_table, words, count)
                if not is_text:
                    rest = call(xxh3, (at, size, rest))
                forms |= TEXT
            elif tag == fmt.BYTES:
                # Bytes may only look like text, so they must be equal even if they have words.
                longer, is_text = _split_text(at, at + size, _GIVE_UP, table, ascii_table, words, count)
                count, rest = longer if is_text else count, call(xxh3, (at, size, rest ^ tag))
                forms |= TEXT * is_text
            elif fmt.UINT8S <= tag <= fmt.INT64S:
                count = _split_integers(tag, at, size, words, count)
                forms |= INTEGERS
            elif tag == fmt.GRID and _is_one_row_of_integers(at):
                row_at = at + HEADER_SIZE + load_i64(at + 1)
                count = _split_integers(load_u8(row_at), row_at + HEADER_SIZE, load_i64(row_at + 1), words, count)
                forms |= INTEGERS
            elif tag in (fmt.FLOATS, fmt.BOOLS, fmt.GRID, fmt.IMAGE):
                rest = call(xxh3, (at, size, rest ^ tag))
            elif tag != fmt.NULL:
                seed = call(xxh3, (name, at - HEADER_SIZE - name, 0)) if name else 0
                words[count] = call(xxh3, (at, size, seed ^ tag))
                count += 1
            at += size
            while depth and at == containers[depth - 1, 0]:
                depth -= 1
            if not depth:
                break
            name = at if containers[depth - 1, 1] == fmt.JSON else 0
            if name:
                at += HEADER_SIZE + load_i64(at + 1)
            tag, size = load_u8(at), load_i64(at + 1)
            at += HEADER_SIZE
        bounds[row + 1], rests[row] = count, rest
    return len(tags), forms


@kernel
def _is_one_row_of_integers(grid: int) -> bool:
    """A tokenizer that returns tensors gives one text's IDs the shape (1, n)."""
    shape_size = load_i64(grid + 1)
    is_row = shape_size == 16 and load_i64(grid + HEADER_SIZE) == 1
    return bool(is_row and fmt.UINT8S <= load_u8(grid + HEADER_SIZE + shape_size) <= fmt.INT64S)


@kernel
def _split_integers(tag: int, start: int, size: int, words: Hashes, count: int) -> int:
    width = 1 if tag == fmt.UINT8S else 4 if tag == fmt.INT32S else 8
    for at in range(start, start + size, width):
        value = load_u8(at) if width == 1 else load_i32(at) if width == 4 else load_i64(at)
        words[_U(count)] = mix(_U(value) + _INTEGER)
        count += 1
    return count


@kernel
def _split_text(
    at: int, stop: int, gives_up: Any, table: Array, ascii_table: Hashes, words: Hashes, count: int
) -> tuple[int, bool]:
    """Returns the new count, and whether the text was valid UTF-8.

    Where a word ends cannot be predicted. So each character stores the word so far, and only the count tells
    whether that was the end.
    """
    word, word_kind, is_text = _U(0), SEPARATOR, True
    while at < stop:
        if load_u8(at) < 0x80:
            if word_kind > LETTER:
                words[_U(count)] = word
                count, word, word_kind = count + 1, _U(0), SEPARATOR
            while at < stop and load_u8(at) < 0x80:
                factor = ascii_table[_U(load_u8(at))]
                kind = _I(factor & _U(1))
                words[_U(count)] = word
                count += word_kind & ~kind
                word, word_kind = word * factor + ascii_table[_U(load_u8(at) + 128)], kind
                at += 1
            continue
        code, size = _decode(at, stop)
        at += size
        is_text &= size > 1
        if gives_up and not is_text:
            break
        if _HANGUL <= code < _HANGUL + 19 * 21 * 28:
            # The loop below would do the same, but could not predict whether a syllable has two letters or three.
            words[_U(count)] = word
            count += word_kind > LETTER
            word, word_kind = _add_syllable(word * _U(word_kind == LETTER), _U(code - _HANGUL)), LETTER
            continue
        entry, place = _I(table[_U(code)]), 0
        if entry < 0:
            place = ~entry
            entry = _I(table[_U(place)])
        while True:
            folded = entry ^ entry >> 63
            kind = folded & 3
            is_mark = kind == MARK
            joins = is_mark | ((kind == LETTER) & (word_kind == LETTER))
            words[_U(count)] = word
            count += (word_kind != SEPARATOR) & (not joins)
            # A mark is only added, so that the order of a letter's marks does not count.
            word = word * ((_U(1) if is_mark else _NEXT_LETTER) * _U(joins)) + _character(folded >> 2)
            word_kind = word_kind if is_mark else kind
            if entry >= 0:
                break
            place += 1
            entry = _I(table[_U(place)])
        word *= _U(word_kind != SEPARATOR)
    words[_U(count)] = word
    return count + (word_kind != SEPARATOR), is_text


@kernel(inline="always")
def _decode(at: int, stop: int) -> tuple[int, int]:
    """The code point and size of a character that is not ASCII. A byte that starts none is a space of size 1."""
    first = load_u8(at)
    if first >= 0xC2 and at + 1 < stop and load_u8(at + 1) & 0xC0 == 0x80:
        code = (first & 0x1F) << 6 | load_u8(at + 1) & 0x3F
        if first < 0xE0:
            return code, 2
        if at + 2 < stop and load_u8(at + 2) & 0xC0 == 0x80:
            code = code << 6 | load_u8(at + 2) & 0x3F
            if first < 0xF0:
                if code >= 0x800:
                    return code, 3
            elif at + 3 < stop and load_u8(at + 3) & 0xC0 == 0x80:
                code = (code & 0xFFFF) << 6 | load_u8(at + 3) & 0x3F
                if 0x10000 <= code < CODE_POINTS:
                    return code, 4
    return 0x20, 1
