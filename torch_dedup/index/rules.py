"""The rules by which the two-stage set keeps or drops a record. Each holds what it has kept so far."""

from collections.abc import Iterable

import numpy as np

from torch_dedup.errors import SetupError
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.index.base import NO_ROWS, Rule, Verdict
from torch_dedup.index.near import Near
from torch_dedup.tables import DigestCounter, DigestSet

__all__ = ["NO_ROWS", "Near", "Once", "Repeats", "Rule", "Verdict", "make_rule"]


class Once(Rule):
    """Keeps the first of equal records."""

    def __init__(self, *, inherit: bool = False) -> None:
        self._kept = DigestSet(inherit=inherit)

    def __len__(self) -> int:
        return len(self._kept)

    def load(self, blocks: Iterable[Fingerprints], expected: int) -> None:
        self._kept.reserve(len(self._kept) + expected)
        self._kept.load(block.digests for block in blocks)

    def admit(self, records: Fingerprints, wanted: int) -> Verdict:
        if wanted >= len(records):  # Unlike the other call, this adds nothing if it is interrupted.
            return Verdict(np.flatnonzero(self._kept.insert(records.digests)))
        return Verdict(self._kept.insert_until(records.digests, wanted))

    def preview(self, records: Fingerprints) -> Verdict:
        return Verdict(np.flatnonzero(~self._kept.contains(records.digests)))

    def release(self, records: Fingerprints) -> None:
        self._kept.remove(records.digests)


class Repeats(Rule):
    """Keeps the first `limit` of equal records."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._counts = DigestCounter(inherit=False)

    def load(self, blocks: Iterable[Fingerprints], expected: int) -> None:
        for block in blocks:
            self._counts.add(block.digests)

    def admit(self, records: Fingerprints, wanted: int) -> Verdict:
        kept, start = [NO_ROWS], 0
        while wanted and start < len(records):
            digests = records.digests[start : start + wanted]
            allowed = self._counts.add(digests) < self._limit
            self._counts.subtract(digests[~allowed])
            kept.append(np.flatnonzero(allowed) + start)
            start += len(digests)
            wanted -= len(kept[-1])
        return Verdict(np.concatenate(kept))

    def preview(self, records: Fingerprints) -> Verdict:
        return Verdict(np.flatnonzero(self._counts.get(records.digests) < self._limit))

    def release(self, records: Fingerprints) -> None:
        self._counts.subtract(records.digests)


def make_rule(max_repeats: int = 1, near: float | None = None) -> Rule:
    if near is None:
        return Once() if max_repeats == 1 else Repeats(max_repeats)
    if max_repeats != 1:
        raise SetupError(
            f"near={near} keeps one of each group of similar records, so it cannot go with "
            f"max_repeats={max_repeats}. Leave out one of the two."
        )
    return Near(near)
