"""Fine-tune on prompts and answers with the eval set kept out, on a learning-rate schedule from `count()`.

A small network that learns to add stands in for a pretrained model. Run it again to resume from run/finetune.
"""

import math
import random

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from torch_dedup import DedupCallback, DedupIterableDataset

EPOCHS, BATCH_SIZE, WORKERS = 5, 16, 2


class Adder(pl.LightningModule):
    def __init__(self, total_steps: int) -> None:
        super().__init__()
        self.total_steps = total_steps
        self.network = nn.Sequential(nn.Embedding(128, 8), nn.Flatten(), nn.Linear(7 * 8, 1), nn.Flatten(0))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def encode(record: dict[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(list(record["prompt"].encode())), torch.tensor(float(record["answer"]))


def main() -> None:
    pl.seed_everything(0)
    sums = [{"prompt": f"{a:02} + {b:02}", "answer": str(a + b)} for a in range(25) for b in range(25)]
    eval_set = random.Random(0).sample(sums, 50)
    # The training data has each pair twice, and leaks the eval set, also with its answers spelled another way.
    scraped = 2 * sums + [{**pair, "answer": pair["answer"] + ".0"} for pair in eval_set]

    dataset = DedupIterableDataset(
        scraped, key=["prompt", "answer"], exclude=eval_set, exclude_key="prompt", transform=encode, shuffle=True
    )
    # A deduplicated stream has no len(). Each worker may end an epoch on a short batch, so this is an upper bound.
    total_steps = EPOCHS * (math.ceil(dataset.count() / BATCH_SIZE) + WORKERS - 1)

    model, dedup = Adder(total_steps), DedupCallback()
    saver = ModelCheckpoint(dirpath="run/finetune", every_n_train_steps=20, save_last=True)
    trainer = pl.Trainer(callbacks=[dedup, saver], max_epochs=EPOCHS, devices=1, logger=False)
    trainer.fit(model, DataLoader(dataset, batch_size=BATCH_SIZE, num_workers=WORKERS), ckpt_path="last")

    stats = dedup.stats
    prompts, answers = torch.utils.data.default_collate([encode(pair) for pair in eval_set])
    error = (model.cpu().network(prompts) - answers).abs().mean()
    print(f"Each epoch: {stats.unique} pairs trained on, {stats.duplicates} duplicates, {stats.excluded} excluded.")
    print(f"Took {trainer.global_step} of {total_steps} scheduled steps. Mean error on the eval set: {error:.4f}")


if __name__ == "__main__":
    main()
