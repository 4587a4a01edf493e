import json
import random
import struct
import tracemalloc
import zlib
from contextlib import suppress

import pytest
from xxhash import xxh3_64_intdigest

from tests.wal.helpers import KEY, entries, resume, segments, write
from torch_dedup.errors import LogError
from torch_dedup.log import format
from torch_dedup.wal import Log, info, open_history, verify


@pytest.fixture(autouse=True)
def memory_cap():
    Log(None, KEY)  # Its imports are not part of the measure.
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 << 20


def mutate(data, rng):
    at, size = rng.randrange(len(data)), rng.choice([1, 1, 4, 8, 50])
    head, tail = data[:at], data[at:]
    return rng.choice(
        [
            head + bytes([tail[0] ^ 1 << rng.randrange(8)]) + tail[1:],
            head + b"\xff" * size + tail[size:],
            head + bytes(size) + tail[size:],
            head + rng.randbytes(size) + tail,
            head + tail[size:],
            head + data[rng.randrange(len(data)) :],
            head,
        ]
    )


def two_runs(folder):
    with Log(folder, KEY) as log:
        written = write(log, range(3))
    with resume(log.snapshot(False), folder) as log:
        written += write(log, range(3, 6)) + write(log, range(6, 8), 1)
    return log, written


def test_a_mutated_folder_gives_the_right_answer_or_a_clear_error(tmp_path, disk):
    folder = tmp_path / "dedup"
    log, written = two_runs(folder)
    snapshot, rng, refused = log.snapshot(False), random.Random(0), 0
    files = {path: path.read_bytes() for path in sorted(folder.iterdir(), key=lambda p: p.stat().st_size)}
    for _ in range(200):
        path = rng.choice([*files, *files][:4] + list(files)[2:])
        path.write_bytes(mutate(files[path], rng))
        intact = verify(folder).ok
        for attempt in (lambda: resume(snapshot), lambda: Log.reopen(folder, KEY)):
            try:
                assert entries(attempt()) == written
                assert intact
            except LogError as error:
                assert path.name in str(error)
                assert not intact
                refused += 1
        path.write_bytes(files[path])
    assert refused > 200


@pytest.mark.parametrize("embed", [True, False])
def test_a_mutated_snapshot_is_refused(tmp_path, embed):
    snapshot, rng = two_runs(tmp_path)[0].snapshot(embed), random.Random(1)
    for mutated in [b"", None, "text", *({mutate(snapshot, rng) for _ in range(1000)} - {snapshot})]:
        with pytest.raises(LogError, match="damaged"):
            resume(mutated)


def with_other_field(data, size, rng):
    """An envelope whose checksum is right, as a faulty writer would leave it."""
    length = struct.unpack_from("<I", data, 12)[0]
    fields = json.loads(data[16 : 16 + length])
    holder = rng.choice([fields, *(value for value in fields.values() if isinstance(value, dict))])
    values = [None, True, -1, 0, 1, 2**40, 2**63, 2**70, 1.5, "", "../x", "a\0b", [], {}, fields.get("name")]
    holder[rng.choice(list(holder))] = rng.choice(values)
    text = json.dumps(fields).encode()
    packed = data[:12] + struct.pack("<I", len(text)) + text + data[16 + length : size - 8]
    return packed + struct.pack("<Q", xxh3_64_intdigest(packed)) + data[size:]


@pytest.mark.parametrize("embed", [True, False])
def test_a_snapshot_with_senseless_fields_gives_the_right_answer_or_a_clear_error(tmp_path, embed):
    log, written = two_runs(tmp_path)
    snapshot, rng = log.snapshot(embed), random.Random(2)
    for _ in range(300):
        with suppress(LogError):
            assert entries(resume(with_other_field(snapshot, len(snapshot), rng))) == written


def test_a_segment_with_senseless_fields_gives_the_right_answer_or_a_clear_error(tmp_path):
    log, written = two_runs(tmp_path)
    snapshot, rng = log.snapshot(False), random.Random(3)
    files = sorted(((path, path.read_bytes()) for path in segments(tmp_path)), key=lambda file: len(file[1]))
    for _ in range(150):
        path, data = rng.choice(files)
        path.write_bytes(with_other_field(data, format.packed_size(format.SEGMENT_MAGIC, data), rng))
        verify(tmp_path)
        with suppress(LogError):
            assert entries(resume(snapshot)) == written
        with suppress(LogError):
            assert all(entries(each) == written[: len(entries(each))] for each in open_history(tmp_path))
            info(tmp_path)
        path.write_bytes(data)


@pytest.mark.parametrize(
    ("digests", "steps", "table", "table_bytes"),
    [
        (2**32 - 1, 1, b"", 0),
        (1, 2**32 - 1, b"", 0),
        (1, 1, b"", 2**32 - 1),
        (0, 0, b"", 0),
        (1, 1, b"not deflated", None),
        (1, 1, zlib.compress(bytes(50_000_000), 1), None),
        (1, 1, zlib.compress(struct.pack("<qI", 0, 2**32 - 1)), None),
    ],
    ids=["digests", "steps", "table", "empty", "no table", "table that inflates", "step size"],
)
def test_a_wrong_length_under_a_right_checksum_allocates_nothing(digests, steps, table, table_bytes):
    body = bytes(8) + table
    fields = (0, digests, steps, len(table) if table_bytes is None else table_bytes, xxh3_64_intdigest(body))
    frame = format.Frame(*fields, xxh3_64_intdigest(struct.pack("<QIIIQ", *fields)))
    contents = format.Contents(KEY, format.ENCODING_VERSION)
    header = format.SnapshotHeader(contents, None, None, format.Position().after(frame), True)
    with pytest.raises(LogError, match="Restore"):
        entries(resume(format.pack(format.SNAPSHOT_MAGIC, header, [format.frame_header(frame), body])))
