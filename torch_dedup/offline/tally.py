"""The counts that each partition makes, and that add up to a report."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torch_dedup.offline.exchange import Integers, Rows
from torch_dedup.offline.exclusions import add_counts
from torch_dedup.offline.inputs import Layout


class TallyOptions(NamedTuple):
    top: int = 0  # How many of the most repeated records to find.
    step: int = 1 << 62  # Duplicates are counted in runs of so many positions.
    blanks: tuple[int, ...] = ()  # The digests of keys that hold nothing.


class Leader(NamedTuple):
    times: int
    position: int  # Of its first copy.
    digest: int


@dataclass
class Tally:
    """Excluded records count as all others do, and once more as excluded."""

    by_file: dict[int, int] = field(default_factory=dict)  # Duplicates, by the file's number.
    by_step: dict[int, int] = field(default_factory=dict)
    by_times: dict[int, int] = field(default_factory=dict)  # Distinct records, by how often they occur.
    blanks: dict[int, int] = field(default_factory=dict)  # Records, by digest.
    leaders: list[Leader] = field(default_factory=list)
    excluded: int = 0
    excluded_distinct: int = 0
    distinct_without: list[int] = field(default_factory=list)  # For each group of columns that may be IDs.

    @property
    def distinct(self) -> int:
        return sum(self.by_times.values())

    def count_duplicates(self, positions: Integers, layout: Layout, options: TallyOptions) -> None:
        add_counts(self.by_file, _counts(layout.file_of(positions)))
        add_counts(self.by_step, _counts(positions // options.step))

    def count_distinct(self, firsts: Rows, times: Integers, options: TallyOptions) -> None:
        """Once a partition, with the first row of each of its records."""
        digests, positions = firsts["digest"], firsts["place"]
        repeated = np.flatnonzero(times > 1)
        self.by_times = _counts(times[repeated])
        if len(repeated) < len(times):
            self.by_times[1] = len(times) - len(repeated)
        blank = np.isin(digests, np.array(options.blanks, np.uint64))
        self.blanks = dict(zip(digests[blank].tolist(), times[blank].tolist(), strict=True))
        self.excluded, self.excluded_distinct = int(times[firsts["excluded"]].sum()), int(firsts["excluded"].sum())
        if options.top:
            best = repeated[np.lexsort((positions[repeated], -times[repeated]))[: options.top]]
            self.leaders = list(map(Leader, times[best].tolist(), positions[best].tolist(), digests[best].tolist()))

    def merge(self, other: "Tally", options: TallyOptions) -> None:
        add_counts(self.by_file, other.by_file)
        add_counts(self.by_step, other.by_step)
        add_counts(self.by_times, other.by_times)
        add_counts(self.blanks, other.blanks)
        self.leaders = sorted(self.leaders + other.leaders, key=lambda each: (-each.times, each.position))[
            : options.top
        ]
        self.excluded += other.excluded
        self.excluded_distinct += other.excluded_distinct
        self.distinct_without = list(map(sum, zip(self.distinct_without, other.distinct_without, strict=True)))


def _counts(values: Integers) -> dict[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))
