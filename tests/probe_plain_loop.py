"""The probe's `Scenario` in a loop of the user's own, with `DedupDataLoader`."""

import os

import torch
import torch.distributed as dist

from tests.probe import Fuse
from torch_dedup import DedupDataLoader


def train_in_a_plain_loop(scenario):
    """One launch: it resumes from the last checkpoint, and at its end writes the weights to `result.pt`."""
    point, calls, victim = scenario.kill or (None, 0, 0)
    rank = int(os.environ.get("RANK", 0))
    fuse = Fuse(calls if rank == victim else 0)
    if point == "log":
        sync = os.fsync
        os.fsync = os.fdatasync = lambda descriptor: (os.path.isdir(descriptor) or fuse(), sync(descriptor))
    if scenario.ranks > 1:
        dist.init_process_group("gloo")

    def at(place):
        if place == point:
            fuse()

    def step():
        if scenario.ranks > 1:
            dist.all_reduce(gradient)
        run["counts"] += gradient
        gradient.zero_()
        at("stepped")
        loader.commit()

    loader = DedupDataLoader(
        scenario.dataset(fuse if point == "transform" else None),
        batch_size=None if scenario.pack == "budget" else scenario.batch_size,
        num_workers=scenario.workers,
        wal_dir=None if scenario.embed == "auto" else scenario.folder / "dedup",
    )
    loader.commit(0)  # A checkpoint may come before the first optimizer step.
    gradient = torch.zeros(len(scenario.expected()), dtype=torch.long)
    run = {"counts": gradient.clone(), "batches": 0, "passes": 0, "repeated": 0}
    if saved := max(scenario.folder.glob("*.ckpt"), key=lambda path: int(path.stem), default=None):
        run, state = torch.load(saved)
        loader.load_state_dict(state)
    if scenario.ranks > 1:
        dist.barrier()
    while run["passes"] < scenario.epochs:
        for index, batch in enumerate(loader, 1):
            at("batch_start")
            ids = batch["input_ids"][batch["document_ids"] >= 0] if isinstance(batch, dict) else batch
            gradient += torch.bincount(ids, minlength=len(gradient))
            at("step")
            if index % scenario.accumulate == 0:
                step()
            at("batch_end")
            run["batches"] += 1
            if rank == 0 and run["batches"] % scenario.save_every == 0:  # Also in the middle of a window.
                torch.save((run, loader.state_dict()), scenario.folder / "next")
                at("writing")
                os.replace(scenario.folder / "next", scenario.folder / f"{run['batches']}.ckpt")
                at("saving")
        step()
        run["passes"] += 1
        run["repeated"] += loader.stats.repeated
    if rank == 0:
        result = {"trained": run["counts"].tolist(), "repeated": run["repeated"], "stats": loader.stats._asdict()}
        torch.save(result, scenario.folder / "result.pt")
