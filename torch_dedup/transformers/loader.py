"""Builds the train loader from the Trainer's settings, and refuses those that cannot be exact."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler
from transformers import Trainer

from torch_dedup.accelerate import internals as accelerate_internals
from torch_dedup.accelerate.lookahead import Lookahead
from torch_dedup.errors import SetupError
from torch_dedup.loading.dataset import DedupIterableDataset
from torch_dedup.loading.launcher import Launcher
from torch_dedup.loading.recognize import dedup_dataset_of
from torch_dedup.loading.session import Session
from torch_dedup.transformers import internals
from torch_dedup.transformers.packing import packed_inputs
from torch_dedup.worker.packing import TokenBudget

_USE_INDICES = (
    "give the Trainer the distinct rows only: dataset.select(DedupIterableDataset(dataset, key=...).indices())"
)


def refuse_inexact_setup(trainer: Any, original_class: Any) -> None:
    accelerate_internals.check(trainer.accelerator)
    if trainer.train_dataset is None:
        raise SetupError("The Trainer has no train_dataset to deduplicate.")
    if original_class.get_train_dataloader is not Trainer.get_train_dataloader:
        raise SetupError(
            f"{original_class.__name__} builds its own train loader, so there is no telling which records a batch "
            f"holds. In place of deduplicate(), {_USE_INDICES}."
        )
    if getattr(trainer.args, "packing", False):
        raise SetupError(
            "With packing=True the rows are no longer records, so no duplicate would be found. Set packing=False, "
            "and call deduplicate(trainer, pack=Blocks(max_length))."
        )
    if getattr(trainer.accelerator.parallelism_config, "sp_enabled", False):
        raise SetupError(
            f"Sequence parallelism regroups the ranks' batches. In place of deduplicate(), {_USE_INDICES}."
        )


def wrap_dataset(trainer: Any, options: dict[str, Any]) -> DedupIterableDataset:
    dataset = dedup_dataset_of(trainer.train_dataset)
    if dataset is None:
        seed = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
        # An explicit shuffle= takes the place of the Trainer's sampler.
        shuffle = options["shuffle"] if "shuffle" in options else _shuffles(trainer)
        dataset = DedupIterableDataset(trainer.train_dataset, **{"seed": seed, **options, "shuffle": shuffle})
    elif options:
        raise SetupError(
            f"The train_dataset is a DedupIterableDataset already. Pass {next(iter(options))}= to it, not to "
            "deduplicate()."
        )
    if dataset.sized or trainer.args.max_steps > 0:
        return dataset
    try:
        return replace(dataset, sized=True)
    except SetupError:
        raise SetupError(
            "With num_train_epochs the schedule needs the number of steps in an epoch, which scope='run', "
            "TokenBudget and until='first' do not fix. Set max_steps."
        ) from None


def _shuffles(trainer: Any) -> bool:
    sampler = internals.sampler(trainer)
    if sampler is None or type(sampler) is SequentialSampler:
        return False
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(trainer.train_dataset):
        return True
    raise SetupError(
        f"The Trainer would order its records with a {type(sampler).__name__}, which a deduplicated stream cannot "
        f"follow. Pass shuffle=True to do without it. Or, in place of deduplicate(), {_USE_INDICES}."
    )


class TrainLoader(DataLoader[Any]):
    """What `get_train_dataloader` returns. Iterating it is a look at the data, and commits nothing.

    The Trainer's own batches come through `get_batch_samples`, so a callback's look cannot disturb them.
    """

    def __init__(self, trainer: Any, dataset: DedupIterableDataset, rank_timeout: float) -> None:
        args, workers = trainer.args, trainer.args.dataloader_num_workers
        super().__init__(
            dataset,
            batch_size=1 if isinstance(dataset.pack, TokenBudget) else internals.batch_size(trainer),
            collate_fn=None if dataset.pack or dataset.output != "records" else internals.collator(trainer),
            drop_last=args.dataloader_drop_last,
            num_workers=workers,
            # Its own, so that a resume leaves torch's random state as the checkpoint had it.
            generator=torch.Generator("cpu").manual_seed(args.seed),
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor if workers else None,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None) if workers else None,
        )
        self.to_inputs = packed_inputs(trainer) if dataset.pack else None
        self.launcher, self.sized = Launcher(self), dataset.sized
        self._accelerator, self._rank_timeout = trainer.accelerator, rank_timeout
        # DeepSpeed's tensor parallelism has no device mesh until the model is prepared.
        self._ranks_per_replica = max(accelerate_internals.ranks_per_replica(self._accelerator), trainer.get_tp_size())
        self.session = self.new_session(logged=False)  # A training run puts its own here.

    @property
    def rows_per_batch(self) -> int:
        """On all ranks together."""
        return int((self.batch_size or 1) * self._accelerator.num_processes // self._ranks_per_replica)

    def new_session(self, wal_dir: str | None = None, logged: bool = True) -> Session:
        replica = self._accelerator.process_index // self._ranks_per_replica
        key = self.launcher.dataset.key
        return Session(key, wal_dir, logged=logged, replica=replica, rank_timeout=self._rank_timeout)

    def rest_of_pass(self, session: Session, launcher: Launcher) -> Lookahead:
        return Lookahead(session, launcher, self._accelerator.device, self._accelerator.non_blocking)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch in self.rest_of_pass(self.new_session(logged=False), Launcher(self)):
            yield self.to_inputs(batch) if self.to_inputs else batch

    def __len__(self) -> int:
        if not self.sized:
            raise TypeError("With max_steps the records are not counted. Call deduplicate(trainer, sized=True).")
        return self.session.length(self.launcher)

    def __bool__(self) -> bool:
        return True
