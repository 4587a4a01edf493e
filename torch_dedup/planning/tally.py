"""The counts of one source, which come out the same with and without a resume."""

import numpy as np

from torch_dedup.index.base import Verdict
from torch_dedup.planning.cursor import Place, SourceCursor
from torch_dedup.planning.orders import Integers
from torch_dedup.planning.queues import Queue
from torch_dedup.planning.settings import Settings
from torch_dedup.planning.stats import NONE_DROPPED, Reason, Stats


class Tally:
    """A replayed record looks like a duplicate, so duplicates are not counted as they come.

    They are what remains of the records walked once all others are subtracted. While a resume replays, no count
    falls below the checkpoint's.
    """

    def __init__(self, cursor: SourceCursor, settings: Settings) -> None:
        self._saved, self._settings = cursor.stats, settings
        self.begun = 0  # Records that this launch has put into a batch.
        self._delivered: tuple[int, ...] = cursor.stats
        self._begun_when_delivered = 0
        self.tokens, self.repeated = cursor.stats.tokens, cursor.stats.repeated
        # Sums over the workers, each of whose last contribution is kept, so that a turn costs the same at any size.
        places = [place for places in cursor.places for place in places]
        self._last: dict[Queue, tuple[Place, int]] = {}
        self._reached = sum(place.walked for place in places)
        self._walked = 0
        self._dropped = [sum(counts) for counts in zip(NONE_DROPPED, *(place.dropped for place in places), strict=True)]
        self._audited_duplicates = self._audited_near = self._audited_exclusions = 0

    def add_turn(self, queue: Queue, place: Place) -> None:
        before, walked = self._last.get(queue) or (queue.resumed, 0)
        self._last[queue] = place, queue.walked
        self._reached += place.walked - before.walked
        self._walked += queue.walked - walked
        if place.dropped is not before.dropped:
            for reason in Reason:
                self._dropped[reason] += place.dropped[reason] - before.dropped[reason]

    def add_audit(self, queue: Queue, positions: Integers, verdict: Verdict) -> None:
        """All these records are trained on. Count what would have become of them."""
        hits = queue.audited_exclusions.intersection(positions.tolist())
        queue.audited_exclusions -= hits
        duplicates = ~np.isin(positions, list(hits))
        duplicates[verdict.kept] = False
        near = int(duplicates[verdict.near].sum())
        self._audited_exclusions += len(hits)
        self._audited_near += near
        self._audited_duplicates += int(duplicates.sum()) - near
        if self._settings.reports_duplicates:
            queue.report(positions[duplicates])

    def deliver(self) -> tuple[int, ...]:
        """The fields of `Stats`, for a step that delivers all records begun so far."""
        saved = self._saved
        unique, (filtered, excluded, near, bad_lines) = saved.unique + self.begun, self._dropped
        duplicates = self._reached - unique - filtered - excluded - near
        if self._settings.audit:
            unique -= self._audited_duplicates + self._audited_near + self._audited_exclusions
            excluded = saved.excluded + self._audited_exclusions
            near = saved.near_duplicates + self._audited_near
            duplicates = saved.duplicates + self._audited_duplicates
        replayed = 0
        if saved.records:
            if duplicates < 0:  # Some were trained on before they were excluded.
                excluded, duplicates = excluded + duplicates, 0
            filtered, excluded, near = (
                max(filtered, saved.filtered),
                max(excluded, saved.excluded),
                max(near, saved.near_duplicates),
            )
            duplicates, bad_lines = max(duplicates, saved.duplicates), max(bad_lines, saved.bad_lines)
            replayed = self._replayed
        records = unique + duplicates + near + excluded + filtered
        self._begun_when_delivered = self.begun
        counts = records, unique, duplicates, excluded, 0, self.repeated, replayed, near, filtered, bad_lines
        self._delivered = *counts, self.tokens
        return self._delivered

    @property
    def _replayed(self) -> int:
        return min(self._saved.records, self._walked - self.begun)

    def final(self, cut_short: int) -> Stats:
        """The pass's totals. Records begun since the last delivery are left out, as are `cut_short` documents' ends."""
        delivered = Stats._make(self._delivered)
        stats = delivered._replace(
            unique=max(0, delivered.unique - cut_short),
            dropped_last=self.begun - self._begun_when_delivered + min(cut_short, delivered.unique),
            replayed=self._replayed,
            bad_lines=self._dropped[Reason.BAD_LINE],
        )
        kept = stats.unique + stats.dropped_last
        if self._settings.audit:
            filtered = self._dropped[Reason.FILTERED]
            others = stats.duplicates + stats.near_duplicates + stats.excluded + filtered
            return stats._replace(records=kept + others, filtered=filtered)
        # A record that was trained on before it was filtered or excluded counts only as trained on.
        dropped = max(0, self._reached - kept)
        filtered = min(self._dropped[Reason.FILTERED], dropped)
        excluded = min(self._dropped[Reason.EXCLUDED], dropped - filtered)
        near = min(self._dropped[Reason.NEAR], dropped - filtered - excluded)
        duplicates = dropped - filtered - excluded - near
        return stats._replace(
            records=kept + dropped, duplicates=duplicates, excluded=excluded, near_duplicates=near, filtered=filtered
        )
