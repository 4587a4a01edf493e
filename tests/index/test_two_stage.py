import errno
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash

from torch_dedup import TwoStageDeduplicator
from torch_dedup.errors import DigestError, LogError


def u64(*values):
    return np.array(values, np.uint64)


@pytest.mark.parametrize("seed", range(6))
def test_it_matches_a_model_of_python_sets(seed, tmp_path):
    rng, wal_dir = random.Random(seed), tmp_path if seed < 2 else None
    records = [f"record {number}" for number in range(3000)]
    digest = {record: xxhash.xxh3_64_intdigest(record.encode()) for record in records}
    dedup, staged, committed = TwoStageDeduplicator(wal_dir=wal_dir), {}, set()

    def stage(batch, record):
        if digest[record] in committed or any(digest[record] in held for held in staged.values()):
            return False
        staged.setdefault(batch, set()).add(digest[record])
        return True

    for _ in range(400):
        batch, action = rng.choice([0, 1, 2, "three", (4, 4)]), rng.random()
        if action < 0.3:
            record = rng.choice(records)
            assert dedup.try_stage(batch, record) == (digest[record] if stage(batch, record) else None)
        elif action < 0.7:
            chunk = rng.choices(records, k=rng.randrange(60))
            keep = dedup.stage_digests(batch, u64(*map(digest.get, chunk)))
            assert keep.tolist() == [stage(batch, record) for record in chunk]
        elif action < 0.82:
            promoted = staged.pop(batch, set())
            assert sorted(dedup.commit_batch(batch).tolist()) == sorted(promoted)
            committed |= promoted
        elif action < 0.95:
            dedup.rollback_batch(batch)
            staged.pop(batch, None)
        elif action < 0.98 or wal_dir is None:
            dedup.clear_staged()
            staged.clear()
        else:
            dedup.close()
            dedup, staged = TwoStageDeduplicator(wal_dir=wal_dir), {}
        assert (dedup.staged_count, dedup.committed_count) == (sum(map(len, staged.values())), len(committed))
    dedup.close()


def test_a_batch_keeps_its_order_and_not_the_callers_buffer():
    dedup, buffer = TwoStageDeduplicator(), u64(9, 0, 9, 2**64 - 1)
    dedup.stage_digests("a", buffer)
    buffer[:] = 4
    dedup.stage_digests("a", buffer)
    assert dedup.commit_batch("a").tolist() == [9, 0, 2**64 - 1, 4]


def test_bad_input_stages_nothing():
    dedup = TwoStageDeduplicator()
    with pytest.raises(TypeError, match="unhashable"):
        dedup.stage_digests([], u64(1))
    with pytest.raises(DigestError):
        dedup.stage_digests(0, [1])
    with pytest.raises(DigestError):
        dedup.try_stage(0, object())
    assert (dedup.staged_count, dedup.committed_count) == (0, 0)


def test_threads_never_keep_the_same_digest():
    dedup, digests = TwoStageDeduplicator(), np.random.default_rng(0).integers(0, 2**64, 600_000, np.uint64)

    def work(thread):
        for block in np.split(digests, 20):
            dedup.stage_digests(thread, block)
        return dedup.commit_batch(thread)

    with ThreadPoolExecutor(4) as pool:
        kept = np.concatenate(list(pool.map(work, range(4))))
    assert np.array_equal(np.sort(kept), np.sort(digests))


def test_a_commit_that_met_a_full_disk_can_be_tried_again(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with TwoStageDeduplicator(wal_dir=tmp_path) as dedup:
        dedup.stage_digests(0, u64(1, 2))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            with pytest.raises(LogError, match="full"):
                dedup.commit_batch(0)
        dedup.rollback_batch(0)
        assert not dedup.stage_digests(1, u64(1, 2)).any()
        assert dedup.commit_batch(0).tolist() == [1, 2]
    with TwoStageDeduplicator(wal_dir=tmp_path) as dedup:
        assert dedup.committed_count == 2


def test_a_closed_log_refuses_commits(tmp_path):
    with TwoStageDeduplicator(wal_dir=tmp_path) as dedup:
        dedup.stage_digests(0, u64(1))
    with pytest.raises(LogError, match="closed"):
        dedup.commit_batch(0)
    assert dedup.staged_count == 1


COMMIT_FOR_EVER = """
import itertools, sys
import numpy as np
from torch_dedup import TwoStageDeduplicator

dedup = TwoStageDeduplicator(wal_dir=sys.argv[1])
for batch in itertools.count():
    dedup.stage_digests(batch + 3, np.arange(10 * batch, 10 * batch + 10, dtype=np.uint64))
    if len(dedup.commit_batch(batch)):
        print(batch - 2, flush=True)
"""


def test_sigkill_keeps_every_commit_that_returned_and_nothing_staged(tmp_path):
    for commits in 1, 40:
        command = [sys.executable, "-c", COMMIT_FOR_EVER, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            lines = [process.stdout.readline() for _ in range(commits)]
            process.kill()
            confirmed = int([*lines, *process.stdout][-1])
        assert process.returncode == -signal.SIGKILL
        with TwoStageDeduplicator(wal_dir=tmp_path) as dedup:
            committed = dedup.committed_count
            # The commit in progress may have landed. The three batches staged behind it have not.
            assert committed in (10 * confirmed, 10 * confirmed + 10)
            keep = dedup.stage_digests(0, np.arange(committed + 50, dtype=np.uint64))
            assert keep.tolist() == [False] * committed + [True] * 50
