"""Lightning's `ddp` on every GPU, or on two CPU processes. Run it again, on any number of them, to resume.

The data code is the same as on one device. Equal records on different ranks are trained on once, and all ranks end
each epoch on the same step.
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from torch_dedup import DedupCallback, DedupIterableDataset


class Line(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch["x"]), batch["y"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def to_tensors(record: dict[str, int]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor([value / 1000]) for name, value in record.items()}


def main() -> None:
    pl.seed_everything(0)
    records = [{"x": n % 1000, "y": 3 * (n % 1000)} for n in range(2500)]  # 1,000 distinct ones.
    dataset = DedupIterableDataset(records, transform=to_tensors, shuffle=True)  # Split among ranks and workers.

    gpus = torch.cuda.device_count()
    model, dedup = Line(), DedupCallback()
    trainer = pl.Trainer(
        strategy="ddp",
        accelerator="cuda" if gpus else "cpu",
        devices=gpus or 2,
        callbacks=[dedup, ModelCheckpoint(dirpath="run/multi_gpu", every_n_train_steps=20, save_last=True)],
        max_epochs=2,
        logger=False,
    )
    trainer.fit(model, DataLoader(dataset, batch_size=16, num_workers=2, pin_memory=gpus > 0), ckpt_path="last")
    if trainer.is_global_zero:
        stats = dedup.stats  # Of the whole job.
        print(f"In the last epoch, {trainer.world_size} ranks trained on {stats.unique} of {stats.records} records.")
        print(f"Slope after {trainer.global_step} steps: {model.layer.weight.item():.6f}")


if __name__ == "__main__":
    main()
