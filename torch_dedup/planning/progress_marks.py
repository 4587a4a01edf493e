"""What lies ahead in one worker's stream, and comes due as the schedule walks past it: counts and bookmarks."""

from collections import deque
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from itertools import count

from torch_dedup.planning.cursor import SavedBookmark
from torch_dedup.planning.orders import Integers
from torch_dedup.planning.stats import NONE_DROPPED, Dropped, Reason
from torch_dedup.sources.marks import Bookmark, Skip, hash_name


class ProgressMarks:
    """Workers read ahead, and how far depends on timing. Counting by position keeps timing out of checkpoints."""

    def __init__(self, saved: Mapping[int, SavedBookmark]) -> None:
        self.dropped: Dropped = NONE_DROPPED
        self._saved = saved
        # A heap of (position at which it comes due, tie-breaker, reason, a count or ascending positions).
        self._drops: list[tuple[int, int, Reason, int | Integers]] = []
        self._serial = count()
        self._marks: deque[tuple[int, Bookmark | Skip]] = deque()
        self._passed: dict[int, SavedBookmark] = {}
        self._last_mark = 0, NONE_DROPPED

    def add_drops(self, reason: Reason, positions: Integers) -> None:
        if len(positions):
            heappush(self._drops, (positions.item(0) + 1, next(self._serial), reason, positions))

    def add_count(self, reason: Reason, number: int, position: int) -> None:
        if number:
            heappush(self._drops, (position, next(self._serial), reason, number))

    def add_mark(self, mark: Bookmark | Skip, position: int) -> int:
        """Returns the position after it, which a `Skip` moves on by the records that were not read."""
        if isinstance(mark, Skip):
            skipped = self._saved[hash_name(mark.name)]
            position += skipped.records
            for reason in Reason:
                self.add_count(reason, skipped.dropped[reason], position)
        self._marks.append((position, mark))
        return position

    def walk(self, settled: int, walked: int) -> Sequence[tuple[int, SavedBookmark]]:
        """Bring `dropped` up to `walked`, and return the bookmarks up to `settled`."""
        bookmarks = []
        while self._marks and self._marks[0][0] <= settled:
            position, mark = self._marks.popleft()
            self._count_until(position)
            name = hash_name(mark.name)
            if isinstance(mark, Skip):
                self._passed[name] = self._saved[name]
            else:
                bookmark = self._passed[name] = self._extend(self._passed.get(name), mark, position)
                bookmarks.append((name, bookmark))
            self._last_mark = position, self.dropped
        if self._drops:
            self._count_until(walked)
        return tuple(bookmarks)

    def _extend(self, earlier: SavedBookmark | None, mark: Bookmark, position: int) -> SavedBookmark:
        """A bookmark stands for the records since the last mark, and for those of an earlier one of its name."""
        earlier = earlier or SavedBookmark(b"")
        start, before = self._last_mark
        a, b, c, d = (old + now - then for old, now, then in zip(earlier.dropped, self.dropped, before, strict=True))
        return SavedBookmark(mark.token, earlier.records + position - start, (a, b, c, d))

    def _count_until(self, position: int) -> None:
        while self._drops and self._drops[0][0] <= position:
            _, _, reason, what = heappop(self._drops)
            if isinstance(what, int):
                number = what
            else:
                number = int(what.searchsorted(position))
                self.add_drops(reason, what[number:])
            a, b, c, d = (each + number * (index == reason) for index, each in enumerate(self.dropped))
            self.dropped = a, b, c, d
