import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import uuid
from collections import defaultdict
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.probe import QUIET
from tests.wal.helpers import KEY, flip, resume, save, segments, u64, write
from torch_dedup import DedupCallback, DedupIterableDataset
from torch_dedup.errors import DigestError, LogError, SetupError
from torch_dedup.hashing import digest_records
from torch_dedup.log import Steps
from torch_dedup.log.storage import Folder
from torch_dedup.wal import Log, find, prune, show, verify

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(params=["disk", "object store"])
def folder(request, tmp_path):
    return tmp_path / "dedup" if request.param == "disk" else f"memory://{uuid.uuid4()}/dedup"


def train(log, steps, launch):
    """Each step has one record, which tells the launch and the step."""
    for step in steps:
        log.append(0, step, u64(1000 * launch + step))
    return log.snapshot(False)


def named(folder, start, stop):
    return Steps(folder, start, stop).digests()[KEY].tolist()


def test_the_latest_launch_that_made_all_of_the_steps_is_meant(folder):
    first = Log(folder, KEY)
    checkpoint = train(first, range(3), 1)
    train(first, range(3, 10), 1)
    train(resume(checkpoint, folder), range(3, 8), 2)
    train(resume(checkpoint, folder), range(3, 5), 3)
    resume(checkpoint, folder).close()
    assert named(folder, 2, 5) == [1002, 3003, 3004]
    assert named(folder, 4, 6) == [2004, 2005]
    assert named(folder, 7, 10) == [1007, 1008, 1009]
    with pytest.raises(LogError, match="does not cover the optimizer steps 7:11; it has 0:10"):
        named(folder, 7, 11)


@pytest.mark.parametrize("seed", range(3))
def test_random_forks_match_a_model_and_answers_never_change(folder, seed):
    rng, saved, launches, answers = random.Random(seed), [(Log(None, KEY).snapshot(), [])], [], {}
    for launch in range(1, 12):
        snapshot, history = rng.choice(saved)
        log = resume(snapshot, folder)
        for _ in range(rng.randint(1, 3)):
            steps = range(len(history), len(history) + rng.randint(1, 4))
            history = history + [1000 * launch + step for step in steps]
            saved.append((train(log, steps, launch), history))
        launches.append(history)
        start = rng.randrange(max(map(len, launches)))
        stop = rng.randint(start + 1, max(map(len, launches)))
        answers.setdefault((start, stop), [each for each in launches if len(each) >= stop][-1][start:stop])
        assert {steps: named(folder, *steps) for steps in answers} == answers


def test_the_answer_outlasts_a_fork_a_prune_and_a_move(tmp_path):
    run = tmp_path / "run"
    with Log(run / "dedup", KEY) as log:
        checkpoint = train(log, range(3), 1)
    with resume(checkpoint, run / "dedup") as log:
        train(log, range(3, 6), 2)
    assert named(run, 3, 5) == [2003, 2004]
    with resume(checkpoint, run / "dedup") as log:
        train(log, range(3, 6), 3)
        save(run / "last.ckpt", log)
    assert len(prune(run, delete=True).unneeded) == 1
    assert verify(run).ok
    moved = run.rename(tmp_path / "moved")
    assert pickle.loads(pickle.dumps(Steps(moved, 3, 5))).digests()[KEY].tolist() == [2003, 2004]
    assert named(moved, 3, 6) == [3003, 3004, 3005]
    flip(moved / "dedup/steps-3-5.json", 100)
    with pytest.raises(LogError, match=r"steps-3-5\.json.*damaged"):
        named(moved, 3, 5)


def test_packed_documents_that_touch_the_range_count(folder):
    with Log(folder, KEY) as log:
        log.append(0, 0, u64(1, 2))
        log.append(0, 1, u64(3), continued=u64(2))
        log.append(0, 1, u64(4))
        log.append(0, 2, u64(), continued=u64(4))
    assert (named(folder, 1, 2), named(folder, 2, 3)) == ([2, 3, 4], [4])


def test_every_loader_of_a_launch_counts_and_none_of_an_earlier_start(folder):
    train(Log(folder, KEY), range(9), 9)
    long, short, other = Log(folder, KEY), Log(folder, KEY), Log(folder, "the whole record")
    for launch, (log, steps) in enumerate([(long, 4), (short, 2), (other, 4)]):
        train(log, range(steps), launch)
    found = {key: digests.tolist() for key, digests in Steps(folder, 1, 3).digests().items()}
    assert found == {KEY: [1, 2, 1001], "the whole record": [2001, 2002]}


def test_steps_that_begin_again_in_one_history_are_told_apart(folder):
    with Log(folder, KEY) as log:
        for pass_index, steps in enumerate([range(3), range(3, 6), range(4)]):
            for step in steps:
                log.append(pass_index, step, u64(100 * pass_index + step))
    assert (named(folder, 2, 4), named(folder, 2, 5)) == ([202, 203], [2, 103, 104])


def test_steps_that_count_batches_are_refused(tmp_path):
    shutil.copytree(SAMPLES / "v1/dedup", tmp_path / "dedup")
    with pytest.raises(LogError, match=r"it has none.*count batches"):
        named(tmp_path, 0, 2)
    train(resume((SAMPLES / "v1/pointer.snapshot").read_bytes(), tmp_path / "dedup"), range(2, 5), 1)
    with pytest.raises(LogError, match=r"it has 2:5.*count batches"):
        named(tmp_path, 1, 3)
    assert named(tmp_path, 2, 4) == [1002, 1003]


@pytest.mark.parametrize("arguments", [("run", 5, 5), ("run", -1, 2), ("run", 1.0, 2), ("run", "1", "2"), (1, 2, 3)])
def test_senseless_arguments_are_refused_at_once(arguments):
    with pytest.raises(SetupError, match="1180"):
        Steps(*arguments)


def test_a_checkpoint_or_a_missing_folder_is_refused(tmp_path):
    log = Log(None, KEY)
    write(log, range(3))
    for path in (save(tmp_path / "last.ckpt", log), tmp_path / "absent"):
        with pytest.raises(SetupError, match="needs a run's folder"):
            named(path, 0, 1)


def test_a_pin_that_cannot_be_written_leaves_nothing(tmp_path, monkeypatch):
    train(Log(tmp_path, KEY), range(3), 1)
    before = set(tmp_path.iterdir())

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(LogError, match="No space"):
        named(tmp_path, 0, 2)
    assert set(tmp_path.iterdir()) == before


_KILLED = """
import os, signal, sys
import numpy as np
from torch_dedup.wal import Log
log = Log(sys.argv[1], sys.argv[2])
for step in range(5):
    log.append(0, step, np.array([step], np.uint64))
    log.flush()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_run_that_never_saved_covers_what_it_flushed(tmp_path):
    assert subprocess.run([sys.executable, "-c", _KILLED, tmp_path, KEY]).returncode == -signal.SIGKILL
    assert named(tmp_path, 3, 5) == [3, 4]


RECORDS = [{"id": number, "text": f"line {number % 8}"} for number in range(12)]


@pytest.fixture
def trained(tmp_path):
    """Two records a step, from the last to the first. The second of each runs on into the next step."""
    digests = digest_records(RECORDS[:8], "text")[::-1]
    with Log(tmp_path / "dedup", KEY) as log:
        for step in range(4):
            log.append(0, step, digests[2 * step : 2 * step + 2], continued=digests[max(2 * step - 1, 0) : 2 * step])
    return log


def test_show_gives_each_record_once_with_its_steps_file_and_row(tmp_path, trained):
    (data := tmp_path / "data").mkdir()
    pq.write_table(pa.Table.from_pylist(RECORDS[:3]), data / "a.parquet")
    pq.write_table(pa.Table.from_pylist(RECORDS[3:]), data / "b.parquet", row_group_size=2)
    shown = show(tmp_path, 1, 3, data)
    assert [(each.steps, Path(each.file).stem, each.row, each.record) for each in shown.records] == [
        ([1], "b", 3, RECORDS[6]),
        ([1], "b", 2, RECORDS[5]),
        ([1, 2], "b", 1, RECORDS[4]),
        ([2], "b", 0, RECORDS[3]),
        ([2], "a", 2, RECORDS[2]),
    ]
    assert (shown.missing, show(tmp_path, 1, 3, data / "a.parquet").missing) == (0, 4)
    assert not any(name.endswith(".json") for name in Folder(tmp_path / "dedup").list())
    assert np.array_equal(
        np.sort(digest_records([each.record for each in shown.records], "text")), named(tmp_path, 1, 3)
    )
    assert show(tmp_path, 1, 3, data) == shown


def test_show_takes_a_checkpoint_and_any_records(tmp_path, trained):
    checkpoint = save(tmp_path / "a.pt", trained, embed=True)
    for path in segments(tmp_path / "dedup"):
        path.unlink()
    renamed = [{"question": record["text"]} for record in RECORDS]
    shown = show(checkpoint, 0, 1, iter(renamed), key="question")
    assert [(each.file, each.row) for each in shown.records] == [(None, 7), (None, 6)]
    with pytest.raises(DigestError, match="'text'"):
        show(checkpoint, 0, 1, renamed)


def test_find_tells_steps_of_version_1_from_optimizer_steps(tmp_path, monkeypatch):
    log = resume((SAMPLES / "v1/embedded.snapshot").read_bytes())
    log.append(1, 2, u64(5))
    monkeypatch.setattr("torch_dedup.sources.chunks.digest_records", lambda records, _: u64(*records))
    found = find(save(tmp_path / "a.pt", log), [4, 5, 6])
    assert (found.step.tolist(), found.counts_batches.tolist()) == ([2, 2, -1], [True, False, False])
    assert "count batches" in found.notes[0]


def test_lightning_with_two_loaders_and_accumulation_names_the_records_of_its_global_steps(tmp_path):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), defaultdict(list)

        def training_step(self, batch, _):
            self.seen[self.global_step] += torch.cat(batch).tolist()
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def fit(checkpoint=None, **options):
        sources = [range(first, first + 40) for first in (0, 100)]
        loaders = [DataLoader(DedupIterableDataset(list(each), **options), 2) for each in sources]
        callbacks = [DedupCallback(), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)]
        trainer = pl.Trainer(callbacks=callbacks, max_steps=6, accumulate_grad_batches=2, **QUIET)
        trainer.fit(model := Model(), loaders, ckpt_path=checkpoint)
        return model.seen

    first = fit()
    spike = first[3] + first[4]
    for _ in range(2):
        again = fit(tmp_path / "step=2.ckpt", exclude=Steps(tmp_path, 3, 5))
        assert (again[2], again[3]) == (first[2], first[5])
        assert sorted(each.record for each in show(tmp_path, 3, 5, list(range(200))).records) == sorted(spike)
    assert sorted(each.record for each in show(tmp_path, 4, 5, list(range(200))).records) == sorted(again[4])
