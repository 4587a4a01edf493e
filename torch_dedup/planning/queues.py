"""The records that one worker has offered from one source, and that no turn has judged yet."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.planning.cursor import Move, Place, SavedBookmark
from torch_dedup.planning.orders import Duplicates, Integers, Mask, More, Offer, Retain, Tokenize, ToWorker
from torch_dedup.planning.progress_marks import ProgressMarks
from torch_dedup.planning.screening import Screen, excluded_rows
from torch_dedup.planning.stats import Reason

# How far a worker with nothing new may read ahead of its turns. Without a bound, an endless one would spin.
MOST_READ_AHEAD = 1 << 20
_TOKENIZED_AT_ONCE = 512
_NEW_IN_ANOTHER_ORDER = 256
_NO_LENGTHS = np.empty((0, 2), np.int64)


@dataclass(slots=True)
class Candidates:
    """The records of one offer that may yet be kept. The first `judged` of them have had their turn."""

    stop: int  # The position at which the offer ends.
    records: Fingerprints
    positions: Integers
    held: int  # How many of the offer's records the worker still holds.
    judged: int = 0
    lengths: Integers = field(default_factory=lambda: _NO_LENGTHS)  # Of the first ones, as far as is known.
    kept: list[Integers] = field(default_factory=list)

    def narrow(self, rows: Integers) -> None:
        self.records, self.positions = self.records[rows], self.positions[rows]

    def drop(self, mask: Mask) -> None:
        self.narrow(np.flatnonzero(~mask))  # Indexing by a mask mispredicts a branch for each change in it.


class Queue:
    """`resumed` is the worker's place in the checkpoint. Its own positions start from 0 again, as it replays."""

    def __init__(
        self,
        name: tuple[int, int, int],
        resumed: Place,
        bookmarks: Mapping[int, SavedBookmark],
        screen: Screen,
        send: Callable[[ToWorker], None],
    ) -> None:
        self.replica, self.worker, self.source = name
        self.resumed, self.send, self._screen = resumed, send, screen
        self.waiting: deque[Candidates] = deque()
        self.offered = self.walked = self.settled = 0
        self.fresh = resumed.fresh
        self.size = 0  # Candidates that are not judged yet.
        self.complete = False  # The worker has offered its last record,
        self.ended = False  # and a turn has come to the end.
        self.failure: str | None = None
        self.audited_exclusions: set[int] = set()
        self.marks = ProgressMarks(bookmarks)
        self._unscreened: list[Candidates] = []
        self._asked_at = -1
        self._tokenizing: Candidates | None = None
        self._mean_length = 0.0

    @property
    def reached(self) -> int:
        """Where the worker would stand if the job had not been interrupted."""
        return max(self.walked, self.resumed.walked)

    @property
    def caught_up(self) -> bool:
        # In the earlier order, no record before the checkpoint's place would be new. Many new ones mean another order.
        return self.offered >= self.resumed.settled or self.complete or self.size > _NEW_IN_ANOTHER_ORDER

    def add(self, offer: Offer) -> None:
        for mark in offer.marks:
            self.offered = self.marks.add_mark(mark, self.offered)
        start, count = self.offered, len(offer.records)
        self.offered, self.complete = start + count, offer.last
        self.marks.add_count(Reason.BAD_LINE, offer.bad_lines, self.offered)
        if not count:
            return
        candidates = Candidates(self.offered, offer.records, np.arange(start, self.offered), count)
        self._leave_out(candidates, offer)
        if self._screen.catching_up and self.offered > self.resumed.settled:
            self._cancel_replays(candidates, 0, self.resumed.settled)
            self._unscreened.append(candidates)
        else:
            self._cancel_replays(candidates, 0, self.offered)
            self._enqueue(candidates)

    def finish_catching_up(self) -> None:
        for candidates in self._unscreened:
            self._cancel_replays(candidates, self.resumed.settled, self.offered)
            self._enqueue(candidates)
        self._unscreened.clear()

    def _leave_out(self, candidates: Candidates, offer: Offer) -> None:
        unwanted, excluded = offer.filtered, excluded_rows(offer, self._screen.exclusion)
        if unwanted is not None:
            self.marks.add_drops(Reason.FILTERED, candidates.positions[unwanted])
        if excluded is not None and self._screen.settings.audit:
            self.audited_exclusions.update(candidates.positions[excluded].tolist())
        elif excluded is not None:
            self.marks.add_drops(Reason.EXCLUDED, candidates.positions[excluded])
            unwanted = excluded if unwanted is None else unwanted | excluded
        if unwanted is not None:
            candidates.drop(unwanted)

    def _cancel_replays(self, candidates: Candidates, start: int, stop: int) -> None:
        if self._screen.replays is None:
            return
        low, high = candidates.positions.searchsorted((start, stop))
        replayed = np.zeros(len(candidates.positions), np.bool_)
        replayed[low:high] = self._screen.replays.subtract(candidates.records.digests[low:high]) > 0
        if self.audited_exclusions:
            self.audited_exclusions.difference_update(candidates.positions[replayed].tolist())
        candidates.drop(replayed)

    def _enqueue(self, candidates: Candidates) -> None:
        # A worker that had ended should have nothing new, and the schedule must know that before its turn.
        if self.resumed.ended or self._screen.is_worth_a_preview(candidates.records):
            kept, near = self._screen.preview(candidates.records)
            if len(kept) < len(candidates.positions):
                self.note_duplicates(candidates.positions, kept, near)
                candidates.narrow(kept)
        self._retain(candidates, [candidates.positions])
        if len(candidates.positions):
            self.waiting.append(candidates)
            self.size += len(candidates.positions)

    def note_duplicates(self, positions: Integers, kept: Integers, near: Integers) -> None:
        """Of these positions, only the rows `kept` are not duplicates."""
        if len(near):
            self.marks.add_drops(Reason.NEAR, positions[near])
        if self._screen.settings.reports_duplicates:
            duplicates = np.delete(positions, kept)
            self.report(duplicates[duplicates >= self.resumed.walked])

    def report(self, duplicates: Integers) -> None:
        if len(duplicates):
            self.send(Duplicates(self.source, duplicates))

    def _retain(self, candidates: Candidates, positions: list[Integers]) -> None:
        if 2 * (count := sum(map(len, positions))) < candidates.held:
            candidates.held = count
            self.send(Retain(self.source, candidates.stop, np.concatenate(positions)))

    def advance(self, count: int, kept: Integers) -> None:
        """A turn is done with the next `count` candidates, and has kept these positions."""
        first = self.waiting[0]
        first.judged += count
        first.kept.append(kept)
        self.size -= count
        self.walked = max(self.walked, first.positions.item(first.judged - 1) + 1)
        if len(kept):
            self.fresh = max(self.fresh, kept.item(-1) + 1)
        if first.judged == len(first.positions):
            self._retain(self.waiting.popleft(), first.kept)

    def stay_at(self, position: int) -> None:
        """A turn has used part of the next candidate, which stays first in line."""
        self.walked, self.fresh = max(self.walked, position + 1), max(self.fresh, position + 1)

    def end(self) -> None:
        self.walked, self.ended = self.offered, True

    def end_turn(self) -> Move:
        self.settled = self.walked
        if self.waiting:
            self.settled = min(self.walked, self.waiting[0].positions.item(self.waiting[0].judged))
        bookmarks = self.marks.walk(self.settled, self.walked)
        # Until the replay is past the checkpoint, the checkpoint's counts are the further ones.
        is_past = self.ended or self.walked >= self.resumed.walked
        walked, dropped = (self.walked, self.marks.dropped) if is_past else (self.reached, self.resumed.dropped)
        place = Place(walked, self.settled, self.fresh, dropped, self.ended)
        return Move(self.replica, self.worker, self.source, place, bookmarks)

    def ask(self, records: int) -> None:
        if self._asked_at != self.offered and not self.complete:
            self._asked_at = self.offered
            self.send(More(self.source, self.offered, records))

    def top_up(self) -> None:
        """Ask for what the next turn will need, so that all workers read at once."""
        settings = self._screen.settings
        lacking = self._tokenize_ahead(2 * settings.capacity) if settings.packing else settings.capacity - self.size
        if lacking > 0 and not self._unscreened and self.offered < max(self.reached, self.fresh) + MOST_READ_AHEAD:
            self.ask(lacking)

    def _tokenize_ahead(self, tokens: int) -> int:
        """Have documents of about `tokens` tokenized. Returns how many the worker must read first."""
        if self._tokenizing is not None:
            return 0
        for candidates in self.waiting:
            tokens -= int(candidates.lengths[candidates.judged :, 0].sum())
            if tokens > 0 and len(candidates.lengths) < len(candidates.positions):
                self.tokenize(candidates, tokens)
                return 0
        return self.documents_for(tokens) if tokens > 0 else 0

    def documents_for(self, tokens: int) -> int:
        return min(_TOKENIZED_AT_ONCE, int(tokens / self._mean_length) + 1) if self._mean_length else 4

    def tokenize(self, candidates: Candidates, tokens: int) -> None:
        if self._tokenizing is None:
            self._tokenizing = candidates
            positions = candidates.positions[len(candidates.lengths) :][: self.documents_for(tokens)]
            self.send(Tokenize(self.source, positions))

    def add_lengths(self, lengths: Integers) -> None:
        assert self._tokenizing is not None
        self._tokenizing.lengths = np.concatenate([self._tokenizing.lengths, lengths])
        self._tokenizing = None
        self._mean_length = max(1.0, float(lengths[:, 0].mean()))
