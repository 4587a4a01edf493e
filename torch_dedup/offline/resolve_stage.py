"""The second stage: finds the first of equal records. All copies of one are in the same partition, in order."""

from functools import partial
from typing import NamedTuple

import numpy as np

from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.index.rules import Once
from torch_dedup.index.two_stage import TwoStageSet
from torch_dedup.offline.drops import DROP, EXCLUDED, Drops
from torch_dedup.offline.exchange import Exchange, Integers, Rows, Spill, join, make_rows
from torch_dedup.offline.hash_stage import CHECKED_RECORD, ROW_BITS, Hashed
from torch_dedup.offline.job import Job, Task
from torch_dedup.offline.tally import Tally, TallyOptions
from torch_dedup.tables import DigestMap, DigestSet


class Resolved(NamedTuple):
    drops: Drops
    tally: Tally


def resolve(job: Job, hashed: Hashed, options: TallyOptions, *, list_drops: bool) -> Resolved:
    drops, tally = Drops([], []), Tally(distinct_without=[0] * len(hashed.without))
    resolve_partition = partial(_resolve, hashed, options, list_drops)
    for partition in job.run("resolve", resolve_partition, hashed.records.partitions(), Resolved):
        drops.by_position.extend(partition.drops.by_position)
        drops.by_kept.extend(partition.drops.by_kept)
        tally.merge(partition.tally, options)
    return Resolved(drops, tally)


def _resolve(hashed: Hashed, options: TallyOptions, list_drops: bool, task: Task, buckets: range) -> Resolved:
    layout, firsts, tally = hashed.layout, _Firsts(hashed.records.dtype), Tally()
    by_position, by_kept = Spill(task, layout.stretches), Spill(task, layout.stretches)
    for rows in hashed.records.read(buckets):
        places = rows["place"]
        # From here on a place is a position.
        places[:] = layout.spans[places >> ROW_BITS] + (places & (1 << ROW_BITS) - 1)
        repeats, kept = firsts.add(rows)
        tally.count_duplicates(places[repeats], layout, options)
        if list_drops:
            duplicates, excluded = _drops(rows, repeats, kept)
            by_kept.add(duplicates, duplicates["kept"] // layout.stretch)
            for drops in duplicates, excluded:
                by_position.add(drops, drops["position"] // layout.stretch)
    tally.count_distinct(firsts.rows, firsts.times, options)
    tally.distinct_without = [_count_distinct(exchange, buckets) for exchange in hashed.without]
    return Resolved(Drops(by_position.finish(), by_kept.finish()), tally)


def _drops(rows: Rows, repeats: Integers, kept: Integers) -> tuple[Rows, Rows]:
    """The duplicates, and the excluded records. A record that is both counts as excluded."""
    listed = ~rows["excluded"][repeats]
    duplicates, excluded = rows["place"][repeats[listed]], rows["place"][rows["excluded"]]
    return (
        make_rows(DROP, len(duplicates), position=duplicates, kept=kept[listed], similarity=1, equal=True),
        make_rows(DROP, len(excluded), position=excluded, kept=EXCLUDED),
    )


class _Firsts:
    """The first row of each distinct record, and how often that record has come."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._seen, self._numbers = TwoStageSet(Once()), DigestMap()
        self.rows: Rows = np.empty(0, dtype)
        self.times: Integers = np.empty(0, np.int64)

    def add(self, rows: Rows) -> tuple[Integers, Integers]:
        """Which of these rows repeat an earlier one, and the places of their first copies."""
        repeats, numbers = [], []
        pending, keys = np.arange(len(rows)), np.ascontiguousarray(rows["digest"])
        while len(pending):
            new = self._seen.stage(None, Fingerprints(keys)).kept
            self._seen.commit(None)
            self._numbers.setdefault(keys[new], len(self._numbers) + np.arange(len(new)))
            self.rows = join([self.rows, rows.take(pending[new])])
            pending, keys = np.delete(pending, new), np.delete(keys, new)
            found = self._numbers.get(keys)
            mine, theirs = rows.take(pending), self.rows.take(found)
            equal = mine["digest"] == theirs["digest"]
            if rows.dtype == CHECKED_RECORD:
                equal &= mine["check"] == theirs["check"]
            repeats.append(pending[equal])
            numbers.append(found[equal])
            # A row that only collides with another tries again, under a key that all of its copies arrive at too.
            pending, keys = pending[~equal], keys[~equal] + np.uint64(1)
        found = np.concatenate(numbers)
        earlier, self.times = self.times, np.bincount(found, minlength=len(self.rows)) + 1
        self.times[: len(earlier)] += earlier - 1
        return np.concatenate(repeats), self.rows["place"][found]


def _count_distinct(digests: Exchange, buckets: range) -> int:
    seen = DigestSet()
    for rows in digests.read(buckets):
        seen.insert(rows["digest"])
    return len(seen)
