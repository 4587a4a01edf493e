"""The bytes of a log: frames, segment headers and snapshots. docs/internals/log-format.md defines them."""

import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, get_type_hints

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from torch_dedup.errors import LogError
from torch_dedup.hashing import ENCODING_VERSION
from torch_dedup.hashing.naming import same_key

VERSION = 2
DIGEST_BITS = 64
SKETCH_BYTES = 64
FRAME_DIGESTS = 1 << 17
MAX_FIELDS_BYTES = 1 << 20
SEGMENT_MAGIC = b"TDDUPSEG"
SNAPSHOT_MAGIC = b"TDDUPSNP"
MARK_MAGIC = b"TDDUPMRK"

# A frame's flags. Frames of version 1 have none.
OPTIMIZER_STEPS = 1  # Without it, steps count batches.
SKETCHES = 2
CONTINUED = 4  # The digests are of packed documents that an earlier step logged.
_KINDS = (0, OPTIMIZER_STEPS, OPTIMIZER_STEPS | SKETCHES, OPTIMIZER_STEPS | CONTINUED)
_FLAGS_SHIFT = 24

_PREFIX = struct.Struct("<8sII")  # magic, version, bytes of JSON
_CHECKSUM = struct.Struct("<Q")
_FRAME = struct.Struct("<QIIIQ")  # pass, digests and flags, steps, bytes of the step table, checksum of the body
FRAME_HEADER_BYTES = _FRAME.size + _CHECKSUM.size
_MAX_TABLE_BYTES = 13 * FRAME_DIGESTS


class Damage(LogError):
    """Bytes that are not what was written. Whoever knows the file catches this and names it."""


class Frame(NamedTuple):
    pass_index: int
    digests: int
    steps: int
    table_bytes: int
    body_checksum: int
    chain: int
    flags: int = 0

    @property
    def table_offset(self) -> int:
        return self.digests * (8 + SKETCH_BYTES if self.flags & SKETCHES else 8)

    @property
    def body_bytes(self) -> int:
        return self.table_offset + self.table_bytes

    @property
    def commits(self) -> int:
        return 0 if self.flags & CONTINUED else self.digests


class Position(NamedTuple):
    """A point in a history, with enough about the newest pass to count it, or jump to it, without a scan."""

    offset: int = 0
    chain: int = 0
    digests: int = 0
    last_pass: int = 0
    last_pass_offset: int = 0
    last_pass_chain: int = 0
    last_pass_digests: int = 0

    def after(self, frame: Frame) -> "Position":
        if frame.pass_index > self.last_pass:
            last = (frame.pass_index, self.offset, self.chain, frame.commits)
        else:
            added = frame.commits if frame.pass_index == self.last_pass else 0
            last = (
                self.last_pass,
                self.last_pass_offset,
                self.last_pass_chain,
                self.last_pass_digests + added,
            )
        offset = self.offset + FRAME_HEADER_BYTES + frame.body_bytes
        return Position(offset, frame.chain, self.digests + frame.commits, *last)


class Contents(NamedTuple):
    """What the digests of a history mean."""

    key: str
    encoding: int
    digest_bits: int = DIGEST_BITS
    compacted_before: int = 0  # Earlier passes hold first occurrences only.


class SegmentHeader(NamedTuple):
    name: str
    contents: Contents
    parent: str | None
    start: Position
    sealed_at: int | None  # The end of a segment that was written whole.
    host: str


class SnapshotHeader(NamedTuple):
    contents: Contents
    location: str | None
    segment: str | None
    position: Position
    embedded: bool


class Mark(NamedTuple):
    synced: int


_Fields = TypeVar("_Fields", SegmentHeader, SnapshotHeader, Mark)
_TYPES = {kind: get_type_hints(kind) for kind in (Position, Contents, SegmentHeader, SnapshotHeader, Mark)}


def pack(magic: bytes, fields: _Fields, payload: Sequence[bytes] = ()) -> bytes:
    plain = {name: v._asdict() if type(v) in _TYPES else v for name, v in fields._asdict().items()}
    text = json.dumps(plain, separators=(",", ":")).encode()
    parts: list[bytes] = [_PREFIX.pack(magic, VERSION, len(text)), text, *payload]
    checksum = xxh3_64()
    for part in parts:
        checksum.update(part)
    return b"".join([*parts, _CHECKSUM.pack(checksum.intdigest())])


def packed_size(magic: bytes, data: bytes) -> int:
    """The size, without a payload, of the envelope that `data` begins."""
    if len(data) < _PREFIX.size or not data.startswith(magic):
        raise Damage("it does not begin as it should")
    size: int = _PREFIX.unpack_from(data)[2]
    if size > MAX_FIELDS_BYTES:
        raise Damage("its header has an impossible length")
    return _PREFIX.size + size + _CHECKSUM.size


def unpack(magic: bytes, kind: type[_Fields], data: bytes, label: str) -> tuple[_Fields, bytes]:
    text_end = packed_size(magic, data) - _CHECKSUM.size
    end = len(data) - _CHECKSUM.size
    if end < text_end or xxh3_64_intdigest(memoryview(data)[:end]) != _CHECKSUM.unpack_from(data, end)[0]:
        raise Damage("its checksum is wrong")
    if (version := _PREFIX.unpack_from(data)[1]) not in range(1, VERSION + 1):
        raise LogError(
            f"{label} has format version {version}, and this torch_dedup reads versions 1 to {VERSION}. "
            "Upgrade torch_dedup."
        )
    try:
        fields: _Fields = _typed(kind, json.loads(data[_PREFIX.size : text_end]))
    except (ValueError, RecursionError) as error:
        raise Damage("its fields are not those of a log") from error
    return fields, data[text_end:end]


def _typed(kind: Any, value: Any) -> Any:
    if kind in _TYPES:
        types = _TYPES[kind]
        if not isinstance(value, dict) or value.keys() != types.keys():
            raise ValueError(kind)
        return kind(*[_typed(field_type, value[name]) for name, field_type in types.items()])
    if not isinstance(value, kind) or (isinstance(value, int) and not 0 <= value < 1 << 64):
        raise ValueError(kind)
    return value


def encode_frame(
    chain: int, pass_index: int, flags: int, steps: NDArray[np.int64], sizes: NDArray[np.int64], rows: Sequence[bytes]
) -> tuple[Frame, bytes]:
    """`rows` are the digests, and then their sketches if the flags say so."""
    # Steps mostly rise by one and have one size, so their differences deflate to almost nothing.
    differences = steps.astype("<i8")
    differences[1:] -= steps[:-1]
    table = zlib.compress(differences.tobytes() + sizes.astype("<u4").tobytes(), 1)
    body = b"".join([*rows, table])
    frame = Frame(pass_index, len(rows[0]) // 8, len(steps), len(table), xxh3_64_intdigest(body), 0, flags)
    frame = frame._replace(chain=xxh3_64_intdigest(frame_header(frame)[: _FRAME.size], seed=chain))
    return frame, frame_header(frame) + body


def frame_header(frame: Frame) -> bytes:
    count = frame.digests | frame.flags << _FLAGS_SHIFT
    fields = _FRAME.pack(frame.pass_index, count, frame.steps, frame.table_bytes, frame.body_checksum)
    return fields + _CHECKSUM.pack(frame.chain)


def decode_frame(chain: int, header: bytes) -> Frame:
    """Checks the header against the frame before it, so that no length is used unchecked."""
    if len(header) < FRAME_HEADER_BYTES:
        raise Damage("it ends in the middle of a frame")
    pass_index, count, steps, table_bytes, body_checksum = _FRAME.unpack_from(header)
    flags, digests = divmod(count, 1 << _FLAGS_SHIFT)
    [own_chain] = _CHECKSUM.unpack_from(header, _FRAME.size)
    frame = Frame(pass_index, digests, steps, table_bytes, body_checksum, own_chain, flags)
    if xxh3_64_intdigest(header[: _FRAME.size], seed=chain) != frame.chain:
        raise Damage("a frame header's checksum is wrong")
    if not 0 < steps <= digests <= FRAME_DIGESTS or table_bytes > _MAX_TABLE_BYTES or flags not in _KINDS:
        raise Damage("a frame has an impossible length or kind")
    return frame


def check_body(frame: Frame, body: bytes) -> None:
    if len(body) < frame.body_bytes:
        raise Damage("it ends in the middle of a frame")
    if xxh3_64_intdigest(body) != frame.body_checksum:
        raise Damage("a frame's checksum is wrong")


def decode_steps(frame: Frame, table: bytes) -> NDArray[np.int64]:
    """The step of each digest."""
    try:
        raw = zlib.decompressobj().decompress(table, 12 * frame.steps + 1)
    except zlib.error:
        raw = b""
    if len(raw) == 12 * frame.steps:
        sizes = np.frombuffer(raw, "<u4", offset=8 * frame.steps)
        if sizes.sum(dtype=np.int64) == frame.digests:
            return np.repeat(np.frombuffer(raw, "<i8", frame.steps).cumsum(), sizes)
    raise Damage("The log holds a step table that does not fit its digests. Restore the log from a copy.")


def check_contents(contents: Contents, key: str | None, label: str) -> None:
    """Refuses digests that would never match ours: a resume would train on everything again."""
    if (contents.encoding, contents.digest_bits) != (ENCODING_VERSION, DIGEST_BITS):
        raise LogError(
            f"{label} holds {contents.digest_bits}-bit digests of encoding {contents.encoding}, and this "
            f"torch_dedup makes {DIGEST_BITS}-bit digests of encoding {ENCODING_VERSION}. Use the release "
            "of torch_dedup that wrote it, or load only the weights and start a new log."
        )
    if key is not None and not same_key(contents.key, key):
        raise LogError(
            f"{label} was made with the key {contents.key}, and this run has the key {key}, so no record "
            "would be recognised. Use the earlier key, or load only the weights and start a new log."
        )
