"""What the two-stage set asks of a rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torch_dedup.hashing.fingerprints import Fingerprints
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
