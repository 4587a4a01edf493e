"""Finds the near-duplicates among the records that the second stage kept.

Whether a record is dropped depends on which earlier ones were kept, so one task decides, in order. A record that
shares no band with another is kept and affects no other. So in a large job, all workers first sort those out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.hashing.sketches import band_keys, band_layout
from torch_dedup.index.near import Near
from torch_dedup.index.rules import Verdict
from torch_dedup.index.two_stage import TwoStageSet
from torch_dedup.offline.drops import DROP, Drops, Mask
from torch_dedup.offline.exchange import MOST_BUCKETS, Block, Exchange, Rows, Spill, bucket_of, make_rows
from torch_dedup.offline.hash_stage import Hashed
from torch_dedup.offline.inputs import Layout
from torch_dedup.offline.job import Job, Task
from torch_dedup.tables import DigestCounter

_BAND = np.dtype([("key", "<u8"), ("position", "<i8")])
_POSITION = np.dtype([("position", "<i8")])
_FEW_RECORDS = 2_000_000  # So many fit one task's memory, which decides on them sooner than they could be sorted out.
_BUCKET_ROWS = 1 << 16
_STEP_ROWS = 1 << 14
_SAMPLED_PAIRS = 4096
_CURVE_THRESHOLDS = 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95
_CURVE_RECORDS = 250_000


class Pair(NamedTuple):
    similarity: float
    position: int
    kept: int


class NearDrops(NamedTuple):
    drops: Drops
    total: int
    first_pairs: list[Pair]


@dataclass(frozen=True)
class Candidates:
    """The records to decide on: those that are not `dropped`, or if it is known, only those in `sharing`."""

    hashed: Hashed
    dropped: Exchange
    sharing: Exchange | None = None

    @property
    def count(self) -> int:
        return self.hashed.layout.records - int(self.dropped.sizes.sum())

    def read(self, spans: range) -> Iterator[Fingerprints]:
        """Positions stand in for digests, since no two of these records are equal."""
        layout = self.hashed.layout
        mask = Mask(self.sharing or self.dropped, layout.stretch)
        for span in spans:
            position = int(layout.spans[span])
            for block in self.hashed.sketches[span].read(range(1)):
                for start in range(0, len(block), _STEP_ROWS):
                    sketches = block["sketch"][start : start + _STEP_ROWS]
                    listed = mask.between(position, position + len(sketches))
                    rows = np.flatnonzero(listed if self.sharing else ~listed)
                    yield Fingerprints((position + rows).astype(np.uint64), sketches[rows])
                    position += len(sketches)

    def read_all(self) -> Iterator[Fingerprints]:
        return self.read(range(len(self.hashed.sketches)))


def find_near(job: Job, candidates: Candidates, threshold: float) -> NearDrops:
    count = candidates.count
    band_bytes, bands = band_layout(threshold)
    # Among very many records most share a band by chance, and sorting out the rest would gain little.
    if _FEW_RECORDS < count < math.log(2) * 256**band_bytes / len(bands):
        candidates = replace(candidates, sharing=_find_sharing(job, candidates, threshold, count * len(bands)))
    (found,) = job.run("near", partial(_decide, candidates), [threshold], NearDrops)
    return found


def count_by_threshold(job: Job, candidates: Candidates, threshold: float) -> tuple[dict[float, int], int]:
    """How many of the first candidates each of several thresholds would drop, and of how many."""
    thresholds = sorted({*_CURVE_THRESHOLDS, threshold})
    counts = job.run("thresholds", partial(_count, candidates), thresholds, int)
    return dict(zip(thresholds, counts, strict=True)), min(candidates.count, _CURVE_RECORDS)


def follow_near(job: Job, layout: Layout, by_kept: list[Block], near: Drops) -> list[Block]:
    """Where the first of equal records was dropped as near, points its copies to the record that displaced it."""
    copies = layout.exchange(job.folder, DROP, by_kept)
    follow = partial(_follow, layout.stretch, copies, layout.exchange(job.folder, DROP, near.by_position))
    return [block for blocks in job.run("follow", follow, copies.partitions(), list[Block]) for block in blocks]


def _find_sharing(job: Job, candidates: Candidates, threshold: float, keys: int) -> Exchange:
    layout, buckets = candidates.hashed.layout, min(keys // _BUCKET_ROWS + 1, MOST_BUCKETS)
    spans = range(len(candidates.hashed.sketches))
    sent = job.run("bands", partial(_send_bands, candidates, threshold, buckets), spans, list[Block])
    bands = Exchange(job.folder, _BAND, buckets, [block for blocks in sent for block in blocks])
    sent = job.run("match", partial(_match_bands, layout, bands), bands.partitions(), list[Block])
    return layout.exchange(job.folder, _POSITION, [block for blocks in sent for block in blocks])


def _send_bands(candidates: Candidates, threshold: float, buckets: int, task: Task, span: int) -> list[Block]:
    spill = Spill(task, buckets)
    for records in candidates.read(range(span, span + 1)):
        assert records.sketches is not None
        worded = records.sketches.any(axis=1)  # A key of under five words is near nothing.
        keys = band_keys(records.sketches[worded], threshold)
        positions = records.digests[worded].repeat(keys.shape[1])
        spill.add(make_rows(_BAND, keys.size, key=keys.ravel(), position=positions), bucket_of(keys.ravel(), buckets))
    return spill.finish()


def _match_bands(layout: Layout, bands: Exchange, task: Task, buckets: range) -> list[Block]:
    counts, spill = DigestCounter(), Spill(task, layout.stretches)
    for rows in bands.read(buckets):
        counts.add(rows["key"])
    for rows in bands.read(buckets):
        positions = rows["position"][counts.get(rows["key"]) > 1]
        spill.add(positions.view(_POSITION), positions // layout.stretch)
    return spill.finish()


class _NearWithPartners(Near):
    """Also remembers the partners that it found in the last records."""

    def admit(self, records: Fingerprints, wanted: int) -> Verdict:
        verdict, self.found = self.admit_with_partners(records)
        return verdict


def _judge(records: Iterator[Fingerprints], threshold: float) -> Iterator[Rows]:
    rule = _NearWithPartners(threshold)
    seen, kept_positions = TwoStageSet(rule), np.empty(0, np.int64)
    for batch in records:
        before = len(rule)
        verdict = seen.stage(None, batch)
        seen.commit(None)
        if len(rule) > len(kept_positions):
            kept_positions = np.resize(kept_positions, 2 * len(rule))
        kept_positions[before : len(rule)] = batch.digests[verdict.kept]
        near = verdict.near
        kept, similarity = kept_positions[rule.found.numbers[near]], rule.found.similarities[near]
        yield make_rows(DROP, len(near), position=batch.digests[near], kept=kept, similarity=similarity)


def _decide(candidates: Candidates, task: Task, threshold: float) -> NearDrops:
    layout, total = candidates.hashed.layout, 0
    by_position, by_kept = Spill(task, layout.stretches), Spill(task, layout.stretches)
    pairs: list[Pair] = []
    for drops in _judge(candidates.read_all(), threshold):
        by_position.add(drops, drops["position"] // layout.stretch)
        by_kept.add(drops, drops["kept"] // layout.stretch)
        pairs += map(Pair._make, drops[list(Pair._fields)][: _SAMPLED_PAIRS - len(pairs)].tolist())
        total += len(drops)
    return NearDrops(Drops(by_position.finish(), by_kept.finish()), total, pairs)


def _count(candidates: Candidates, task: Task, threshold: float) -> int:
    def first_records() -> Iterator[Fingerprints]:
        left = _CURVE_RECORDS
        for records in candidates.read_all():
            yield records[:left]
            if (left := left - len(records)) <= 0:
                return

    return sum(map(len, _judge(first_records(), threshold)))


def _follow(stretch_rows: int, copies: Exchange, near: Exchange, task: Task, stretches: range) -> list[Block]:
    spill = Spill(task, len(copies.sizes))
    for stretch in stretches:
        displaced = near.read_bucket(stretch)
        index = np.full(stretch_rows, -1)
        index[displaced["position"] % stretch_rows] = np.arange(len(displaced))
        for drops in copies.read(range(stretch, stretch + 1)):
            found = index[drops["kept"] % stretch_rows]
            for name in "kept", "similarity", "equal":
                drops[name][found >= 0] = displaced[name][found[found >= 0]]
            spill.add(drops, drops["kept"] // stretch_rows)
    return spill.finish()
