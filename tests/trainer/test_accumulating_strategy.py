"""Strategies that accumulate by themselves, as DeepSpeed's does: it steps on every n-th batch since it was made."""

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from tests.probe import Fuse, Probe, pl
from tests.trainer.test_resume import SIZE, SaveEverywhere, fail, fit
from torch_dedup.errors import SetupError


class OptimizerWithoutHooks:
    def __init__(self, inner):
        self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults
        self.step = inner.step

    def zero_grad(self, *_, **__): ...

    def state_dict(self):
        return {}

    def load_state_dict(self, state): ...


class Engine(pl.plugins.Precision):
    """With `by_hand`, no torch optimizer steps."""

    def __init__(self, by_hand):
        super().__init__()
        self.batches, self.by_hand = 0, by_hand

    def optimizer_step(self, optimizer, model, closure, **options):
        closure()
        self.batches += 1
        if getattr(model, "boundary", self.batches % model.trainer.accumulate_grad_batches == 0):
            if self.by_hand:
                model.counts.data -= model.counts.grad
            else:
                optimizer.step()
            model.counts.grad = None
            if isinstance(model, LikeDeepSpeed):
                model.global_steps += 1


class Accumulating(pl.strategies.SingleDeviceStrategy):
    handles_gradient_accumulation = True

    def setup_optimizers(self, trainer):
        super().setup_optimizers(trainer)
        self.optimizers = list(map(OptimizerWithoutHooks, self.optimizers))


class LikeDeepSpeed(Probe):
    """Has the two names of DeepSpeed's engine that the callback uses."""

    global_steps = 0

    def optimizer_zero_grad(self, *_):
        self.counts.grad = None  # As below ZeRO stage 2.

    def set_gradient_accumulation_boundary(self, boundary):
        self.boundary = boundary


def run(folder, model, accumulate=3, by_hand=True, **options):
    options = {"max_epochs": 3, "accumulate_grad_batches": accumulate, **options}
    return fit(folder, model, strategy=Accumulating(), plugins=[Engine(by_hand)], **options)


@pytest.mark.parametrize("accumulate", [3, 16])  # An epoch has 7 batches.
def test_deepspeeds_way_resumes_exactly_from_every_checkpoint(tmp_path, accumulate):
    saver = SaveEverywhere(tmp_path)
    assert run(tmp_path, LikeDeepSpeed(SIZE), accumulate, callbacks=[saver]).trained() == [3] * SIZE
    for path in saver.paths:
        assert run(tmp_path, LikeDeepSpeed(SIZE), accumulate, resume=path).trained() == [3] * SIZE, path


def test_a_resumed_run_can_be_resumed_again(tmp_path):
    path = None
    for launch, index in enumerate((7, 0, 4, 5, 0)):
        saver = SaveEverywhere(tmp_path / str(launch))
        assert run(tmp_path, LikeDeepSpeed(SIZE), resume=path, callbacks=[saver]).trained() == [3] * SIZE
        path = saver.paths[index]


@pytest.mark.parametrize("calls", [3, 7, 8, 9])
def test_a_save_on_an_exception_just_after_the_engines_turn_is_exact(tmp_path, calls):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, LikeDeepSpeed(SIZE, {"stepped": Fuse(calls, fail)}), callbacks=[OnExceptionCheckpoint(tmp_path)])
    assert run(tmp_path, LikeDeepSpeed(SIZE), resume=tmp_path / "on_exception.ckpt").trained() == [3] * SIZE


@pytest.mark.parametrize("accumulate", [3, 21])
def test_an_unknown_engine_is_followed_by_its_optimizer_across_epochs(tmp_path, accumulate):
    saver = SaveEverywhere(tmp_path)
    assert run(tmp_path, Probe(SIZE), accumulate, by_hand=False, callbacks=[saver]).trained() == [3] * SIZE
    for path in saver.paths[:-2]:
        model = run(tmp_path, Probe(SIZE), accumulate, by_hand=False, resume=path)
        saved = torch.load(path)["state_dict"]["counts"].round().long()
        seen = torch.bincount(torch.tensor([record for batch in model.batches for record in batch]), minlength=SIZE)
        assert (saved + seen).tolist() == [3] * SIZE, path


def test_an_engine_whose_steps_cannot_be_seen_is_refused(tmp_path):
    with pytest.raises(SetupError, match="accumulate_grad_batches=1"):
        run(tmp_path, Probe(SIZE), callbacks=[SaveEverywhere(tmp_path)])


def test_an_epoch_that_is_cut_short_inside_a_window_is_refused(tmp_path):
    with pytest.raises(SetupError, match="limit_train_batches"):
        run(tmp_path, LikeDeepSpeed(SIZE, {"batch_start": Fuse(5, lambda: -1)}))
