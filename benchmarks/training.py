"""Steps a second under Lightning, with and without deduplication."""

import logging
import os
import socket
import statistics
import tempfile
import time
import warnings
from typing import Any

import lightning.pytorch as pl
import pyarrow as pa
import torch
import torch.multiprocessing
from torch.utils.data import DataLoader

from benchmarks.inputs import texts
from benchmarks.report import Row, main
from torch_dedup import DedupCallback, DedupIterableDataset

STEP_SECONDS, BATCH_SIZE, WARM_UP, ROUNDS = 0.010, 64, 20, 3


class Waiting(pl.LightningModule):
    """Waits without the GIL, as a step on an accelerator does."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.times: list[float] = []

    def training_step(self, batch: Any) -> torch.Tensor:
        self.times.append(time.perf_counter())
        time.sleep(STEP_SECONDS)
        return self.weight * 2

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def measure(rank: int, ranks: int, port: int, steps: int, results: Any) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    torch.multiprocessing.set_start_method("fork", force=True)
    if ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    count = 2 * (steps + WARM_UP) * BATCH_SIZE * ranks
    records = pa.table({"text": texts(count, 80, 0.2), "label": [0] * count}).to_pylist()
    rates: dict[str, list[float]] = {"exact": [], "near": [], "plain": []}
    for name in [*rates] * ROUNDS:
        ours, near = name != "plain", 0.8 if name == "near" else None
        with tempfile.TemporaryDirectory() as folder:
            model = Waiting()
            trainer = pl.Trainer(
                accelerator="cpu",
                devices=ranks,
                strategy="ddp" if ranks > 1 else "auto",
                max_steps=steps + WARM_UP,
                callbacks=[DedupCallback(folder)] if ours else [],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            dataset = DedupIterableDataset(records, key="text", near=near) if ours else records
            trainer.fit(model, DataLoader(dataset, batch_size=BATCH_SIZE, num_workers=2 // ranks))
            rates[name].append((steps - 1) / (model.times[-1] - model.times[WARM_UP]))
    if rank == 0:
        results.put([statistics.median(each) for each in rates.values()])


def run(scale: float) -> list[Row]:
    rows, results = [], torch.multiprocessing.get_context("spawn").SimpleQueue()
    for ranks in (1, 2):
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        torch.multiprocessing.spawn(measure, (ranks, port, max(50, int(500 * scale)), results), nprocs=ranks)
        exact, near, plain = results.get()
        work = f"Lightning with a 10 ms step, {ranks} rank{'s' * (ranks > 1)}"
        for name, ours, bar in ((work, exact, 0.99), ("the same with `near=0.8`", near, 0.97)):
            rates = f"{ours:.1f} steps/s", f"no deduplication {plain:.1f}"
            rows.append(Row(name, *rates, f"{ours / plain:.3f}x", f"{bar}x", ours / plain >= bar))
    return rows


if __name__ == "__main__":
    main(run)
