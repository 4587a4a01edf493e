"""Hugging Face's Trainer with and without `deduplicate`: steps a second, and the first step after a resume."""

import json
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers

from benchmarks.report import Row, main
from torch_dedup import FileSource
from torch_dedup.transformers import deduplicate

STEP_SECONDS, BATCH_SIZE, TOKENS, WARM_UP, ROUNDS = 0.010, 32, 128, 20, 3
FAST_BATCH_SIZE = 3200  # For getting to the checkpoint.


class Waiting(torch.nn.Module):
    """Waits without the GIL, as a step on an accelerator does."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.times: list[float] = []

    def forward(self, input_ids: Any) -> dict[str, torch.Tensor]:
        self.times.append(time.perf_counter())
        time.sleep(STEP_SECONDS)
        return {"loss": self.weight * 2}


def token_rows(count: int) -> pa.Table:
    """Without duplicates, so that both sides take the same steps."""
    tokens = np.random.default_rng(0).integers(50_000, size=count * TOKENS, dtype=np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * TOKENS, tokens)})


def make_trainer(folder: Path, dataset: Any, batch_size: int = BATCH_SIZE, **options: Any) -> Any:
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(str(folder), per_device_train_batch_size=batch_size, **quiet, **options)
    trainer = transformers.Trainer(Waiting(), args, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def steps_a_second(folder: Path, steps: int, workers: int) -> Row:
    dataset = datasets.Dataset(token_rows((steps + WARM_UP) * BATCH_SIZE))
    rates: dict[bool, list[float]] = {True: [], False: []}
    for ours in (True, False) * ROUNDS:
        trainer = make_trainer(folder, dataset, num_train_epochs=1, save_strategy="no", dataloader_num_workers=workers)
        (deduplicate(trainer) if ours else trainer).train()
        rates[ours].append((steps - 1) / (trainer.model.times[-1] - trainer.model.times[WARM_UP]))
    fast, plain = (statistics.median(rates[ours]) for ours in (True, False))
    work = f"Trainer with a 10 ms step, {workers} workers"
    return Row(
        work, f"{fast:.1f} steps/s", f"plain Trainer {plain:.1f}", f"{fast / plain:.3f}x", "0.98x", fast >= 0.98 * plain
    )


def seconds_to_first_step(trainer: Any) -> float:
    start = time.perf_counter()
    trainer.train(resume_from_checkpoint=True)
    return float(trainer.model.times[0] - start)


def resumes(folder: Path, rows: int) -> list[Row]:
    path, trained = folder / "rows.parquet", rows * 9 // 10 // FAST_BATCH_SIZE * FAST_BATCH_SIZE
    pq.write_table(token_rows(rows), path, row_group_size=1000)

    def stream() -> Any:
        return datasets.IterableDataset.from_parquet(str(path))

    # The plain Trainer's place in the data is its `global_step` and nothing else.
    make_trainer(folder / "plain", stream(), max_steps=1).train()
    state = folder / "plain/checkpoint-1/trainer_state.json"
    state.write_text(json.dumps({**json.loads(state.read_text()), "global_step": trained // BATCH_SIZE}))
    plain = seconds_to_first_step(make_trainer(folder / "plain", stream(), max_steps=trained // BATCH_SIZE + 1))

    results, steps = [], trained // FAST_BATCH_SIZE
    sources: dict[str, tuple[Callable[[], Any], dict[str, Any]]] = {
        "`FileSource`": (lambda: FileSource(path), {}),
        "the same `datasets` stream, `fast_forward=True`": (stream, {"fast_forward": True}),
        "the same `datasets` stream": (stream, {}),
    }
    for index, (name, (source, options)) in enumerate(sources.items()):
        first = make_trainer(folder / str(index), source(), FAST_BATCH_SIZE, max_steps=steps)
        first.data_collator = lambda records: {"input_ids": torch.zeros(1)}
        deduplicate(first, **options).train()
        ours = seconds_to_first_step(
            deduplicate(make_trainer(folder / str(index), source(), max_steps=steps + 1), **options)
        )
        work = f"first step after a resume at 90% of {rows:,} Parquet rows: {name}"
        results.append(
            Row(
                work, f"{ours:.2f} s", f"plain Trainer {plain:.1f} s", f"{plain / ours:.1f}x", "10x", plain >= 10 * ours
            )
        )
    return results


def run(scale: float) -> list[Row]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        rates = [steps_a_second(Path(name), max(50, int(150 * scale)), workers) for workers in (0, 2)]
        return [*rates, *resumes(Path(name), int(480_000 * scale))]


if __name__ == "__main__":
    main(run)
