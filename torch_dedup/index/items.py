"""A fixed set of items, such as a benchmark's questions, and the search for them inside longer records.

A shingle that many items share is part of a template, and an item's other words are its own. A record contains
an item if the shingles that they share cover 80% of the item's own words. It also does if they cover the whole
item, or all but five words of a long one, and are not all a template's.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from torch_dedup.errors import SetupError
from torch_dedup.hashing.frames import Frames, Ints, running_total
from torch_dedup.hashing.native import prefetch
from torch_dedup.hashing.words import (
    INTEGERS,
    SHINGLE_WORDS,
    TEXT,
    Hashes,
    Words,
    hash_rows,
    hash_shingles,
    split_words,
)
from torch_dedup.kernels import kernel
from torch_dedup.tables import DigestMap

Array = NDArray[Any]

# A shingle of more items than this share is a template's. The upper bound also bounds the work for each shingle.
_TEMPLATE_SHARE, _FEWEST_SHARING, _MOST_SHARING = 0.01, 10, 100
_RARE_SHARE = 0.1
_LONG_ITEM = 25
_SHINGLES_PER_CELL = 8
_AHEAD = 64
_PAIRS = 1 << 14
_FORMS = {TEXT: "text", INTEGERS: "token IDs"}
_U: Any = np.uint64
_NO_REST = _U(0)


class ItemIndex:
    """Items with the same words are one item, which has the number of the first. Those without words are left out."""

    def __init__(self, keys: Frames) -> None:
        self.numbers, row_hashes, words, self._bounds, self._forms = _distinct_items(keys)
        self.fingerprint = f"{len(self.numbers)} {xxh3_64_hexdigest(np.sort(row_hashes).tobytes())}"
        count, lengths = len(self.numbers), np.diff(self._bounds)
        owners = np.repeat(np.arange(count), lengths)  # Of each word.

        # A shingle's number is the place where it first starts. `_shingle_at` has the one that starts at each word.
        starts = np.flatnonzero(np.arange(len(words)) + SHINGLE_WORDS <= self._bounds[1:][owners])
        self._shingles = DigestMap()
        self._shingles.reserve(len(starts))
        self._shingle_at = np.full(len(words), -1)
        hashes = _shingles(words)[starts]
        self._shingle_at[starts] = self._shingles.setdefault(hashes, starts)
        # A Bloom filter, which is small enough to stay in the cache, spares the map nearly all of a record's shingles.
        self._filter = np.zeros(1 << (len(self._shingles) // _SHINGLES_PER_CELL).bit_length(), np.uint64)
        _fill_filter(hashes, self._filter)

        # Each item's distinct shingles, and how many items share each.
        pairs = np.sort(self._shingle_at[starts] * count + owners[starts])
        shingles, items = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], max(count, 1))
        sharing = np.bincount(shingles, minlength=len(words))
        is_template = sharing > min(max(_TEMPLATE_SHARE * count, _FEWEST_SHARING), _MOST_SHARING)
        all_template = np.bincount(items[~is_template[shingles]], minlength=count) == 0

        # A record is checked for the items that are listed under its shingles. A generated item may be put together
        # wholly from templates. It is listed under the rare ones, since a common one alone must match nothing.
        is_rare = sharing <= min(_RARE_SHARE * count, _MOST_SHARING)
        listed = ~is_template[shingles] | (all_template[items] & is_rare[shingles])
        self._lists = items[listed], running_total(np.bincount(shingles[listed], minlength=len(words)))

        self._is_own = np.ones(len(words), np.bool_)
        template_starts = starts[is_template[self._shingle_at[starts]]]
        for place in range(SHINGLE_WORDS):
            self._is_own[template_starts + place] = False
        self._is_own[_shared_ends(words, self._bounds)] = False
        own = np.bincount(owners[self._is_own], minlength=count)
        # One changed word uncovers up to five. A long item may lack those, also if a template takes a few of its words.
        may_lack = SHINGLE_WORDS * ((lengths >= _LONG_ITEM) & ~all_template)
        own_needed = own - np.maximum(own // 5, may_lack * (own >= _LONG_ITEM - SHINGLE_WORDS))
        own_needed[own < SHINGLE_WORDS] = SHINGLE_WORDS  # Out of reach: so few words could be anywhere.
        # With fewer shingles an item is not worth checking: each covers five words, or more if the item repeats it.
        repeats = np.maximum(lengths - SHINGLE_WORDS + 1, 0) - np.bincount(items, minlength=count)
        shingles_needed = np.minimum(own_needed, own - may_lack) // SHINGLE_WORDS - repeats
        self._needed = np.stack([shingles_needed, own_needed, lengths - may_lack], axis=1)

        unlisted = np.flatnonzero(np.bincount(items[listed], minlength=count) == 0)
        self._by_words = DigestMap()
        self._by_words.setdefault(row_hashes[unlisted], unlisted)
        self._longest_by_words = int(lengths[unlisted].max(initial=0))
        # Work space, which the kernel leaves blank. It holds the GIL, so threads can share them.
        self._seen, self._hits = np.zeros(len(words), np.bool_), np.zeros(count, np.int64)

    @property
    def without_shingles(self) -> int:
        return len(self._by_words)

    def search(self, keys: Frames) -> tuple[Ints, Ints]:
        """A row and an item's number for each item that a row contains, in order."""
        found = [np.empty((2, 0), np.int64)]
        for words in split_words(keys):
            if words.forms and self._forms and not words.forms & self._forms:
                raise SetupError(
                    f"The items of Containing are {_FORMS[self._forms]}, but the records' key holds "
                    f"{_FORMS[words.forms]}, so nothing would match. Give both the same form: either key= may be "
                    "a function that tokenizes or decodes."
                )
            for pairs in (*self._by_shingles(words), *self._with_the_same_words(words)):
                found.append(np.stack([pairs[0] + words.rows.start, self.numbers[pairs[1]]]))
        rows, numbers = np.concatenate(found, axis=1)
        order = np.lexsort((numbers, rows))
        return rows[order], numbers[order]

    def _by_shingles(self, words: Words) -> Iterator[Ints]:
        hashes, bounds = _shingles(words.hashes), np.zeros_like(words.bounds)
        _filter_rows(hashes, words.bounds, self._filter, bounds)
        shingles = self._shingles.get(hashes[: bounds[-1]])
        candidates, start = np.empty(len(self.numbers), np.int64), 0
        items, work = (self._bounds, self._shingle_at, self._is_own, self._needed), (self._seen, self._hits, candidates)
        while start < len(words.rest):
            pairs = np.empty((2, _PAIRS + len(self.numbers)), np.int64)
            start, count = _search(shingles, bounds, start, self._lists, items, work, pairs)
            yield pairs[:, :count]

    def _with_the_same_words(self, words: Words) -> Iterator[Ints]:
        rows = np.flatnonzero(np.diff(words.bounds) <= self._longest_by_words) if self._longest_by_words else ()
        if len(rows):
            items = self._by_words.get(hash_rows(words)[rows])
            yield np.stack([rows, items])[:, items >= 0]


def _distinct_items(keys: Frames) -> tuple[Ints, Hashes, Hashes, Ints, int]:
    """Their numbers, a hash of each, all their words, each item's bounds among those, and the words' forms."""
    parts, forms = [], 0
    for part in split_words(keys):
        parts.append((hash_rows(part), part.hashes.copy(), np.diff(part.bounds)))
        forms |= part.forms
    row_hashes, words, lengths = map(np.concatenate, zip(*parts, strict=True))
    rows = np.arange(len(keys))
    kept = (DigestMap().setdefault(row_hashes, rows) == rows) & (lengths > 0)
    return rows[kept], row_hashes[kept], words[kept.repeat(lengths)], running_total(lengths[kept]), forms


def _shared_ends(words: Hashes, bounds: Ints) -> Ints:
    """The places of words that most items start or end with, such as "Answer:": too few to make a shingle."""
    places, lengths = [], np.diff(bounds)
    for ends, step in (bounds[:-1], 1), (bounds[1:] - 1, -1):
        items = np.flatnonzero(lengths >= SHINGLE_WORDS)
        for depth in range(SHINGLE_WORDS - 1):
            _, kinds, counts = np.unique(words[ends[items] + step * depth], return_inverse=True, return_counts=True)
            items = items[counts[kinds] > max(len(lengths) / 2, _FEWEST_SHARING)]
            places.append(ends[items] + step * depth)
    return np.concatenate(places)


def _shingles(words: Hashes) -> Hashes:
    """One for each word that has four more after it, whatever rows those are in."""
    shingles = np.empty(max(len(words) - SHINGLE_WORDS + 1, 0), np.uint64)
    hash_shingles(words, _NO_REST, shingles)
    return shingles


@kernel
def _filter_bits(shingle: Any) -> Any:
    return _U(1) << (shingle >> _U(58)) | _U(1) << (shingle >> _U(52) & _U(63))


@kernel
def _fill_filter(shingles: Hashes, cells: Hashes) -> None:
    for shingle in shingles:
        cells[shingle & _U(len(cells) - 1)] |= _filter_bits(shingle)


@kernel
def _filter_rows(shingles: Hashes, word_bounds: Ints, cells: Hashes, bounds: Ints) -> None:
    """Moves each row's shingles that an item may have to the front, and writes the rows' bounds among those."""
    count = 0
    for row in range(len(bounds) - 1):
        for place in range(word_bounds[row], word_bounds[row + 1] - SHINGLE_WORDS + 1):
            ahead = shingles[_U(min(place + _AHEAD, len(shingles) - 1))]
            prefetch(cells.ctypes.data + _U(8) * (ahead & _U(len(cells) - 1)))
            shingle = shingles[_U(count)] = shingles[_U(place)]
            count += _filter_bits(shingle) & ~cells[shingle & _U(len(cells) - 1)] == 0
        bounds[row + 1] = count


@kernel(nogil=False)
def _search(
    shingles: Ints,
    bounds: Ints,
    start: int,
    lists: tuple[Ints, Ints],
    items: tuple[Array, ...],
    work: tuple[Array, ...],
    pairs: Ints,
) -> tuple[int, int]:
    """Writes (row, item) pairs from row `start` on, until there are many. Returns the next row and their count."""
    listed, list_bounds = lists
    item_bounds, shingle_at, is_own, needed = items
    seen, hits, candidates = work
    count = 0
    for row in range(start, len(bounds) - 1):
        if count > _PAIRS:
            return row, count
        in_row, touched = shingles[bounds[row] : bounds[row + 1]], 0
        for shingle in in_row:
            if shingle >= 0 and not seen[shingle]:
                seen[shingle] = True
                for item in listed[list_bounds[shingle] : list_bounds[shingle + 1]]:
                    if not hits[item]:
                        candidates[touched] = item
                        touched += 1
                    hits[item] += 1
        for item in candidates[:touched]:
            if hits[item] >= needed[item, 0]:
                own = covered = reach = 0
                for place in range(item_bounds[item], item_bounds[item + 1]):
                    if shingle_at[place] >= 0 and seen[shingle_at[place]]:
                        reach = place + SHINGLE_WORDS
                    covered += place < reach
                    own += place < reach and is_own[place]
                if own >= needed[item, 1] or covered >= needed[item, 2]:
                    pairs[0, count], pairs[1, count] = row, item
                    count += 1
            hits[item] = 0
        for shingle in in_row:
            if shingle >= 0:
                seen[shingle] = False
    return len(bounds) - 1, count
