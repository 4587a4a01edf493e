"""The records that some optimizer steps trained on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from torch_dedup.errors import DigestError
from torch_dedup.log.steps import read_steps
from torch_dedup.log.storage import StrPath
from torch_dedup.wal.audit import Progress, no_progress
from torch_dedup.wal.records import as_records, keyed_sources, read_chunks

if TYPE_CHECKING:
    from torch_dedup.hashing import Key
    from torch_dedup.wal.records import Keys


@dataclass(frozen=True)
class ShownRecord:
    steps: list[int]  # A packed document may span several.
    file: str | None
    row: int  # In its file, or else in the source.
    record: Any


@dataclass(frozen=True)
class Shown:
    records: list[ShownRecord]  # In the order of training.
    missing: int  # How many records of these steps are not in the data.


def show(
    path: StrPath,
    start: int,
    stop: int,
    records: Iterable[Any] | StrPath,
    *,
    key: "Keys" = None,
    search: Sequence[StrPath] = (),
    progress: Progress = no_progress,
) -> Shown:
    """Finds in `records`, or in data files, those of the optimizer steps from `start` to `stop`, `stop` left out.

    For a folder these are the records that `Steps` names. Of equal records the first is given. `key` is as for `find`.
    """
    records = as_records(records)
    found: list[tuple[int, int, ShownRecord]] = []
    missing, failures = 0, []
    by_key = read_steps(path, start, stop, search)
    for description, trained in by_key.items():
        steps: dict[int, set[int]] = defaultdict(set)
        for step, digest in zip(trained.steps.tolist(), trained.digests.tolist(), strict=True):
            steps[digest].add(step)
        try:
            located = _locate(list(steps), keyed_sources(records, description, key), progress)
        except DigestError as error:  # Another loader's key may still fit these records.
            failures.append(error)
            located = {}
        missing += len(steps) - len(located)
        for number, its_steps in enumerate(steps.values()):
            if number in located:
                found.append((min(its_steps), number, ShownRecord(sorted(its_steps), *located[number])))
    if len(failures) == len(by_key):
        raise failures[0]
    return Shown([record for *_, record in sorted(found, key=lambda each: each[:2])], missing)


def _locate(
    digests: list[int], sources: list[tuple[Any, "Key"]], progress: Progress
) -> dict[int, tuple[str | None, int, Any]]:
    """The file, the row and the record, by the digest's place in the list."""
    from torch_dedup.tables import DigestMap

    wanted = DigestMap()
    wanted.setdefault(np.array(digests, np.uint64), np.arange(len(digests)))
    waiting = np.ones(len(digests), bool)
    located: dict[int, tuple[str | None, int, Any]] = {}
    chunks = ((key, *each) for source, key in sources for each in read_chunks(source))
    for key, file, first_row, chunk in chunks if digests else ():
        numbers = wanted.get(chunk.digests(key))
        rows = np.flatnonzero((numbers >= 0) & waiting[numbers])
        rows = rows[np.unique(numbers[rows], return_index=True)[1]]
        if len(rows):
            waiting[numbers[rows]] = False
            for row, record in zip(rows.tolist(), chunk.take(rows).records(), strict=True):
                located[int(numbers[row])] = file, first_row + row, record
        progress(len(chunk))
        if len(located) == len(digests):
            break
    return located
