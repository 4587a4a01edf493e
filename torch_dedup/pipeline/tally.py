"""Counts that come out the same with and without a resume."""

import numpy as np

from torch_dedup.pipeline.backlog import Backlog, Screen
from torch_dedup.pipeline.cursor import Cursor, Turn
from torch_dedup.pipeline.messages import Digests, Integers
from torch_dedup.pipeline.sieve import CountingSieve
from torch_dedup.pipeline.stats import Stats


class Tally:
    """A replayed record looks like a duplicate, so duplicates are not counted as they come.

    They are what remains of the records walked once the others are subtracted, and never fewer than the
    checkpoint had seen.
    """

    def __init__(self, cursor: Cursor, screen: Screen) -> None:
        self._saved, self._screen = cursor.stats, screen
        self._lanes = {lane: (*place, 0) for lane, place in cursor.places.items()}
        self._reached = sum(place.walked for place in cursor.places.values())
        self._excluded = sum(place.excluded for place in cursor.places.values())
        self._waiting = sum(place.waiting for place in cursor.places.values())
        self._walked = self._kept = 0
        self._audited_duplicates = self._audited_exclusions = 0
        self.repeated = self._saved.repeated

    def add_turn(self, lane: Backlog, turn: Turn) -> None:
        reached, _, _, excluded, waiting = place = turn[2]
        was_reached, _, _, was_excluded, was_waiting, was_walked = self._lanes.get(turn[:2], (0,) * 6)
        self._lanes[turn[:2]] = *place, lane.walked
        self._reached += reached - was_reached
        self._excluded += excluded - was_excluded
        self._waiting += waiting - was_waiting
        self._walked += lane.walked - was_walked

    def add_kept(self, lane: Backlog, digests: Digests, positions: Integers) -> None:
        self._kept += len(digests)
        sieve = self._screen.sieve
        if self._screen.rules.audit and isinstance(sieve, CountingSieve):
            hits = lane.audited_exclusions.intersection(positions.tolist())
            lane.audited_exclusions -= hits
            repeats = (sieve.earlier(digests) >= self._screen.rules.max_repeats) & ~np.isin(positions, list(hits))
            self._audited_exclusions += len(hits)
            self._audited_duplicates += int(repeats.sum())
            if self._screen.rules.reports_duplicates:
                lane.report_duplicates(positions[repeats], anywhere=True)

    def final(self, last: Stats, dropped_last: int) -> Stats:
        """The pass's totals. `last` is those of its last step, since which nothing was delivered."""
        if self._screen.rules.audit:
            return last._replace(records=sum(last[1:4]) + dropped_last, dropped_last=dropped_last)
        dropped = max(0, self._walked - last.unique - dropped_last)
        # A record that was trained on before it was excluded is in both counts.
        excluded = min(self._excluded, dropped)
        records = last.unique + dropped + dropped_last
        return Stats(records, last.unique, dropped - excluded, excluded, dropped_last, self.repeated, self._replayed)

    @property
    def _replayed(self) -> int:
        return min(self._saved.records, self._walked - self._kept)

    def stats(self) -> Stats:
        saved = self._saved
        unique = saved.unique + self._kept
        if self._screen.rules.audit:
            unique -= self._audited_duplicates + self._audited_exclusions
            duplicates = saved.duplicates + self._audited_duplicates
            excluded = saved.excluded + self._audited_exclusions
        else:
            dropped = self._reached - unique - self._waiting
            excluded = max(saved.excluded, min(self._excluded, dropped))
            duplicates = max(saved.duplicates, dropped - excluded)
        return Stats(unique + duplicates + excluded, unique, duplicates, excluded, 0, self.repeated, self._replayed)
