"""What version 2 adds to a frame: sketches and continued documents."""

import os
import random

import numpy as np
import pytest

from tests.wal.helpers import KEY, entries, resume, u64, write
from torch_dedup.errors import LogError
from torch_dedup.log import log as log_module
from torch_dedup.log import reader
from torch_dedup.wal import Log, info, open_history, verify


def sketches_of(digests):
    return np.repeat(digests.view(np.uint8).reshape(-1, 8), 8, axis=1)


def contents(log, first_pass=0):
    """The commits, each with whether it has its sketch, and the continued digests."""
    commits, continued = [], []
    for block in log.read(first_pass):
        sketched = block.fingerprints.sketches is not None
        assert not sketched or np.array_equal(block.sketches, sketches_of(block.digests))
        commits += [(block.pass_index, *row, sketched) for row in zip(block.steps, block.digests, strict=True)]
        continued += [(block.pass_index, *row) for row in zip(block.continued_steps, block.continued, strict=True)]
    return commits, continued


@pytest.mark.parametrize("seed", range(3))
def test_sketches_and_continued_digests_match_two_lists(directory, monkeypatch, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    monkeypatch.setattr(log_module, "EMBED_BYTES", 3000 * seed)
    monkeypatch.setattr(log_module, "_BUFFER_BYTES", 2000)
    monkeypatch.setattr(log_module, "FRAME_DIGESTS", 7)
    monkeypatch.setattr(reader, "_BLOCK_DIGESTS", 30)
    log, commits, continued, pass_index, step, sketched = Log(directory, KEY), [], [], 0, 0, False
    for _ in range(200):
        pass_index += rng.random() < 0.03
        step += rng.random() < 0.6
        sketched ^= rng.random() < 0.2
        new, old = (numbers.integers(0, 2**64, rng.choice([0, 1, 3, 20]), np.uint64) for _ in range(2))
        log.append(pass_index, step, new, sketches_of(new) if sketched else None, old if len(old) else None)
        commits += [(pass_index, step, digest, sketched) for digest in new]
        continued += [(pass_index, step, digest) for digest in old]
        if rng.random() < 0.1:
            log.flush()
        if rng.random() < 0.05:
            log = resume(log.snapshot(), directory)
    for first in (0, 1, pass_index):
        expected = tuple([row for row in rows if row[0] >= first] for rows in (commits, continued))
        assert (contents(log, first), log.count(first)) == (expected, len(expected[0]))
    log.close()
    if directory is not None:
        assert verify(directory).digests == sum(run.digests for run in info(directory).runs) == len(commits)


def test_a_step_that_only_continues_a_document_makes_no_empty_block(tmp_path):
    log = Log(tmp_path, KEY)
    log.append(0, 0, u64(5), sketches_of(u64(5)))
    log = resume(log.snapshot(), tmp_path)
    log.append(0, 1, u64(), continued=u64(5))
    log.close()
    [block] = log.read()
    assert (block.sketches.shape, block.continued.tolist(), block.continued_steps.tolist()) == ((1, 64), [5], [1])
    assert [run.digests for run in info(tmp_path).runs] == [1, 0]


def test_compacting_keeps_sketches():
    log = Log(None, KEY)
    for pass_index, digests in enumerate([u64(1, 2), u64(2, 3), u64(1)]):
        log.append(pass_index, pass_index, digests, sketches_of(digests), u64(9))
    log.compact(2)
    assert contents(log) == ([(0, 0, 1, True), (0, 0, 2, True), (1, 1, 3, True), (2, 2, 1, True)], [(2, 2, 9)])


@pytest.mark.parametrize(
    "extras", [(np.zeros((2, 64), np.uint8), u64(1)), (np.zeros((1, 64)), None), (np.zeros((1, 64), np.uint8), [1])]
)
def test_bad_sketches_or_continued_digests_are_refused_and_lose_nothing(extras):
    log = Log(None, KEY)
    log.append(0, 0, u64(7))
    with pytest.raises(LogError):
        log.append(0, 1, u64(1), *extras)
    assert contents(log) == ([(0, 0, 7, False)], [])


def test_readers_of_a_folder_see_what_was_flushed_and_never_synced(tmp_path, monkeypatch):
    log, written = Log(tmp_path, KEY), []
    for step in range(4):
        if step == 2:
            log.sync()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda _: pytest.fail("synced"))
            written += write(log, [step])
            log.flush()
        assert [entries(each) for each in open_history(tmp_path)] == [written]


def test_a_flush_with_nothing_new_costs_no_call(disk):
    log = Log(disk.root, KEY)
    write(log, [0])
    log.flush()
    calls = disk.calls
    log.flush()
    assert disk.calls == calls
