"""Other versions of Lightning are refused, never followed wrongly, and our older checkpoints resume."""

import shutil
from pathlib import Path

import pytest
from lightning.pytorch.loops import fetchers, fit_loop
from lightning.pytorch.utilities import combined_loader

from tests.probe import Probe, pl
from tests.trainer.test_resume import SIZE, Manual, fit
from torch_dedup.errors import SetupError


@pytest.mark.parametrize("version", ["2.4.0", "3.0.0rc1"])
def test_a_version_outside_the_range_is_refused(tmp_path, monkeypatch, version):
    monkeypatch.setattr(pl, "__version__", version)
    with pytest.raises(SetupError, match=f"lightning {version}.*pip install"):
        fit(tmp_path)


def test_a_missing_name_of_the_loop_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(fit_loop._FitLoop, "restarted_mid_epoch")
    with pytest.raises(SetupError, match="restarted_mid_epoch"):
        fit(tmp_path)


def test_a_fetcher_that_keeps_its_batches_elsewhere_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(fit_loop, "_select_data_fetcher", lambda *_: fetchers._DataFetcher())
    model = Probe(SIZE)
    with pytest.raises(SetupError, match=r"Fetcher\.batches"):
        fit(tmp_path, model)
    assert not model.batches


def test_a_cycling_iterator_without_its_flags_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(combined_loader._SUPPORTED_MODES["max_size_cycle"], "iterator", combined_loader._MaxSize)
    with pytest.raises(SetupError, match="_consumed"):
        fit(tmp_path)


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    """It was saved in the second epoch, while the first one's last batch still waited for a step."""
    path = shutil.copy(Path(__file__).with_name("version-1.ckpt"), tmp_path)
    assert fit(tmp_path, Manual(False), resume=path).trained() == [2] * SIZE
