"""The segments in a folder, and the chains that their headers form."""

import math
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import BinaryIO, NamedTuple

from torch_dedup.errors import LogError
from torch_dedup.log.format import (
    MARK_MAGIC,
    MAX_FIELDS_BYTES,
    SEGMENT_MAGIC,
    Damage,
    Mark,
    Position,
    SegmentHeader,
    packed_size,
    unpack,
)
from torch_dedup.log.reader import Extent, damaged, read_frames
from torch_dedup.log.storage import Folder, host_id, reaching
from torch_dedup.threads import Pool

SUFFIX = ".meta.dedup"
MARK_SUFFIX = ".synced"
_NAME = re.compile(r"\d{8}T\d{6}-[0-9a-f]{12}-\d{6,}\.meta\.dedup")
_USUAL_HEADER_BYTES = 4096


# The runs that this process began before any of them committed a step are one launch: a trainer's loaders.
_launch: dict[str, Iterator[int]] = {}  # Its name, and its runs' numbers.
os.register_at_fork(after_in_child=_launch.clear)


def new_run() -> str:
    """The launch's name, which sorts by time, and two digits for the run."""
    for name, numbers in list(_launch.items()):
        if (number := next(numbers, None)) is not None:
            return f"{name}{number:02x}"
    now = datetime.now(UTC)
    # `secrets`, because a trainer seeds `random`, and no two runs may ever share a name.
    name = f"{now:%Y%m%dT%H%M%S}-{now.microsecond:05x}{secrets.randbits(20):05x}"
    _launch.clear()
    _launch[name] = iter(range(1, 256))
    return f"{name}00"


def end_launch(run: str) -> None:
    _launch.pop(launch_of(run), None)


def launch_of(run: str) -> str:
    return run[:-2]


def segment_name(run: str, index: int) -> str:
    return f"{run}-{index:06d}{SUFFIX}"


def run_of(name: str) -> str:
    return name.rpartition("-")[0]


def is_segment(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def mark_name(name: str) -> str:
    return name.removesuffix(SUFFIX) + MARK_SUFFIX


class Segment(NamedTuple):
    folder: Folder
    header: SegmentHeader
    header_bytes: int
    end: int  # Where the file's bytes end in the history, whether or not they are whole frames.

    def extent(self, end: int) -> Extent:
        name, start = self.header.name, self.header.start.offset
        shift = self.header_bytes - start

        def open_at(first: int, last: int) -> BinaryIO:
            return self.folder.open(name, first + shift, last + shift)

        return Extent(self.folder.label(name), start, end, open_at, self.folder.remote, self.header)


class Segments:
    """A folder's segments at one moment. Headers are read when they are first needed.

    Unless `listed`, an object store is only asked for segments by name, and `names` is empty.
    """

    def __init__(self, folder: Folder, *, listed: bool = True) -> None:
        self.folder = folder
        self._listed = listed or not folder.remote
        with reaching(folder.location):
            listing = folder.list() if self._listed else {}
        self.sizes = {name: size for name, size in listing.items() if size is not None and is_segment(name)}
        marked = (n.removesuffix(MARK_SUFFIX) + SUFFIX for n in listing if n.endswith(MARK_SUFFIX))
        self.marked = set(filter(is_segment, marked))
        # A mark without its segment shows that the segment is missing.
        self.names = dict.fromkeys(sorted(self.sizes.keys() | self.marked, key=lambda name: (len(name), name)))
        self._read: dict[str, Segment] = {}

    def __contains__(self, name: str | None) -> bool:
        if not self._listed and name is not None and name not in self.sizes and is_segment(name):
            with reaching(self.folder.location):
                if (size := self.folder.size(name)) is not None:
                    self.sizes[name] = size
        return name in self.sizes

    def __getitem__(self, name: str) -> Segment:
        if name not in self:
            raise Damage(
                f"{self.folder.label(name)} is missing. Restore it from a copy, or resume from a checkpoint "
                "that `torch-dedup log verify` accepts."
            )
        return self._read.get(name) or self._load(name)

    def fetch(self, names: Iterable[str]) -> None:
        """Reads the headers of many objects at once."""
        with Pool(16) as pool:
            for name in names if self.folder.remote else ():
                if name in self.sizes and name not in self._read:
                    pool.submit(self._load, name)  # A failure is met again if that segment is needed.

    def _load(self, name: str) -> Segment:
        label = self.folder.label(name)
        try:
            data = self.folder.read(name, _USUAL_HEADER_BYTES) if self.sizes[name] else b""
            size = packed_size(SEGMENT_MAGIC, data)
            data = data[:size] if size <= len(data) else self.folder.read(name, size)
            header, _ = unpack(SEGMENT_MAGIC, SegmentHeader, data, label)
            if header.name != name:
                raise Damage(f"it holds the segment {header.name}")
            if header.parent is None and header.start != Position():
                raise Damage("it has no beginning")
        except Damage as damage:
            raise damaged(label, damage) from None
        except OSError as error:
            raise LogError(f"Cannot read {label}: {error}. Restore it, or access to it.") from error
        end = header.start.offset + max(self.sizes[name] - size, 0)
        segment = self._read[name] = Segment(self.folder, header, size, end)
        return segment

    def chain(self, name: str | None, end: int) -> list[Extent]:
        """The history that ends at byte `end` in the segment `name`, oldest first."""
        extents: dict[str, Extent] = {}
        while name is not None:
            segment = self[name]
            start = segment.header.start.offset
            if name in extents or end < start:
                raise damaged(self.folder.label(name), "it does not fit into the history")
            if segment.end < end:
                raise self._too_short(segment, end)
            extents[name] = segment.extent(end)
            name, end = segment.header.parent, start
        return list(reversed(extents.values()))

    def _too_short(self, segment: Segment, end: int) -> Damage:
        cause = f"it is {end - segment.end:,} bytes shorter than what was synced"
        return damaged(self.folder.label(segment.header.name), cause)

    def has_torn_header(self, name: str) -> bool:
        """Whether this is a file that a crash cut off before its header was whole, and before any sync."""
        if self.folder.remote or name in self.marked:
            return False
        try:
            self[name]
        except Damage:
            # A power cut leaves a file short, or with zeros, which neither the magic nor JSON ever holds.
            data = self.folder.read(name, MAX_FIELDS_BYTES)
            with suppress(Damage):
                size = packed_size(SEGMENT_MAGIC, data)
                return len(data) < size or 0 in data[16 : size - 8] or data[size - 1] == 0
            return len(data) < 16 or 0 in data[:8]
        return False

    def synced(self, name: str) -> int:
        """An offset up to which the segment is known to have been durable."""
        header = self[name].header
        if header.sealed_at is not None:
            return header.sealed_at
        if name in self.marked:
            # A mark follows a sync and is not synced itself, so it may be stale or torn, but never ahead.
            with suppress(Damage, FileNotFoundError):
                data = self.folder.read(mark_name(name), _USUAL_HEADER_BYTES)
                return unpack(MARK_MAGIC, Mark, data, self.folder.label(mark_name(name)))[0].synced
        return header.start.offset

    def positions(self, name: str, at_least: int, *, check_all: bool) -> Iterator[Position]:
        """The end of each whole frame. A segment may be torn only past its synced part, and `at_least`."""
        synced = max(self.synced(name), at_least)
        segment = self[name]
        if not self.folder.remote and segment.end < synced:
            # A live run may have synced more since the folder was listed.
            self.sizes[name] = self.folder.list().get(name) or 0
            segment = self._load(name)
        if segment.end < synced:
            raise self._too_short(segment, synced)
        position = segment.header.start
        bodies_from_pass = 0 if check_all else math.inf
        for frame, _ in read_frames([segment.extent(synced)], *position[:2], bodies_from_pass=bodies_from_pass):
            yield (position := position.after(frame))
        with suppress(Damage):
            for frame, _ in read_frames([segment.extent(segment.end)], *position[:2]):
                yield (position := position.after(frame))

    def is_live(self, name: str) -> bool | None:
        """Whether a run is writing this segment or has resumed from it; None where no lock can tell."""
        if (in_use := self.folder.in_use(name)) is not False:
            return in_use
        # Some shared file systems show a lock only on the machine that took it.
        with suppress(LogError):
            if self[name].header.host == host_id():
                return False
        return None
