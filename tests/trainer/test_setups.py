"""The ways in which people put a Trainer together."""

import csv
import subprocess
import sys
import textwrap

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch.utils.data import ChainDataset, DataLoader

from tests.probe import QUIET, Probe, ValidatingProbe, pl
from tests.trainer.test_resume import RECORDS, SIZE, SaveEverywhere, fit, loader
from torch_dedup import DedupCallback, DedupDataLoader, DedupIterableDataset
from torch_dedup.errors import SetupError


def trainer(folder, **options):
    options = {"max_epochs": 2, "callbacks": [DedupCallback()], **QUIET, **options}
    return pl.Trainer(default_root_dir=folder, **options)


class Data(pl.LightningDataModule):
    def __init__(self, scope: str = "epoch"):
        super().__init__()
        self.scope = scope

    def train_dataloader(self):
        return loader(workers=1, scope=self.scope)

    def val_dataloader(self):
        return loader(scope=self.scope)


@pytest.mark.parametrize(("scope", "times"), [("epoch", 2), ("run", 1)])
def test_a_data_module_may_reload_its_loaders_and_validation_is_always_whole(tmp_path, scope, times):
    model = ValidatingProbe(SIZE)
    runner = trainer(tmp_path, reload_dataloaders_every_n_epochs=1, num_sanity_val_steps=1)
    runner.fit(model, Data(scope))
    runner.validate(model, Data(scope), verbose=False)
    assert model.trained() == [times] * SIZE
    assert sorted(model.validated[4:]) == sorted([*range(SIZE)] * (times + 1))


def test_validation_sees_the_same_batches_every_time(tmp_path):
    model = fit(tmp_path, ValidatingProbe(SIZE), limit_val_batches=2)
    assert len(model.validated) == 16 and len(set(model.validated[:8])) == 8


def test_a_second_fit_goes_on_and_a_second_trainer_starts_afresh(tmp_path):
    callback, model, data = DedupCallback(), Probe(SIZE), loader()
    runner = trainer(tmp_path, callbacks=[callback], max_steps=3, max_epochs=-1)
    runner.fit(model, data)
    runner.fit_loop.epoch_loop.max_steps = 7
    runner.fit(model, data)
    assert model.trained() == [1] * SIZE
    trainer(tmp_path, callbacks=[callback]).fit(model, data)
    assert model.trained() == [3] * SIZE


def test_an_exhausted_run_stops_instead_of_spinning_towards_max_steps(tmp_path):
    with pytest.warns(match="no record left"):
        model = fit(tmp_path, loaders=loader(scope="run"), max_steps=1000, max_epochs=-1)
    assert model.trained() == [1] * SIZE


class Tunable(Probe):
    lr = 1.0


@pytest.mark.filterwarnings("error:.*(empty set|estimated_stepping)")
def test_lr_find_consumes_nothing(tmp_path):
    model, runner, data = Tunable(SIZE), trainer(tmp_path), loader(workers=1)
    Tuner(runner).lr_find(model, data, num_training=10, update_attr=False, early_stop_threshold=None)
    runner.fit(model, data)
    assert model.trained() == [2] * SIZE


class Declining(Probe):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return {1: None, 2: loss * float("inf")}.get(batch_idx, loss)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_batches_that_the_model_or_the_scaler_declined_count_as_consumed(tmp_path):
    def run(**options):
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1.0))
        return fit(tmp_path, Declining(SIZE), plugins=[precision], max_epochs=1, **options)

    saver = SaveEverywhere(tmp_path)
    whole = run(callbacks=[saver])
    assert sum(whole.trained()) == SIZE - 8
    assert run(resume=saver.paths[2]).batches == whole.batches[3:]


def test_counts_reach_the_logger_and_the_progress_bar(tmp_path):
    logger = CSVLogger(tmp_path)
    runner = fit(tmp_path, logger=logger, log_every_n_steps=2, max_epochs=1).trainer
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [(int(row["dedup/kept"]), int(row["dedup/dropped"])) for row in csv.DictReader(file)]
    assert len(rows) == 4 and rows[-1] == (SIZE, len(RECORDS) - SIZE)
    assert runner.progress_bar_metrics == {"dedup/kept": SIZE, "dedup/dropped": len(RECORDS) - SIZE}


def test_a_dedup_loader_works_with_the_callback_and_is_refused_without(tmp_path):
    data = DedupDataLoader(DedupIterableDataset(RECORDS), batch_size=4)
    with pytest.raises(SetupError, match="Add DedupCallback"):
        trainer(tmp_path, callbacks=[]).fit(Probe(SIZE), data)
    assert fit(tmp_path, loaders=data).trained() == [2] * SIZE
    assert data.stats.unique == SIZE
    trainer(tmp_path).validate(ValidatingProbe(SIZE), data, verbose=False)
    next(iter(data))
    data.commit()
    data.load_state_dict(data.state_dict())
    assert sum(map(len, data)) == SIZE - 4


class Buffering(DataLoader):
    def __iter__(self):
        return iter(list(super().__iter__()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda dataset: DataLoader(RECORDS), "found no train loader"),
        (lambda dataset: DataLoader(ChainDataset([dataset])), "comes after the dedup wrapper"),
        (lambda dataset: dataset, "DataLoader"),
        (Buffering, "__iter__ of its own"),
    ],
)
def test_a_set_up_that_cannot_be_exact_is_refused(tmp_path, make, message):
    with pytest.raises(SetupError, match=message):
        trainer(tmp_path).fit(Probe(SIZE), make(DedupIterableDataset(RECORDS)))


class Configured(ValidatingProbe):
    def __init__(self):
        super().__init__(SIZE)


def test_lightning_cli_builds_the_callback_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "fit.yaml").write_text(
        f"""
        trainer:
          max_epochs: 1
          default_root_dir: {tmp_path}
          callbacks:
            - class_path: torch_dedup.DedupCallback
              init_args: {{wal_dir: {tmp_path}/log, embed: false}}
        """
    )
    cli = LightningCLI(Configured, Data, trainer_defaults=QUIET, args=["fit", "-c", str(tmp_path / "fit.yaml")])
    assert cli.model.trained() == [1] * SIZE
    assert list((tmp_path / "log").glob("*.meta.dedup"))


def test_the_pytorch_lightning_package_works_by_itself(tmp_path):
    script = """
        import sys
        import pytorch_lightning as pl, torch
        from torch_dedup import DedupCallback, DedupIterableDataset

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.counts = torch.nn.Parameter(torch.zeros(20))
            def training_step(self, batch):
                return -self.counts[batch].sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=1)

        for steps, path in ((2, None), (5, "saved.ckpt")):
            model, trainer = Model(), pl.Trainer(callbacks=DedupCallback(), max_steps=steps, accelerator="cpu")
            trainer.fit(model, torch.utils.data.DataLoader(DedupIterableDataset([*range(20)] * 2), 4), ckpt_path=path)
            trainer.save_checkpoint("saved.ckpt")
        assert model.counts.tolist() == [1] * 20 and "lightning.pytorch" not in sys.modules
        """
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
