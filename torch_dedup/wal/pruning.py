"""Removes the segments that neither a kept checkpoint nor a live run needs."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

from torch_dedup.errors import LogError
from torch_dedup.log.checkpoints import SUFFIXES, is_checkpoint_folder, is_part, log_folders_near, read_states
from torch_dedup.log.format import SnapshotHeader
from torch_dedup.log.history import resolve, saved_states
from torch_dedup.log.recovery import group_runs, parse_snapshot, places
from torch_dedup.log.segments import MARK_SUFFIX, SUFFIX, Segments, mark_name, run_of
from torch_dedup.log.storage import Folder, StrPath, reaching
from torch_dedup.wal.audit import Progress, no_progress

IDLE_DAYS = 7.0
_MAX_FILES = 200_000


@dataclass(frozen=True)
class SegmentFate:
    name: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class Pruning:
    folder: str
    deleted: bool
    checkpoints: list[str]  # Those that point into the folder.
    kept: list[SegmentFate]
    unneeded: list[SegmentFate]


def prune(
    path: StrPath,
    *,
    delete: bool = False,
    keep: Sequence[StrPath] = (),
    ignore: Sequence[str] = (),
    idle_days: float = IDLE_DAYS,
    progress: Progress = no_progress,
) -> Pruning:
    """Lists the unneeded segments of a log folder, or of a checkpoint's, and removes them if `delete`.

    Every checkpoint at or below the log folder's parent is kept, and those in `keep`, except for paths that
    match a pattern in `ignore`. Where no lock can tell, a run is live until it has been idle for `idle_days`.
    """
    if not idle_days >= 0:
        raise LogError(f"The number of idle days must be 0 or more, not {idle_days}.")
    target, is_checkpoint = resolve(path)
    folder = _log_folder_of(target) if is_checkpoint else target
    with reaching(folder.location):
        # A run that ends while checkpoints are being read may save one more, so look for live runs first.
        before = Segments(folder)
        was_live = _live(before, idle_days)
        roots = [folder.parent if folder.has_parent else folder, *map(_existing, keep)]
        headers = _read_checkpoints([*roots, *([target, target.parent] * is_checkpoint)], ignore, progress)
        segments = Segments(folder)
        segments.fetch(segments.names)
        live = was_live | _live(segments, idle_days)
        live |= dict.fromkeys(segments.sizes.keys() - before.sizes.keys(), "its run is live")
        ours = [(name, header) for name, header in headers if header.segment in segments.names]
        if not ours:
            searched = " or ".join(root.location for root in roots)
            raise LogError(
                f"No checkpoint in {searched} points into {folder.location}, so nothing was pruned. Name the "
                "checkpoints with --keep, or delete the folder if none is left."
            )
        needed = _needed(segments, ours, live)
        keys = {header.contents.key for _, header in ours}
        kept: list[SegmentFate] = []
        unneeded: list[SegmentFate] = []
        for name in segments.names:
            reason = needed.get(name) or _foreign(segments, name, keys)
            fate = SegmentFate(name, segments.sizes.get(name, 0), reason or "no checkpoint needs it")
            (kept if reason else unneeded).append(fate)
        if delete:
            # Children first, so that an interrupted prune leaves no segment without its parent.
            for fate in sorted(unneeded, key=lambda fate: _place(segments, fate.name), reverse=True):
                folder.remove(mark_name(fate.name))
                folder.remove(fate.name)
    return Pruning(folder.location, delete, list(dict.fromkeys(name for name, _ in ours)), kept, unneeded)


def _existing(path: StrPath) -> Folder:
    folder = Folder(path)
    if not folder.is_folder() and folder.name not in folder.parent.list():
        raise LogError(f"{folder.location} does not exist, so nothing was pruned. Check the path to keep.")
    return folder


def _log_folder_of(checkpoint: Folder) -> Folder:
    found = {}
    for state in saved_states(checkpoint):
        header, _ = parse_snapshot(state.snapshot)
        for place in places(header, log_folders_near(checkpoint)) if header.segment else ():
            with reaching(place):
                if header.segment in (folder := Folder(place)).list():
                    found[folder.location] = folder
                    break
    if len(found) != 1:
        folders = " and ".join(found) or "no log folder that exists"
        raise LogError(f"{checkpoint.location} points into {folders}. Name the log folder to prune.")
    return next(iter(found.values()))


def _live(segments: Segments, idle_days: float) -> dict[str, str]:
    live: dict[str, str] = {}
    for names in group_runs(segments).values():
        names = [name for name in names if name in segments.sizes]
        state = bool(names) and segments.is_live(names[-1])
        if state:
            live |= dict.fromkeys(names, "a live run uses it")
        elif state is None and time.time() - segments.folder.modified(names[-1]) < idle_days * 86400:
            live |= dict.fromkeys(names, f"its run may be live: it wrote in the last {idle_days:g} days")
    return live


def _needed(segments: Segments, ours: list[tuple[str, SnapshotHeader]], live: dict[str, str]) -> dict[str, str]:
    needed: dict[str, str] = {}
    runs = group_runs(segments)

    def need(last: str | None, reason: str) -> None:
        names = [last]
        try:
            while names:
                if (name := names.pop()) is None or name in needed:
                    continue
                needed[name] = reason
                if not segments.has_torn_header(name):
                    # A later object may stand in for a run's first, but only that tells where the run began.
                    names += [runs[run_of(name)][0], segments[name].header.parent]
        except LogError as error:
            raise LogError(f"Nothing was pruned, because the log cannot be followed: {error}") from error

    for checkpoint, header in ours:
        need(header.segment, f"{checkpoint} needs it")
    for name, reason in live.items():
        need(name, reason)
    return needed


def _foreign(segments: Segments, name: str, keys: set[str]) -> str | None:
    """A reason to leave a segment that is evidently not of these checkpoints' loaders."""
    try:
        if name not in segments.sizes or segments.has_torn_header(name):
            return None
        return None if segments[name].header.contents.key in keys else "no kept checkpoint has its key"
    except LogError:
        return "its header cannot be read"


def _place(segments: Segments, name: str) -> tuple[int, int]:
    if name not in segments.sizes or segments.has_torn_header(name):
        return 0, 0
    return segments[name].header.start.offset, segments[name].end


def _read_checkpoints(
    roots: list[Folder], ignore: Sequence[str], progress: Progress
) -> list[tuple[str, SnapshotHeader]]:
    headers = []
    for checkpoint in _checkpoints(roots, ignore):
        try:
            headers += [(checkpoint.location, parse_snapshot(s.snapshot)[0]) for s in read_states(checkpoint)]
        except LogError as error:
            raise LogError(
                f"Nothing was pruned, because {checkpoint.location} may need a segment. {error} If it need "
                "not stay resumable, pass it to --ignore."
            ) from error
        progress(1)
    return headers


def _checkpoints(roots: list[Folder], ignore: Sequence[str]) -> Iterator[Folder]:
    """The checkpoint folders at or below the roots, and whatever else `torch.save` wrote there, under any name."""
    patterns = [*ignore, *(Folder(pattern).location for pattern in ignore)]
    seen: set[str] = set()
    for root in roots:
        # A file that was named is a checkpoint, whatever it looks like.
        stack: list[tuple[Folder, int | None]] = [(root, None if root.is_folder() else -1)]
        while stack:
            path, size = stack.pop()
            real = path.location if path.remote else os.path.realpath(path.path)
            if real in seen or any(fnmatch(path.location, p) or fnmatch(path.name, p) for p in patterns):
                continue
            if size is not None and size >= 0 and not _looks_saved(path, size):
                seen.add(f"{real}\0")  # Counted, but a root or a link may still name it.
            else:
                seen.add(real)
                listing = {} if size is not None else path.list()
                if size is not None or is_checkpoint_folder(listing) or ".metadata" in listing:
                    yield path
                    listing = {name: each for name, each in listing.items() if not is_part(name, listing)}
                if "pyvenv.cfg" not in listing:
                    names = (n for n in listing if n != ".git" and not n.endswith((SUFFIX, MARK_SUFFIX)))
                    stack += [(path / name, listing[name]) for name in sorted(names, reverse=True)]
            if len(seen) > _MAX_FILES:
                raise LogError(
                    f"{root.location} holds more than {_MAX_FILES:,} files, so nothing was pruned. Pass its "
                    "folders without checkpoints to --ignore."
                )


def _looks_saved(file: Folder, size: int) -> bool:
    if file.name.lower().endswith(SUFFIXES):
        return True
    # The zip format begins with its first entry's name, and the older format with a pickled magic number.
    head = file.parent.read(file.name, 512) if size else b""
    return (head.startswith(b"PK") and b"/data.pkl" in head) or head[2:8] == b"\x8a\nl\xfc\x9cF"
