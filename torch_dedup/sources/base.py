"""What a worker asks of a source. A new kind of source subclasses `Source`, and `adapt.py` learns to pick it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from xxhash import xxh3_64_intdigest

from torch_dedup.sources.chunker import MAX_RECORDS, Chunker
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.marks import hash_name


@dataclass(frozen=True)
class Shard:
    """One worker's share of one pass. Ranks may differ in their number of workers."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1
    pass_index: int = 0
    shuffle: bool = False
    seed: int = 0  # The dataset's: the same in every worker and pass.
    drawn_seed: int = 0  # Likewise, but drawn from torch's generator, as a DataLoader's seed is.
    same_workers: bool = True  # Whether every rank has this number of workers.
    sources: int = 1  # How many the worker reads side by side.
    whole: bool = False  # Every record is wanted, also of a source that was split by rank.
    group: str = ""  # If the job's ranks hold different data: a name for what this one holds.
    listing: Any = None  # What `Source.listing` gave for this pass, if it was asked.
    tokens: Mapping[int, bytes] = field(default_factory=dict)
    version_1: bool = False  # Whether digests must match those that version 1 made.

    def token(self, name: str) -> bytes | None:
        """That of the checkpoint's bookmark with this name, if it has one."""
        return self.tokens.get(hash_name(name))

    def everything(self) -> "Shard":
        """All records of this pass, in their own order."""
        return replace(self, rank=0, ranks=1, worker=0, workers=1, shuffle=False, tokens={})


class Source(ABC):
    """One is made for each pass, in each process."""

    shards_itself = False  # True if it ignores the shard's numbers, and is trusted to find its own.
    shares_objects = False  # True if its records may be the user's own objects, which nothing may edit.
    runs_user_code = True  # False if reading neither blocks for long nor uses the global random generators.

    @abstractmethod
    def read(self, shard: Shard) -> Iterable[Any]:
        """This worker's share, in order. All workers together cover the source.

        It gives either single records, or else `Chunk`s and Arrow batches with `Bookmark`s and `Skip`s between.
        """

    def listing(self) -> Any:
        """Whatever may change while workers start, looked up once a pass by the training process."""
        return None

    def extent(self, listing: Any) -> object:
        """Something that changes with the number of records, if that is known without reading them."""
        return None

    def fingerprint(self, shard: Shard) -> str:
        """Differs between two workers that would not split the same records. Cheap, and runs no key."""
        return ""

    def sample(self, shard: Shard) -> list[Chunk] | None:
        """A few records: always the same ones, the very first among them. None if that would cost much."""
        return None

    def chunks(self, shard: Shard, limit: int | None = None) -> Iterator[Chunk]:
        """The share as chunks, for a reader that does not resume. It may stop after `limit` records."""
        chunker, count = Chunker(self.read(shard)), 0
        while limit is None or count < limit:
            chunk = chunker.read(MAX_RECORDS if limit is None else limit - count)
            if chunk is None:
                return
            if isinstance(chunk, Chunk) and len(chunk):
                count += len(chunk)
                yield chunk


def set_epoch(source: Any, shard: Shard) -> None:
    if callable(getattr(source, "set_epoch", None)):
        source.set_epoch(shard.pass_index)


def hash_of(*values: object) -> str:
    return f"{xxh3_64_intdigest(ascii(values).encode()):016x}"
