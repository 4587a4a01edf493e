"""Real SIGKILLs of real ranks, under the Trainer and under Accelerate."""

import signal
from dataclasses import replace

import pytest

from tests.hugging_face import test_trainer
from tests.probe import Fuse, Scenario, check
from tests.probe_hugging_face import kill_while_writing, train_with_accelerate, train_with_trainer
from tests.processes import Job

both = pytest.mark.parametrize("train", [train_with_trainer, train_with_accelerate])


def kill(train, scenario):
    job = Job(train, scenario, ranks=scenario.ranks)
    assert -signal.SIGKILL in job.wait(), job.output()


def finish(train, scenario):
    Job(train, scenario, ranks=scenario.ranks).succeed()
    assert check(scenario) == (0, 0)


@both
@pytest.mark.parametrize(("source", "pack"), [("shuffled", None), ("stream", "blocks"), ("list", "budget")])
def test_kills_on_one_and_two_ranks_with_a_change_of_ranks(tmp_path, train, source, pack):
    scenario = Scenario(tmp_path, 150, source, pack, accumulate=3, epochs=2, embed=False)
    kill(train, replace(scenario, kill=("stepped", 5, 0)))
    kill(train, replace(scenario, ranks=2, workers=1, kill=("step", 11, 1)))
    kill(train, replace(scenario, ranks=2, batch_size=3, kill=("saving", 1, 0)))
    finish(train, replace(scenario, batch_size=5))


@both
def test_a_run_of_one_rank_finishes_on_two(tmp_path, train):
    scenario = Scenario(tmp_path, 61, accumulate=3, epochs=2)
    kill(train, replace(scenario, kill=("batch_end", 5, 0)))
    finish(train, replace(scenario, ranks=2))


@both
def test_a_kill_at_each_moment_of_a_save(tmp_path, train):
    """Two saves, of which the second deletes the first under the Trainer."""
    for moment in range(1, 100):
        scenario = Scenario(tmp_path / str(moment), 12, save_every=2 if train is train_with_trainer else 1)
        scenario.folder.mkdir()
        job = Job(train, replace(scenario, kill=("writing", moment, 0)))
        if job.wait() == [0]:
            break
        assert job.wait() == [-signal.SIGKILL], job.output()
        finish(train, scenario)
    assert 10 < moment < 99


def test_a_kill_while_the_only_checkpoint_is_saved_again_loses_no_step(tmp_path):
    for moment in range(1, 100):
        job = Job(save_one_step_twice, tmp_path / str(moment), moment)
        if job.wait() == [0]:
            break
        assert job.wait() == [-signal.SIGKILL], job.output()
        model = test_trainer.train(tmp_path / str(moment), resume=True).model
        assert (model.trained(), len(model.batches)) == ([2] * test_trainer.SIZE, 12)
    assert 5 < moment < 99


def save_one_step_twice(folder, moment):
    trainer = test_trainer.train(folder, max_steps=2, save_strategy="steps")
    kill_while_writing(Fuse(moment))
    trainer._save_checkpoint(trainer.model, None)


def test_a_rank_that_dies_while_it_writes_its_random_state(tmp_path):
    scenario = Scenario(tmp_path, 60, ranks=2)
    for moment in (2, 3):
        kill(train_with_trainer, replace(scenario, kill=("writing", moment, 1)))
    finish(train_with_trainer, scenario)
