"""A plain DDP loop. Run it again, on any number of ranks, to resume from run/torchrun_loop.

    torchrun --nproc-per-node 2 examples/torchrun_loop.py

Only rank 0 reads and writes the checkpoint, so nodes need no shared disk.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torch_dedup import DedupDataLoader, DedupIterableDataset

CHECKPOINT = Path("run/torchrun_loop/last.pt")


def to_tensors(record: dict[str, int]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor([value / 1000]) for name, value in record.items()}


def train(device: torch.device) -> None:
    torch.manual_seed(0)
    records = [{"x": n % 1000, "y": 3 * (n % 1000)} for n in range(2500)]  # 1,000 distinct ones.
    dataset = DedupIterableDataset(records, transform=to_tensors, shuffle=True)  # Split among ranks and workers.
    loader = DedupDataLoader(dataset, batch_size=16, num_workers=2, wal_dir=CHECKPOINT.parent / "dedup")
    model = DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    leader = dist.get_rank() == 0
    parts = {"model": model, "optimizer": optimizer, "data": loader}
    epoch = step = 0
    saved = [torch.load(CHECKPOINT, map_location="cpu") if leader and CHECKPOINT.exists() else None]
    dist.broadcast_object_list(saved)
    if state := saved[0]:
        for name, part in parts.items():
            part.load_state_dict(state[name])
        epoch, step = state["epoch"], state["step"]
        if leader:
            print(f"Resuming at step {step}.")

    def save() -> None:
        """On rank 0 alone: its loader's state is the whole job's."""
        CHECKPOINT.parent.mkdir(parents=True, exist_ok=True)
        with open(CHECKPOINT.with_suffix(".tmp"), "wb") as file:
            torch.save({"epoch": epoch, "step": step} | {name: part.state_dict() for name, part in parts.items()}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, CHECKPOINT)

    while epoch < 2:
        for batch in loader:  # Every rank gets the same number of batches.
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch["x"].to(device)), batch["y"].to(device)).backward()
            optimizer.step()
            loader.commit()
            step += 1
            if leader and step % 20 == 0:
                save()
        epoch += 1
        if leader:
            save()
            stats, ranks = loader.stats, dist.get_world_size()
            print(f"In epoch {epoch}, {ranks} ranks trained on {stats.unique} of {stats.records} records.")
    if leader:
        print(f"Slope after {step} steps: {model.module.weight.item():.6f}")


def main() -> None:
    if "RANK" not in os.environ:  # Started by `python`: hand over to torchrun.
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        os.execv(sys.executable, [*torchrun, f"--nproc-per-node={torch.cuda.device_count() or 2}", __file__])
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
