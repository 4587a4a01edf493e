"""The records of a range of optimizer steps."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import LogError, SetupError
from torch_dedup.log.checkpoints import pack_state
from torch_dedup.log.history import open_history, open_run, resolve
from torch_dedup.log.log import Log
from torch_dedup.log.reader import Block
from torch_dedup.log.recovery import read_runs
from torch_dedup.log.segments import Segments, launch_of
from torch_dedup.log.storage import Folder, StrPath, reaching


@dataclass(frozen=True)
class Steps:
    """For `exclude=`: the records of the optimizer steps from `start` to `stop`, with `stop` left out.

    `run` is a log folder, or a run folder with the log in `dedup/`. If several launches made these steps, the
    latest is meant. The first use writes its records into the log folder, and every later use reads them there.
    """

    run: StrPath
    start: int
    stop: int

    def __post_init__(self) -> None:
        if not isinstance(self.run, str | os.PathLike):
            raise SetupError(f"Steps takes the run's folder first, as in Steps('run', 1180, 1230), not {self.run!r}.")
        check_range(self.start, self.stop)

    def digests(self) -> dict[str, NDArray[np.uint64]]:
        """By the description of their key. There are several only if the run's loaders differ in their keys."""
        folder, is_checkpoint = resolve(self.run)
        if is_checkpoint:
            raise SetupError(
                f"Steps needs a run's folder or its `wal_dir`, and {folder.location} is none. A checkpoint will "
                "not do, since it may be saved again with other records in these steps."
            )
        if not _is_pinned(folder, self.start, self.stop):
            _pin(folder, self.start, self.stop)
        return {key: np.unique(rows.digests) for key, rows in read_steps(folder.url, self.start, self.stop).items()}


@dataclass(frozen=True)
class Trained:
    """The step `steps[i]` trained on the record `digests[i]`."""

    steps: NDArray[np.int64]
    digests: NDArray[np.uint64]


def check_range(start: int, stop: int) -> None:
    if not (isinstance(start, Integral) and isinstance(stop, Integral) and 0 <= int(start) < int(stop) < 1 << 63):
        raise SetupError(
            f"{start!r}:{stop!r} is no range of steps. Give two whole numbers, the first step and the one after "
            "the last, as in 1180:1230."
        )


def read_steps(path: StrPath, start: int, stop: int, search: Sequence[StrPath] = ()) -> dict[str, Trained]:
    """What a checkpoint, or a folder as `Steps` reads it, holds for these steps, by key. Writes nothing."""
    check_range(start, stop)
    folder, is_checkpoint = resolve(path)
    if is_checkpoint:
        return _covering([open_history(path, search=search)], start, stop, folder)
    if not _is_pinned(folder, start, stop):
        return _covering(_launches(folder, stop), start, stop, folder)
    pinned = open_history((folder / _pin_name(start, stop)).url)
    return {log.key: _join(map(_trained, log.read())) for log in pinned}


def _pin_name(start: int, stop: int) -> str:
    return f"steps-{start}-{stop}.json"


def _is_pinned(folder: Folder, start: int, stop: int) -> bool:
    with reaching(folder.location):
        return _pin_name(start, stop) in folder.list()


def _pin(folder: Folder, start: int, stop: int) -> None:
    """Saves the steps as a little checkpoint that needs no segment. Ranks that do so at once write the same."""
    states = []
    for key, trained in read_steps(folder.url, start, stop).items():
        log = Log(None, key)
        steps, firsts = np.unique(trained.steps, return_index=True)
        for step, digests in zip(steps.tolist(), np.split(trained.digests, firsts[1:]), strict=False):
            log.append(0, step, digests)
        states.append(pack_state("{}", log.snapshot()))
    try:
        folder.put(_pin_name(start, stop), json.dumps(states).encode())
    except OSError as error:
        raise LogError(
            f"Cannot write to {folder.location}: {error}. Steps keeps its records there, so that they stay the "
            "same at every launch. Give access to it, or name a copy of the folder."
        ) from error


def _launches(folder: Folder, stop: int) -> Iterator[list[Log]]:
    """The logs of each launch that got as far as `stop`, the latest first. At the end, those that got furthest."""
    segments = Segments(folder)
    furthest: list[Log] = []
    furthest_step = -2
    for _, runs in groupby(reversed(read_runs(segments)), lambda run: launch_of(run.name)):
        logs = [open_run(segments, run) for run in runs if run.end != run.start]
        # What launches share is not read again for each of them.
        last = max((_span(block)[1] for log in logs for block in log.read_own() if block.optimizer_steps), default=-1)
        if last >= stop - 1:
            yield logs
        elif logs and last > furthest_step:
            furthest, furthest_step = logs, last
    yield furthest


@dataclass
class _Stretch:
    """Part of a history in which the steps do not go back, as they do when another trainer takes over a loader."""

    first: int
    last: int
    found: list[Trained] = field(default_factory=list)


def _covering(launches: Iterable[list[Log]], start: int, stop: int, place: Folder) -> dict[str, Trained]:
    spans, has_batches = set(), False
    for logs in launches:
        chosen: list[tuple[str, _Stretch]] = []
        for log in logs:
            stretches, counts_batches = _stretches(log, start, stop)
            has_batches |= counts_batches
            spans |= {(each.first, each.last + 1) for each in stretches}
            # One loader of several may have run dry before the others.
            ranked = sorted(stretches, key=lambda each: min(each.last + 1, stop) - max(each.first, start))
            chosen += [(log.key, each) for each in ranked[-1:]]
        if any(each.first <= start and stop - 1 <= each.last for _, each in chosen):
            return {key: _join(part for k, each in chosen if k == key for part in each.found) for key, _ in chosen}
    held = " and ".join(f"{first}:{end}" for first, end in sorted(spans)[-3:])
    older = " Its steps from torch_dedup 0.1 count batches, and cannot be used." * has_batches
    raise LogError(
        f"The log of {place.location} does not cover the optimizer steps {start}:{stop}; it has "
        f"{held or 'none'}.{older} Give a range that it has. A log on an object store ends at the last checkpoint."
    )


def _stretches(log: Log, start: int, stop: int) -> tuple[list[_Stretch], bool]:
    """Also tells whether some steps count batches."""
    stretches: list[_Stretch] = []
    counts_batches, pass_index = False, -1
    for block in log.read(log.compacted_before):
        if not block.optimizer_steps:
            counts_batches = True
            if not len(block.continued):
                continue
        first, last = _span(block)
        if not stretches or (first < stretches[-1].last and block.pass_index != pass_index):
            stretches.append(_Stretch(first, last))
        pass_index = block.pass_index
        stretches[-1].last = max(stretches[-1].last, last)
        if first < stop and start <= last:
            rows = _trained(block)
            inside = (start <= rows.steps) & (rows.steps < stop)
            stretches[-1].found.append(Trained(rows.steps[inside], rows.digests[inside]))
    return stretches, counts_batches


def _trained(block: Block) -> Trained:
    if not block.optimizer_steps:
        return Trained(block.continued_steps, block.continued)
    return Trained(np.append(block.continued_steps, block.steps), np.append(block.continued, block.digests))


def _span(block: Block) -> tuple[int, int]:
    steps = _trained(block).steps
    return int(steps.min()), int(steps.max())


def _join(parts: Iterable[Trained]) -> Trained:
    """In the order of the steps."""
    listed = [Trained(np.empty(0, np.int64), np.empty(0, np.uint64)), *parts]
    steps = np.concatenate([part.steps for part in listed])
    order = np.argsort(steps, kind="stable")
    return Trained(steps[order], np.concatenate([part.digests for part in listed])[order])
