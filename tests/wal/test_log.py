import copy
import os
import random
import shutil
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from tests.wal.helpers import KEY, entries, resume, segments, u64, write
from torch_dedup.errors import LogError
from torch_dedup.log import log as log_module
from torch_dedup.log import reader, writers
from torch_dedup.log.storage import Folder
from torch_dedup.wal import Log, open_history


@pytest.mark.parametrize("seed", range(4))
def test_random_appends_snapshots_and_forks_match_a_list(directory, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for module, name, value in [
        (log_module, "EMBED_BYTES", 600 * seed),
        (log_module, "_BUFFER_BYTES", 400),
        (log_module, "FRAME_DIGESTS", 7),
        (writers, "_WRITE_BYTES", 300),
        (writers, "_SEAL_BYTES", 500),
    ]:
        monkeypatch.setattr(module, name, value)
    log, model, saved, pass_index = Log(directory, KEY), [], [], 0
    for _ in range(120):
        action = rng.random()
        if action < 0.6:
            pass_index = max(0, pass_index + rng.choice([0, 0, 0, 0, 1, 2, -1]))
            model += write(log, [rng.randrange(1000)], pass_index, rng.choice([0, 1, 3, 20]))
        elif action < 0.75:
            saved.append((log.snapshot(rng.choice([None, True, False])), list(model)))
        elif action < 0.85 and saved:
            snapshot, then = rng.choice(saved[-3:])
            log, model = (
                resume(snapshot, rng.choice([directory, directory, tmp_path / "b", None])),
                list(then),
            )
        else:
            first = rng.randint(0, pass_index + 1)
            expected = [entry for entry in model if entry[0] >= first]
            assert (entries(log, first), log.count(first)) == (expected, len(expected))
    for snapshot, then in saved:
        assert entries(resume(snapshot)) == then


def test_extreme_steps_and_digests_come_back(directory):
    log = Log(directory, KEY)
    written = [(0, 2**63 - 1, 0), (0, -(2**63), 2**64 - 1), (0, np.int32(5), 7), (2**40, 0, 7)]
    for pass_index, step, digest in written:
        log.append(pass_index, step, u64(digest))
    assert entries(resume(log.snapshot(False))) == written


@pytest.mark.parametrize(
    "arguments", [(0, 0, np.arange(3)), (0, 0, [1]), (0, 2**63, u64(1)), (-1, 0, u64(1)), (0, 0, np.ones(2))]
)
def test_a_bad_step_is_refused_and_loses_nothing(arguments):
    log = Log(None, KEY)
    written = write(log, [0])
    with pytest.raises(LogError):
        log.append(*arguments)
    assert entries(log) == written


def test_append_copies_its_digests():
    log, digests = Log(None, KEY), u64(1, 2, 3, 4)
    log.append(0, 0, digests[::2])
    digests[:] = 0
    assert entries(log) == [(0, 0, 1), (0, 0, 3)]


def test_a_huge_step_comes_back_in_bounded_writable_blocks(tmp_path):
    log, digests = Log(tmp_path, KEY), np.arange(1_500_000, dtype=np.uint64)
    log.append(0, 9, digests)
    blocks = list(log.read())
    assert np.array_equal(np.concatenate([block.digests for block in blocks]), digests)
    assert all(len(b.digests) <= 2**20 and b.digests.flags.writeable and (b.steps == 9).all() for b in blocks)


def test_steps_of_one_digest_cost_little_more_than_their_digests():
    log = Log(None, KEY)
    for step, digest in enumerate(np.random.default_rng(0).integers(0, 2**64, (30_000, 1), np.uint64)):
        log.append(0, step, digest)
    assert len(log.snapshot()) < 8.2 * 30_000
    assert len(list(log.read())) == 1


def test_the_buffer_is_bounded_and_append_never_syncs(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("synced"))
    log, digests = Log(tmp_path, KEY), np.arange(4096, dtype=np.uint64)
    tracemalloc.start()
    for step in range(1500):
        log.append(0, step, digests)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2 << 20
    assert segments(tmp_path)[0].stat().st_size > 48e6


def test_no_file_is_made_until_there_is_something_to_write(tmp_path):
    folder = tmp_path / "dedup"
    with Log(folder, KEY) as log:
        log.append(0, 0, u64())
        with resume(log.snapshot(False), folder) as resumed:
            assert resumed.count() == 0
    assert not folder.exists()


def test_a_snapshot_embeds_a_small_log_and_points_to_a_large_one(disk):
    log = Log(disk.root, KEY)
    log.append(0, 0, np.arange(1000, dtype=np.uint64))
    pointer = len(log.snapshot(False))
    assert len(log.snapshot()) > 8000 > pointer
    log.append(0, 1, np.arange(1_100_000, dtype=np.uint64))
    first = log.snapshot()
    assert len(first) < pointer + 40
    calls = disk.calls
    assert log.snapshot() == first
    assert disk.calls == calls
    whole = log.snapshot(True)
    shutil.rmtree(disk.root)
    assert resume(whole).count() == 1_101_000


def test_the_newest_pass_is_read_and_counted_without_the_earlier_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "EMBED_BYTES", 0)
    log = Log(tmp_path, KEY)
    for pass_index in range(5):
        last = write(log, range(4), pass_index)
    log = resume(log.snapshot(), tmp_path)
    decoded, decode = [], reader.decode_frame
    monkeypatch.setattr(reader, "decode_frame", lambda *both: decoded.append(1) or decode(*both))
    assert (log.count(), log.count(4), log.count(5), decoded) == (60, 12, 0, [])
    assert (entries(log, 4), decoded) == (last, [1])


def test_a_survivor_of_the_old_job_cannot_damage_the_new_one(directory):
    old = Log(directory, KEY)
    common = write(old, range(3))
    new = resume(old.snapshot(False), directory)
    ours, theirs = write(new, [10]), write(old, [20])
    new_snapshot, old_snapshot = new.snapshot(False), old.snapshot(False)
    write(old, [21])
    old.close()
    assert entries(resume(new_snapshot, directory)) == common + ours
    assert entries(resume(old_snapshot, directory)) == common + theirs


def test_a_relative_folder_outlasts_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = Log("run [1]*/dedup", KEY)
    monkeypatch.chdir("/")
    written = write(log, [0])
    assert entries(resume(log.snapshot(False))) == written
    assert len(segments(tmp_path / "run [1]*/dedup")) == 1


@pytest.mark.parametrize("embed", [True, False])
def test_a_history_from_elsewhere_is_brought_into_the_new_folder(tmp_path, embed):
    log = Log(tmp_path / "old", KEY)
    written = write(log, range(3))
    snapshot = log.snapshot(embed)
    (tmp_path / "old").rename(tmp_path / "moved")
    log = resume(snapshot, tmp_path / "new", search=[] if embed else [tmp_path / "nowhere", tmp_path / "moved"])
    shutil.rmtree(tmp_path / "moved")
    unchanged = log.snapshot(False)
    later = write(log, [3])
    assert entries(resume(unchanged)) == written
    assert entries(resume(log.snapshot(False))) == written + later


def test_a_chain_of_a_thousand_resumes_works(tmp_path, disk, monkeypatch):
    log, written = Log(tmp_path, KEY), []
    with monkeypatch.context() as patch:
        # Each resume would walk the chain so far; here only the last ones do.
        patch.setattr(log_module, "EMBED_BYTES", 0)
        patch.setattr(log_module, "find_in", lambda *_, **__: [reader.memory_extent("", 0, [])])
        patch.setattr(writers, "sync_entries", lambda _: None)
        for step in range(1100):
            written += write(log, [step])
            log = resume(log.snapshot(False), tmp_path)
    log = resume(log.snapshot(False), tmp_path)
    written += write(log, [1100])
    assert entries(resume(log.snapshot(False))) == written
    assert len(segments(tmp_path)) == 1101


def test_compacting_keeps_first_commits_and_the_current_pass():
    log, model, rng = Log(None, KEY), {}, np.random.default_rng(0)
    for pass_index in range(40):
        log.compact(pass_index)
        first, current = [(*when, digest) for digest, when in model.items()], []
        for step, digests in enumerate(rng.permutation(200 + pass_index).astype(np.uint64)[:200].reshape(-1, 10)):
            log.append(pass_index, 20 * pass_index + step, digests)
            current += [(pass_index, 20 * pass_index + step, digest) for digest in digests.tolist()]
        for *when, digest in current:
            model.setdefault(digest, when)
        log = resume(log.snapshot())
        assert entries(log) == first + current
        assert entries(log, pass_index) == current
    assert log.count() < 450


def test_a_log_in_a_folder_is_never_compacted(tmp_path):
    log = Log(tmp_path, KEY)
    for pass_index in range(3):
        log.append(pass_index, 0, u64(1))
    log.compact(2)
    assert log.count() == 3


def test_a_closed_log_can_be_read_but_not_written(directory):
    with Log(directory, KEY) as log:
        written = write(log, [0])
    log.close()
    assert entries(log) == entries(resume(log.snapshot())) == written
    with pytest.raises(LogError, match="closed"):
        log.append(0, 1, u64(1))


def test_an_open_log_cannot_be_copied(tmp_path):
    with pytest.raises(LogError, match="snapshot"):
        copy.deepcopy(Log(tmp_path, KEY))


def test_the_recorded_location_holds_no_password():
    assert Folder("memory://user:secret@host/dedup").location == "memory://user@host/dedup"


_FORKING = """
import os, signal, sys
import numpy as np
from torch_dedup.errors import LogError
from torch_dedup.wal import Log
assert not {"torch", "numba"} & set(sys.modules)
log = Log(sys.argv[1], "key")
log.append(0, 0, np.ones(1, np.uint64))
log.sync()
log.append(0, 1, np.ones(1, np.uint64))
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
refused = 0
for attempt in (log.sync, log.snapshot, lambda: log.append(0, 2, np.ones(1 << 17, np.uint64))):
    try:
        attempt()
    except LogError:
        refused += 1
log.close()
print(refused, flush=True)
sys.stdin.read()
"""


def test_a_forked_child_neither_writes_nor_keeps_a_killed_run_alive(tmp_path):
    command = [sys.executable, "-c", _FORKING, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "3\n"
        assert process.wait() == -signal.SIGKILL
        assert Folder(tmp_path).in_use(segments(tmp_path)[0].name) is False
        process.stdin.close()
        process.stdout.read()
    assert [entries(log) for log in open_history(tmp_path)] == [[(0, 0, 1)]]


@pytest.mark.parametrize("obstacle", ["a file", "a broken link", "no permission"])
def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path, obstacle):
    run = tmp_path / "run"
    if obstacle == "a file":
        run.touch()
    elif obstacle == "a broken link":
        run.symlink_to("unmounted")
    else:
        run.mkdir(0o555)
        if os.access(run, os.W_OK):
            pytest.skip("root may write anywhere")
    with pytest.raises(LogError, match=f"Cannot write a log in {run}/dedup.*wal_dir"):
        Log(run / "dedup", KEY)
    assert list(tmp_path.rglob("*")) == [run]
