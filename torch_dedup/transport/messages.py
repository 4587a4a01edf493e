"""What trainers, workers and the coordinator say to each other, besides the schedule's own `planning.orders`.

A generation is one `iter()` of a loader on all ranks. Messages of any but the newest are ignored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from torch_dedup import torch_private
from torch_dedup.errors import DedupError
from torch_dedup.planning.cursor import Seeds
from torch_dedup.planning.orders import Order, Progress
from torch_dedup.planning.settings import Settings
from torch_dedup.planning.shares import Share
from torch_dedup.planning.stats import Count, Stats
from torch_dedup.sources.samples import Sample

TRAINER = -1  # Stands in for a worker's number, to address the rank's training process.
AT_ONCE = -1  # A step before all others.

Mail = dict[int, list[Any]]  # Messages for one rank, by worker.


class Size(NamedTuple):
    """What `sized=True` has counted: the records of a pass, or its tokens."""

    data_hash: str  # Of the data and the options that it holds for.
    amount: Count | None = None


class Filter(NamedTuple):
    """A hash of a `filter=`."""

    hash: str = ""
    is_complete: bool = True  # Whether the hash covers all that the function reads.


class Here(NamedTuple):
    """From a trainer: it has called `iter()`. It may take long to list its files before it says `Hello`."""


class Hello(NamedTuple):
    """From a trainer: how it would run the pass."""

    settings: Settings
    workers: int
    replica: int
    seeds: Seeds
    filters: Sequence[Filter] = (Filter(),)  # Of each source.
    benchmarks: str = ""  # A hash of the items of every `Containing`.
    excluded: NDArray[np.uint64] | None = None  # This rank's share, if the excluded source may split itself by rank.
    to_count: str | None = None  # If the pass is only to be counted: a hash of this rank's data.
    size: Size | None = None  # What was counted, for the saved state.


class Resume(NamedTuple):
    """What a checkpoint knows of one source."""

    tokens: Mapping[int, bytes]  # Of its bookmarks, by the hash of their name,
    sizes: Mapping[int, int]  # and how many records each stands for.
    # The rest is given only if the set holds records whose keys must still match.
    key: str = ""
    sample: Sample | None = None
    retired_samples: Sequence[Sample] = ()  # For a new name: of the sources that it may have been before.
    is_mid_pass: bool = False


class Start(NamedTuple):
    """The answer to `Hello`, for one rank and its workers."""

    pass_index: int
    step: int
    progress: Progress
    retired: Mapping[str, Stats]  # Of sources that the mixture had earlier in this pass.
    replica: int
    members: list[list[int]]  # The ranks of each replica; the first one reads.
    seeds: Seeds
    shared_seed: int
    first_worker: int
    sources: Sequence[Resume]
    excluded_kinds: frozenset[str]
    same_workers: bool
    version_1: bool
    counting: Size | None  # If it has an amount, the checkpoint knew it, and no worker need start.


class WorkerHello(NamedTuple):
    """A worker's first message. Its rank answers with `Welcome`."""

    generation: int
    worker: int
    pid: int


class Welcome(NamedTuple):
    start: Start
    listings: Sequence[Any]  # Of each source, as the rank's trainer made them for this pass.


class Ready(NamedTuple):
    """From a worker: a fingerprint of each source as it sees it."""

    fingerprints: Sequence[str]


class Shares(NamedTuple):
    """The answer to `Ready`, once all workers of the job have sent it."""

    shares: Sequence[Share]


class Orders(NamedTuple):
    """The first `bundled` go into the DataLoader's items `size` at a time, and the others singly."""

    orders: Sequence[Order]
    bundled: int
    size: int

    def bundles(self) -> list[Sequence[Order]]:
        starts = [*range(0, self.bundled, self.size), *range(self.bundled, len(self.orders) + 1)]
        return [self.orders[start:stop] for start, stop in pairwise(starts)]

    def __reduce__(self) -> tuple[Any, ...]:
        # There is an order for every batch, and pickle is many times slower with named tuples.
        return _decode_orders, (msgspec.msgpack.encode(self),)


def _decode_orders(data: bytes) -> Orders:
    return _ORDERS.decode(data)


_ORDERS = msgspec.msgpack.Decoder(Orders)


class Failed(NamedTuple):
    """From a worker: it can read no further in `source`, or in any. The job fails once the schedule needs it."""

    reason: str
    source: int | None = None


class Abort(NamedTuple):
    """A trainer that asks for `step` or a later one gets `error`."""

    error: DedupError
    step: int = AT_ONCE


class End(NamedTuple):
    """The pass has no step `step`."""

    step: int
    totals: Progress


class Connect(NamedTuple):
    """Batches will travel between this rank and `peer`."""

    peer: int


class Taken(NamedTuple):
    """From a trainer: `rank` has used a delivery that it was handed."""

    rank: int


@dataclass(slots=True)
class Delivery:
    """A worker's answer to an `Order`. The label thus stays off the user's batch."""

    step: int
    destination: int
    part: int
    parts: int
    orders_in_step: int
    progress: Progress
    batch: Any  # With several `parts`: this part's records, pickled, for the trainer to collate.
    sender: int = -1  # The rank that handed it over.

    def __reduce__(self) -> tuple[Any, ...]:
        label = self.step, self.destination, self.part, self.parts, self.orders_in_step
        return Delivery, (*label, self.progress, self.batch, self.sender)

    def pin_memory(self) -> "Delivery":
        self.batch = torch_private.pin_memory(self.batch)
        return self


class ToCoordinator(NamedTuple):
    generation: int
    worker: int
    message: Any


class FromCoordinator(NamedTuple):
    generation: int
    mail: Mail


class ToTrainer(NamedTuple):
    generation: int
    message: Start | End | Abort | Delivery | Taken
