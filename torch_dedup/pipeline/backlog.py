"""The arbiter's view of one lane: the digests that it has offered and no turn has judged yet."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_dedup.pipeline.cursor import Mark, Place, Turn
from torch_dedup.pipeline.messages import (
    Bookmark,
    Digests,
    Duplicates,
    Integers,
    More,
    Offer,
    Retain,
    Rules,
    Weigh,
)
from torch_dedup.pipeline.restoring import Restorer
from torch_dedup.pipeline.sieve import Mask, Sieve
from torch_dedup.tables import DigestSet

# How far a lane with nothing new may read ahead of its turns. Without a bound, an endless one would spin.
LEAD = 1 << 20
_WEIGHED_AT_ONCE = 512
_SAMPLE = 64
_MOST_GATHERED = 32  # Offers, whose records the lane must hold meanwhile.
NO_WEIGHTS = np.empty((0, 2), np.int64)


@dataclass
class Screen:
    """What the lanes of a pass share to refuse records ahead of their turn."""

    rules: Rules
    sieve: Sieve
    restorer: Restorer
    excluded: DigestSet | None = None
    # Digests of the unfinished turn, which it may yet release. They are no ground for refusing others.
    tentative: list[Digests] = field(default_factory=list)
    # While set, only records from before the checkpoint may be matched with its commits.
    catching_up: bool = False
    # While set, the sieve is empty, and offers wait until it is restored for them.
    gathering: bool = False

    def is_worth_sifting(self, digests: Digests) -> bool:
        """Sifting looks each digest up a second time. That pays if it spares tokenizing, or refuses many."""
        return bool(self.rules.packing) or self.rules.counts_repeats or self._holds_many_spent(digests)

    def _holds_many_spent(self, digests: Digests) -> bool:
        if len(digests) < 16 * _SAMPLE:
            return True  # Finding out would cost as much as sifting.
        sample = self.sieve.spent(digests[:: len(digests) // _SAMPLE])
        return bool(3 * np.count_nonzero(sample) > len(sample))


@dataclass(slots=True)
class Stretch:
    """The candidates of one offer, in order; `taken` of them have been judged."""

    stop: int  # 0 for records that a turn has put back.
    digests: Digests
    positions: Integers
    held: int = 0  # How many of the offer's records the lane still holds.
    taken: int = 0
    weights: Integers = field(default_factory=lambda: NO_WEIGHTS)
    kept: list[Integers] = field(default_factory=list)


class Backlog:
    def __init__(self, replica: int, worker: int, resumed: Place, screen: Screen, send: Callable[[Any], None]) -> None:
        self.replica, self.worker, self.resumed, self.send = replica, worker, resumed, send
        self._screen = screen
        self.stretches: deque[Stretch] = deque()
        self.offered = 0
        self.walked = self.settled = 0
        self.fresh = resumed.fresh
        self.candidates = 0
        self.complete = False
        self.failure: str | None = None
        self.audited_exclusions: set[int] = set()
        self._unscreened: list[Stretch] = []
        self._asked_at = -1
        self.weighing: Stretch | None = None
        self._mean_weight = 0.0
        self._marks: deque[tuple[int, Mark]] = deque()
        self._exclusions: deque[Integers] = deque()
        self._excluded_offered = self._excluded_before_part = self._excluded_walked = 0

    @property
    def reached(self) -> int:
        """Where the lane would stand if the job had not been interrupted."""
        return max(self.walked, self.resumed.walked)

    @property
    def caught_up(self) -> bool:
        # Many candidates from before the checkpoint show that the source has changed its order.
        return self.offered >= self.resumed.settled or self.complete or self.candidates > 256

    @property
    def gathered(self) -> list[Digests]:
        return [stretch.digests for stretch in self._unscreened]

    @property
    def lasts_a_turn(self) -> bool:
        """Whether its first turn is likely to need no further offer."""
        rules = self._screen.rules
        return self.complete or self.offered > self.resumed.walked + (0 if rules.packing else 2 * rules.capacity)

    @property
    def has_gathered(self) -> bool:
        return self.lasts_a_turn or self.failure is not None or len(self._unscreened) >= _MOST_GATHERED

    def add(self, offer: Offer) -> None:
        self._note_marks(offer)
        start = self.offered + offer.skipped
        self.offered = start + len(offer.digests)
        self.complete = offer.last
        stretch = Stretch(self.offered, offer.digests, np.arange(start, self.offered), len(offer.digests))
        if not stretch.held:
            return
        self._exclude(stretch, offer)
        if self._screen.gathering:
            self._unscreened.append(stretch)
            return
        self._screen.restorer.finish()
        if self._screen.catching_up and self.offered > self.resumed.settled:
            self._cancel_replays(stretch, 0, self.resumed.settled)
            self._unscreened.append(stretch)
        else:
            self._cancel_replays(stretch, 0, self.offered)
            self._sift(stretch)

    def screen_waiting_offers(self) -> None:
        for stretch in self._unscreened:
            self._cancel_replays(stretch, self.resumed.settled, self.offered)
            self._sift(stretch)
        self._unscreened.clear()

    def _note_marks(self, offer: Offer) -> None:
        if offer.finished_part:
            name, part = offer.finished_part
            part = part._replace(excluded=self._excluded_offered - self._excluded_before_part)
            self._marks.append((self.offered, (name, part)))
        start = self.offered + offer.skipped
        if offer.skipped_excluded:
            self._excluded_offered += offer.skipped_excluded
            self._exclusions.append(np.broadcast_to(np.int64(start - 1), offer.skipped_excluded))
        if offer.finished_part or offer.skipped:
            self._excluded_before_part = self._excluded_offered
        if offer.state is not None:
            self._marks.append((start, Bookmark(start, offer.state, self._excluded_offered)))

    def _exclude(self, stretch: Stretch, offer: Offer) -> None:
        if self._screen.excluded is None:
            return
        digests = offer.digests if offer.exclusion_digests is None else offer.exclusion_digests
        hits = self._screen.excluded.contains(digests)
        positions = stretch.positions[hits]
        if self._screen.rules.audit:
            self.audited_exclusions.update(positions.tolist())
        elif len(positions):
            self._excluded_offered += len(positions)
            self._exclusions.append(positions)
            _drop(stretch, hits)

    def _cancel_replays(self, stretch: Stretch, start: int, stop: int) -> None:
        low, high = stretch.positions.searchsorted((start, stop))
        replayed = self._screen.sieve.replayed(stretch.digests[low:high])
        if replayed is not None:
            hits = np.zeros(len(stretch.digests), np.bool_)
            hits[low:high] = replayed
            if self.audited_exclusions:
                self.audited_exclusions.difference_update(stretch.positions[hits].tolist())
            _drop(stretch, hits)

    def _sift(self, stretch: Stretch) -> None:
        if self._screen.is_worth_sifting(stretch.digests):
            spent = self._screen.sieve.spent(stretch.digests)
            if self._screen.tentative:
                spent &= ~np.isin(stretch.digests, np.concatenate(self._screen.tentative))
            if spent.any():
                if self._screen.rules.reports_duplicates:
                    self.report_duplicates(stretch.positions[spent])
                _drop(stretch, spent)
        self._retain(stretch, [stretch.positions])
        if len(stretch.digests):
            self.stretches.append(stretch)
            self.candidates += len(stretch.digests)

    def _retain(self, stretch: Stretch, positions: list[Integers]) -> None:
        if 2 * (count := sum(map(len, positions))) < stretch.held:
            stretch.held = count
            self.send(Retain(stretch.stop, np.concatenate(positions)))

    def report_duplicates(self, positions: Integers, anywhere: bool = False) -> None:
        if not anywhere:
            positions = positions[positions >= self.resumed.walked]
        if len(positions):
            self.send(Duplicates(positions))

    def advance(self, count: int, kept: Integers) -> None:
        """A turn has judged the next `count` candidates, and kept these positions."""
        stretch = self.stretches[0]
        if self._screen.rules.reports_duplicates:
            self.report_duplicates(np.setdiff1d(stretch.positions[stretch.taken :][:count], kept))
        stretch.taken += count
        stretch.kept.append(kept)
        self.candidates -= count
        self.walked = max(self.walked, stretch.positions.item(stretch.taken - 1) + 1)
        if len(kept):
            self.fresh = max(self.fresh, kept.item(-1) + 1)
        if stretch.taken == len(stretch.digests):
            self._retain(self.stretches.popleft(), stretch.kept)

    def put_back(self, digests: Digests, positions: Integers, weights: Integers) -> None:
        self.stretches.appendleft(Stretch(0, digests, positions, weights=weights))
        self.candidates += len(digests)

    def end_turn(self) -> Turn:
        settled, waiting = self.walked, 0
        for stretch in self.stretches:
            if stretch.stop:
                break
            settled = min(settled, int(stretch.positions[stretch.taken]))
            waiting += len(stretch.positions) - stretch.taken
        self.settled = settled
        marks = []
        while self._marks and self._marks[0][0] <= settled:
            marks.append(self._marks.popleft()[1])
        while self._exclusions and self._exclusions[0][0] < self.walked:
            positions = self._exclusions.popleft()
            count = len(positions) if positions[-1] < self.walked else int(positions.searchsorted(self.walked))
            self._excluded_walked += count
            if count < len(positions):
                self._exclusions.appendleft(positions[count:])
        excluded = max(self._excluded_walked, self.resumed.excluded)
        return self.replica, self.worker, (self.reached, settled, self.fresh, excluded, waiting), tuple(marks)

    def ask(self, records: int) -> None:
        if self._asked_at != self.offered and not self.complete:
            self._asked_at = self.offered
            self.send(More(self.offered, records))

    def top_up(self) -> None:
        """Ask for what the next turn will need, so that all lanes read at once."""
        rules = self._screen.rules
        if self._screen.gathering:
            if not self.has_gathered:
                self.ask(1)
            return
        lacking = rules.capacity - self.candidates
        if rules.packing:
            lacking = self._weigh_ahead(2 * rules.capacity)
        if lacking > 0 and not self._unscreened and self.offered < max(self.reached, self.fresh) + LEAD:
            self.ask(lacking)

    def _weigh_ahead(self, tokens: int) -> int:
        """Have about `tokens` weighed. Returns how many documents the lane must read first."""
        if self.weighing is not None:
            return 0
        for stretch in self.stretches:
            tokens -= int(stretch.weights[stretch.taken :, 0].sum())
            if tokens > 0 and len(stretch.weights) < len(stretch.digests):
                self.weigh(stretch, tokens)
                return 0
        return self.documents_for(tokens) if tokens > 0 else 0

    def documents_for(self, tokens: int) -> int:
        return min(_WEIGHED_AT_ONCE, int(tokens / self._mean_weight) + 1) if self._mean_weight else 4

    def weigh(self, stretch: Stretch, tokens: int) -> None:
        if self.weighing is None:
            self.weighing = stretch
            self.send(Weigh(stretch.positions[len(stretch.weights) :][: self.documents_for(tokens)]))

    def add_weights(self, weights: Integers) -> None:
        assert self.weighing is not None
        self.weighing.weights = np.concatenate([self.weighing.weights, weights])
        self.weighing = None
        self._mean_weight = max(1.0, float(weights[:, 0].mean()))


def _drop(stretch: Stretch, mask: Mask) -> None:
    others = np.flatnonzero(~mask)  # Indexing by a mask mispredicts a branch for each change in it.
    stretch.digests, stretch.positions = stretch.digests[others], stretch.positions[others]
