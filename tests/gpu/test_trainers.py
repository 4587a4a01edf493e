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
from tests.probe_hugging_face import Counter, train_with_accelerate, train_with_trainer
from tests.processes import Job, free_port
from torch_dedup import DedupCallback, DedupIterableDataset

SIZE = 102  # 26 batches, which no window of 3 divides.


def one_rank():
    """The environment that torchrun would make."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NCCL_SOCKET_IFNAME": "lo"}
    return {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "CUDA_VISIBLE_DEVICES": "0", **meeting}


def skip_without_deepspeed(setup):
    if "deepspeed" in setup and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed.")


class OnTheGpu(Probe):
    def training_step(self, batch, batch_idx):
        assert batch.is_cuda
        # Lightning divides the loss by the window's length, and DeepSpeed does so again.
        again = self.trainer.accumulate_grad_batches if isinstance(self.trainer.strategy, DeepSpeedStrategy) else 1
        return super().training_step(batch, batch_idx) * again

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0  # It fetches a batch before the state is restored.
        # FSDP cannot load an optimizer that has no state.
        return torch.optim.SGD(self.parameters(), lr=1, momentum=1e-30)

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
    skip_without_deepspeed(strategy)
    for kill_at, code in ((17, -signal.SIGKILL), (25, -signal.SIGKILL), (0, 0)):
        job = Job(fit, tmp_path, strategy, kill_at, **one_rank())
        assert job.wait() == [code], job.output()
    assert torch.load(tmp_path / "result.pt") == [3] * SIZE


def train_on_the_gpu(train, scenario):
    forward = Counter.forward

    def checked_forward(self, input_ids, document_ids=None, **_):
        assert input_ids.is_cuda
        (scenario.folder / "on the device").touch()
        return forward(self, input_ids, document_ids)

    Counter.forward = checked_forward
    train(scenario)


ON_THE_GPU = {"use_cpu": False, "dataloader_pin_memory": True}
ZERO = {
    "zero_optimization": {"stage": 1},
    "zero_allow_untested_optimizer": True,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 0,
}
SETUPS = {
    "trainer": (train_with_trainer, ON_THE_GPU),
    "trainer, fsdp": (train_with_trainer, {**ON_THE_GPU, "fsdp": "full_shard", "fsdp_config": {"version": 1}}),
    "trainer, deepspeed": (train_with_trainer, {**ON_THE_GPU, "deepspeed": ZERO}),
    "accelerate": (train_with_accelerate, {"cpu": False}),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("pack", [None, "blocks"])
def test_hugging_face(tmp_path, setup, pack):
    skip_without_deepspeed(setup)
    train, options = SETUPS[setup]
    scenario = Scenario(tmp_path, SIZE, "shuffled", pack, accumulate=3, epochs=2, workers=2, options=options)
    for kill, code in ((("step", 17, 0), -signal.SIGKILL), (None, 0)):
        job = Job(train_on_the_gpu, train, replace(scenario, kill=kill), **one_rank())
        assert job.wait() == [code], job.output()
    assert check(scenario) == (0, 0) and (tmp_path / "on the device").exists()
