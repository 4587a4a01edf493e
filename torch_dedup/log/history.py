"""Opens the logs of a checkpoint or a log folder for reading."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_dedup.errors import LogError
from torch_dedup.log.checkpoints import (
    LOG_FOLDER,
    STATE_FILE,
    SUFFIXES,
    SavedState,
    find_state_file,
    log_folders_near,
    read_states,
)
from torch_dedup.log.format import Position, SnapshotHeader, check_contents
from torch_dedup.log.log import Log
from torch_dedup.log.reader import Extent
from torch_dedup.log.recovery import Run, locate, parse_snapshot, read_runs
from torch_dedup.log.segments import Segments, is_segment
from torch_dedup.log.storage import Folder, StrPath, reaching


class Target(NamedTuple):
    folder: Folder
    is_checkpoint: bool


def identify(path: StrPath) -> Target | None:
    """A checkpoint by its name, a checkpoint folder, a log folder, or a run folder's log folder."""
    with reaching(path):
        folder = Folder(path)
        if not folder.is_folder():
            return Target(folder, True) if folder.name.lower().endswith(SUFFIXES) or folder.name == STATE_FILE else None
        listing = folder.list()
        if any(map(is_segment, listing)):
            return Target(folder, False)
        if LOG_FOLDER in listing and any(map(is_segment, (folder / LOG_FOLDER).list())):
            return Target(folder / LOG_FOLDER, False)
        return Target(folder, True) if find_state_file(folder, listing) else None


def is_history(path: StrPath) -> bool:
    """Whether this names a checkpoint or a log folder, and not data. Opens no file."""
    try:
        return identify(path) is not None
    except LogError:
        return False


def resolve(path: StrPath) -> Target:
    """As `identify`, but a file of any name is taken for a checkpoint."""
    if target := identify(path):
        return target
    folder = Folder(path)
    with reaching(path):
        if folder.is_folder():
            raise LogError(
                f"{folder.location} holds no log: no *.meta.dedup files, there or in {LOG_FOLDER}/. Name a "
                "checkpoint, or the folder that was given as `wal_dir`."
            )
    return Target(folder, True)


def open_history(path: StrPath, *, search: Sequence[StrPath] = ()) -> list[Log]:
    """Read-only logs: one for each loader of a checkpoint, or for each run of a log folder.

    `search` names more folders that may hold a checkpoint's segments.
    """
    return [log for _, log in named_logs(path, search)]


def named_logs(path: StrPath, search: Sequence[StrPath]) -> list[tuple[str, Log]]:
    folder, is_checkpoint = resolve(path)
    if is_checkpoint:
        return [(state.where, open_state(folder, state, search)) for state in saved_states(folder)]
    segments = Segments(folder)
    return [(run.name, open_run(segments, run)) for run in read_runs(segments)]


def saved_states(checkpoint: Folder) -> list[SavedState]:
    if states := read_states(checkpoint):
        return states
    raise LogError(
        f"{checkpoint.location} holds no loader state. Checkpoints have one when the Trainer has a "
        "DedupCallback (or `deduplicate` was called on it) and saves more than the weights, or when they include "
        "`loader.state_dict()`."
    )


def find_copy(
    checkpoint: Folder, state: SavedState, search: Sequence[StrPath]
) -> tuple[SnapshotHeader, Folder | None, list[Extent]]:
    """The checkpoint's own copy of its history, or else that of a folder."""
    header, embedded = parse_snapshot(state.snapshot)
    if embedded is not None:
        return header, None, embedded
    return header, *locate(header, [*search, *log_folders_near(checkpoint)], check_all=False)


def open_state(checkpoint: Folder, state: SavedState, search: Sequence[StrPath]) -> Log:
    header, _, extents = find_copy(checkpoint, state, search)
    check_contents(header.contents, None, checkpoint.location)
    return Log._read_only(header.contents, extents, Position(), header.position)


def open_run(segments: Segments, run: Run) -> Log:
    check_contents(run.contents, None, f"The log in {segments.folder.location}")
    return Log._read_only(run.contents, segments.chain(run.segments[-1], run.end.offset), run.start, run.end)
