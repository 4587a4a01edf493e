"""Finds a history again: the one that a snapshot points to, or those of the runs in a folder."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch_dedup.errors import LogError
from torch_dedup.log.format import (
    SNAPSHOT_MAGIC,
    Contents,
    Damage,
    Position,
    SnapshotHeader,
    unpack,
)
from torch_dedup.log.reader import Extent, check_history, memory_extent
from torch_dedup.log.segments import Segments, is_segment, run_of
from torch_dedup.log.storage import Folder, StrPath, reaching

SAVED = "The checkpoint's log"


def parse_snapshot(snapshot: bytes) -> tuple[SnapshotHeader, list[Extent] | None]:
    """The header, and the embedded copy if there is one."""
    try:
        if not isinstance(snapshot, bytes | bytearray | memoryview):
            raise Damage(f"it is a {type(snapshot).__name__}, not bytes")
        header, payload = unpack(SNAPSHOT_MAGIC, SnapshotHeader, bytes(snapshot), SAVED)
        if header.segment is not None and not is_segment(header.segment):
            raise Damage("it names no segment")
        if header.embedded or not header.position.offset:
            return header, [memory_extent(SAVED, 0, [payload])]
        if header.segment is None:
            raise Damage("it names no segment")
    except Damage as damage:
        raise LogError(f"{SAVED} is damaged: {damage}. Resume from another checkpoint.") from None
    return header, None


def find_in(folder: Folder, header: SnapshotHeader, *, check_all: bool) -> list[Extent] | None:
    """The folder's copy of a snapshot's history; None if it has none, and an error if it has a bad one."""
    segments = Segments(folder, listed=False)
    if header.segment not in segments:
        return None
    extents = segments.chain(header.segment, header.position.offset)
    if check_all:
        check_history(extents, header.position)
    return extents


def places(header: SnapshotHeader, search: Iterable[StrPath]) -> list[StrPath]:
    return list(dict.fromkeys([*search, *filter(None, [header.location])]))


def locate(
    header: SnapshotHeader, search: Iterable[StrPath], *, check_all: bool, failure: LogError | None = None
) -> tuple[Folder, list[Extent]]:
    """The first good copy in the `search` folders or at the recorded location."""
    tried = []
    for place in places(header, search):
        try:
            with reaching(place):
                folder = Folder(place)
            tried.append(folder.location)
            if (extents := find_in(folder, header, check_all=check_all)) is not None:
                return folder, extents
        except LogError as error:
            failure = failure or error
    raise failure or LogError(
        f"The log segment {header.segment} is missing from {' and '.join(dict.fromkeys(tried))}. Put the "
        "log folder back, or beside the checkpoint as `dedup`, or pass its new place as `wal_dir`."
    )


class Run(NamedTuple):
    """What one run wrote. `segments` are in order, and the last holds `end`."""

    name: str
    contents: Contents
    segments: list[str]
    parent: str | None
    start: Position
    end: Position


def group_runs(segments: Segments) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in segments.names:
        names[run_of(name)].append(name)
    return names


def read_runs(segments: Segments) -> list[Run]:
    """Every run that wrote a header, oldest first, and parents always before the runs that resumed them."""
    runs = []
    with reaching(segments.folder.location):
        groups = {run: names for run, names in group_runs(segments).items() if not segments.has_torn_header(names[0])}
        resumed_at: dict[str, int] = defaultdict(int)
        segments.fetch({name for names in groups.values() for name in (names[0], names[-1])})
        for header in [segments[names[0]].header for names in groups.values()]:
            if header.parent is not None:
                parent = segments[header.parent].header.name
                resumed_at[parent] = max(resumed_at[parent], header.start.offset)
        for run, names in groups.items():
            first, last = segments[names[0]].header, names[-1]
            positions = segments.positions(last, resumed_at[last], check_all=False)
            end = max(positions, default=segments[last].header.start)
            runs.append(Run(run, first.contents, names, first.parent, first.start, end))
    # Names begin with the time, but clocks differ, and a second can see several resumes.
    began: dict[str, str] = {}
    runs.sort(key=lambda run: (run.start.offset, run.end.offset))
    for each in runs:
        began[each.name] = max(each.name, began.get(run_of(each.parent or ""), ""))
    return sorted(runs, key=lambda run: began[run.name])


def only_end(segments: Segments) -> Run | None:
    """The run in which the folder's one history ends."""
    # Several runs may have continued one, so long as only one of them added anything.
    runs = [run for run in read_runs(segments) if run.end != run.start]
    starts = {run.start for run in runs}
    ends = {run.end: run for run in runs if run.end not in starts}
    if len(ends) > 1:
        raise LogError(
            f"{segments.folder.location} holds {len(ends)} histories, which end in the runs "
            f"{', '.join(run.name for run in ends.values())}. Give each set a folder of its own, or resume "
            "from a checkpoint."
        )
    return next(iter(ends.values()), None)
