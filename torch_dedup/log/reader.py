"""Checked frames and blocks of digests from the stretches that make up a history."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from io import SEEK_CUR, BytesIO
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import LogError
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.log.format import (
    CONTINUED,
    FRAME_HEADER_BYTES,
    OPTIMIZER_STEPS,
    SKETCH_BYTES,
    SKETCHES,
    Damage,
    Frame,
    Position,
    SegmentHeader,
    check_body,
    decode_frame,
    decode_steps,
    frame_header,
)
from torch_dedup.threads import map_ahead

_BLOCK_DIGESTS = 1 << 19
_READ_AHEAD = 8


class Extent(NamedTuple):
    """The bytes from `start` to `end` of a history. `open(a, b)` gives a file that stands at byte `a`."""

    label: str
    start: int
    end: int
    open: Callable[[int, int], BinaryIO]
    remote: bool = False
    header: SegmentHeader | None = None  # Of the segment that holds them.


def memory_extent(label: str, start: int, pieces: Sequence[bytes]) -> Extent:
    held = list(pieces)

    def open_at(offset: int, _: int) -> BinaryIO:
        file = BytesIO(b"".join(held))
        file.seek(offset - start)
        return file

    return Extent(label, start, start + sum(map(len, held)), open_at)


class Block:
    """Digests of one pass, in the order of their commits. `steps[i]` is the step of `digests[i]`.

    Either all of them have a sketch or none has. `optimizer_steps` is False for what version 1 wrote, whose
    steps count batches. `continued[i]` is a packed document that an earlier step logged, and that the optimizer
    step `continued_steps[i]` trained on too.
    """

    def __init__(self, frames: Sequence[tuple[Frame, bytes]]) -> None:
        self.pass_index = frames[0][0].pass_index
        self._committed = [each for each in frames if not each[0].flags & CONTINUED]
        self._continued = [each for each in frames if each[0].flags & CONTINUED]
        self.flags = self._committed[0][0].flags if self._committed else OPTIMIZER_STEPS
        self.optimizer_steps = bool(self.flags & OPTIMIZER_STEPS)
        self.digests = _digests(self._committed)

    @cached_property
    def steps(self) -> NDArray[np.int64]:
        return _steps(self._committed)

    @cached_property
    def sketches(self) -> NDArray[np.uint8] | None:
        if not self.flags & SKETCHES:
            return None
        parts = [np.frombuffer(body, np.uint8, SKETCH_BYTES * f.digests, 8 * f.digests) for f, body in self._committed]
        return np.concatenate(parts).reshape(-1, SKETCH_BYTES)

    @property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.digests, self.sketches)

    @cached_property
    def continued(self) -> NDArray[np.uint64]:
        return _digests(self._continued)

    @cached_property
    def continued_steps(self) -> NDArray[np.int64]:
        return _steps(self._continued)


def _digests(frames: Sequence[tuple[Frame, bytes]]) -> NDArray[np.uint64]:
    parts = [np.frombuffer(body, "<u8", frame.digests) for frame, body in frames]
    return np.concatenate(parts) if parts else np.empty(0, np.uint64)


def _steps(frames: Sequence[tuple[Frame, bytes]]) -> NDArray[np.int64]:
    parts = [decode_steps(frame, body[frame.table_offset :]) for frame, body in frames]
    return np.concatenate(parts) if parts else np.empty(0, np.int64)


def damaged(label: str, cause: object) -> Damage:
    return Damage(
        f"{label} is damaged: {cause}. Restore it from a copy, or resume from a checkpoint that "
        "`torch-dedup log verify` accepts."
    )


def read_frames(
    extents: Sequence[Extent], offset: int = 0, chain: int = 0, *, bodies_from_pass: float = 0
) -> Iterator[tuple[Frame, bytes]]:
    """Every frame from `offset` on. Those of passes before `bodies_from_pass` come without their bodies."""
    wanted = [e._replace(start=max(e.start, offset)) for e in extents if e.end > max(e.start, offset)]
    # An object store has many segments, and a round trip for each.
    files = map_ahead(_open, wanted, _READ_AHEAD) if any(e.remote for e in wanted) else map(_open, wanted)
    for extent in wanted:
        try:
            with next(files) as file:
                while offset < extent.end:
                    frame = decode_frame(chain, file.read(FRAME_HEADER_BYTES))
                    end = offset + FRAME_HEADER_BYTES + frame.body_bytes
                    if end > extent.end:
                        raise Damage("it ends in the middle of a frame")
                    body = b""
                    if frame.pass_index >= bodies_from_pass:
                        body = file.read(frame.body_bytes)
                        check_body(frame, body)
                    else:
                        file.seek(frame.body_bytes, SEEK_CUR)
                    yield frame, body
                    offset, chain = end, frame.chain
        except Damage as damage:
            raise damaged(extent.label, f"{damage}, at byte {offset:,} of the history") from None
        except OSError as error:
            raise LogError(f"Cannot read {extent.label}: {error}. Restore it, or access to it.") from error


def _open(extent: Extent) -> BinaryIO:
    return extent.open(extent.start, extent.end)


def checked_bytes(extents: Sequence[Extent], end: Position) -> Iterator[tuple[Position, bytes]]:
    """The end and the stored bytes of each frame of a history; the last check is that they lead to `end`."""
    position = Position()
    for frame, body in read_frames(extents):
        position = position.after(frame)
        yield position, frame_header(frame) + body
    if position != end:
        raise damaged(extents[-1].label if extents else "The log", "it does not lead to the saved position")


def check_history(extents: Sequence[Extent], end: Position) -> None:
    deque(checked_bytes(extents, end), maxlen=0)


def blocks(frames: Iterable[tuple[Frame, bytes]]) -> Iterator[Block]:
    group: list[tuple[Frame, bytes]] = []
    size, flags = 0, None
    for frame, body in frames:
        if not body:
            continue
        # Continued digests fit into a block of any kind, so they seldom make one that has no digests.
        other_kind = frame.commits and flags not in (None, frame.flags)
        full = size >= (_BLOCK_DIGESTS if frame.commits else 2 * _BLOCK_DIGESTS)
        if group and (full or other_kind or frame.pass_index != group[0][0].pass_index):
            yield Block(group)
            group, size, flags = [], 0, None
        group.append((frame, body))
        size += frame.digests
        if frame.commits:
            flags = frame.flags
    if group:
        yield Block(group)
