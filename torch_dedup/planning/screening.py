"""Drops records as soon as they are offered, ahead of their turn, so that their worker can let go of them."""

from collections.abc import Iterable
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.index.base import Verdict
from torch_dedup.index.two_stage import TwoStageSet
from torch_dedup.planning.cursor import Unfinished
from torch_dedup.planning.orders import Mask, Offer
from torch_dedup.planning.settings import Settings
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.tables import DigestCounter

_SAMPLE = 64


def excluded_rows(offer: Offer, exclusion: Exclusion | None) -> Mask | None:
    excluded = offer.excluded
    if exclusion is not None:
        listed = exclusion.matches(offer.records.digests, offer.exclusion_digests)
        excluded = listed if excluded is None else excluded | listed
    return excluded if excluded is None or offer.filtered is None else excluded & ~offer.filtered


class Screen:
    """What all queues of a pass judge their records by.

    `replays` counts the records that this pass has committed. It is given where the set cannot tell a record that
    is read again after a resume from one more copy of it. A record that is
    offered while its count is above 0 is taken for one that was trained on: it is dropped, and the count falls.
    """

    def __init__(
        self,
        settings: Settings,
        two_stage: TwoStageSet,
        unfinished: Iterable[Unfinished] = (),
        exclusion: Exclusion | None = None,
        replays: DigestCounter | None = None,
    ) -> None:
        self.settings, self.two_stage, self.exclusion, self.replays = settings, two_stage, exclusion, replays
        # Tokens used, by digest and content. Whichever worker meets such a document next carries on with it, so
        # that the rest of it has no owner that a resume could lose.
        self.unfinished = {(digest, content): used for digest, content, used in unfinished}
        if exclusion is not None and self.unfinished and not settings.audit:
            are_excluded = exclusion.matches(self._unfinished_digests(), None)
            self.unfinished = dict(compress(self.unfinished.items(), ~are_excluded))
        if replays is not None:
            replays.subtract(self._unfinished_digests())
        # While set, only records from before the checkpoint cancel commits. That repeats the earlier order.
        self.catching_up = settings.counts_repeats

    def _unfinished_digests(self) -> NDArray[np.uint64]:
        return np.array([digest for digest, _ in self.unfinished], np.uint64)

    def may_be_unfinished(self, records: Fingerprints) -> Mask:
        return np.isin(records.digests, self._unfinished_digests())

    def preview(self, records: Fingerprints) -> Verdict:
        """The records that their turn may yet keep."""
        if self.settings.audit:
            return Verdict(np.arange(len(records)))
        verdict = self.two_stage.preview(records)
        if self.unfinished:
            return verdict._replace(kept=np.union1d(verdict.kept, np.flatnonzero(self.may_be_unfinished(records))))
        return verdict

    def is_worth_a_preview(self, records: Fingerprints) -> bool:
        """A preview looks each record up a second time. That pays if it spares tokenizing, or drops many."""
        if self.settings.packing or self.settings.counts_repeats or len(records) < 16 * _SAMPLE:
            return True
        sample = records[np.arange(0, len(records), len(records) // _SAMPLE)]
        return 3 * len(self.two_stage.preview(sample).kept) < 2 * len(sample)
