"""What `exclude=` leaves out of a copy, and what a scan counts of it."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import SourceError
from torch_dedup.hashing import Key
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.containing import Containing
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.sources.file_source import FileSource
from torch_dedup.sources.kinds import check_comparable
from torch_dedup.tables import DigestSet


class Several(list[Any]):
    """Several things to exclude. A plain list would be read as records."""


@dataclass
class Matches:
    """Counts of records, repeats included. Benchmarks and their items go by number."""

    equal: int = 0
    by_benchmark: dict[int, int] = field(default_factory=dict)
    by_item: dict[tuple[int, int], int] = field(default_factory=dict)

    def merge(self, other: "Matches") -> None:
        self.equal += other.equal
        add_counts(self.by_benchmark, other.by_benchmark)
        add_counts(self.by_item, other.by_item)


class Exclusions:
    def __init__(self, exclude: Any, key: Key, sample: Chunk | None) -> None:
        items = _listed(exclude)
        self.benchmarks = [each for each in items if isinstance(each, Containing)]
        self.identity = [benchmark.fingerprint for benchmark in self.benchmarks]
        self.has_values = len(items) > len(self.benchmarks)
        self._digests = DigestSet()  # Unlike an `Exclusion`'s own, forked workers share its pages.
        if items and sample:
            sample.digests(key)  # A missing column is reported with its file.
        for each in items:
            if isinstance(each, Containing):
                if sample:
                    each.check_key_holds_text(sample, key)
            else:
                exclusion = Exclusion(each, key, renamed=True)
                if exclusion.kinds and sample:
                    check_comparable(sample, key, exclusion.kinds)
                self._digests.load(exclusion.digests.blocks())
                self.identity.append(exclusion.fingerprint)

    def find(self, chunk: Chunk, key: Key, digests: NDArray[np.uint64], matches: Matches) -> NDArray[np.bool_]:
        """Which records are excluded. Counts them in `matches`."""
        found = self._digests.contains(digests) if self.has_values else np.zeros(len(digests), np.bool_)
        matches.equal += int(found.sum())
        for number, benchmark in enumerate(self.benchmarks):
            rows, items = benchmark.pairs(chunk, key)
            found[rows] = True
            by_item = Counter((number, item) for item in items.tolist())
            matches.merge(Matches(0, {number: len(np.unique(rows))}, by_item))
        return found


def add_counts(totals: dict[Any, int], counts: dict[Any, int]) -> None:
    for value, count in counts.items():
        totals[value] = totals.get(value, 0) + count


def _listed(exclude: Any) -> list[Any]:
    if isinstance(exclude, list | tuple) and any(isinstance(each, Containing) for each in exclude):
        return list(exclude)
    return exclude if isinstance(exclude, Several) else [] if exclude is None else [exclude]


def excluded_paths(exclude: Any) -> list[str]:
    """The files that `exclude` reads, as far as they can be told."""
    if isinstance(exclude, Containing):
        return excluded_paths(exclude.source)
    if isinstance(exclude, FileSource):
        return [file.path for file in exclude.files]
    if isinstance(exclude, list | tuple):
        listed = _listed(exclude) != [exclude]  # Otherwise a text in the list is a record.
        return [path for each in exclude if listed or not isinstance(each, str) for path in excluded_paths(each)]
    if isinstance(exclude, str | PathLike):
        with suppress(SourceError):  # A log or a checkpoint, whose name no output has.
            return excluded_paths(FileSource(fspath(exclude), format="documents"))
    return []
