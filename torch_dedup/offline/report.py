"""What a scan finds."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class FileCount:
    path: str
    records: int
    duplicates: int  # Repeats of a record earlier in this file, or in an earlier file.

    @property
    def duplicate_rate(self) -> float:
        return self.duplicates / max(1, self.records)


@dataclass(frozen=True)
class Repeat:
    count: int
    digest: str  # In hexadecimal: JSON readers round large numbers.
    preview: str


@dataclass(frozen=True)
class Hint:
    """So many more records would be duplicates but for `columns`."""

    columns: list[str]
    duplicates: int
    key: list[str]  # The other columns.


@dataclass(frozen=True)
class Stretch:
    """Consecutive records of the stream."""

    records: int
    duplicates: int


@dataclass(frozen=True)
class NearPair:
    """A record that would be dropped, and the one that is kept in its place. Rows count records from 0."""

    similarity: float
    file: str
    row: int
    kept_file: str
    kept_row: int
    differences: str


@dataclass(frozen=True)
class NearReport:
    threshold: float
    duplicates: int  # Distinct records that are similar to a kept one. Their copies count as exact duplicates.
    examples: list[NearPair]  # From the least similar to the most.
    by_threshold: dict[float, int]  # What each threshold would drop,
    compared: int  # of the first so many distinct records.


@dataclass(frozen=True)
class LeakedItem:
    records: int
    preview: str


@dataclass(frozen=True)
class Leak:
    """What the records contain of one benchmark."""

    benchmark: str
    items: int
    leaked_items: int
    records: int  # That contain any, repeats included.
    most_matched: list[LeakedItem]
    short_items: int  # Too short, or all template, and so found only as whole keys.


@dataclass(frozen=True)
class ScanReport:
    key: str
    records: int
    unique: int
    duplicates: int
    null_keys: int
    empty_keys: int
    bad_lines: int  # Skipped by the reader, and not among the records.
    excluded: int | None  # Records that are in the excluded set, repeats included.
    excluded_unique: int | None
    excluded_equal: int | None  # Those that equal an excluded value, unless only `Containing` was given.
    leaks: list[Leak]
    near: NearReport | None
    files: list[FileCount]
    most_repeated: list[Repeat]
    hints: list[Hint]
    repeat_counts: dict[int, int]  # How many distinct records occur once, twice, and so on.
    stream: list[Stretch]

    @property
    def duplicate_rate(self) -> float:
        return self.duplicates / max(1, self.records)

    @property
    def kept(self) -> int:
        """How many records an unshuffled pass would train on."""
        return self.unique - (self.excluded_unique or 0) - (self.near.duplicates if self.near else 0)

    def to_dict(self) -> dict[str, Any]:
        files = [{**asdict(file), "duplicate_rate": file.duplicate_rate} for file in self.files]
        return {**asdict(self), "files": files, "duplicate_rate": self.duplicate_rate, "kept": self.kept}
