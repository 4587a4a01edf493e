"""Which records may still be trained on: the digests that are committed or staged, and the rule on repeats."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from torch_dedup.pipeline.messages import Digests, Integers, Rules
from torch_dedup.tables import DigestCounter, DigestSet

Mask = NDArray[np.bool_]
History = Iterable[tuple[Digests, bool]]  # Blocks, each with whether it is of this pass.


class Sieve(ABC):
    @abstractmethod
    def restore(self, history: History, expected: int) -> None:
        """Take in digests that were committed before, about `expected` of them."""

    @abstractmethod
    def spent(self, digests: Digests) -> Mask:
        """Where `admit` would refuse now."""

    @abstractmethod
    def admit(self, digests: Digests, wanted: int) -> Integers:
        """Stage digests in order until `wanted` are staged, and return their indices."""

    @abstractmethod
    def release(self, digests: Digests) -> None:
        """Undo `admit`."""

    @abstractmethod
    def untrained(self, digests: Digests) -> int:
        """How many of these released records could still have been admitted."""

    def replayed(self, digests: Digests) -> Mask | None:
        """Match records with the commits of this pass, each commit once. None if there is no need."""
        return None


class OnceSieve(Sieve):
    def __init__(self, tell_replays: bool = False) -> None:
        self._taken = DigestSet(inherit=False)
        self._unmet = DigestCounter(inherit=False) if tell_replays else None

    def restore(self, history: History, expected: int) -> None:
        def blocks() -> Iterator[Digests]:
            for digests, this_pass in history:
                if this_pass and self._unmet is not None:
                    self._unmet.add(digests)
                yield digests

        self._taken.reserve(len(self._taken) + expected)
        self._taken.load(blocks())

    def spent(self, digests: Digests) -> Mask:
        return self._taken.contains(digests)

    def admit(self, digests: Digests, wanted: int) -> Integers:
        return self._taken.insert_until(digests, wanted)

    def release(self, digests: Digests) -> None:
        self._taken.remove(digests)

    def untrained(self, digests: Digests) -> int:
        return len(np.unique(digests[~self.spent(digests)]))

    def replayed(self, digests: Digests) -> Mask | None:
        return None if self._unmet is None else self._unmet.subtract(digests) > 0


class CountingSieve(Sieve):
    """Admits each digest up to `limit` times.

    A record that is read again after a resume must not pass for one more occurrence, so each commit of the
    pass first cancels one.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._taken = DigestCounter(inherit=False)
        self._unmet = DigestCounter(inherit=False)

    def restore(self, history: History, expected: int) -> None:
        for digests, this_pass in history:
            self._taken.add(digests)
            if this_pass:
                self._unmet.add(digests)

    def spent(self, digests: Digests) -> Mask:
        return self._taken.get(digests) >= self._limit

    def admit(self, digests: Digests, wanted: int) -> Integers:
        admitted, start = [np.empty(0, np.int64)], 0
        while wanted and start < len(digests):
            run = digests[start : start + wanted]
            allowed = self._taken.add(run) < self._limit
            self._taken.subtract(run[~allowed])
            admitted.append(np.flatnonzero(allowed) + start)
            start += len(run)
            wanted -= len(admitted[-1])
        return np.concatenate(admitted)

    def release(self, digests: Digests) -> None:
        self._taken.subtract(digests)

    def untrained(self, digests: Digests) -> int:
        admitted = digests[self.admit(digests, len(digests))]
        self.release(admitted)
        return len(admitted)

    def replayed(self, digests: Digests) -> Mask:
        return self._unmet.subtract(digests) > 0

    def earlier(self, digests: Digests) -> Integers:
        """For the digests admitted last, how often each had been admitted before."""
        self.release(digests)
        return self._taken.add(digests)


def make_sieve(rules: Rules, tell_replays: bool = False) -> Sieve:
    if rules.counts_repeats:
        return CountingSieve(np.iinfo(np.int64).max if rules.audit else rules.max_repeats)
    return OnceSieve(tell_replays)
