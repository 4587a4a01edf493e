"""`deduplicate`, and the methods of the Trainer that it overrides."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from accelerate.utils import broadcast_object_list
from transformers import Trainer

from torch_dedup.errors import SetupError
from torch_dedup.loading.session import RANK_TIMEOUT
from torch_dedup.log.checkpoints import LOG_FOLDER
from torch_dedup.planning.stats import Stats
from torch_dedup.transformers import checkpoints, internals
from torch_dedup.transformers.loader import TrainLoader, refuse_inexact_setup, wrap_dataset
from torch_dedup.transformers.run import TrainingRun, own_loop_error

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def deduplicate(
    trainer: AnyTrainer,
    *,
    wal_dir: str | os.PathLike[str] | None = None,
    embed: bool | Literal["auto"] = "auto",
    rank_timeout: float = RANK_TIMEOUT,
    **options: Any,
) -> AnyTrainer:
    """Make `trainer` train on each distinct record of its `train_dataset` once an epoch, across ranks and resumes.

    Args:
        wal_dir: A folder or fsspec URL for the log. By default, `dedup/` in the Trainer's `output_dir`.
        embed: Whether a checkpoint carries the log itself. "auto" does so up to about a million records.
        rank_timeout: Seconds to wait for a rank that is silent or has not begun to iterate.
        options: Those of `DedupIterableDataset`, such as `key`. `shuffle` and `seed` follow the Trainer's.
    """
    if not isinstance(trainer, Trainer):
        raise SetupError(
            f"deduplicate() takes a Trainer of transformers, not a {type(trainer).__name__}. For Lightning's, add "
            "DedupCallback() to its callbacks."
        )
    if embed not in (True, False, "auto"):
        raise SetupError(f"embed= is True, False or 'auto', not {embed!r}.")
    internals.check(trainer)
    original = type(trainer).__bases__[-1] if isinstance(trainer, _Deduplicating) else type(trainer)
    settings = _Settings(original, options, wal_dir, None if embed == "auto" else bool(embed), rank_timeout)
    settings.make_loader(trainer)  # Refuse now what `train()` would.
    # A subclass, because callbacks can neither replace the loader nor write into a checkpoint in time.
    trainer.__class__ = _subclass(original)
    vars(trainer)["_dedup_settings"] = settings
    return trainer


@dataclass
class _Settings:
    original_class: Any
    options: dict[str, Any]
    wal_dir: str | os.PathLike[str] | None
    embed: bool | None
    rank_timeout: float

    def make_loader(self, trainer: Any) -> TrainLoader:
        refuse_inexact_setup(trainer, self.original_class)
        return TrainLoader(trainer, wrap_dataset(trainer, self.options), self.rank_timeout)


@cache
def _subclass(original: type) -> Any:
    return type(original.__name__, (_Deduplicating, original), {"__module__": original.__module__})


class _Deduplicating(internals.PrivateOverrides):
    _dedup_settings: _Settings
    _dedup_run: TrainingRun | None = None  # The current or last one.

    @property
    def dedup_stats(self) -> Stats:
        """The current pass's counts, or the last one's totals."""
        return Stats() if self._dedup_run is None else self._dedup_run.session.stats

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **named: Any) -> Any:
        run = Path(self.args.output_dir)
        if self.args.should_save:
            checkpoints.repair(run)
            checkpoints.keep_log_off_the_hub(run)
        self.accelerator.wait_for_everyone()
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self._dedup_last_checkpoint(run)
        # A subclass's `train` may take no arguments.
        arguments = (resume_from_checkpoint, *more) if resume_from_checkpoint or more else ()
        self._dedup_run = None
        skips, failure = self.args.ignore_data_skip, None
        self.args.ignore_data_skip = True  # The session leaves out what was trained on.
        try:
            return super().train(*arguments, **named)
        except Exception as error:
            failure = f"Rank {self.args.process_index} failed: {error!r}"
            raise
        finally:
            self.args.ignore_data_skip = skips
            self._dedup_close_run(failure)

    def _dedup_close_run(self, failure: str | None = None) -> None:
        if self._dedup_run is not None:
            self.remove_callback(self._dedup_run)
            self._dedup_run.close(failure)

    def _dedup_last_checkpoint(self, run: Path) -> str | None:
        """Rank 0 chooses for all."""
        found = None
        if self.is_world_process_zero() and (found := checkpoints.last_whole(run)) is None:
            warnings.warn(f"{run} holds no checkpoint yet, so training starts from the beginning.", stacklevel=3)
        chosen: str | None = broadcast_object_list([found and str(found)])[0]
        return chosen

    def get_train_dataloader(self) -> TrainLoader:
        return self._dedup_settings.make_loader(self)

    def training_step(self, *arguments: Any, **named: Any) -> Any:
        if self.is_in_train and self._dedup_run is None:
            raise own_loop_error(self)
        return super().training_step(*arguments, **named)

    def dedup_start_run(self, loader: Any) -> Callable[[int], tuple[int, int]]:
        if not isinstance(loader, TrainLoader):
            raise own_loop_error(self)
        if self._dedup_run is not None and self._dedup_run.session.committed:
            raise SetupError(
                "auto_find_batch_size is starting again with weights that have been trained, so their records would "
                "come twice. Lower per_device_train_batch_size, and resume from the last checkpoint."
            )
        self._dedup_close_run()
        settings = self._dedup_settings
        wal_dir = os.fspath(settings.wal_dir or Path(self.args.output_dir, LOG_FOLDER))
        self._dedup_run = run = TrainingRun(self, loader, wal_dir, settings.embed)
        internals.put_first(self, run)
        if self.dedup_checkpoint is not None:
            run.resume(self.dedup_checkpoint)
        if loader.sized and not len(loader):
            raise SetupError(
                "The train_dataset has no batch to give, once duplicates and excluded records are dropped."
            )
        return run.limits

    def dedup_saving(self, folder: Path) -> AbstractContextManager[None]:
        return nullcontext() if self._dedup_run is None else self._dedup_run.saving(folder)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        assert self._dedup_run is not None
        window = iter(self._dedup_run.next_window(num_batches))
        batches, items = super().get_batch_samples(window, num_batches, device)
        if list(window):
            raise SetupError(f"{type(self).__name__}.get_batch_samples() left batches unread, which would be lost.")
        return self._dedup_run.expect_step_after(batches), items

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, TrainLoader):
            return len(dataloader) * dataloader.rows_per_batch
        return int(super().num_examples(dataloader))

    def log(self, logs: dict[str, float], *more: Any, **named: Any) -> None:
        if self._dedup_run is not None and ("loss" in logs or "train_loss" in logs):
            logs.update({f"dedup/{name}": count for name, count in self._dedup_run.session.metrics().items()})
        super().log(logs, *more, **named)
