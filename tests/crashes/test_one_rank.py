import os
import signal
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

from tests.probe import QUIET, Fuse, Probe, Scenario, check, die, pl, train
from tests.processes import Job
from torch_dedup import DedupCallback, DedupDataLoader, DedupIterableDataset


def crash(scenario, **changes):
    job = Job(train, replace(scenario, **changes))
    assert job.wait() != [0], job.output()
    return job


def finish(scenario, **changes):
    Job(train, replace(scenario, **changes)).succeed()
    assert scenario.result()["trained"] == scenario.expected()


@pytest.mark.parametrize("point", ["batch_start", "step", "stepped", "batch_end", "saving", "log", "transform"])
def test_repeated_kills_at_any_point_lose_and_repeat_nothing(tmp_path, point):
    scenario = Scenario(tmp_path, distinct=200, workers=2, accumulate=2, epochs=2, embed=False)
    for calls in (5, 7, 6):
        crash(scenario, kill=(point, calls * (6 if point == "transform" else 1), 0))
    assert len(list(tmp_path.glob("*.ckpt"))) > 1
    finish(scenario)
    assert scenario.result()["stats"]["records"] == len(scenario.records)


@pytest.mark.parametrize("source", ["unseeded", "unsharded", "shuffled", "parquet"])
def test_a_resume_may_have_another_order_worker_count_and_batch_size(tmp_path, source):
    scenario = Scenario(tmp_path, source=source, accumulate=3, save_every=1)
    scenario.write_files()
    for workers, batch_size in ((2, 4), (0, 3), (3, 5)):
        crash(scenario, workers=workers, batch_size=batch_size, kill=("step", 8, 0))
    finish(scenario, workers=1)


@pytest.mark.parametrize("pack", ["blocks", "budget"])
def test_every_token_is_trained_once_through_kills_and_changes_of_workers(tmp_path, pack):
    scenario = Scenario(tmp_path, source="unseeded", pack=pack, batch_size=2, save_every=1, epochs=2)
    for workers in (2, 0, 3):
        crash(scenario, workers=workers, kill=("step", 30, 0))
    finish(scenario, workers=1)


def test_a_kill_between_epochs_resumes_with_the_next(tmp_path):
    scenario = Scenario(tmp_path, workers=2, epochs=3, save_every=1, accumulate=4)
    for _ in range(2):
        crash(scenario, kill=("epoch_end", 1, 0))
    finish(scenario)
    assert check(scenario) == (0, 0)


def train_until_sigterm(folder, resume):
    hooks = {} if resume else {"step": Fuse(8, lambda: os.kill(os.getpid(), signal.SIGTERM))}
    model = Probe(100, hooks)
    callbacks = [DedupCallback(), pl.callbacks.OnExceptionCheckpoint(folder)]
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, accumulate_grad_batches=3, default_root_dir=folder, **QUIET)
    loader = DataLoader(DedupIterableDataset([*range(100)] * 2), batch_size=4, num_workers=2)
    trainer.fit(model, loader, ckpt_path=folder / "on_exception.ckpt" if resume else None)
    assert model.trained() == [1] * 100


def test_a_save_on_sigterm_in_mid_window_resumes_exactly(tmp_path):
    Job(train_until_sigterm, tmp_path, False).wait()
    assert torch.load(tmp_path / "on_exception.ckpt")["state_dict"]["counts"].sum().round() == 6 * 4
    Job(train_until_sigterm, tmp_path, True).succeed()


def bulky(fuse, record):
    fuse()
    return {"tensor": torch.full((100_000,), record), "text": "x" * 200_000}


def iterate_until_killed(victim):
    fuse = Fuse(20 if victim == "worker" else 0)
    dataset = DedupIterableDataset(range(1000), transform=lambda record: bulky(fuse, record))
    for index, _ in enumerate(DedupDataLoader(dataset, batch_size=4, num_workers=2)):
        if victim == "trainer" and index == 5:
            die()


@pytest.mark.parametrize("victim", ["worker", "trainer"])
def test_a_kill_leaves_no_process_file_or_shared_memory(tmp_path, victim):
    job = Job(iterate_until_killed, victim, TMPDIR=str(tmp_path))
    assert job.wait() == [1 if victim == "worker" else -signal.SIGKILL]
    assert not list(tmp_path.iterdir())
    assert victim == "trainer" or "worker" in job.output()
