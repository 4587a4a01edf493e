import os
import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.wal.helpers import KEY, entries, flip, resume, segments, write
from torch_dedup.errors import LogError
from torch_dedup.log import format, writers
from torch_dedup.log import log as log_module
from torch_dedup.wal import Log, verify


@pytest.fixture
def chain(tmp_path):
    """Two closed runs, the second resumed from the first, and snapshots of their end."""
    folder = tmp_path / "dedup"
    with Log(folder, KEY) as log:
        written = write(log, range(20))
    [parent] = segments(folder)
    with resume(log.snapshot(False), folder) as log:
        for step in range(20, 23):
            written += write(log, [step], size=10)
            log.sync()
    [child] = set(segments(folder)) - {parent}
    pointer, whole = log.snapshot(False), log.snapshot(True)
    return SimpleNamespace(**locals())


def body_start(path):
    return format.packed_size(format.SEGMENT_MAGIC, path.read_bytes())


def swap_frames(path, _):
    data, start = path.read_bytes(), body_start(path)
    size = format.FRAME_HEADER_BYTES + 80 + int.from_bytes(data[start + 16 : start + 20], "little")
    path.write_bytes(data[:start] + data[start + size :] + data[start : start + size] if data[start + size :] else b"")


DAMAGE = {
    "magic": lambda path, _: flip(path, 0),
    "version": lambda path, _: flip(path, 8),
    "header length": lambda path, _: flip(path, 15),
    "header field": lambda path, _: flip(path, 60),
    "frame's pass": lambda path, _: flip(path, body_start(path)),
    "frame's length": lambda path, _: flip(path, body_start(path) + 11),
    "digest": lambda path, _: flip(path, body_start(path) + format.FRAME_HEADER_BYTES + 3),
    "last step table": lambda path, _: flip(path, -1),
    "cut in a frame": lambda path, _: os.truncate(path, path.stat().st_size - 5),
    "cut between frames": lambda path, _: os.truncate(path, body_start(path)),
    "cut in the header": lambda path, _: os.truncate(path, 30),
    "emptied": lambda path, _: os.truncate(path, 0),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "frames out of order": swap_frames,
    "overwritten by another segment": lambda path, other: shutil.copy(other, path),
    "missing": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("which", ["parent", "child"])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_an_error_that_names_the_file(chain, monkeypatch, kind, which):
    path, other = (chain.parent, chain.child) if which == "parent" else (chain.child, chain.parent)
    DAMAGE[kind](path, other)
    named = {"expected_exception": LogError, "match": rf"{path.name}.*(Restore|Put the log folder back)"}
    for embed_bytes in (log_module.EMBED_BYTES, 0):  # A large log is checked as it is read.
        monkeypatch.setattr(log_module, "EMBED_BYTES", embed_bytes)
        for directory in (chain.folder, None):
            with pytest.raises(**named):
                entries(resume(chain.pointer, directory))
        with pytest.raises(**named):
            Log.reopen(chain.folder, KEY)
    verdict = verify(chain.folder)
    assert not verdict.ok
    assert all(path.name in problem for problem in verdict.problems)


@pytest.mark.parametrize("kind", DAMAGE)
def test_the_embedded_copy_outlives_damage_to_the_folder(chain, kind):
    DAMAGE[kind](chain.parent, chain.child)
    with pytest.warns(UserWarning, match=f"own copy.*{chain.parent.name}"):
        log = resume(chain.whole, chain.folder)
    later = write(log, [99])
    assert entries(resume(log.snapshot(False))) == chain.written + later


def test_a_good_copy_is_found_past_a_damaged_one(chain, tmp_path):
    shutil.copytree(chain.folder, tmp_path / "backup")
    flip(chain.child, -20)
    with pytest.warns(UserWarning, match="another copy"):
        assert entries(resume(chain.pointer, chain.folder, search=[tmp_path / "backup"])) == chain.written


@pytest.mark.parametrize("tail", [b"\1", bytes(4096), random.Random(0).randbytes(500)], ids=len)
def test_a_torn_tail_is_harmless(chain, tail):
    with chain.child.open("ab") as file:
        file.write(tail)
    assert entries(resume(chain.pointer, chain.folder)) == chain.written
    with Log.reopen(chain.folder, KEY) as log:
        later = write(log, [99])
    assert entries(Log.reopen(chain.folder, KEY)) == chain.written + later
    verdict = verify(chain.folder)
    assert verdict.ok
    assert f"{len(tail):,} bytes of an unfinished write" in verdict.notes[0]


def test_damage_past_a_checkpoint_does_not_concern_it(tmp_path):
    log = Log(tmp_path, KEY)
    written = write(log, [0])
    snapshot = log.snapshot(False)
    write(log, [1])
    log.close()
    flip(segments(tmp_path)[0], -20)
    assert entries(resume(snapshot, tmp_path)) == written


def test_a_resumed_run_shows_that_its_parent_was_synced_without_a_mark(chain):
    for mark in chain.folder.glob("*.synced"):
        mark.unlink()
    flip(chain.parent, -20)
    with pytest.raises(LogError, match=f"{chain.parent.name} is damaged"):
        Log.reopen(chain.folder, KEY)
    assert not verify(chain.folder).ok


def test_another_key_is_refused(chain):
    with pytest.raises(LogError, match=r'key field "text".*key field "id".*Use the earlier key'):
        Log.resume(chain.whole, directory=None, key='field "id"')
    with pytest.raises(LogError, match="Use the earlier key"):
        Log.reopen(chain.folder, 'field "id"')
    assert Log.resume(chain.pointer, directory=None, key=None).key == KEY


def test_another_encoding_is_refused(chain, monkeypatch):
    monkeypatch.setattr(format, "ENCODING_VERSION", format.ENCODING_VERSION + 1)
    with pytest.raises(LogError, match=r"encoding.*Use the release"):
        Log.resume(chain.whole, directory=None, key=None)
    with pytest.raises(LogError, match=r"encoding.*Use the release"):
        Log.reopen(chain.folder, KEY)


def test_a_later_format_is_refused_as_such(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, Log(tmp_path, KEY) as log:
        patch.setattr(format, "VERSION", 3)
        write(log, [0])
        snapshot = log.snapshot()
    for attempt in (lambda: resume(snapshot), lambda: Log.reopen(tmp_path, KEY)):
        with pytest.raises(LogError, match=r"format version 3.*Upgrade"):
            attempt()


def test_reopening_refuses_a_fork_and_an_open_log(chain):
    log = Log.reopen(chain.folder, KEY)
    with pytest.raises(LogError, match="open already"):
        Log.reopen(chain.folder, KEY)
    with log, resume(chain.pointer, chain.folder) as fork:
        write(log, [50])
        write(fork, [60])
    with pytest.raises(LogError, match="2 histories"):
        Log.reopen(chain.folder, KEY)


def test_no_snapshot_points_into_a_deleted_folder(tmp_path):
    log = Log(tmp_path / "dedup", KEY)
    write(log, [0])
    log.sync()
    shutil.rmtree(tmp_path / "dedup")
    write(log, [1])
    with pytest.raises(LogError, match="was deleted"):
        log.snapshot(False)


@pytest.mark.parametrize("free", [0, 10, 380, 500, 900])
def test_a_full_disk_loses_nothing(disk, tmp_path, free):
    log, written, snapshot = Log(disk.root / "dedup", KEY), [], None
    disk.free = free
    with pytest.raises(LogError, match="disk is full"):
        for step in range(100):
            written += write(log, [step])
            snapshot, then = log.snapshot(False), list(written)
    written += write(log, [100])
    for attempt in (log.sync, log.snapshot, log.close):
        with pytest.raises(LogError, match="disk is full"):
            attempt()
    assert entries(log) == written
    assert snapshot is None or entries(resume(snapshot)) == then
    disk.free = None
    snapshot = log.snapshot(False)
    disk.after_power_cut(tmp_path / "after")
    shutil.rmtree(disk.root)
    assert entries(resume(snapshot, tmp_path / "after/dedup")) == written


def test_an_append_that_meets_a_full_disk_keeps_its_step(disk):
    log, disk.free = Log(disk.root, KEY), 1000
    with pytest.raises(LogError, match="disk is full"):
        log.append(0, 0, np.arange(100_000, dtype=np.uint64))
    disk.free = None
    assert resume(log.snapshot(False)).count() == 100_000


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_failed_sync_is_written_again(disk, earlier_steps):
    log = Log(disk.root, KEY)
    written = write(log, range(earlier_steps))
    log.sync()
    disk.failing_syncs = 2
    for step in (5, 6):
        written += write(log, [step])
        with pytest.raises(LogError, match="disk is full"):
            log.snapshot(False)
    assert entries(resume(log.snapshot(False))) == written


def test_a_failed_sync_of_more_than_memory_holds_is_never_called_a_success(disk, monkeypatch):
    monkeypatch.setattr(writers, "_REWRITABLE_BYTES", 0)
    log, disk.failing_syncs = Log(disk.root, KEY), 1
    write(log, [0])
    for _ in range(2):
        with pytest.raises(LogError, match="from the last checkpoint"):
            log.snapshot(False)


@pytest.mark.parametrize("seed", range(6))
def test_a_power_cut_keeps_all_that_was_synced(disk, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(log_module, "_BUFFER_BYTES", 150)
    monkeypatch.setattr(writers, "_WRITE_BYTES", 1)
    rng, after = random.Random(seed), tmp_path / "after"
    log, written, synced, snapshot = Log(disk.root / "new/run/dedup", KEY), [], [], None
    for step in range(20):
        written += write(log, [step])
        if rng.random() < 0.2:
            snapshot, synced = log.snapshot(False), list(written)
            if rng.random() < 0.5:
                log = resume(snapshot, disk.root / "new/run/dedup")
        for luck in (None, rng):
            disk.after_power_cut(after, luck)
            with monkeypatch.context() as patch:
                patch.setattr(writers, "sync_entries", lambda _: None)
                patch.setattr(log_module, "locate", lambda *_, **__: pytest.fail("not in the surviving folder"))
                assert snapshot is None or entries(resume(snapshot, after / "new/run/dedup")) == synced
                found = entries(Log.reopen(after / "new/run/dedup", KEY))
            assert found == written[: max(len(found), len(synced))]


_COMMITTING = """
import sys
import numpy as np
from torch_dedup.wal import Log
log = Log.reopen(sys.argv[1], sys.argv[2])
for step in range(log.count() // 1000, 10**9):
    log.append(0, step, np.full(1000, step, np.uint64))
    log.sync()
    print(step, flush=True)
"""


def test_every_synced_step_outlives_repeated_kills(tmp_path):
    for steps in (1, 7, 30):
        command = [sys.executable, "-c", _COMMITTING, str(tmp_path), KEY]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            for _ in range(steps):
                synced = int(process.stdout.readline())
            process.kill()
        with Log.reopen(tmp_path, KEY) as log:
            digests = np.concatenate([block.digests for block in log.read()])
        assert np.array_equal(digests, np.arange(max(len(digests) // 1000, synced + 1)).repeat(1000))
