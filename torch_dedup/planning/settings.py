"""The options that decide the schedule. Every rank must bring the same."""

from dataclasses import dataclass

from torch_dedup.planning.stats import Stats


@dataclass(frozen=True)
class SourceSettings:
    name: str = ""  # Only the sources of a `Mix` have one.
    key: str = ""  # As `describe_key` gives it.
    weight: float = 1.0
    shards_itself: bool = False


@dataclass(frozen=True)
class Settings:
    sources: tuple[SourceSettings, ...] = (SourceSettings(),)
    until: str = "all"
    scope: str = "epoch"
    capacity: int = 1  # Records in a batch, or tokens when `packing` is set.
    row_size: int = 1  # A mixture shares a batch out in rows of this many records or tokens.
    packing: str | None = None  # "blocks" cuts documents, "budget" keeps them whole.
    drop_last: bool = False
    max_repeats: int = 1
    near: float | None = None
    audit: bool = False
    reports_duplicates: bool = False
    shuffle_seed: int | None = None

    @property
    def counts_repeats(self) -> bool:
        """Whether equal records may be trained on, so that the set alone cannot tell which were."""
        return self.audit or self.max_repeats > 1

    def amount(self, stats: Stats) -> int:
        """How much was delivered, in the unit of `capacity`."""
        audited = stats.duplicates + stats.near_duplicates + stats.excluded if self.audit else 0
        return stats.tokens if self.packing else stats.unique + audited

    def steps_for(self, amount: int, replicas: int) -> int:
        """How many steps it takes to train on this many records, or tokens."""
        steps, rest = divmod(max(0, amount), self.capacity * replicas)
        return steps + bool(rest and not self.drop_last)
