"""Train on the lines of Python's standard library, die by SIGKILL, resume, and count from the weights.

Besides a tiny language model, the network has one weight for each distinct line. That weight grows by 1 whenever an
optimizer step consumes the line, so the final weights tell what was trained on, whatever torch_dedup claims.
"""

import logging
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from torch_dedup import DedupCallback, DedupIterableDataset, FileSource, Stats

FILES = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
WIDTH = 32  # The model sees this many bytes of each line.
BATCH_SIZE, SAVE_EVERY, KILL_AT = 128, 100, 270


class LineModel(pl.LightningModule):
    def __init__(self, distinct_lines: int, kill_at: int | None) -> None:
        super().__init__()
        self.next_byte = nn.Sequential(nn.Embedding(128, 32), nn.Tanh(), nn.Linear(32, 128))
        self.times_trained = nn.Parameter(torch.zeros(distinct_lines))
        self.kill_at, self.losses = kill_at, []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)

    def on_train_start(self) -> None:
        if self.global_step:
            print(f"   Resumed from the checkpoint of step {self.global_step}, with {self.progress()}.")

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        if self.global_step == self.kill_at:
            print(f"   SIGKILL at step {self.global_step}, with {self.progress()}.", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        line_numbers, text = batch[0], batch[1].long()
        logits = self.next_byte(text[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
        self.losses.append(loss.item())
        return loss - self.times_trained[line_numbers].sum()

    def progress(self) -> str:
        return f"{int(self.times_trained.count_nonzero()):,} lines in the weights"


def encode(numbers: dict[str, int], record: dict[str, str]) -> tuple[int, torch.Tensor]:
    text = record["text"].strip().ljust(WIDTH)[:WIDTH].encode("ascii", "replace")
    return numbers[record["text"]], torch.frombuffer(bytearray(text), dtype=torch.uint8)


def read_lines() -> list[str]:
    """In plain Python, as the reference."""
    return [line for path in FILES for line in path.read_text("utf-8").removesuffix("\n").split("\n")]


def train(folder: str, kill_at: int | None = None) -> tuple[LineModel, Stats]:
    numbers = {line: number for number, line in enumerate(sorted(set(read_lines())))}
    model, dedup = LineModel(len(numbers), kill_at), DedupCallback()
    dataset = DedupIterableDataset(FileSource(FILES, format="text"), key="text", transform=partial(encode, numbers))
    trainer = pl.Trainer(
        callbacks=[dedup, ModelCheckpoint(dirpath=folder, every_n_train_steps=SAVE_EVERY, save_last=True)],
        max_epochs=1,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(dataset, batch_size=BATCH_SIZE, num_workers=2), ckpt_path="last")
    print(f"   Finished at step {trainer.global_step}, with a loss of {model.losses[-1]:.2f}.")
    return model, dedup.stats


def main() -> None:
    print(f"1. Training on the lines of {len(FILES)} files of Python's standard library, with 2 workers.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run([sys.executable, __file__, folder]).returncode != -signal.SIGKILL:
            sys.exit("The first run was to end by SIGKILL, and did not.")
        print("2. Running the same code again.", flush=True)
        model, stats = train(folder)

    lines, times = read_lines(), model.times_trained.detach()
    distinct = len(set(lines))
    rows = [
        ("records read", stats.records, len(lines), "torch_dedup"),
        ("duplicates dropped", stats.duplicates, len(lines) - distinct, "torch_dedup"),
        ("trained once", int((times == 1).sum()), distinct, "the weights"),
        ("lost", int((times == 0).sum()), 0, "the weights"),
        ("trained twice", int((times > 1).sum()), 0, "the weights"),
    ]
    print()
    for name, counted, _, witness in rows:
        print(f"{counted:>10,} {name:<20} (from {witness})")
    if wrong := [f"{expected:,} {name}" for name, counted, expected, _ in rows if counted != expected]:
        sys.exit(f"\nFAILED: a Python set of the same lines calls for {', '.join(wrong)}.")
    print("\nA plain Python set of the same lines agrees.")


if __name__ == "__main__":
    torch.set_num_threads(1)  # The model is too small for more.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for advice in ("LeafSpec", "no last checkpoint", "exists and is not empty", "many workers", "GPU available"):
        warnings.filterwarnings("ignore", f".*{advice}")
    if len(sys.argv) > 1:
        train(sys.argv[1], KILL_AT)
    else:
        main()
