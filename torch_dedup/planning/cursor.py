"""Where a job stands between two steps. With the log, this is all that a checkpoint needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

from msgspec import Meta

from torch_dedup.planning.orders import Progress
from torch_dedup.planning.settings import Settings
from torch_dedup.planning.stats import NONE_DROPPED, Count, Dropped, Stats
from torch_dedup.planning.values import Value
from torch_dedup.sources.samples import Sample

AUDIT = "audit "  # Begins `SourceCursor.filters` in an audit.
Seeds = tuple[Count, Count, Count]  # For `random`, NumPy and torch.


class Place(Value):
    """How far a worker had read one source. After a resume it decides the order of batches, never their content."""

    walked: Count = 0  # The schedule has judged every record before this position.
    settled: Count = 0  # The same, but it stays at a document that is only partly trained on.
    fresh: Count = 0  # Just past the last record that was kept.
    dropped: Dropped = NONE_DROPPED
    ended: bool = False


class SavedBookmark(NamedTuple):
    """A source's token, and the counts of the records that it lets a resume skip."""

    token: bytes
    records: Count = 0
    dropped: Dropped = NONE_DROPPED


class Unfinished(NamedTuple):
    """A packed document whose first `used` tokens are trained on. Its digest is in the log already."""

    digest: Annotated[int, Meta(ge=0)]
    content: Count  # A hash of its tokens.
    used: Count


class Move(Value):
    """What one turn did to one worker's place in one source."""

    replica: int
    worker: int
    source: int
    place: Place
    bookmarks: Sequence[tuple[int, SavedBookmark]]


class CursorUpdate(Value):
    """What committing one batch on every rank does to the cursor."""

    moves: Sequence[Move]
    next_workers: dict[int, int]
    unfinished: Sequence[Unfinished]
    credits: Sequence[float]
    progress: Progress


@dataclass
class SourceCursor:
    key: str = ""
    sample: Sample | None = None
    stats: Stats = field(default_factory=Stats)
    filters: str = ""  # A hash of all options that leave records out. Bookmarks and places hold only for these.
    bookmarks: dict[int, SavedBookmark] = field(default_factory=dict)  # By the hash of their name.
    places: list[list[Place]] = field(default_factory=list)  # By replica and worker.
    credit: Annotated[float, Meta(ge=-1e9, le=1e9)] = 0.0
    dry: bool = False

    def for_launch(self, layout: list[int], filters: str, same_order: bool) -> "SourceCursor":
        if filters != self.filters:
            # A replay counts dropped records anew. In an audit they were trained on, so it does not meet them.
            stats = Stats(self.stats.records, self.stats.unique, tokens=self.stats.tokens)
            if filters.startswith(AUDIT) and self.filters.startswith(AUDIT):
                stats = self.stats
            fresh = SourceCursor(self.key, self.sample, stats, filters, credit=self.credit)
            return fresh.for_launch(layout, filters, False)
        if same_order and list(map(len, self.places)) == layout:
            return replace(self)
        # Any worker may meet all that was read before, and should replay it without losing its turn.
        unknown = Place(fresh=self.stats.records)
        return replace(self, places=[[unknown] * workers for workers in layout])


@dataclass
class Cursor:
    pass_index: Count = 0
    step: Count = 0  # Batches on each rank, over all passes.
    seeds: list[Seeds] = field(default_factory=list)  # One entry a replica.
    unfinished: list[Unfinished] = field(default_factory=list)
    sources: dict[str, SourceCursor] = field(default_factory=dict)  # Also those that a mixture no longer has.
    last_totals: dict[str, Stats] = field(default_factory=dict)  # Of the pass before.
    weights: dict[str, float] = field(default_factory=dict)  # Of the sources in use, in their order.
    shuffle_seed: int | None = None
    layout: list[Count] = field(default_factory=list)  # Workers in each replica.
    next_workers: dict[int, Count] = field(default_factory=dict)  # Whose turn it is, in each replica.
    version_1: bool = False  # Whether the set holds digests that version 1 made.

    @property
    def sources_in_use(self) -> list[SourceCursor]:
        return [self.sources[name] for name in self.weights]

    @property
    def stats(self) -> dict[str, Stats]:
        return {name: source.stats for name, source in self.sources.items()}

    @property
    def progress(self) -> Progress:
        sources = self.sources_in_use
        dry = tuple(index for index, source in enumerate(sources) if source.dry)
        return Progress(tuple(tuple(source.stats._replace(replayed=0)) for source in sources), dry)

    def apply(self, step: CursorUpdate) -> None:
        self.step += 1
        self.unfinished = list(step.unfinished)
        self.next_workers.update(step.next_workers)
        sources, progress = self.sources_in_use, step.progress
        for index, stats in enumerate(progress.stats):
            source = sources[index]
            source.stats, source.credit, source.dry = stats, step.credits[index], index in progress.dry
        for move in step.moves:
            source = sources[move.source]
            source.places[move.replica][move.worker] = move.place
            source.bookmarks.update(move.bookmarks)

    def next_pass(self, steps: Sequence[CursorUpdate], scope: str, totals: dict[str, Stats]) -> "Cursor":
        """The start of the pass that follows this one, if this one ends after `steps`."""
        cursor = Cursor(self.pass_index + 1, self.step + len(steps), self.seeds, last_totals=totals)
        cursor.sources = {name: SourceCursor(each.key, each.sample) for name, each in self.sources.items()}
        if scope == "run":
            cursor.unfinished = list(steps[-1].unfinished if steps else self.unfinished)
            cursor.version_1 = self.version_1
        return cursor

    def for_launch(self, settings: Settings, layout: list[int], filters: Sequence[str], seeds: list[Seeds]) -> "Cursor":
        """This cursor, less what does not hold for a launch with these settings, workers and filters."""
        weights = {source.name: source.weight for source in settings.sources}
        same_order = layout == self.layout and settings.shuffle_seed == self.shuffle_seed
        sources = dict(self.sources)
        for name, source_filters in zip(weights, filters, strict=True):
            sources[name] = sources.get(name, SourceCursor()).for_launch(layout, source_filters, same_order)
            if weights != self.weights:
                sources[name].credit = 0.0  # New shares hold from now on, and make up for nothing.
        turns = {replica: self.next_workers.get(replica, 0) % workers for replica, workers in enumerate(layout)}
        return replace(
            self,
            seeds=_spread(self.seeds or seeds, len(layout)),
            sources=sources,
            weights=weights,
            shuffle_seed=settings.shuffle_seed,
            layout=layout,
            next_workers=turns if same_order else {},
        )


def _spread(seeds: list[Seeds], replicas: int) -> list[Seeds]:
    """Seeds for any number of replicas. Those that were equal on all stay equal: sharding may rest on it."""
    spread = seeds[:replicas]
    for replica in range(len(seeds), replicas):
        python, numpy, torch = (
            saved[0] if len(set(saved)) == 1 else (saved[0] + replica * 0x9E3779B1) % 2**32
            for saved in zip(*seeds, strict=True)
        )
        spread.append((python, numpy, torch))
    return spread
