"""The probe's `Scenario` under Hugging Face's Trainer and under Accelerate. Both write the probe's result file."""

import gc
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.probe import Fuse
from torch_dedup import DedupDataLoader
from torch_dedup.transformers import deduplicate
from torch_dedup.transformers.checkpoints import last_whole, trainer_state

transformers.logging.set_verbosity_error()
gc.freeze()  # Each `train()` collects garbage, and would walk all that was imported.

QUIET = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "dataloader_pin_memory": False}
COUNTING = {"learning_rate": 1.0, "lr_scheduler_type": "constant", "optim": "sgd", "max_grad_norm": 0}


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Counter(torch.nn.Module):
    """One weight a record. `repeated` adds up the counted exception: records that a short last step repeated."""

    def __init__(self, size, hooks=None):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(size))
        self.register_buffer("repeated", torch.zeros((), dtype=torch.long))
        self.register_buffer("passes", torch.zeros((), dtype=torch.long))
        self.batches, self.hooks = [], hooks or {}

    def forward(self, input_ids, document_ids=None, **_):
        ids = input_ids if document_ids is None else input_ids[document_ids >= 0]
        self.batches.append(ids.tolist())
        self.at("step")
        return {"loss": -self.counts[ids].sum() * (dist.get_world_size() if dist.is_initialized() else 1)}

    def at(self, point):
        return self.hooks[point](self) if point in self.hooks else None

    def trained(self):
        return self.counts.detach().round().long().tolist()


def collate(records):
    return {
        "input_ids": torch.tensor([record["input_ids"] if isinstance(record, dict) else record for record in records])
    }


class CountingTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        """The Trainer divides by the window's length."""
        outputs = model(**inputs)
        loss = outputs["loss"] * (self.current_gradient_accumulation_steps if model.training else 1)
        return (loss, outputs) if return_outputs else loss


class _Hooks(TrainerCallback):
    def __init__(self, trainer, stop_after):
        self.trainer, self.model, self.stop_after = trainer, trainer.model, stop_after

    def on_step_begin(self, *_, **__):
        self.model.at("batch_start")

    def on_optimizer_step(self, *_, **__):
        self.model.at("stepped")

    def on_step_end(self, args, state, control, **_):
        if state.epoch >= self.model.passes + 1:
            self.model.passes += 1
            self.model.repeated += self.trainer.dedup_stats.repeated
        control.should_training_stop |= int(self.model.passes) == self.stop_after
        self.model.at("batch_end")

    def on_save(self, *_, **__):
        self.model.at("saving")


def counting_trainer(folder, model, dataset, kind=CountingTrainer, **options):
    """A Trainer whose weights count, not yet deduplicated."""
    reset_accelerate()
    extra = {name: options.pop(name) for name in ("eval_dataset", "callbacks") if name in options}
    args = TrainingArguments(str(folder), **{**QUIET, **COUNTING, "per_device_train_batch_size": 4, **options})
    trainer = kind(model, args, train_dataset=dataset, data_collator=collate, **extra)
    trainer.model_accepts_loss_kwargs = False
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _fuse(scenario):
    """The place of this launch's kill, and the fuse to call there."""
    point, calls, rank = scenario.kill or (None, 0, 0)
    fuse = Fuse(calls if rank == int(os.environ.get("RANK", 0)) else 0)
    if point == "log":
        sync = os.fsync
        os.fsync = os.fdatasync = lambda descriptor: (os.path.isdir(descriptor) or fuse(), sync(descriptor))
    if point == "writing":
        kill_while_writing(fuse)
    return point, fuse


def kill_while_writing(fuse):
    """Calls `fuse` before each change to a checkpoint. A file that is being written is left cut short."""
    busy = False

    def watch(event, arguments):
        nonlocal busy
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or (
            event == "open" and arguments[1] == "w"
        )
        if changes and not busy and ("checkpoint" in str(arguments[0]) or not os.path.isabs(str(arguments[0]))):
            if event == "open" and fuse.calls == 1:
                busy = True
                Path(arguments[0]).write_text("{")
            fuse()

    def save(value, path, *more, **named):
        whole(value, path, *more, **named)
        if fuse.calls == 1:
            os.truncate(path, os.path.getsize(path) // 2)
        fuse()

    whole, torch.save = torch.save, save
    sys.addaudithook(watch)


def _write_result(scenario, model, stats, rank):
    # Not `torch.save`, which may hold a fuse.
    torch.serialization.save(model.batches, scenario.folder / f"batches-{rank}.pt")
    if rank == 0:
        result = {"trained": model.trained(), "repeated": int(model.repeated), "stats": stats._asdict()}
        torch.serialization.save(result, scenario.folder / "result.pt")


def train_with_trainer(scenario):
    """One launch: it resumes from the last checkpoint, and at its end writes the weights to `result.pt`."""
    warnings.filterwarnings("ignore", ".*holds no checkpoint yet")
    point, fuse = _fuse(scenario)
    model = Counter(len(scenario.expected()), {point: fuse})
    options = {
        "per_device_train_batch_size": scenario.batch_size,
        "gradient_accumulation_steps": scenario.accumulate,
        "dataloader_num_workers": scenario.workers,
        "num_train_epochs": scenario.epochs,
        "save_steps": scenario.save_every,
        "save_total_limit": 1,
        "ddp_backend": "gloo" if scenario.ranks > 1 else None,
        "ddp_find_unused_parameters": False,
        **scenario.options,
    }
    stop_after = None
    if scenario.pack == "budget":  # Its passes have no fixed length, so the Trainer needs `max_steps`.
        last = last_whole(scenario.folder)
        finished = last is not None and trainer_state(last)["epoch"] == scenario.epochs
        options["max_steps"], stop_after = 1 if finished else 10**6, scenario.epochs
    trainer = counting_trainer(scenario.folder, model, None, **options)
    trainer.train_dataset = scenario.dataset(fuse if point == "transform" else None)
    trainer.add_callback(_Hooks(trainer, stop_after))
    deduplicate(trainer, embed=scenario.embed).train(resume_from_checkpoint=True)
    _write_result(scenario, model, trainer.dedup_stats, trainer.args.process_index)


def train_with_accelerate(scenario):
    """The same, in a loop of the user's own. It also saves in the middle of accumulation windows."""
    point, fuse = _fuse(scenario)
    accelerator = Accelerator(
        **{"cpu": True, **scenario.options},
        gradient_accumulation_steps=scenario.accumulate,
        project_dir=None if scenario.embed == "auto" else scenario.folder,
    )
    counter = Counter(len(scenario.expected()), {point: fuse})
    dataset = scenario.dataset(fuse if point == "transform" else None)
    batch_size = None if scenario.pack == "budget" else scenario.batch_size
    loader = DedupDataLoader(dataset, batch_size=batch_size, num_workers=scenario.workers)
    model, optimizer, loader = accelerator.prepare(counter, torch.optim.SGD(counter.parameters(), lr=1), loader)
    whole = [path.parent for path in scenario.folder.glob("checkpoint-*/torch_dedup.json")]
    batches = max((int(path.name.split("-")[1]) for path in whole), default=0)
    if batches:
        accelerator.load_state(scenario.folder / f"checkpoint-{batches}")
    accelerator.wait_for_everyone()
    while counter.passes < scenario.epochs:
        for batch in loader:
            counter.at("batch_start")
            with accelerator.accumulate(model):
                inputs = batch if isinstance(batch, dict) else {"input_ids": batch}
                accelerator.backward(model(**inputs)["loss"] * scenario.accumulate)
                optimizer.step()
                counter.at("stepped")
                loader.commit()
                optimizer.zero_grad()
            if accelerator.gradient_state.end_of_dataloader:
                counter.repeated += loader.stats.repeated
            counter.at("batch_end")
            batches += 1
            if batches % scenario.save_every == 0:
                accelerator.save_state(scenario.folder / f"checkpoint-{batches}")
                counter.at("saving")
        counter.passes += 1
    _write_result(scenario, counter, loader.stats, accelerator.process_index)
