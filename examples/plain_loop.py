"""Deduplicate in a plain loop. Kill it at any point and run it again: it resumes from run/plain_loop."""

import os
from pathlib import Path

import torch

from torch_dedup import DedupDataLoader, DedupIterableDataset

CHECKPOINT = Path("run/plain_loop/last.pt")


def to_tensors(record: dict[str, int]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor([value / 1000]) for name, value in record.items()}


def main() -> None:
    torch.manual_seed(0)
    records = [{"x": n % 1000, "y": 3 * (n % 1000)} for n in range(2500)]  # 1,000 distinct ones.
    dataset = DedupIterableDataset(records, transform=to_tensors, shuffle=True)
    loader = DedupDataLoader(dataset, batch_size=16, num_workers=2, wal_dir=CHECKPOINT.parent / "dedup")
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    parts = {"model": model, "optimizer": optimizer, "data": loader}
    epoch = step = 0
    if CHECKPOINT.exists():
        state = torch.load(CHECKPOINT)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        epoch, step = state["epoch"], state["step"]
        print(f"Resuming at step {step}.")

    def save() -> None:
        CHECKPOINT.parent.mkdir(parents=True, exist_ok=True)
        with open(CHECKPOINT.with_suffix(".tmp"), "wb") as file:
            torch.save({"epoch": epoch, "step": step} | {name: part.state_dict() for name, part in parts.items()}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, CHECKPOINT)  # Atomic: a crash leaves the old checkpoint or the new one.

    while epoch < 2:
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
            loader.commit()  # The weights now hold this batch.
            step += 1
            if step % 20 == 0:
                save()
        epoch += 1
        save()
        print(f"Epoch {epoch} trained on {loader.stats.unique} of {loader.stats.records} records.")
    print(f"Slope after {step} steps: {model.weight.item():.6f}")


if __name__ == "__main__":
    main()
