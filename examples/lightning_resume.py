"""Deduplicate under Lightning. Kill it at any point and run it again: it resumes from run/lightning_resume."""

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
    dataset = DedupIterableDataset(records, transform=to_tensors, shuffle=True)

    model, dedup = Line(), DedupCallback()
    # Without a dirpath, each launch gets a new folder, in which ckpt_path="last" finds nothing.
    saver = ModelCheckpoint(dirpath="run/lightning_resume", every_n_train_steps=20, save_last=True)
    trainer = pl.Trainer(callbacks=[dedup, saver], max_epochs=2, devices=1, logger=False)
    trainer.fit(model, DataLoader(dataset, batch_size=16, num_workers=2), ckpt_path="last")
    print(f"The last epoch trained on {dedup.stats.unique} of {dedup.stats.records} records.")
    print(f"Slope after {trainer.global_step} steps: {model.layer.weight.item():.6f}")


if __name__ == "__main__":
    main()
