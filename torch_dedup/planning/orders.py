"""What a worker and the schedule say to each other.

Records stay in their worker, and are named by position: the index of a record among those that the worker reads
from one source in this pass. `source` is an index into `Settings.sources`. All positions in one list belong to
one offer, in ascending order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.planning.stats import Stats
from torch_dedup.planning.values import Value
from torch_dedup.sources.marks import Bookmark, Skip
from torch_dedup.sources.samples import Sample

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

NOBODY = -1  # The destination of a turn that gave no record.


class Offer(NamedTuple):
    """From a worker: its next records."""

    source: int
    records: Fingerprints
    marks: Sequence[Bookmark | Skip] = ()  # They come before the records.
    filtered: Mask | None = None  # The fingerprints of these rows mean nothing.
    excluded: Mask | None = None  # By `Containing`. Excluded digests are known only to the coordinator.
    exclusion_digests: NDArray[np.uint64] | None = None  # With `exclude_key=`.
    bad_lines: int = 0
    sample: Sample | None = None  # Once, from the job's first worker.
    last: bool = False
    bundle_size: int = 1  # How many batches the worker makes in a moment.


class More(NamedTuple):
    """To a worker: the schedule could use this many records past position `offered`."""

    source: int
    offered: int
    records: int


class Tokenize(NamedTuple):
    """To a worker: the schedule needs the lengths of these documents."""

    source: int
    positions: Integers


class Lengths(NamedTuple):
    """The answer to `Tokenize`."""

    source: int
    documents: Integers  # A row each: its number of tokens, and a hash of them.


class Retain(NamedTuple):
    """To a worker: of the offer that ends at `stop`, only these records can still be ordered."""

    source: int
    stop: int
    positions: Integers


class Duplicates(NamedTuple):
    """To a worker: call `on_duplicate` for these."""

    source: int
    positions: Integers


class Pick(Value):
    """Records for a batch. The arrays are int64 bytes, which pickle many times faster."""

    source: int
    positions: bytes
    spans: bytes  # With packing: each document's first token and end.


class Progress(Value):
    """Where the pass stands after a step."""

    counts: tuple[tuple[int, ...], ...]  # The fields of each source's `Stats`.
    dry: Sequence[int] = ()  # The sources of a mixture that have run out.

    @property
    def stats(self) -> list[Stats]:
        return list(map(Stats._make, self.counts))


class Order(Value):
    """To a worker: make a batch, or one of its `parts` if its records lie in several workers."""

    step: int
    destination: int  # A replica, or NOBODY.
    part: int
    parts: int
    orders_in_step: int  # For all workers of this rank.
    picks: Sequence[Pick]
    settled: Sequence[int]  # For each source: no later order names a position before this.
    progress: Progress


class Stop(NamedTuple):
    """To a worker: no more orders will come. From a worker: it is leaving in good order."""


ToWorker = More | Tokenize | Retain | Duplicates | Order | Stop
