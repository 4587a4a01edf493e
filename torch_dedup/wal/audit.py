"""What a checkpoint or a log folder holds, and whether every frame of it is intact."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_dedup.errors import LogError
from torch_dedup.log.checkpoints import SavedState, log_folders_near
from torch_dedup.log.format import Position
from torch_dedup.log.history import find_copy, open_run, resolve, saved_states
from torch_dedup.log.reader import Block, Extent, blocks, checked_bytes, damaged, read_frames
from torch_dedup.log.recovery import locate, parse_snapshot, read_runs
from torch_dedup.log.segments import Segments, run_of
from torch_dedup.log.storage import Folder, StrPath, reaching

Progress = Callable[[int], object]  # Is told how many more digests or records have been read.


def no_progress(_: int) -> None:
    pass


@dataclass(frozen=True)
class PassInfo:
    pass_index: int
    digests: int
    first_step: int
    last_step: int
    counts_batches: bool  # Version 1 did; otherwise these are optimizer steps.


@dataclass(frozen=True)
class LoaderInfo:
    where: str  # The keys that lead to this loader's state in the checkpoint.
    key: str
    pass_index: int | None
    step: int | None  # Batches on each rank.
    optimizer_step: int | None
    global_step: int | None
    stats: dict[str, int]
    digests: int
    bytes: int
    embedded: bool
    folder: str | None  # Where the log was found, or else where it was written.
    run: str | None
    compacted_before: int
    passes: list[PassInfo]


@dataclass(frozen=True)
class RunInfo:
    name: str
    key: str
    live: bool | None  # None where no lock can tell.
    resumed: str | None
    inherited_digests: int
    left_behind: int  # How many digests the resumed run has past the fork.
    digests: int
    segments: int
    bytes: int
    passes: list[PassInfo]  # What this run added.


@dataclass(frozen=True)
class Info:
    path: str
    loaders: list[LoaderInfo] = field(default_factory=list)
    runs: list[RunInfo] = field(default_factory=list)


def info(path: StrPath, *, search: Sequence[StrPath] = (), progress: Progress = no_progress) -> Info:
    """The loaders of a checkpoint, or the runs of a log folder, with their passes and counts."""
    folder, is_checkpoint = resolve(path)
    if is_checkpoint:
        return Info(folder.location, [_loader_info(folder, s, search, progress) for s in saved_states(folder)])
    segments = Segments(folder)
    runs = read_runs(segments)
    totals = {run.name: run.end.digests for run in runs}
    described = []
    for run in runs:
        resumed = run.parent and run_of(run.parent)
        passes = _passes(open_run(segments, run).read_own(), progress)
        described.append(
            RunInfo(
                name=run.name,
                key=run.contents.key,
                live=segments.is_live(run.segments[-1]),
                resumed=resumed,
                inherited_digests=run.start.digests,
                left_behind=totals[resumed] - run.start.digests if resumed else 0,
                digests=run.end.digests - run.start.digests,
                segments=len(run.segments),
                bytes=sum(segments.sizes.get(name, 0) for name in run.segments),
                passes=passes,
            )
        )
    return Info(folder.location, runs=described)


def _loader_info(checkpoint: Folder, state: SavedState, search: Sequence[StrPath], progress: Progress) -> LoaderInfo:
    header, folder, extents = find_copy(checkpoint, state, search)
    stats = state.cursor.get("stats")
    return LoaderInfo(
        where=state.where,
        key=header.contents.key,
        pass_index=_whole(state.cursor.get("pass_index")),
        step=_whole(state.cursor.get("step")),
        optimizer_step=_whole(state.cursor.get("optimizer_step", state.cursor.get("global_step"))),
        global_step=_whole(state.cursor.get("global_step")),
        stats={k: v for k, v in stats.items() if isinstance(v, int)} if isinstance(stats, dict) else {},
        digests=header.position.digests,
        bytes=header.position.offset,
        embedded=folder is None,
        folder=header.location if folder is None else folder.location,
        run=header.segment and run_of(header.segment),
        compacted_before=header.contents.compacted_before,
        passes=_passes(blocks(read_frames(extents)), progress),
    )


def _whole(value: Any) -> int | None:
    return value if isinstance(value, int) else None


def _passes(history: Iterable[Block], progress: Progress) -> list[PassInfo]:
    passes: dict[tuple[int, bool], PassInfo] = {}
    for block in history:
        index, old, count, steps = block.pass_index, not block.optimizer_steps, len(block.digests), block.steps
        if not count:
            continue
        before = passes.get((index, old)) or PassInfo(index, 0, int(steps[0]), 0, old)
        passes[index, old] = PassInfo(index, before.digests + count, before.first_step, int(steps[-1]), old)
        progress(count)
    return list(passes.values())


@dataclass
class Verdict:
    path: str
    ok: bool = True
    frames: int = 0
    digests: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What is odd, but harms nothing.


def verify(path: StrPath, *, search: Sequence[StrPath] = (), progress: Progress = no_progress) -> Verdict:
    """Checks every frame that a checkpoint needs or a log folder holds. Damage is reported, not raised."""
    folder, is_checkpoint = resolve(path)
    verdict = Verdict(folder.location)
    if is_checkpoint:
        for state in saved_states(folder):
            try:
                _verify_state(folder, state, search, verdict, progress)
            except LogError as error:
                verdict.problems.append(str(error))
    else:
        with reaching(path):
            _verify_folder(Segments(folder), verdict, progress)
    verdict.problems = list(dict.fromkeys(verdict.problems))
    verdict.ok = not verdict.problems
    return verdict


def _verify_state(
    checkpoint: Folder, state: SavedState, search: Sequence[StrPath], verdict: Verdict, progress: Progress
) -> None:
    header, embedded = parse_snapshot(state.snapshot)
    places = [*search, *log_folders_near(checkpoint)]
    extents: list[Extent] = embedded or locate(header, places, check_all=False)[1]
    _tally(Position(), (end for end, _ in checked_bytes(extents, header.position)), verdict, progress)
    if embedded and header.segment is not None:
        try:
            # Only the folders at hand: a checkpoint from elsewhere should not make us call on its store.
            locate(header._replace(location=_if_local(header.location)), places, check_all=True)
        except LogError as error:
            verdict.notes.append(f"The checkpoint resumes from its own copy of the log. The other copy: {error}")


def _if_local(location: str | None) -> str | None:
    return location if location and os.path.isabs(location) else None


def _tally(start: Position, ends: Iterable[Position], verdict: Verdict, progress: Progress) -> None:
    for end in ends:
        verdict.frames += 1
        verdict.digests += end.digests - start.digests
        progress(end.digests - start.digests)
        start = end


def _verify_folder(segments: Segments, verdict: Verdict, progress: Progress) -> None:
    label = segments.folder.label
    segments.fetch(segments.names)
    counted: set[Position] = set()  # An object may repeat the frames of others.
    readable = []
    forks: dict[str, dict[Position, str]] = defaultdict(dict)
    for name in segments.names:
        try:
            if segments.has_torn_header(name):
                verdict.notes.append(f"{label(name)} is from a run that ended before its first sync.")
                continue
            header = segments[name].header
            readable.append(name)
            if header.parent is not None:
                segments[header.parent]
                forks[header.parent][header.start] = name
        except LogError as error:
            verdict.problems.append(str(error))
    for name in readable:
        start, unmet = segments[name].header.start, forks[name]
        unmet.pop(start, None)
        try:
            end = start
            for position in segments.positions(name, max((p.offset for p in unmet), default=0), check_all=True):
                if position not in counted:
                    _tally(end, [position], verdict, progress)
                if segments[name].header.sealed_at is not None:
                    counted.add(position)
                end = position
                unmet.pop(position, None)
        except LogError as error:
            verdict.problems.append(str(error))
            continue
        for child in unmet.values():
            verdict.problems.append(str(damaged(label(child), f"it does not continue {name}")))
        if torn := segments[name].end - end.offset:
            verdict.notes.append(f"{label(name)} ends in {torn:,} bytes of an unfinished write; no harm done.")
