"""Steps a second of a model of GPT-2's size on a GPU, with and without deduplication."""

import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks.report import Row, main
from torch_dedup import DedupCallback, DedupDataLoader, DedupIterableDataset
from torch_dedup.transformers import deduplicate

BATCH_SIZE, TOKENS, WARM_UP, ROUNDS = 16, 1024, 10, 3
LOADER = {"batch_size": BATCH_SIZE, "num_workers": 2, "pin_memory": True}


def collate(records: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    tokens = torch.from_numpy(np.stack([record["input_ids"] for record in records]))
    return {"input_ids": tokens, "labels": tokens}


def plain_loop(model: Any, records: list[Any], ours: bool, folder: str) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if ours:
        loader = DedupDataLoader(DedupIterableDataset(records), collate_fn=collate, wal_dir=folder, **LOADER)
    else:
        loader = DataLoader(records, collate_fn=collate, **LOADER)
    for batch in loader:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**{name: value.cuda(non_blocking=True) for name, value in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if ours:
            loader.commit()


class Module(pl.LightningModule):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Any) -> Any:
        return self.model(**batch).loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), fused=True)


def lightning(model: Any, records: list[Any], ours: bool, folder: str) -> None:
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    callbacks = [DedupCallback(folder)] if ours else []
    trainer = pl.Trainer(devices=1, precision="bf16-mixed", max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(
        Module(model), DataLoader(DedupIterableDataset(records) if ours else records, collate_fn=collate, **LOADER)
    )


def hugging_face(model: Any, records: list[Any], ours: bool, folder: str) -> None:
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH_SIZE,
        dataloader_num_workers=2,
        num_train_epochs=1,
        bf16=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, args, collate, records)
    trainer.remove_callback(transformers.PrinterCallback)
    (deduplicate(trainer) if ours else trainer).train()


def steps_a_second(train: Callable[..., None], records: list[Any], ours: bool) -> float:
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    steps, times = len(records) // BATCH_SIZE, []

    def note_time(*_: Any) -> None:
        if len(times) in (WARM_UP, steps - 1):
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    model.register_forward_pre_hook(note_time)
    with tempfile.TemporaryDirectory() as folder:
        train(model, records, ours, folder)
    assert len(times) == steps
    return (steps - 1 - WARM_UP) / (times[-1] - times[WARM_UP])


def run(scale: float) -> list[Row]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tokens = np.random.default_rng(0).integers(50_000, size=((WARM_UP + int(60 * scale)) * BATCH_SIZE, TOKENS))
    records, rows = [{"input_ids": row} for row in tokens], []
    for name, train in {"a plain loop": plain_loop, "Lightning": lightning, "Trainer": hugging_face}.items():
        rates = [steps_a_second(train, records, ours) for ours in (True, False) * ROUNDS]
        ours, plain = statistics.median(rates[::2]), statistics.median(rates[1::2])
        figures = f"{ours:.2f} steps/s", f"plain `DataLoader` {plain:.2f}", f"{ours / plain:.3f}x"
        rows.append(Row(f"GPT-2 (124M) in {name}", *figures, "0.98x", ours >= 0.98 * plain))
    return rows


if __name__ == "__main__":
    main(run)
