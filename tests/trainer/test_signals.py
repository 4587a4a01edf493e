"""Checkpoints that a signal's handler saves."""

import os
import signal
import subprocess

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.probe import Fuse, ValidatingProbe
from tests.processes import Job
from tests.trainer.test_resume import SIZE, fit


class Interruptible(torch.optim.Optimizer):
    """Updates the weights in two halves, and calls the model's hooks in between and afterwards."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.model = model

    def step(self, closure):
        closure()
        counts = self.model.counts
        for half, point in ((slice(0, None, 2), "half"), (slice(1, None, 2), "whole")):
            counts.data[half] -= counts.grad[half]
            self.model.at(point)


class Signalled(ValidatingProbe):
    def configure_optimizers(self):
        return Interruptible(self)

    def validation_step(self, batch, batch_idx):
        self.at("validation")


def signalled(point, calls, number):
    return Signalled(SIZE, {point: Fuse(calls, lambda: signal.raise_signal(number))})


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """A command of that name, which only notes that it was called."""
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert subprocess.getoutput("command -v scontrol") == str(tmp_path / "scontrol")


@pytest.mark.parametrize("point", ["step", "half", "whole", "stepped", "batch_end", "validation", "epoch_end"])
@pytest.mark.parametrize(("calls", "accumulate"), [(1, 1), (2, 3), (3, 3)])
def test_slurms_save_is_exact_wherever_its_signal_lands(tmp_path, scontrol, point, calls, accumulate):
    options = {"accumulate_grad_batches": accumulate, "max_epochs": 3}
    model = fit(tmp_path, signalled(point, calls, signal.SIGUSR1), plugins=[SLURMEnvironment()], **options)
    assert model.trained() == [3] * SIZE
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    assert fit(tmp_path, Signalled(SIZE), resume=tmp_path / "hpc_ckpt_1.ckpt", **options).trained() == [3] * SIZE


def test_a_users_own_handler_waits_too_and_is_put_back(tmp_path):
    model = signalled("half", 2, signal.SIGUSR2)

    def save(*_):
        model.trainer.save_checkpoint(tmp_path / "own.ckpt")

    before = signal.signal(signal.SIGUSR2, save)
    try:
        fit(tmp_path, model)
    finally:
        assert signal.signal(signal.SIGUSR2, before) is save
    assert fit(tmp_path, Signalled(SIZE), resume=tmp_path / "own.ckpt").trained() == [2] * SIZE


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_stops_training_lets_the_optimizer_finish(tmp_path, number):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises((SystemExit, SIGTERMException)):
            fit(tmp_path, signalled("half", 2, number), callbacks=[OnExceptionCheckpoint(tmp_path)])
    finally:
        signal.signal(signal.SIGINT, before)
    assert fit(tmp_path, Signalled(SIZE), resume=tmp_path / "on_exception.ckpt").trained() == [2] * SIZE


def rank_under_slurm(folder):
    rank = os.environ["RANK"]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_JOB_NAME="job")
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2")
    fit(folder, signalled("half", 1 + 2 * int(rank), signal.SIGUSR1), strategy="ddp", devices=2)


def test_ranks_that_get_slurms_signal_at_different_steps_save_together(tmp_path, scontrol):
    Job(rank_under_slurm, tmp_path, ranks=2).succeed()
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 3
    resumed = fit(tmp_path, Signalled(SIZE), resume=tmp_path / "hpc_ckpt_1.ckpt")
    assert resumed.trained() == [2] * SIZE
