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

    def stats(self) -> Stats:
        saved, counts = self._saved, self._dropped
        unique = saved.unique + self.begun
        filtered = max(saved.filtered, counts[Reason.FILTERED])
        if self._settings.audit:
            unique -= self._audited_duplicates + self._audited_near + self._audited_exclusions
            excluded = saved.excluded + self._audited_exclusions
            near = saved.near_duplicates + self._audited_near
            duplicates = saved.duplicates + self._audited_duplicates
        else:
            dropped = self._reached - unique - filtered
            excluded = max(saved.excluded, min(counts[Reason.EXCLUDED], dropped))
            near = max(saved.near_duplicates, min(counts[Reason.NEAR], dropped - excluded))
            duplicates = max(saved.duplicates, dropped - excluded - near)
        records = unique + duplicates + near + excluded + filtered
        replayed = min(saved.records, self._walked - self.begun)
        bad_lines = max(saved.bad_lines, counts[Reason.BAD_LINE])
        return Stats(
            records, unique, duplicates, excluded, 0, self.repeated, replayed, near, filtered, bad_lines, self.tokens
        )

    def final(self, delivered: Stats, left_out: int, cut_short: int) -> Stats:
        """The pass's totals.

        `delivered` is the counts as of the last step. Since then `left_out` records were put into batches that
        will not be delivered, and `cut_short` documents were continued in those.
        """
        stats = delivered._replace(
            unique=max(0, delivered.unique - cut_short),
            dropped_last=left_out + min(cut_short, delivered.unique),
            replayed=self.stats().replayed,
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
