"""What a pass has read, kept and dropped."""

from typing import NamedTuple


class Stats(NamedTuple):
    """Counts for the whole job and the current pass, including what came before a resume."""

    records: int = 0  # unique + duplicates + excluded + dropped_last
    unique: int = 0
    duplicates: int = 0
    excluded: int = 0
    dropped_last: int = 0  # Left out by `drop_last`; known at the end of the pass.
    repeated: int = 0  # Delivered again, to give every rank a batch in the last step.
    replayed: int = 0  # Read again or skipped since the last resume; not part of `records`.
