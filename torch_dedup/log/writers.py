"""Puts one run's frames into segments of its own, so that no other run can damage them."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

from torch_dedup.errors import LogError
from torch_dedup.log.format import (
    MARK_MAGIC,
    SEGMENT_MAGIC,
    Contents,
    Mark,
    Position,
    SegmentHeader,
    frame_header,
    pack,
)
from torch_dedup.log.reader import Extent, memory_extent, read_frames
from torch_dedup.log.segments import Segment, mark_name, new_run, segment_name
from torch_dedup.log.storage import Folder, LockedFile, host_id, sync_entries

_WRITE_BYTES = 1 << 18
_SEAL_BYTES = 16 << 20
_REWRITABLE_BYTES = 32 << 20


class Writer(ABC):
    """Frames wait in memory until the store has them, so a failed write can be tried again."""

    def __init__(
        self, folder: Folder, contents: Contents, parent: str | None, start: Position, history: list[Extent]
    ) -> None:
        self.folder = folder
        self.run = new_run()
        self.segment = parent  # The segment in which the synced history ends.
        self._contents = contents
        self._history = history
        self._synced = self._end = start
        self._waiting: list[bytes] = []
        self._stored = start.offset
        self._process = os.getpid()

    def __reduce__(self) -> NoReturn:
        raise LogError("An open log cannot be copied or pickled. Pass its `snapshot()` to `Log.resume`.")

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._process

    @property
    def is_synced(self) -> bool:
        return self._synced == self._end

    def add(self, frame: bytes, end: Position) -> None:
        self._waiting.append(frame)
        self._end = end

    def extents(self) -> list[Extent]:
        return [*self._history, memory_extent("The log's buffer", self._stored, self._waiting)]

    def drain(self) -> None:
        """Writes only what it takes to keep the buffer small."""
        with self._writing():
            self._drain()

    def sync(self) -> None:
        with self._writing():
            if not self.is_synced:
                self._sync()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self.inherited:
            raise LogError("This log belongs to the process that opened it. Use `Log.resume` after a fork.")
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "The disk is full: free some space" if full else "Mend that"
            raise LogError(
                f"Cannot write the log in {self.folder.location}: {error}. {remedy} and try again; the "
                "unwritten steps are still in memory, and earlier checkpoints are intact."
            ) from error

    def _new_segment(
        self, index: int, parent: str | None, start: Position, sealed_at: int | None
    ) -> tuple[Segment, bytes]:
        header = SegmentHeader(segment_name(self.run, index), self._contents, parent, start, sealed_at, host_id())
        packed = pack(SEGMENT_MAGIC, header)
        return Segment(self.folder, header, len(packed), self._end.offset), packed

    @abstractmethod
    def claim(self) -> None:
        """Shows whoever prunes the folder that a live run needs the history so far."""

    @abstractmethod
    def _drain(self) -> None: ...

    @abstractmethod
    def _sync(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class FileWriter(Writer):
    """Appends to one file."""

    def __init__(
        self, folder: Folder, contents: Contents, parent: str | None, start: Position, history: list[Extent]
    ) -> None:
        super().__init__(folder, contents, parent, start, history)
        self._own, header = self._new_segment(0, parent, start, None)
        self._path = f"{folder.path}/{self._own.header.name}"
        self._shift = len(header) - start.offset
        self._header = header
        self._file: LockedFile | None = None
        self._parent: LockedFile | None = None
        self._mark: LockedFile | None = None
        self._unsynced: list[bytes] | None = []  # None once there is too much to hold.
        self._lost: str | None = None

    def claim(self) -> None:
        if self.segment is not None:
            self._parent = LockedFile(os.open(f"{self.folder.path}/{self.segment}", os.O_RDONLY))
            # What a killed run wrote, or what was just copied here, may be in the page cache only.
            with suppress(OSError):
                os.fsync(self._parent.descriptor)
            sync_entries(self.folder.path)

    def extents(self) -> list[Extent]:
        *history, waiting = super().extents()
        return [*history, self._own.extent(self._stored), waiting]

    def flush(self) -> None:
        """Hands every frame to the OS, which keeps them if this process is killed."""
        if self._waiting:
            with self._writing():
                self._write()

    def _drain(self) -> None:
        if self._end.offset - self._stored >= _WRITE_BYTES:
            self._write()

    def _write(self) -> int:
        if self._lost:
            raise LogError(f"{self._lost} Resume from the last checkpoint.")
        if self._file is None:
            os.makedirs(self.folder.path, exist_ok=True)
            self._file = LockedFile(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))
        data = b"".join(self._waiting)
        # A retry puts the same bytes in the same place, over whatever part of them got there.
        if self._stored == self._own.header.start.offset:
            _write_all(self._file.descriptor, self._header, 0)
        _write_all(self._file.descriptor, data, self._stored + self._shift)
        self._stored, self._waiting = self._end.offset, []
        if self._unsynced is not None and self._stored - self._synced.offset <= _REWRITABLE_BYTES:
            self._unsynced.append(data)
        else:
            self._unsynced = None
        return self._file.descriptor

    def _sync(self) -> None:
        descriptor = self._write()
        try:
            os.fsync(descriptor)
        except OSError as error:
            # The kernel may have dropped the pages, and would report a second sync of them as a success.
            if self._unsynced is None:
                self._lost = f"The disk did not take the latest part of {self._path}: {error}."
                raise LogError(f"{self._lost} Mend that, and resume from the last checkpoint.") from error
            self._stored, self._waiting, self._unsynced = self._synced.offset, self._unsynced, []
            raise
        if os.fstat(descriptor).st_nlink == 0:
            raise LogError(
                f"{self._path} was deleted while this run was writing it, so no checkpoint can point into "
                "it. Resume from a checkpoint that `torch-dedup log verify` accepts."
            )
        if self.segment != self._own.header.name:
            sync_entries(self.folder.path)
        self.segment, self._synced, self._unsynced = self._own.header.name, self._end, []
        with suppress(OSError):  # The mark only helps to tell damage from a torn tail.
            if self._mark is None:
                self._mark = LockedFile(os.open(mark_name(self._path), os.O_RDWR | os.O_CREAT, 0o666))
            _write_all(self._mark.descriptor, pack(MARK_MAGIC, Mark(self._stored)), 0)

    def close(self) -> None:
        for file in (self._file, self._parent, self._mark):
            if file is not None:
                file.close()


def _write_all(descriptor: int, data: bytes, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


class _Upload(NamedTuple):
    segment: Segment
    data: bytes
    end: Position
    frames: int  # How many of the waiting ones it holds.
    kept: int  # How many extents of the history come before it.


class ObjectWriter(Writer):
    """Seals a new object at each sync."""

    _sealed = 0
    _upload: _Upload | None = None

    def claim(self) -> None:
        # There are no locks, so an empty segment shows that a run began here, and when.
        if self.segment is not None:
            self._seal()

    def _drain(self) -> None:
        if self._end.offset - self._stored >= _SEAL_BYTES:
            self._sync()

    def _sync(self) -> None:
        while not self.is_synced:
            self._seal()

    def _seal(self) -> None:
        # A request that failed may still land, even after its retry, so a name only ever has one content.
        upload = self._upload = self._upload or self._prepare()
        self.folder.put(upload.segment.header.name, upload.data)
        self._history[upload.kept :] = [upload.segment.extent(upload.end.offset)]
        self.segment, self._synced, self._stored = upload.segment.header.name, upload.end, upload.end.offset
        self._waiting, self._upload, self._sealed = self._waiting[upload.frames :], None, self._sealed + 1

    def _prepare(self) -> _Upload:
        """The new object repeats the small ones before it, so that a resume has few to fetch.

        Each one that it leaves is large, or over twice its size. Earlier checkpoints still point to the others.
        """
        kept, parent, start = len(self._history), self.segment, self._synced
        while kept and self._waiting:
            extent, size = self._history[kept - 1], self._end.offset - start.offset
            if size >= _SEAL_BYTES or extent.end - extent.start > min(2 * size, _SEAL_BYTES // 2):
                break
            assert extent.header is not None
            kept, parent, start = kept - 1, extent.header.parent, extent.header.start
        repeated = [frame_header(frame) + body for frame, body in read_frames(self._history[kept:], *start[:2])]
        segment, header = self._new_segment(self._sealed, parent, start, self._end.offset)
        return _Upload(segment, b"".join([header, *repeated, *self._waiting]), self._end, len(self._waiting), kept)

    def close(self) -> None:
        """Holds nothing open."""
