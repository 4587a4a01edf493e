"""`sized=True`: Lightning knows the true length, and epochs still end with their passes."""

import pytest
from lightning.pytorch.callbacks import TQDMProgressBar
from torch.utils.data import DataLoader

from tests.probe import Probe, ValidatingProbe
from tests.trainer.test_accumulating_strategy import LikeDeepSpeed, run
from tests.trainer.test_resume import RECORDS, SIZE, Estimating, Fetching, Manual, RestoresLate, SaveEverywhere, fit
from torch_dedup import DedupIterableDataset

pytestmark = pytest.mark.filterwarnings("error:.*`__len__` defined")


def sized(batch_size=4, **options):
    return DataLoader(DedupIterableDataset(RECORDS, shuffle=True, sized=True, **options), batch_size=batch_size)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_estimate_and_the_progress_bar_are_true(tmp_path, accumulate):
    bar = TQDMProgressBar()
    options = {"accumulate_grad_batches": accumulate, "enable_progress_bar": True, "callbacks": [bar]}
    model = fit(tmp_path, Estimating(SIZE), sized(), **options)
    assert model.estimate == model.trainer.global_step
    assert len(model.trainer.train_dataloader) == bar.train_progress_bar.total == bar.train_progress_bar.n == 7
    assert model.trained() == [2] * SIZE


@pytest.mark.parametrize("batch_size", [2, 4, 7])  # As with fewer ranks, as many, and more.
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "max_steps": 100}, {"limit_train_batches": 50}])
def test_every_checkpoint_resumes_with_any_length_and_validates_at_each_epochs_end(tmp_path, batch_size, options):
    saver = SaveEverywhere(tmp_path)
    fit(tmp_path, ValidatingProbe(SIZE), sized(), callbacks=[saver], **options)
    for path in saver.paths:
        model, ends = ValidatingProbe(SIZE), []
        model.on_validation_start = lambda model=model, ends=ends: ends.append(set(model.trained()))
        fit(tmp_path, model, sized(batch_size), resume=path, **options)
        assert model.trained() == [2] * SIZE, path
        assert all(len(counts) == 1 for counts in ends), path
        assert not model.batches or ends[-1] == {2}, path


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize("batch_size", [2, 4, 7])
def test_a_module_that_fetches_for_itself(tmp_path, batch_size):
    saver = SaveEverywhere(tmp_path)
    assert fit(tmp_path, Fetching(False), sized(), callbacks=[saver]).trained() == [2] * SIZE
    for path in saver.paths:
        assert fit(tmp_path, Fetching(False), sized(batch_size), resume=path).trained() == [2] * SIZE, path


@pytest.mark.parametrize(("train", "make"), [(fit, lambda: Manual(False)), (run, lambda: LikeDeepSpeed(SIZE))])
def test_batches_that_were_carried_over_make_a_resumed_epoch_longer(tmp_path, train, make):
    saver = SaveEverywhere(tmp_path)
    assert train(tmp_path, make(), loaders=sized(), callbacks=[saver], max_epochs=2).trained() == [2] * SIZE
    for path in saver.paths:
        assert train(tmp_path, make(), loaders=sized(), resume=path, max_epochs=2).trained() == [2] * SIZE, path


def test_a_fraction_of_an_epoch_and_a_late_restore(tmp_path):
    assert sum(fit(tmp_path, Probe(SIZE), sized(), limit_train_batches=0.5).trained()) == 2 * 3 * 4
    saver = SaveEverywhere(tmp_path)
    fit(tmp_path, loaders=sized(), callbacks=[saver])
    model = fit(tmp_path, Estimating(SIZE), sized(), resume=saver.paths[2], strategy=RestoresLate())
    assert (model.estimate, model.trained()) == (14, [2] * SIZE)
