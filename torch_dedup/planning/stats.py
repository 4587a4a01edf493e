"""What a pass has read, kept and dropped."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated, NamedTuple

from msgspec import Meta

Count = Annotated[int, Meta(ge=0, lt=2**62)]  # The bounds are checked when a saved state is read.


class Stats(NamedTuple):
    """Counts for the whole job and the current pass, including what came before a resume."""

    records: Count = 0  # unique + duplicates + near_duplicates + excluded + filtered + dropped_last
    unique: Count = 0
    duplicates: Count = 0
    excluded: Count = 0
    dropped_last: Count = 0  # Left out by `drop_last`; known at the end of the pass.
    repeated: Count = 0  # Delivered again, to give every rank a batch in the last step.
    replayed: Count = 0  # Read again or skipped since the last resume; not part of `records`.
    near_duplicates: Count = 0
    filtered: Count = 0
    bad_lines: Count = 0  # Skipped by `on_bad_lines="skip"`; not part of `records`.
    tokens: Count = 0  # Delivered, with `pack=`.

    def metrics(self) -> dict[str, int]:
        """What trainers log. The counts of options that are not in use are left out."""
        always = {"kept": self.unique, "dropped": self.records - self.unique}
        others = {name: getattr(self, name) for name in ("near_duplicates", "filtered", "bad_lines", "tokens")}
        return (
            always | {"duplicates": self.duplicates, "excluded": self.excluded} | {n: v for n, v in others.items() if v}
        )


def total(stats: Iterable[Stats]) -> Stats:
    return Stats(*map(sum, zip(*stats, strict=True)))


class Reason(IntEnum):
    """Why something was left out, other than for being an exact duplicate."""

    FILTERED = 0
    EXCLUDED = 1
    NEAR = 2
    BAD_LINE = 3


Dropped = tuple[Count, Count, Count, Count]  # A count for each `Reason`.
NONE_DROPPED: Dropped = (0, 0, 0, 0)
