"""What lanes, trainers and the arbiter say to each other.

A position is a record's index in its lane's stream for this pass. Records never appear here, except in a
`Parcel`, which goes from a lane to a trainer.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DedupError
from torch_dedup.pipeline.stats import Stats

Digests = NDArray[np.uint64]
Integers = NDArray[np.int64]
Partial = dict[tuple[int, int], int]  # Tokens used of each unfinished document, by digest and hash of tokens.
Seeds = tuple[int, int, int]  # For `random`, NumPy and torch.

TRAINER = -1  # Stands in for a worker's number, to address the rank's training process.
NOBODY = -1  # The destination of an empty turn.
AT_ONCE = -1  # A step before all others.


@dataclass(frozen=True)
class Rules:
    """All that decides the schedule. Every rank must bring the same."""

    key: str = ""
    scope: str = "epoch"
    capacity: int = 1  # Records in a batch, or tokens when `packing` is set.
    packing: str | None = None  # "blocks" cuts documents, "budget" keeps them whole.
    drop_last: bool = False
    max_repeats: int = 1
    audit: bool = False
    reports_duplicates: bool = False
    shards_itself: bool = False
    shuffle_seed: int | None = None

    @property
    def counts_repeats(self) -> bool:
        return self.audit or self.max_repeats > 1


class Here(NamedTuple):
    """A trainer has called `iter()`. It may take long to read its excluded set before it says `Hello`."""


class Hello(NamedTuple):
    rules: Rules
    workers: int
    replica: int
    seeds: Seeds
    excluded: Digests | None = None  # This rank's share, if the excluded source may split itself by rank.


class DonePart(NamedTuple):
    version: int
    rows: int
    excluded: int = 0


class Bookmark(NamedTuple):
    """A source's own state at a position."""

    position: int
    state: bytes
    excluded: int = 0


class Start(NamedTuple):
    """The arbiter's answer to `Hello`, for one rank and its lanes."""

    pass_index: int
    step: int
    stats: Stats
    replica: int
    members: list[list[int]]  # The ranks of each replica; the first one reads.
    seeds: Seeds
    shared_seed: int
    first_worker: int
    done_parts: dict[int, DonePart]
    bookmarks: dict[int, Bookmark]
    excluded_kinds: frozenset[Any]
    same_workers: bool = True


class Offer(NamedTuple):
    """A lane's next records, which follow `skipped` that it did not read."""

    digests: Digests
    exclusion_digests: Digests | None = None
    skipped: int = 0
    skipped_excluded: int = 0
    finished_part: tuple[int, DonePart] | None = None  # It ends before the skipped records.
    state: bytes | None = None  # The source's, before `digests`.
    last: bool = False
    bundle_size: int = 1  # How many batches the lane makes in a moment.


class More(NamedTuple):
    """The schedule could use this many records past position `offered`."""

    offered: int
    records: int


class Weigh(NamedTuple):
    positions: Integers


class Weights(NamedTuple):
    documents: Integers  # A row each: its number of tokens, and a hash of them.


class Retain(NamedTuple):
    """Of the chunk that ends at `stop`, only these records can still be ordered."""

    stop: int
    positions: Integers


class Duplicates(NamedTuple):
    positions: Integers


class Order(NamedTuple):
    """Make a batch. It travels as a plain tuple, and its arrays as int64 bytes, which pickle many times faster."""

    step: int
    destination: int  # A replica, or NOBODY.
    siblings: int  # How many parcels this rank's lanes make for this step.
    positions: bytes
    spans: bytes  # With packing: each document's first token and end.
    settled: int  # No later order names a position before this.
    stats: tuple[int, ...]


class Orders(NamedTuple):
    """The first `bundled` go into the DataLoader's items `size` at a time, and the others singly."""

    orders: list[tuple[Any, ...]]
    bundled: int
    size: int

    def bundles(self) -> list[list[Order]]:
        orders = list(map(Order._make, self.orders))
        starts = [*range(0, self.bundled, self.size), *range(self.bundled, len(orders) + 1)]
        return [orders[start:stop] for start, stop in pairwise(starts)]


class Stop(NamedTuple):
    """To a lane: no more orders will come. From a lane: it is leaving in good order."""


class Failed(NamedTuple):
    """A lane can read no further. The job fails once the schedule needs it."""

    reason: str


class Abort(NamedTuple):
    """A trainer that asks for `step` or a later one gets `error`."""

    error: DedupError
    step: int = AT_ONCE


class End(NamedTuple):
    """The pass has no step `step`."""

    step: int
    stats: Stats


class Connect(NamedTuple):
    """Batches will travel between this rank and `peer`."""

    peer: int


class Taken(NamedTuple):
    """`rank` has used a batch that it was handed."""

    rank: int


@dataclass(slots=True)
class Parcel:
    """A batch with its label, which thus stays off the user's object."""

    step: int
    destination: int = NOBODY
    siblings: int = 0
    stats: tuple[int, ...] = ()
    batch: Any = None
    sender: int = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.step, self.destination, self.siblings, self.stats, self.batch, self.sender)

    def pin_memory(self) -> "Parcel":
        from torch.utils.data._utils.pin_memory import pin_memory

        self.batch = pin_memory(self.batch)
        return self
