"""Every checkpoint of a real `Trainer.fit` is resumed, and the weights say what was trained on."""

import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from tests.probe import QUIET, Fuse, Probe, ValidatingProbe, pl, with_duplicates
from torch_dedup import DedupCallback, DedupIterableDataset
from torch_dedup.errors import LogError, SetupError

SIZE = 26
RECORDS = with_duplicates(SIZE)


def loader(records=RECORDS, workers=0, **options):
    return DataLoader(DedupIterableDataset(records, shuffle=True, **options), batch_size=4, num_workers=workers)


def fit(folder, model=None, loaders=None, resume=None, callbacks=(), embed="auto", **options):
    model = model or Probe(SIZE)
    options = {"max_epochs": 2, "num_sanity_val_steps": 0, **QUIET, **options}
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    trainer = pl.Trainer(
        callbacks=[*callbacks, DedupCallback(embed=embed)],
        default_root_dir=folder,
        enable_checkpointing=saves,
        **options,
    )
    validation = loader() if isinstance(model, ValidatingProbe) else None
    trainer.fit(model, loader() if loaders is None else loaders, validation, ckpt_path=resume)
    return model


class SaveEverywhere(pl.Callback):
    """Runs before DedupCallback."""

    def __init__(self, folder):
        self.folder, self.paths = folder, []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.paths.append(self.folder / f"{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1])

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


@pytest.mark.parametrize(
    ("kind", "workers", "options"),
    [
        (Probe, 2, {}),
        (Probe, 0, {"accumulate_grad_batches": 3}),
        (Probe, 0, {"accumulate_grad_batches": 3, "max_steps": 100}),
        (Probe, 0, {"accumulate_grad_batches": 3, "limit_train_batches": 100}),
        (ValidatingProbe, 0, {"accumulate_grad_batches": 2}),
        (ValidatingProbe, 0, {"accumulate_grad_batches": 2, "max_steps": 100}),
        (ValidatingProbe, 0, {"accumulate_grad_batches": 3, "val_check_interval": 2}),
    ],
)
def test_a_resume_from_every_checkpoint_gives_the_remaining_batches(tmp_path, kind, workers, options):
    saver = SaveEverywhere(tmp_path)
    whole = fit(tmp_path, kind(SIZE), loader(workers=workers), callbacks=[saver], **options)
    assert whole.trained() == [2] * SIZE
    for path in saver.paths:
        again = fit(tmp_path, kind(SIZE), loader(workers=workers), resume=path, **options)
        assert again.trained() == [2] * SIZE, path
        assert again.batches == whole.batches[len(whole.batches) - len(again.batches) :], path
        assert again.trainer.global_step == whole.trainer.global_step, path


@pytest.mark.parametrize("options", [{}, {"max_steps": 100}])
@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_resuming_after_each_epoch_in_turn_adds_no_epoch(tmp_path, at_epoch_end, options):
    path = None
    for _ in range(3):
        saver = SaveEverywhere(tmp_path)
        model = fit(tmp_path, resume=path, callbacks=[saver], max_epochs=4, **options)
        assert model.trained() == [4] * SIZE
        path = shutil.copy(saver.paths[6 + at_epoch_end], tmp_path / "kept.ckpt")


def test_a_limit_on_batches_ends_the_pass(tmp_path):
    saver = SaveEverywhere(tmp_path)
    options = {"limit_train_batches": 3, "accumulate_grad_batches": 2}
    whole = fit(tmp_path, callbacks=[saver], **options)
    assert sum(whole.trained()) == 24 and max(whole.trained()) == 2
    for path in saver.paths:
        assert fit(tmp_path, resume=path, **options).trained() == whole.trained(), path


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize("point", ["batch_start", "step", "stepped", "batch_end"])
@pytest.mark.parametrize("calls", [1, 2, 3, 7, 8])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_save_on_an_exception_holds_what_the_weights_hold(tmp_path, point, calls, accumulate):
    if point == "stepped":
        calls = -(-calls // accumulate)
    options = {"accumulate_grad_batches": accumulate}
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, Probe(SIZE, {point: Fuse(calls, fail)}), callbacks=[OnExceptionCheckpoint(tmp_path)], **options)
    assert fit(tmp_path, resume=tmp_path / "on_exception.ckpt", **options).trained() == [2] * SIZE


class Manual(Probe):
    """Steps every third batch, so an epoch's last gradients wait for the next epoch."""

    def __init__(self, raw):
        super().__init__(SIZE)
        self.automatic_optimization, self.raw = False, raw

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 3 == 2 or (self.trainer.is_last_batch and self.current_epoch == 1):
            optimizer = self.optimizers(use_pl_optimizer=not self.raw)
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("raw", [False, True])
def test_manual_optimization_resumes_exactly_from_every_checkpoint(tmp_path, raw):
    saver = SaveEverywhere(tmp_path)
    assert fit(tmp_path, Manual(raw), callbacks=[saver]).trained() == [2] * SIZE
    for path in saver.paths:
        assert fit(tmp_path, Manual(raw), resume=path).trained() == [2] * SIZE, path


class Fetching(Manual):
    def training_step(self, dataloader_iter):
        for _, (batch, _, _) in zip(range(2), dataloader_iter, strict=False):
            self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_a_module_that_fetches_for_itself_resumes_exactly(tmp_path):
    saver = SaveEverywhere(tmp_path)
    assert fit(tmp_path, Fetching(False), callbacks=[saver]).trained() == [2] * SIZE
    for path in saver.paths:
        assert fit(tmp_path, Fetching(False), resume=path).trained() == [2] * SIZE, path


@pytest.mark.parametrize("mode", ["max_size", "max_size_cycle", "min_size"])
@pytest.mark.parametrize("order", [1, -1])
def test_several_train_loaders_resume_exactly(tmp_path, mode, order):
    def loaders():
        return CombinedLoader([loader(), loader([*range(SIZE, SIZE + 10)] * 2)][::order], mode)

    saver, options = SaveEverywhere(tmp_path), {"accumulate_grad_batches": 2}
    whole = fit(tmp_path, Probe(SIZE + 10), loaders(), callbacks=[saver], **options).trained()
    assert whole[:SIZE] == [2] * SIZE or mode == "min_size"
    assert whole[SIZE:] == [2] * 10 or mode == "max_size_cycle"
    for path in saver.paths:
        assert fit(tmp_path, Probe(SIZE + 10), loaders(), resume=path, **options).trained() == whole, path


def test_scope_run_is_refused_where_cycling_would_end_the_epoch(tmp_path):
    with pytest.raises(SetupError, match="'max_size'"):
        fit(tmp_path, loaders=[loader(), loader(scope="run")])


def test_a_run_that_max_steps_or_should_stop_ended_goes_on_with_its_pass(tmp_path):
    stopped = fit(tmp_path, max_steps=3, max_epochs=-1)
    stopped.trainer.save_checkpoint(tmp_path / "steps.ckpt")
    assert fit(tmp_path, resume=tmp_path / "steps.ckpt", max_steps=7, max_epochs=-1).trained() == [1] * SIZE

    def stop(model):
        model.trainer.should_stop = model.trainer.fit_loop.batch_idx == 2

    stopped = fit(tmp_path, Probe(SIZE, {"batch_end": stop}), accumulate_grad_batches=2)
    stopped.trainer.save_checkpoint(tmp_path / "stop.ckpt")
    assert sum(stopped.trained()) == 8
    assert fit(tmp_path, resume=tmp_path / "stop.ckpt", accumulate_grad_batches=2).trained() == [1] * SIZE


def test_batches_of_a_window_that_minus_one_cuts_short_come_back(tmp_path):
    model = Probe(SIZE, {"batch_start": Fuse(4, lambda: -1)})
    assert fit(tmp_path, model, accumulate_grad_batches=2).trained() == [1] * SIZE


class Estimating(Probe):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class RestoresLate(pl.strategies.SingleDeviceStrategy):
    restore_checkpoint_after_setup = True


@pytest.mark.parametrize("late", [False, True])
def test_state_may_arrive_after_the_first_batch_was_fetched(tmp_path, late):
    saver = SaveEverywhere(tmp_path)
    fit(tmp_path, callbacks=[saver])
    options = {"strategy": RestoresLate()} if late else {}
    assert fit(tmp_path, Estimating(SIZE), resume=saver.paths[2], max_steps=99, **options).trained() == [2] * SIZE


def test_a_schedule_without_a_length_is_refused(tmp_path):
    with pytest.raises(SetupError, match="estimated_stepping_batches would be -1"):
        fit(tmp_path, Estimating(SIZE))
    with pytest.raises(SetupError, match="sized=True"):
        fit(tmp_path, Probe(SIZE, {"batch_end": lambda model: model.trainer.estimated_stepping_batches}))


def test_a_trainer_without_the_callback_keeps_its_estimate(tmp_path):
    fit(tmp_path, max_steps=1)
    model = Estimating(SIZE)
    pl.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET).fit(model, iter(torch.arange(SIZE).split(4)))
    assert model.estimate == -1


def test_gradients_that_a_second_fit_clears_are_made_again(tmp_path):
    model = fit(tmp_path, Manual(False), max_epochs=1)
    model.trainer.fit_loop.max_epochs = 2
    model.trainer.fit(model, loader())
    assert model.trained() == [2] * SIZE


def test_older_checkpoints_resume_after_their_folder_has_moved(tmp_path):
    def saver(name):
        return [ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=2, save_top_k=-1)]

    fit(tmp_path, callbacks=saver("old"), embed=False)
    shutil.move(tmp_path / "old", tmp_path / "new")
    for step, folder in ((4, "new"), (10, "elsewhere"), (2, "new"), (12, "new")):
        again = fit(tmp_path, resume=tmp_path / f"new/step={step}.ckpt", callbacks=saver(folder), embed=False)
        assert again.trained() == [2] * SIZE
    shutil.rmtree(tmp_path / "new/dedup")
    with pytest.raises(LogError, match="dedup"):
        fit(tmp_path, resume=tmp_path / "new/step=4.ckpt")


def test_a_small_checkpoint_resumes_alone_and_loads_without_running_code(tmp_path):
    fit(tmp_path, callbacks=[ModelCheckpoint(tmp_path / "run", "{step}", every_n_train_steps=3, save_top_k=-1)])
    path = shutil.move(tmp_path / "run/step=3.ckpt", tmp_path)
    shutil.rmtree(tmp_path / "run")
    assert "DedupCallback" in torch.load(path, weights_only=True)["callbacks"]
    assert fit(tmp_path, resume=path).trained() == [2] * SIZE


def test_a_checkpoint_from_before_the_callback_resumes_with_an_empty_set_and_says_so(tmp_path):
    trainer = pl.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
    trainer.fit(Probe(SIZE), DataLoader(range(SIZE), batch_size=4))
    trainer.save_checkpoint(tmp_path / "old.ckpt")
    with pytest.warns(match="Resuming with an empty set"):
        assert fit(tmp_path, resume=tmp_path / "old.ckpt").trained() == [2] * SIZE


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_last_batch_of_none_still_ends_the_pass(tmp_path, accumulate):
    def collate(batch):
        return torch.tensor(batch) if len(batch) == 4 else None

    data = DataLoader(DedupIterableDataset(range(SIZE)), batch_size=4, collate_fn=collate)
    assert fit(tmp_path, loaders=data, accumulate_grad_batches=accumulate).trained() == [2] * 24 + [0, 0]


class Transferring(Probe):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.at("transfer")
        return batch


@pytest.mark.parametrize("calls", [1, 6, 7, 8, 14])
def test_a_save_before_any_hook_has_seen_the_batch_gives_it_again(tmp_path, calls):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, Transferring(SIZE, {"transfer": Fuse(calls, fail)}), callbacks=[OnExceptionCheckpoint(tmp_path)])
    assert fit(tmp_path, resume=tmp_path / "on_exception.ckpt").trained() == [2] * SIZE


def test_manual_gradients_of_batches_that_come_back_are_not_counted_twice(tmp_path):
    model = Manual(False)
    model.hooks = {"batch_start": Fuse(6, lambda: -1)}
    assert fit(tmp_path, model).trained() == [1] * SIZE


@pytest.mark.filterwarnings("error:.*empty set")
def test_going_back_to_a_checkpoint_from_before_training_empties_the_live_set(tmp_path):
    class SaveFirst(pl.Callback):
        def on_fit_start(self, trainer, _):
            if trainer.ckpt_path is None:
                trainer.save_checkpoint(tmp_path / "first.ckpt")

    model = fit(tmp_path, callbacks=[SaveFirst()], max_steps=3, max_epochs=1)
    model.trainer.fit_loop.epoch_loop.max_steps = 7
    model.trainer.fit(model, loader(), ckpt_path=tmp_path / "first.ckpt")
    assert model.trained() == [1] * SIZE


def test_a_look_at_the_trainers_loader_disturbs_nothing(tmp_path):
    model = Probe(SIZE, {"batch_end": lambda model: next(iter(model.trainer.train_dataloader))})
    assert fit(tmp_path, model).trained() == [2] * SIZE


def test_resuming_a_finished_run_reports_its_last_pass(tmp_path):
    saver = SaveEverywhere(tmp_path)
    fit(tmp_path, callbacks=[saver])
    callbacks = fit(tmp_path, resume=saver.paths[-1]).trainer.callbacks
    assert next(each for each in callbacks if isinstance(each, DedupCallback)).stats[:2] == (len(RECORDS), SIZE)
