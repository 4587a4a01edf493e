"""What the pipeline asks of a source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_dedup.sources.chunker import MAX_RECORDS, Chunker
from torch_dedup.sources.chunks import Chunk


@dataclass(frozen=True)
class Shard:
    """One lane's place in one pass. Ranks may differ in their number of workers."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1
    pass_index: int = 0
    shuffle: bool = False
    seed: int = 0  # The dataset's: the same in every lane and pass.
    drawn_seed: int = 0  # Likewise, but drawn from torch's generator, as a DataLoader's seed is.
    same_workers: bool = True  # Whether every rank has this number of workers.
    whole: bool = False  # Every record is wanted, also of a source that was split by rank.


@dataclass(frozen=True)
class Part:
    """A stretch of a lane's records.

    `read` yields either single records, or `Chunk`s and Arrow batches. A part with a `name` holds the same
    records on every topology for as long as its `version` stands, so a resume may skip it once it is done.
    """

    read: Callable[[], Iterable[Any]]
    name: str | None = None
    version: str = ""

    @property
    def file(self) -> str | None:
        return self.name and self.name.rsplit("#", 1)[0]


class Source(ABC):
    shards_itself = False  # True if it ignores the shard's numbers, and is trusted to find its own.

    @abstractmethod
    def parts(self, shard: Shard) -> Iterable[Part]:
        """This lane's share of the records, in order. All lanes together cover the source."""

    def chunks(self, shard: Shard) -> Iterator[Chunk]:
        """The same records, for a reader that does not resume."""
        for part in self.parts(shard):
            chunker = Chunker(part.read(), lambda _: np.zeros(1, np.uint64))
            while (chunk := chunker.read(MAX_RECORDS)) is not None:
                yield chunk
