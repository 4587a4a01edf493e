"""The log of committed digests."""

import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import LogError
from torch_dedup.hashing import ENCODING_VERSION
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.log.format import (
    CONTINUED,
    FRAME_DIGESTS,
    MAX_FIELDS_BYTES,
    OPTIMIZER_STEPS,
    SKETCH_BYTES,
    SKETCHES,
    SNAPSHOT_MAGIC,
    Contents,
    Frame,
    Position,
    SnapshotHeader,
    check_contents,
    encode_frame,
    pack,
)
from torch_dedup.log.reader import (
    Block,
    Extent,
    blocks,
    check_history,
    checked_bytes,
    memory_extent,
    read_frames,
)
from torch_dedup.log.recovery import SAVED, find_in, locate, only_end, parse_snapshot
from torch_dedup.log.segments import Segments, end_launch
from torch_dedup.log.storage import Folder, StrPath, reaching
from torch_dedup.log.writers import FileWriter, ObjectWriter, Writer

EMBED_BYTES = 8 << 20
_BUFFER_BYTES = 1 << 19
_STEP_BYTES = 64  # What a buffered step costs besides its digests.
_DIGEST = np.dtype("<u8")


class Log:
    """One run's view of a history of commits: what it resumed from, and what it has appended since.

    A run writes only segments of its own, so any number of runs may share `directory`, which is a path or an
    fsspec URL. With None the log stays in memory. `key` describes how the digests were made. Not thread-safe.
    """

    def __init__(self, directory: StrPath | None, key: str) -> None:
        if not isinstance(key, str) or len(key) > MAX_FIELDS_BYTES // 16:
            raise LogError(f"A log's key is a text of at most {MAX_FIELDS_BYTES // 16:,} characters.")
        self._contents = Contents(key, ENCODING_VERSION)
        self._position = self._own_start = Position()
        self._copy: list[bytes] | None = []  # Every frame, while the log is small or has no folder.
        self._stored: list[Extent] = []  # The history of a read-only log.
        self._writer: Writer | None = None
        self._closed = False
        self._buffer: list[tuple[int, bytes]] = []
        self._sketches: list[bytes] = []  # For every step of the buffer, or for none.
        self._continued: list[tuple[int, bytes]] = []
        self._buffer_bytes = 0
        self._buffer_pass: int | None = None
        if directory is not None:
            with reaching(directory):
                folder = Folder(directory)
            try:
                folder.check_writable()
            except OSError as error:
                raise LogError(
                    f"Cannot write a log in {folder.location}: {error}. Give access to it, or name another "
                    "folder as `wal_dir`."
                ) from error
            self._start_run(folder, None, [])

    @property
    def key(self) -> str:
        return self._contents.key

    @property
    def compacted_before(self) -> int:
        """Passes before this one hold only each digest's first commit."""
        return self._contents.compacted_before

    @property
    def began_in_version_1(self) -> bool:
        return any(not frame.flags for frame, _ in islice(self._frames(0, math.inf), 1))

    @classmethod
    def resume(
        cls, snapshot: bytes, *, directory: StrPath | None, key: str | None, search: Sequence[StrPath] = ()
    ) -> "Log":
        """Forks a new run from a snapshot. A history that lies elsewhere is copied into `directory`."""
        header, embedded = parse_snapshot(snapshot)
        check_contents(header.contents, key, SAVED)
        log = cls(directory, header.contents.key)
        log._contents = header.contents
        small = header.position.offset <= EMBED_BYTES
        failure = None
        if log._writer is not None:
            folder = log._writer.folder
            if header.segment is not None:
                try:
                    if extents := find_in(folder, header, check_all=embedded is not None):
                        log._continue(folder, header.segment, extents, header.position, embedded)
                        return log
                except LogError as error:
                    failure = error
        if embedded is not None:
            extents = embedded
        else:
            # A small copy is checked before it is chosen; a large one as it is read.
            search = [*search] if directory is None else [directory, *search]
            _, extents = locate(header, search, check_all=small, failure=failure)
        log._copy_history(extents, header.position)
        if failure is not None:
            source = "the checkpoint's own copy" if embedded else "another copy"
            warnings.warn(f"Resuming from {source} of the log, because: {failure}", stacklevel=2)
        return log

    @classmethod
    def reopen(cls, directory: StrPath, key: str) -> "Log":
        """Continues from the intact end of the folder's one history, or begins one."""
        log = cls(directory, key)
        with reaching(directory):
            folder = Folder(directory)
            segments = Segments(folder)
            if (run := only_end(segments)) is None:
                return log
            check_contents(run.contents, key, f"The log in {folder.location}")
            if folder.in_use(run.segments[-1]):
                raise LogError(f"The log in {folder.location} is open already. Close it first, or use another folder.")
        extents = segments.chain(run.segments[-1], run.end.offset)
        if run.end.offset > EMBED_BYTES:  # A smaller one is checked as it is loaded.
            check_history(extents, run.end)
        log._contents = run.contents
        log._continue(folder, run.segments[-1], extents, run.end, None)
        return log

    @classmethod
    def _read_only(cls, contents: Contents, extents: list[Extent], own_start: Position, end: Position) -> "Log":
        log = cls(None, contents.key)
        log._contents, log._stored, log._own_start, log._position = contents, extents, own_start, end
        log._copy, log._closed = None, True
        return log

    def _start_run(self, folder: Folder, parent: str | None, history: list[Extent]) -> None:
        kind = ObjectWriter if folder.remote else FileWriter
        self._writer = kind(folder, self._contents, parent, self._position, history)
        with reaching(folder.location):
            self._writer.claim()

    def _continue(
        self, folder: Folder, segment: str, extents: list[Extent], end: Position, copy: list[Extent] | None
    ) -> None:
        small = end.offset <= EMBED_BYTES
        self._copy = [b"".join(frame for _, frame in checked_bytes(copy or extents, end))] if small else None
        self._position = self._own_start = end
        self._start_run(folder, segment, extents)

    def _copy_history(self, extents: list[Extent], end: Position) -> None:
        self._position, self._copy = Position(), []
        if self._writer is not None:
            self._start_run(self._writer.folder, None, [])
        for position, frame in checked_bytes(extents, end):
            self._add(frame, position)
            self._drain()
        self.sync()

    def append(
        self,
        pass_index: int,
        step: int,
        digests: NDArray[np.uint64],
        sketches: NDArray[np.uint8] | None = None,
        continued: NDArray[np.uint64] | None = None,
    ) -> None:
        """Buffers a commit of an optimizer step. If a write fails this raises, but keeps it for the next try.

        `continued` are packed documents that an earlier step logged, and that this one trained on too.
        """
        if pass_index != self._buffer_pass:
            self._begin_pass(pass_index)
        if getattr(digests, "dtype", None) != _DIGEST or not -(1 << 63) <= operator.index(step) < 1 << 63:
            raise LogError("A log takes a step that fits int64, and a NumPy array of uint64 digests.")
        if sketches is not None or continued is not None or self._sketches:
            self._buffer_extras(step, digests.size, sketches, continued)
        if data := digests.tobytes():
            self._buffer.append((step, data))
            self._buffer_bytes += len(data) + _STEP_BYTES
        if self._buffer_bytes >= _BUFFER_BYTES:
            self._make_frames()
            self._drain()

    def _buffer_extras(
        self, step: int, count: int, sketches: NDArray[np.uint8] | None, continued: NDArray[np.uint64] | None
    ) -> None:
        if continued is not None and getattr(continued, "dtype", None) != _DIGEST:
            raise LogError("A log takes continued digests as a NumPy array of uint64.")
        if sketches is not None and (
            getattr(sketches, "dtype", None) != np.uint8 or sketches.shape != (count, SKETCH_BYTES)
        ):
            raise LogError(f"A log takes sketches as a NumPy array of uint8, {SKETCH_BYTES} for each digest.")
        if count and self._buffer and bool(self._sketches) != (sketches is not None):
            self._make_frames_early()
        if count and sketches is not None:
            self._sketches.append(sketches.tobytes())
            self._buffer_bytes += sketches.size
        if continued is not None and continued.size:
            self._continued.append((step, continued.tobytes()))
            self._buffer_bytes += continued.nbytes + _STEP_BYTES

    def _begin_pass(self, pass_index: int) -> None:
        self._check_open()
        if not 0 <= operator.index(pass_index) < 1 << 63:
            raise LogError(f"Passes are numbered from 0, and this one is {pass_index}.")
        if self._writer is not None and self._buffer_pass is None:
            end_launch(self._writer.run)
        self._make_frames_early()
        self._buffer_pass = int(pass_index)

    def _check_open(self) -> None:
        if self._closed:
            raise LogError("This log is closed or read-only. Continue it with `Log.resume` or `Log.reopen`.")

    def _make_frames(self) -> None:
        """Turns the buffered steps into frames."""
        sketches = b"".join(self._sketches)
        for buffer, flags in ((self._buffer, SKETCHES if sketches else 0), (self._continued, CONTINUED)):
            if buffer:
                assert self._buffer_pass is not None
                steps, pieces = zip(*buffer, strict=True)
                sizes = np.fromiter(map(len, pieces), np.int64, len(pieces)) // 8
                rows = [b"".join(pieces), sketches] if flags == SKETCHES else [b"".join(pieces)]
                self._encode(self._buffer_pass, OPTIMIZER_STEPS | flags, np.array(steps, np.int64), sizes, rows)
        self._buffer, self._sketches, self._continued, self._buffer_bytes = [], [], [], 0

    def _make_frames_early(self) -> None:
        """Keeps counting their bytes, or a run of tiny passes would never fill the buffer and be written."""
        buffered = self._buffer_bytes
        self._make_frames()
        self._buffer_bytes = buffered

    def _encode(
        self, pass_index: int, flags: int, steps: NDArray[np.int64], sizes: NDArray[np.int64], rows: list[bytes]
    ) -> None:
        ends = sizes.cumsum()
        for first in range(0, len(rows[0]) // 8, FRAME_DIGESTS):
            last = first + FRAME_DIGESTS
            share = np.minimum(ends, last) - np.maximum(ends - sizes, first)
            inside = share > 0
            part = [data[size * first : size * last] for data, size in zip(rows, (8, SKETCH_BYTES), strict=False)]
            frame, encoded = encode_frame(self._position.chain, pass_index, flags, steps[inside], share[inside], part)
            self._add(encoded, self._position.after(frame))

    def _add(self, frame: bytes, end: Position) -> None:
        self._position = end
        if self._copy is not None:
            self._copy.append(frame)
        if self._writer is not None:
            self._writer.add(frame, end)
            if end.offset > EMBED_BYTES:
                self._copy = None

    def _drain(self) -> None:
        if self._writer is not None:
            self._writer.drain()

    def flush(self) -> None:
        """Hands every appended step of a local log to the OS, so that it outlives a kill, but does not sync."""
        if isinstance(self._writer, FileWriter) and not self._closed:
            self._make_frames()
            self._writer.flush()

    def sync(self) -> None:
        """Makes every appended step durable."""
        self._check_open()
        self._make_frames()
        if self._writer is not None:
            self._writer.sync()

    def snapshot(self, embed: bool | None = None) -> bytes:
        """Syncs, and returns what a checkpoint needs. None embeds the log itself while it is small."""
        if not self._closed:
            self.sync()
        writer = self._writer
        embed = writer is None or not writer.is_synced or (self._copy is not None if embed is None else embed)
        location, segment = (writer.folder.location, writer.segment) if writer else (None, None)
        header = SnapshotHeader(self._contents, location, segment, self._position, bool(embed))
        frames: list[bytes] | None = self._copy if embed else []
        if frames is None:
            frames = [frame for _, frame in checked_bytes(self._extents(), self._position)]
        return pack(SNAPSHOT_MAGIC, header, frames)

    def _extents(self) -> list[Extent]:
        if self._copy is not None:
            return [memory_extent("The log in memory", 0, self._copy)]
        return self._stored if self._writer is None else self._writer.extents()

    def _frames(self, first_pass: int, bodies_from_pass: float) -> Iterator[tuple[Frame, bytes]]:
        self._make_frames()
        end = self._position
        if first_pass > end.last_pass:
            return iter(())
        start = (end.last_pass_offset, end.last_pass_chain) if first_pass == end.last_pass else (0, 0)
        return read_frames(self._extents(), *start, bodies_from_pass=bodies_from_pass)

    def read(self, first_pass: int = 0) -> Iterator[Block]:
        """The whole history from `first_pass` on, oldest first. Damage raises before its block is given."""
        return blocks(self._frames(first_pass, first_pass))

    def read_own(self) -> Iterator[Block]:
        """`read()` without what this run shares with the run that it resumed.

        Over the logs from `open_history`, this gives everything once, where `read()` repeats what they share.
        """
        self._make_frames()
        return blocks(read_frames(self._extents(), *self._own_start[:2]))

    def count(self, first_pass: int = 0) -> int:
        """How many digests `read(first_pass)` gives."""
        self._make_frames()
        if first_pass <= 0:
            return self._position.digests
        if first_pass == self._position.last_pass:
            return self._position.last_pass_digests
        frames = self._frames(first_pass, math.inf)
        return sum(frame.commits for frame, _ in frames if frame.pass_index >= first_pass)

    def compact(self, before_pass: int) -> None:
        """In a memory log, keeps of the passes before this one only each digest's first occurrence."""
        if self._writer is not None or self._closed or before_pass <= self._contents.compacted_before:
            return
        if self.count(before_pass) == self.count():
            return
        from torch_dedup.tables import DigestSet

        seen = DigestSet(inherit=False)
        compacted = Log(None, self.key)
        for block in self.read():
            if block.pass_index < before_pass:
                first = np.flatnonzero(seen.insert(block.digests))
                compacted._encode_rows(block.pass_index, block.flags, block.steps[first], block.fingerprints[first])
            else:
                compacted._encode_rows(block.pass_index, block.flags, block.steps, block.fingerprints)
                continued = Fingerprints(block.continued)
                compacted._encode_rows(block.pass_index, OPTIMIZER_STEPS | CONTINUED, block.continued_steps, continued)
        self._copy, self._position, self._own_start = compacted._copy, compacted._position, Position()
        self._contents = self._contents._replace(compacted_before=int(before_pass))

    def _encode_rows(self, pass_index: int, flags: int, steps: NDArray[np.int64], rows: Fingerprints) -> None:
        if len(rows):
            starts = np.flatnonzero(np.concatenate([[True], steps[1:] != steps[:-1]]))
            data = [each.tobytes() for each in (rows.digests, rows.sketches) if each is not None]
            self._encode(pass_index, flags, steps[starts], np.diff(starts, append=len(steps)), data)

    def close(self) -> None:
        """Syncs, and ends the run; the log can still be read. If the sync fails, the log stays open."""
        if self._closed:
            return
        if self._writer is None or not self._writer.inherited:
            self.sync()
        if self._writer is not None:
            self._writer.close()
        self._make_frames()
        self._closed, self._buffer_pass = True, None

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
