import argparse
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.wal.helpers import KEY, entries, flip, resume, save, segments, state, write
from torch_dedup.errors import LogError
from torch_dedup.log import Steps
from torch_dedup.log.checkpoints import pack_state, unpack_state
from torch_dedup.wal import Log, info, is_history, open_history, verify

SAMPLES = Path(__file__).parent / "samples"


def test_a_folder_opens_as_its_runs_and_forks(tmp_path):
    first = Log(tmp_path / "dedup", KEY)
    common = write(first, range(2))
    second = resume(first.snapshot(), tmp_path / "dedup")
    abandoned, continued = write(first, [2]), write(second, [3], 1)
    first.close()
    second.sync()
    logs = open_history(tmp_path)
    assert [entries(log) for log in logs] == [common + abandoned, common + continued]
    assert [sum(len(block.digests) for block in log.read_own()) for log in logs] == [9, 3]
    with pytest.raises(LogError, match="read-only"):
        write(logs[0], [4])
    one, two = info(tmp_path).runs
    assert (one.live, one.resumed, one.digests) == (True, None, 9)
    assert (two.live, two.resumed, two.inherited_digests, two.left_behind) == (True, one.name, 6, 3)
    second.close()
    assert [run.live for run in info(tmp_path).runs] == [False, False]


@pytest.mark.parametrize("zipped", [True, False])
def test_every_loader_of_a_checkpoint_is_found_at_any_depth(tmp_path, zipped):
    one, two = Log(None, KEY), Log(tmp_path / "elsewhere", "the whole record")
    written = [write(one, [0]), write(two, [1])]
    checkpoint = {"callbacks": {"Dedup": {"loaders": [state(one), ({3: state(two)},)]}}, "loop": []}
    checkpoint["loop"].append(checkpoint)
    torch.save(checkpoint, tmp_path / "state.bin", _use_new_zipfile_serialization=zipped)
    assert [entries(log) for log in open_history(tmp_path / "state.bin")] == written
    assert info(tmp_path / "state.bin").loaders[1].where == "callbacks/Dedup/loaders/1/0/3"


@pytest.mark.parametrize("name", ["last.ckpt", "sharded/meta.pt", "checkpoints/last.pt"])
def test_a_checkpoint_finds_its_log_after_the_run_folder_moved(tmp_path, name):
    with Log(tmp_path / "run/dedup", KEY) as log:
        written = write(log, range(3))
        save(tmp_path / "run" / name, log)
    (tmp_path / "run").rename(tmp_path / "moved")
    path = tmp_path / "moved" / name.removesuffix("/meta.pt")
    assert is_history(path)
    assert [entries(log) for log in open_history(path)] == [written]
    assert verify(path).digests == 9


def test_data_is_not_a_history(tmp_path):
    (tmp_path / "dedup").mkdir()
    (tmp_path / "a.jsonl").write_text("{}")
    paths = [tmp_path, tmp_path / "a.jsonl", tmp_path / "*.parquet", tmp_path / "absent", "unknown://a"]
    assert not any(map(is_history, paths))
    with pytest.raises(LogError, match="holds no log"):
        open_history(tmp_path)
    with pytest.raises(LogError, match="as a checkpoint"):
        open_history(tmp_path / "a.jsonl")
    with pytest.raises(LogError, match="No such file"):
        open_history(tmp_path / "absent.ckpt")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_other_objects_in_a_checkpoint_are_passed_over_and_never_run(tmp_path):
    log = Log(None, KEY)
    written = write(log, [0])
    options = argparse.Namespace(rate=np.float64(0.1), data=state(log), hook=Touch(tmp_path / "ran"))
    torch.save({"hyper_parameters": options}, tmp_path / "a.ckpt")
    trusted = set(torch.serialization.get_safe_globals())
    assert [entries(log) for log in open_history(tmp_path / "a.ckpt")] == [written]
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == trusted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"torch_dedup": 3}, "a.pt.*Upgrade"),
        ({"torch_dedup": 1}, "a.pt.*damaged"),
        ({"cursor": "{"}, "a.pt.*damaged"),
        ({"cursor": None}, "a.pt.*damaged"),
        ({"checksum": "0" * 16}, "a.pt.*damaged"),
        ({"log": "text"}, "a.pt.*damaged"),
        ({"log": "é"}, "a.pt.*damaged"),
        ({"log": b"junk"}, "a.pt.*damaged"),
        (pack_state("{", b""), "damaged loader state"),
        (pack_state("{}", b"junk"), "damaged"),
    ],
)
def test_a_bad_state_is_refused(tmp_path, change, message):
    torch.save(state(Log(None, KEY)) | change, tmp_path / "a.pt")
    with pytest.raises(LogError, match=message):
        open_history(tmp_path / "a.pt")


def test_a_checkpoint_without_a_loader_says_so(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "a.pt")
    with pytest.raises(LogError, match="no loader state"):
        open_history(tmp_path / "a.pt")


def test_a_checkpoint_with_a_flipped_bit_gives_the_right_answer_or_a_clear_error(tmp_path):
    log, rng, refused = Log(None, KEY), random.Random(0), 0
    written = write(log, range(9))
    path = save(tmp_path / "a.pt", log)
    data = path.read_bytes()
    for _ in range(100):
        path.write_bytes(data)
        flip(path, rng.randrange(len(data)))
        try:
            assert [entries(log) for log in open_history(path)] == [written]
        except LogError:
            refused += 1
    assert refused > 20


def test_verify_tells_whether_a_checkpoint_can_resume(tmp_path):
    with Log(tmp_path / "dedup", KEY) as log:
        write(log, range(3))
        pointer, whole = save(tmp_path / "a.pt", log), save(tmp_path / "b.pt", log, embed=True)
    [segment] = segments(tmp_path / "dedup")
    assert (verify(whole).notes, verify(pointer).ok) == ([], True)
    flip(segment, -20)
    assert segment.name in verify(pointer).problems[0]
    assert verify(whole).ok
    assert segment.name in verify(whole).notes[0]
    os.remove(segment)
    assert "missing" in verify(pointer).problems[0]


def test_the_samples_of_version_1_still_open():
    first = [(0, 0, 1), (0, 0, 2), (0, 1, 2**64 - 1)]
    fork = [*first, (0, 2, 4), (1, 3, 1), (1, 3, 4)]
    folder = SAMPLES / "v1"
    assert [entries(log) for log in open_history(folder)] == [[*first, (0, 2, 3)], fork]
    assert entries(resume((folder / "embedded.snapshot").read_bytes())) == fork
    assert entries(resume((folder / "pointer.snapshot").read_bytes(), search=[folder / "dedup"])) == fork
    assert [entries(log) for log in open_history(folder / "state.pt")] == [fork]
    assert entries(open_history(folder / "sealed")[0]) == first
    assert verify(folder).ok


def test_the_samples_of_version_2_still_open():
    first = [(0, 0, 1), (0, 0, 2), (0, 1, 2**64 - 1)]
    fork = [*first, (0, 2, 4), (1, 3, 1), (1, 3, 4)]
    folder = SAMPLES / "v2"
    assert [entries(log) for log in open_history(folder)] == [[*first, (0, 2, 3)], fork]
    pointed = resume((folder / "pointer.snapshot").read_bytes(), search=[folder / "dedup"])
    for log in (pointed, *open_history(folder / "checkpoint-4")):
        assert entries(log) == fork
        plain, _, last = log.read()
        assert (plain.optimizer_steps, plain.sketches, last.sketches.tolist()) == (True, None, [[1] * 64, [4] * 64])
        assert (plain.continued_steps.tolist(), plain.continued.tolist()) == ([1], [2])
    assert Steps(folder, 1, 3).digests()[KEY].tolist() == [2, 3, 2**64 - 1]
    assert entries(open_history(folder / "sealed")[0]) == first
    assert (verify(folder).ok, verify(folder / "sealed").digests) == (True, 3)


@pytest.mark.parametrize("name", ["embedded.snapshot", "pointer.snapshot"])
def test_a_history_of_version_1_continues_in_version_2(tmp_path, name):
    shutil.copytree(SAMPLES / "v1/dedup", tmp_path / "dedup")
    with resume((SAMPLES / "v1" / name).read_bytes(), tmp_path / "dedup") as log:
        before = entries(log)
        added = write(log, [2], 1)
    for each in (resume(log.snapshot(False)), resume(log.snapshot(True)), open_history(tmp_path)[-1]):
        assert entries(each) == before + added
        assert [block.optimizer_steps for block in each.read()] == [False, False, True]
    in_memory = resume(log.snapshot())
    in_memory.compact(1)
    assert [block.optimizer_steps for block in in_memory.read()] == [False, False, True]
    assert verify(tmp_path).ok


def test_a_state_survives_json_and_one_of_version_1_is_told_apart():
    assert unpack_state(json.loads(json.dumps(pack_state("{}", b"\xff\0")))) == (2, "{}", b"\xff\0")
    old = torch.load(SAMPLES.parents[1] / "loading/state-v1.pt", weights_only=True)
    assert unpack_state(old) == (1, old["cursor"], old["log"])
    with pytest.raises(LogError, match="rank 0"):
        unpack_state({})
