"""Each trainer on one GPU, with real kills. The weights say what was trained on."""

import importlib.util
import signal
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.utils.data import DataLoader

from tests.probe import QUIET, Fuse, Probe, Scenario, check, pl, with_duplicates
from tests.probe_hugging_face import train_with_accelerate, train_with_trainer
from tests.processes import Job, free_port
from torch_dedup import DedupCallback, DedupIterableDataset

SIZE = 102  # 26 batches, which no window of 3 divides.


class OnTheGpu(Probe):
    def training_step(self, batch, batch_idx):
        assert batch.is_cuda
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0  # It fetches a batch before the state is restored.
        return super().configure_optimizers()

    def on_train_end(self):
        torch.save(self.trained(), f"{self.trainer.default_root_dir}/result.pt")


STRATEGIES = {
    "single": lambda: "auto",
    "ddp": lambda: "ddp",
    "fsdp, full": lambda: FSDPStrategy(state_dict_type="full"),
    "fsdp, sharded": lambda: FSDPStrategy(state_dict_type="sharded"),
    "deepspeed": lambda: DeepSpeedStrategy(stage=1),
}


def fit(folder, strategy, kill_at):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
    trainer = pl.Trainer(
        **{**QUIET, "accelerator": "cuda"},
        devices=1,
        strategy=STRATEGIES[strategy](),
        callbacks=[DedupCallback(), saver],
        default_root_dir=folder,
        max_epochs=3,
        accumulate_grad_batches=3,
    )
    dataset = DedupIterableDataset(with_duplicates(SIZE), shuffle=True, sized=True)
    last = max(folder.glob("*.ckpt"), key=lambda path: int(path.stem.split("=")[-1]), default=None)
    loader = DataLoader(dataset, batch_size=4, num_workers=2, pin_memory=True)
    trainer.fit(OnTheGpu(SIZE, {"step": Fuse(kill_at)}), loader, ckpt_path=last)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lightning(tmp_path, strategy):
    if strategy == "deepspeed" and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed.")
    for kill_at, code in ((17, -signal.SIGKILL), (25, -signal.SIGKILL), (0, 0)):
        job = Job(fit, tmp_path, strategy, kill_at, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        assert job.wait() == [code], job.output()
    assert torch.load(tmp_path / "result.pt") == [3] * SIZE


def train_on_the_gpu(train, scenario):
    def check_device(module, arguments, named):
        assert named["input_ids"].is_cuda
        (scenario.folder / "on the device").touch()

    torch.nn.modules.module.register_module_forward_hook(lambda *call: check_device(*call[:3]), with_kwargs=True)
    train(scenario)


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (train_with_trainer, {"use_cpu": False, "dataloader_pin_memory": True}),
        (train_with_accelerate, {"cpu": False}),
    ],
)
@pytest.mark.parametrize("pack", [None, "blocks"])
def test_hugging_face(tmp_path, train, options, pack):
    scenario = Scenario(tmp_path, SIZE, "shuffled", pack, accumulate=3, epochs=2, workers=2, options=options)
    job = Job(train_on_the_gpu, train, replace(scenario, kill=("step", 17, 0)), CUDA_VISIBLE_DEVICES="0")
    assert job.wait() == [-signal.SIGKILL], job.output()
    Job(train_on_the_gpu, train, scenario, CUDA_VISIBLE_DEVICES="0").succeed()
    assert check(scenario) == (0, 0) and (tmp_path / "on the device").exists()
