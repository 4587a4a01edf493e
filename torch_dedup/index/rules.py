"""The rules by which the two-stage set keeps or drops a record. Each holds what it has kept so far."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.tables import DigestCounter, DigestSet
from torch_dedup.tables.digest_tables import Integers

NO_ROWS = np.empty(0, np.int64)


class Verdict(NamedTuple):
    """Ascending row numbers. The judged rows that are in neither list equal a record that was kept."""

    kept: Integers
    near: Integers = NO_ROWS  # Dropped for being similar to a record that was kept.


class Rule(ABC):
    @abstractmethod
    def load(self, blocks: Iterable[Fingerprints], expected: int) -> None:
        """Take in about `expected` records that were kept before, in the order in which they were kept."""

    @abstractmethod
    def admit(self, records: Fingerprints, wanted: int) -> Verdict:
        """Judge the records in order, and stop right after the `wanted`-th that is kept."""

    @abstractmethod
    def preview(self, records: Fingerprints) -> Verdict:
        """Judge each record by itself, and keep none. Admitting others never saves a record that this drops."""

    @abstractmethod
    def release(self, records: Fingerprints) -> None:
        """Undo `admit` for records that it kept."""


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


def make_rule(max_repeats: int = 1) -> Rule:
    return Once() if max_repeats == 1 else Repeats(max_repeats)
