"""A model with one weight a record, which counts how often it was trained on that record."""

import json
import logging
import os
import random
import signal
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileOpener
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, get_worker_info

from torch_dedup import Blocks, Containing, DedupCallback, DedupIterableDataset, Mix, TokenBudget

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
MISTAKES = ["a new column", "another key", "augmentation", "StopIteration"]
SLOTS = 8  # Weights for each record, when its tokens are counted.


def with_duplicates(distinct, extra=None, seed=0):
    rng = random.Random(seed)
    records = list(range(distinct)) + [
        rng.randrange(distinct) for _ in range(distinct // 2 if extra is None else extra)
    ]
    rng.shuffle(records)
    return records


class Counting:
    """Mixed into either package's LightningModule."""

    def __init__(self, size, hooks=None):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(size))
        self.batches, self.hooks = [], hooks or {}

    def loss(self, ids):
        self.batches.append(ids.tolist())
        return -self.counts[ids].sum() * self.trainer.world_size

    def training_step(self, batch, batch_idx):
        if isinstance(batch, dict):
            batch = batch["input_ids"][batch["document_ids"] >= 0]
        elif isinstance(batch, list | tuple):
            batch = torch.cat([part for part in batch if part is not None])
        self.at("step")
        return self.loss(batch) * self.trainer.accumulate_grad_batches

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def at(self, point):
        return self.hooks[point](self) if point in self.hooks else None

    def on_train_batch_start(self, batch, batch_idx):
        return self.at("batch_start")

    def optimizer_step(self, *arguments, **options):
        super().optimizer_step(*arguments, **options)
        self.at("stepped")

    def on_train_batch_end(self, *_):
        self.at("batch_end")

    def on_train_epoch_end(self):
        self.at("epoch_end")

    def on_save_checkpoint(self, checkpoint):
        self.at("saving")

    def trained(self):
        return self.counts.detach().round().long().tolist()


class Probe(Counting, pl.LightningModule):
    pass


class ValidatingProbe(Probe):
    def validation_step(self, batch, batch_idx):
        self.validated = [*getattr(self, "validated", []), *batch.tolist()]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Fuse:
    """Does `action` at its n-th call."""

    def __init__(self, calls, action=die):
        self.calls, self.action = calls, action

    def __call__(self, *_):
        self.calls -= 1
        return self.action() if self.calls == 0 else None


def worker_share(records):
    info = get_worker_info()
    worker, workers = (info.id, info.num_workers) if info else (0, 1)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return records[rank::ranks][worker::workers]


def in_a_new_order(records):
    share = worker_share(records)
    random.SystemRandom().shuffle(share)
    return share


def tokens_of(record):
    return [record * SLOTS + index for index in range(1 + record * 5 % SLOTS)]


@dataclass
class Scenario:
    folder: Path
    distinct: int = 120
    source: str = "list"
    pack: str | None = None
    batch_size: int = 4
    accumulate: int = 1
    epochs: int = 1
    workers: int = 0
    ranks: int = 1
    save_every: int = 2
    embed: object = "auto"
    kill: tuple[str, int, int] | None = None  # Where, at which call, and on which rank.
    options: dict = field(default_factory=dict)
    variant: int = 0  # Seeds what a source may change between launches: weights, orders, which file has a record.
    mistake: str | None = None  # One of MISTAKES.

    @property
    def records(self):
        return with_duplicates(self.distinct)

    def expected(self):
        if self.pack is None:
            return [self.epochs] * self.distinct
        tokens = {token for record in range(self.distinct) for token in tokens_of(record)}
        return [self.epochs * (token in tokens) for token in range(self.distinct * SLOTS)]

    def write_files(self):
        import pyarrow as pa
        import pyarrow.parquet as pq

        if not (self.folder / "data.parquet").exists():
            pq.write_table(pa.table({"id": self.records}), self.folder / "data.parquet", row_group_size=7)

    def deal_into_files(self):
        """Files are added, renamed and replaced. One that keeps its size also keeps its time."""
        rng, folder = random.Random(self.variant), self.folder / "files"
        folder.mkdir(exist_ok=True)
        paths = sorted(folder.iterdir())
        if not paths:
            for index in range(4):
                _write_ids(folder / f"{index}.jsonl", self.records[index::4])
        elif (change := rng.randrange(4)) == 0:
            _write_ids(folder / f"{self.variant}.jsonl", rng.sample(self.records, 20))
        elif change == 1:
            rng.choice(paths).rename(folder / f"{self.variant}.jsonl")
        elif change == 2:
            first, second = rng.sample(paths, 2)
            (head, *rest), (other_head, *other_rest) = (path.read_text().splitlines(True) for path in (first, second))
            for path, lines in ((first, [other_head, *rest]), (second, [head, *other_rest])):
                before = path.stat()
                path.write_text("".join(lines))
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _source(self):
        """The source, and the options that it needs."""
        records, rng = self.records, random.Random(self.variant)
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if self.source == "mix":
            sources = {
                "list": [{"id": record} for record in records[::2]],
                "stream": partial(worker_share, [{"id": record} for record in records[1::2]]),
                "files": self.folder / "data.parquet",
            }
            names = rng.sample(list(sources), 3)
            weights = {name: rng.random() + 0.05 for name in names}
            return Mix({name: sources[name] for name in names}, weights), {"shuffle": True}
        if self.source == "near":  # Copies of a record differ in one word of 100. Two more hold a benchmark's items.
            texts = [{"id": record, "text": _words(record, 99) + f" copy{n}"} for n, record in enumerate(records)]
            texts += [{"id": 0, "text": _words(-n, 99)} for n in (10**6, 10**7)]
            exclude = Containing([_words(-n, 30) for n in (10**6, 10**7)])
            return texts, {"key": "text", "near": 0.7, "exclude": exclude, "shuffle": True}
        if self.source == "by rank":
            return rng.choice([records[rank::ranks], random.Random(rank).sample(records, len(records))]), {}
        source = {
            "list": records,
            "shuffled": records,
            "rows": [{"id": record} for record in records],
            "stream": partial(worker_share, records),
            "unseeded": partial(in_a_new_order, records),
            "unsharded": partial(list, records),
            "parquet": self.folder / "data.parquet",
            "files": self.folder / "files",
        }[self.source]
        options = {"shuffle": self.source in ("shuffled", "parquet") or (self.source == "files" and self.distinct % 2)}
        return source, options

    def dataset(self, fuse=None):
        source, options = self._source()
        if self.mistake == "a new column":
            source = [{**row, "score": 1} for row in source]
        elif self.mistake == "another key":
            options["key"] = lambda row: -row["id"]
        elif self.mistake is not None:
            source = _Faulty(source, self.mistake)
        pack = {None: None, "blocks": Blocks(3), "budget": TokenBudget(4 * self.batch_size)}[self.pack]
        return DedupIterableDataset(source, transform=partial(_prepare, fuse, pack is not None), pack=pack, **options)

    def result(self):
        return torch.load(self.folder / "result.pt")


def _write_ids(path, records):
    path.write_text("".join(json.dumps({"id": record}).ljust(12) + "\n" for record in records))


def _words(seed, count):
    rng = random.Random(seed)
    return " ".join(str(rng.randrange(10**6)) for _ in range(count))


@dataclass
class _Faulty:
    rows: list
    mistake: str

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.mistake == "StopIteration" and index == len(self.rows) - 9:
            raise StopIteration
        return {**self.rows[index], "noise": random.random()} if self.mistake == "augmentation" else self.rows[index]


def _prepare(fuse, tokenize, record):
    if fuse is not None:
        fuse()
    record = record["id"] if isinstance(record, dict) else record
    return tokens_of(record) if tokenize else record


class _Repeats(pl.Callback):
    """Adds up the counted exception: the records that a short last step repeated."""

    def __init__(self, dedup):
        self.dedup, self.total = dedup, 0

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_last_batch:
            self.total += self.dedup.stats.repeated

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def train(scenario):
    """One launch: it resumes from the last checkpoint, and at its end writes the weights to `result.pt`."""
    point, calls, rank = scenario.kill or (None, 0, 0)
    fuse = Fuse(calls) if rank == int(os.environ.get("RANK", 0)) else Fuse(0)
    if point == "log":
        sync = os.fsync
        os.fsync = os.fdatasync = lambda descriptor: (os.path.isdir(descriptor) or fuse(), sync(descriptor))
    if point == "writing":  # The checkpoint's bytes are written, and not yet under its name.
        commit = LocalFileOpener.commit
        LocalFileOpener.commit = lambda file: (fuse(), commit(file))
    model = Probe(len(scenario.expected()), {point: fuse})
    dedup = DedupCallback(embed=scenario.embed)
    repeats = _Repeats(dedup)
    saver = ModelCheckpoint(
        scenario.folder, every_n_train_steps=scenario.save_every, save_top_k=-1, enable_version_counter=False
    )
    options = {"strategy": "ddp", "devices": scenario.ranks} if scenario.ranks > 1 else {}
    trainer = pl.Trainer(
        callbacks=[dedup, repeats, saver],
        max_epochs=scenario.epochs,
        accumulate_grad_batches=scenario.accumulate,
        **{**QUIET, **options, **scenario.options},
    )
    dataset = scenario.dataset(fuse if point == "transform" else None)
    batch_size = None if scenario.pack == "budget" else scenario.batch_size
    saved = max(scenario.folder.glob("*.ckpt"), key=lambda path: int(path.stem.split("=")[-1]), default=None)
    trainer.fit(model, DataLoader(dataset, batch_size=batch_size, num_workers=scenario.workers), ckpt_path=saved)
    torch.save(model.batches, scenario.folder / f"batches-{trainer.global_rank}.pt")
    if trainer.is_global_zero:
        result = {"trained": model.trained(), "repeated": repeats.total, "stats": dedup.stats._asdict()}
        torch.save(result, scenario.folder / "result.pt")


def check(scenario):
    """How many records were lost, and how many were repeated without being counted, by the weights."""
    result = scenario.result()
    differences = [got - wanted for got, wanted in zip(result["trained"], scenario.expected(), strict=True)]
    allowed = result["repeated"] * (SLOTS if scenario.pack == "budget" else 1)
    return -sum(min(0, each) for each in differences), max(0, sum(max(0, each) for each in differences) - allowed)
