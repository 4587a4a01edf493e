"""Lightning walks through every item of a checkpoint when it moves or copies one."""

import pyarrow as pa
import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader

from tests.probe import Probe, pl
from tests.trainer.test_resume import fit
from torch_dedup import DedupIterableDataset

RECORDS, BATCH_SIZE = 1_000_000, 100_000


class Columns(Probe):
    def training_step(self, batch, batch_idx):
        return -self.counts[batch["id"]].sum()


def run(folder, **options):
    dataset = DedupIterableDataset(pa.table({"id": range(RECORDS)}), output="tensors")
    return fit(folder, Columns(RECORDS), DataLoader(dataset, batch_size=BATCH_SIZE), embed=True, **options)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_state_of_900_000_records_is_a_handful_of_items(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=9)
    run(tmp_path, callbacks=[saver], plugins=[AsyncCheckpointIO()], max_steps=9)
    state = torch.load(tmp_path / "step=9.ckpt")["callbacks"]["DedupCallback"]
    assert len(state["loaders"][0]["log"]) > 900_000 * 8
    numbers = []
    apply_to_collection(state, int, numbers.append)
    assert len(numbers) < 10
    assert move_data_to_device(state, "cpu") == state
    assert (run(tmp_path, resume=tmp_path / "step=9.ckpt", max_epochs=1).counts == 1).all()
