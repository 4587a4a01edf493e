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
    """At least `duplicates` more records would be duplicates but for `columns`."""

    columns: list[str]
    duplicates: int
    key: list[str]  # The other columns.


@dataclass(frozen=True)
class Stretch:
    """Consecutive records of the stream."""

    records: int
    duplicates: int


@dataclass(frozen=True)
class ScanReport:
    key: str
    records: int
    unique: int
    duplicates: int
    null_keys: int
    empty_keys: int
    excluded: int | None  # Records that are in the excluded set, repeats included.
    excluded_unique: int | None
    files: list[FileCount]
    most_repeated: list[Repeat]
    hints: list[Hint]
    repeat_counts: dict[int, int]  # How many distinct records occur once, twice, and so on.
    stream: list[Stretch]

    @property
    def duplicate_rate(self) -> float:
        return self.duplicates / max(1, self.records)

    def to_dict(self) -> dict[str, Any]:
        files = [{**asdict(file), "duplicate_rate": file.duplicate_rate} for file in self.files]
        return {**asdict(self), "files": files, "duplicate_rate": self.duplicate_rate}
