"""Turns one worker's share of one source into offers."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from torch_dedup.hashing import Key
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.planning.orders import Mask, Offer
from torch_dedup.planning.shares import Share
from torch_dedup.sources import samples
from torch_dedup.sources.base import Shard, hash_of
from torch_dedup.sources.chunker import Chunker
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.exclusion import benchmarks_in
from torch_dedup.sources.indexed import SizedSource
from torch_dedup.sources.keys import fingerprints
from torch_dedup.sources.kinds import check_comparable
from torch_dedup.sources.marks import Bookmark, Skip
from torch_dedup.sources.samples import ReuseCheck, Sample, take_sample
from torch_dedup.sources.version_1 import as_version_1_compared
from torch_dedup.transport.messages import Resume
from torch_dedup.worker.checks import check_meaning, check_stable
from torch_dedup.worker.options import Options
from torch_dedup.worker.user_code import apply, blame_first_failure

_NO_RECORDS = Fingerprints(np.empty(0, np.uint64))
_NO_RESUME = Resume({}, {})


class Reader:
    """Reads `options.inputs()[index]`. The job's first worker also checks the records against a sample."""

    def __init__(
        self,
        options: Options,
        index: int,
        shard: Shard,
        excluded_kinds: frozenset[str] = frozenset(),
        resume: Resume = _NO_RESUME,
    ) -> None:
        self.input = options.inputs()[index]
        self.source = options.open(self.input)
        self._index, self._near, self._resume = index, options.near is not None, resume
        shard = replace(shard, sources=len(options.inputs()))
        self._shard = replace(shard, shuffle=options.shuffle, seed=options.seed, tokens=resume.tokens)
        self._benchmarks = benchmarks_in(options.exclude)
        # An excluded set need not suit every source of a mixture.
        self._excluded_kinds = frozenset() if self.input.name else excluded_kinds
        self._checked_exclusion = False
        self._takes_sample = shard.rank == shard.worker == 0
        self._first_records = Sample([], [])
        self._reuse = ReuseCheck(self.input.key) if self.source.shares_objects else None
        self._chunker: Chunker | None = None

    @property
    def runs_user_code(self) -> bool:
        return self.source.runs_user_code or callable(self.input.key) or self.input.filter is not None

    @property
    def most_records(self) -> int:
        """How many records one chunk of this source should have at most."""
        return self._chunker.most_records if self._chunker else 1

    def fingerprint(self) -> str:
        """Equal in workers that may split the source among them."""
        if self._shard.ranks * self._shard.workers == 1:
            return ""
        keys = self._sample.keys if isinstance(self.source, SizedSource) and self._sample else ()
        return hash_of(self.source.fingerprint(self._shard), keys)

    def take_share(self, share: Share) -> None:
        self._shard = replace(self._shard, **share._asdict())

    @cached_property
    def _sample(self) -> Sample | None:
        chunks = self.source.sample(self._shard)
        return None if chunks is None else take_sample(chunks, self.input.key)

    def _sample_again(self) -> Sample:
        chunks = self.source.sample(self._shard) or self.source.chunks(replace(self._shard, tokens={}), samples.FIRST)
        return take_sample(chunks, self.input.key, len((self._sample or self._first_records).keys))

    def read(self, size: int) -> tuple[Offer, Chunk | None]:
        """About `size` more records, or as many as the source gives at once."""
        sample = None
        if self._chunker is None:
            if self._takes_sample and (sample := self._sample) is not None:
                check_stable(self.input, sample, self._sample_again())
                self._check_meaning(sample)
            self._chunker = Chunker(self.source.read(self._shard))
        marks: list[Bookmark | Skip] = []
        while isinstance(item := self._chunker.read(size), Bookmark | Skip):
            marks.append(item)
        bad_lines = 0 if item is None else item.bad_lines
        chunk = item if item is not None and len(item) else None
        if self._takes_sample:
            sample = self._sample_as_it_comes(chunk, marks, item is None)
        offer = Offer(self._index, _NO_RECORDS, marks, bad_lines=bad_lines, sample=sample, last=item is None)
        if chunk is None:
            return offer, None
        if self._reuse is not None:
            self._reuse.check(chunk)
        return self._describe(chunk, offer), chunk

    def _sample_as_it_comes(self, chunk: Chunk | None, marks: list[Bookmark | Skip], last: bool) -> Sample | None:
        """A stream is not opened a second time for a sample. Its first records serve."""
        sample = self._first_records
        if any(isinstance(mark, Skip) for mark in marks):  # The first records will not come.
            self._check_meaning(sample)
            return self._resume.sample or sample
        if chunk is not None:
            more = take_sample([chunk], self.input.key, samples.FIRST - len(sample.keys))
            sample = self._first_records = Sample(sample.keys + more.keys, sample.fields + more.fields)
        if len(sample.keys) < samples.FIRST and not last:
            return None
        self._check_meaning(sample)
        return sample

    def _check_meaning(self, sample: Sample) -> None:
        self._takes_sample = False
        check_meaning(self.input, self._resume, sample, self.source.shards_itself, self._sample_again)

    def _describe(self, chunk: Chunk, offer: Offer) -> Offer:
        """The offer with the chunk's fingerprints, and with what this worker can tell of its records by itself."""
        if self.input.filter is None:
            return self._hash(chunk, offer)
        passed = np.array(apply(self._passes, "filter", chunk, chunk.records(), None), np.bool_)
        if passed.all():
            return self._hash(chunk, offer)
        if not passed.any():
            return offer._replace(records=Fingerprints(np.zeros(len(chunk), np.uint64)), filtered=~passed)
        # The key is not called for filtered records. Each takes a neighbour's fingerprint, which nothing reads.
        offer, rows = self._hash(chunk.take(np.flatnonzero(passed)), offer), np.maximum(passed.cumsum() - 1, 0)
        return offer._replace(
            records=offer.records[rows],
            filtered=~passed,
            excluded=None if offer.excluded is None else offer.excluded[rows],
            exclusion_digests=None if offer.exclusion_digests is None else offer.exclusion_digests[rows],
        )

    def _passes(self, record: object) -> bool:
        assert self.input.filter is not None
        return bool(self.input.filter(record))

    def _hash(self, chunk: Chunk, offer: Offer) -> Offer:
        key, exclude_key = self.input.key, self.input.exclude_key
        if self._shard.version_1 and key is None:
            chunk = as_version_1_compared(chunk)
        try:
            records = fingerprints(chunk, key, self._near)
        except Exception as error:
            blame_first_failure(error, lambda part: fingerprints(part, key, self._near), "key", chunk)
        compared = key if exclude_key is None else exclude_key
        if not self._checked_exclusion:
            self._check_exclusion(chunk, compared)
        excluded: Mask | None = None
        for benchmark in self._benchmarks:
            matches = benchmark.matches(chunk, compared)
            excluded = matches if excluded is None else excluded | matches
        exclusion_digests = None if exclude_key is None else chunk.digests(exclude_key)
        return offer._replace(records=records, excluded=excluded, exclusion_digests=exclusion_digests)

    def _check_exclusion(self, chunk: Chunk, compared: Key) -> None:
        self._checked_exclusion = True
        if self._excluded_kinds:
            check_comparable(chunk, compared, self._excluded_kinds)
        for benchmark in self._benchmarks if self.input.exclude_key is None else ():
            benchmark.check_key_holds_text(chunk, compared)
