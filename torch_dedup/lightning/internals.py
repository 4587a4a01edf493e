"""All that we use of Lightning's private parts. Each name is checked before training starts."""

import math
import sys
import weakref
from importlib import import_module
from itertools import chain
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torch_dedup.errors import SetupError
from torch_dedup.required import missing_name, require_names, require_version

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_OLDEST, _TOO_NEW = "2.5", "3"

_TRAINER_NAMES = (
    "_accelerator_connector.cluster_environment",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.should_update_logs",
    "strategy.handles_gradient_accumulation",
    "strategy.process_dataloader",
)
_FIT_LOOP_NAMES = (
    "_combined_loader",
    "_data_fetcher",
    "_should_accumulate",
    "epoch_loop._batches_that_stepped",
    "epoch_loop._should_check_val_fx",
    "epoch_loop.batch_progress.current.ready",
    "epoch_loop.batch_progress.increment_completed",
    "epoch_loop.batch_progress.is_last_batch",
    "epoch_loop.batch_progress.total.ready",
    "epoch_loop.on_iteration_done",
    "epoch_loop.restarted_on_train_batch_end",
    "epoch_loop.restarting",
    "epoch_loop.val_loop.on_iteration_done",
    "epoch_progress.increment_completed",
    "epoch_progress.increment_processed",
    "epoch_progress.total.processed",
    "max_batches",
    "on_iteration_done",
    "restarted_mid_epoch",
    "restarted_on_epoch_end",
)
_SAVED_PROGRESS = "epoch_loop.batch_progress"


class BatchCounts(NamedTuple):
    in_run: int
    in_epoch: int


def is_trainers_call(caller: FrameType) -> bool:
    """Whether the Trainer's own loop called `iter()`. Users get the same loader from `trainer.train_dataloader`,
    and no hook runs around the Trainer's call, so only the caller tells them apart."""
    return caller.f_globals.get("__name__") in [f"{package}.utilities.combined_loader" for package in PACKAGES]


class FitLoop:
    """A Trainer's training loop: its counters, and the fetcher that reads its loaders."""

    def __init__(self, trainer: Any) -> None:
        self._trainer: Any = weakref.proxy(trainer)
        self.package = _package_of(trainer)
        require_version(self.package, _OLDEST, _TOO_NEW)
        require_names(self.package, trainer, _TRAINER_NAMES)
        require_names(self.package, trainer.fit_loop, _FIT_LOOP_NAMES)
        fetchers = import_module(f"{self.package.__name__}.loops.fetchers")
        require_names(self.package, fetchers, ["_DataLoaderIterDataFetcher"])
        self._fetcher_for_modules = fetchers._DataLoaderIterDataFetcher
        self._usual_lengths: tuple[Any, Any] | None = None  # While the current epoch has another length.

    def check_fetcher(self) -> None:
        """The fetcher and its iterator exist only once the loaders are set up."""
        prefetched = () if self.module_fetches else ("batches",)
        require_names(self.package, self._fetcher, ("done", "iterator", "length", *prefetched))
        require_names(self.package, self._trainer, ["val_check_batch"])
        combined = self._loop._combined_loader
        require_names(self.package, combined, ("_iterator", "_mode"))
        if combined._mode == "max_size_cycle":
            require_names(self.package, combined._iterator, ["_consumed"])
        if _SAVED_PROGRESS not in self._loop.state_dict():
            raise missing_name(self.package, f"checkpoint['loops']['fit_loop']['{_SAVED_PROGRESS}']")

    @property
    def _loop(self) -> Any:
        return self._trainer.fit_loop

    @property
    def _progress(self) -> Any:
        return self._loop.epoch_loop.batch_progress

    @property
    def _fetcher(self) -> Any:
        return self._loop._data_fetcher

    @property
    def module_fetches(self) -> bool:
        """Whether `training_step` takes `dataloader_iter`. Lightning then prefetches nothing."""
        return isinstance(self._fetcher, self._fetcher_for_modules)

    @property
    def out_of_batches(self) -> bool:
        return self._fetcher is not None and bool(self._fetcher.done)

    @property
    def on_last_batch(self) -> bool:
        return bool(self._progress.is_last_batch or self._progress.current.ready == self._trainer.num_training_batches)

    @property
    def on_last_batch_of_window(self) -> bool:
        """By Lightning's own count of the accumulation window."""
        return not self._loop._should_accumulate()

    @property
    def earlier_batches(self) -> BatchCounts:
        """How many came before the current one."""
        return BatchCounts(self._progress.total.ready - 1, self._progress.current.ready - 1)

    @property
    def epochs_ended(self) -> int:
        return int(self._loop.epoch_progress.total.processed)

    @property
    def logged_step(self) -> int:
        """The step under which loggers record the current batch."""
        return int(self._loop.epoch_loop._batches_that_stepped)

    @property
    def logs_this_batch(self) -> bool:
        return bool(self._trainer._logger_connector.should_update_logs)

    @property
    def cycled_loaders(self) -> list[bool] | None:
        """Under "max_size_cycle", which loaders have run out in this epoch. Lightning sees changes to the list."""
        combined = self._loop._combined_loader
        if combined is None or combined._iterator is None or combined._mode != "max_size_cycle":
            return None
        flags: list[bool] = combined._iterator._consumed
        return flags

    @property
    def requeue_signal(self) -> int | None:
        """Under SLURM, the signal on which all ranks save a checkpoint together."""
        cluster = self._trainer._accelerator_connector.cluster_environment
        slurm = import_module(f"{self.package.__name__}.plugins.environments").SLURMEnvironment
        return int(cluster.requeue_signal) if isinstance(cluster, slurm) and cluster.auto_requeue else None

    def show_in_progress_bar(self, metrics: dict[str, int]) -> None:
        # `pl_module.log` would cost a fast step more than all the rest.
        self._trainer._logger_connector._progress_bar_metrics.update(metrics)

    def restart_fetcher(self) -> None:
        """Throw the prefetched batch away, and call `iter()` on the loaders again."""
        iter(self._fetcher)

    def end_epoch_with_the_stream(self) -> None:
        """Called as each batch starts. If Lightning knows a length, it trusts that and does not prefetch.

        But a stream may be shorter than `limit_train_batches`, and the rest of a resumed pass may be longer or
        shorter than Lightning's count says. So we read one batch ahead, and move the epoch's end to match.
        """
        fetcher, combined, ready = self._fetcher, self._loop._combined_loader, self._progress.current.ready
        if fetcher.length is None:
            return
        limit = self._trainer.limit_train_batches
        if isinstance(limit, float):
            limit = math.inf if limit == 1 else fetcher.length
        if self.module_fetches:  # The module finds the end by itself.
            fetcher.length = min(limit, sys.maxsize)
            self._extend_epoch_past(ready)
            return
        upcoming = next(combined, None) if ready < limit else None
        self._progress.is_last_batch = fetcher.done = upcoming is None
        if upcoming is None:
            self._set_epoch_length(ready)
        else:
            fetcher.iterator = chain([upcoming], iter(combined.__next__, None))
            self._extend_epoch_past(ready)

    def keep_resumed_epoch_open(self) -> None:
        """With more ranks than before, the count of batches may have reached the new length in mid-pass."""
        if self._loop.epoch_loop.restarting and not self._progress.is_last_batch:
            self._extend_epoch_past(self._progress.current.ready)

    def _extend_epoch_past(self, batches: int) -> None:
        if batches >= self._loop.max_batches:
            self._set_epoch_length(batches + 1)

    def _set_epoch_length(self, batches: int) -> None:
        trainer = self._trainer
        if self._usual_lengths is None:
            self._usual_lengths = self._loop.max_batches, trainer.val_check_batch
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch == self._loop.max_batches:
            trainer.val_check_batch = batches
        self._loop.max_batches = batches

    def restore_epoch_length(self) -> None:
        if self._usual_lengths is not None:
            (self._loop.max_batches, self._trainer.val_check_batch), self._usual_lengths = self._usual_lengths, None

    def leave_finished_epoch(self) -> None:
        """After a resume from an epoch's last batch, start the next epoch in the ordinary way.

        Lightning would run it without counting its start, and after one more resume would add a whole epoch.
        """
        loop, epoch_loop = self._loop, self._loop.epoch_loop
        if not (epoch_loop.restarting and self._progress.is_last_batch):
            return
        if loop.restarted_on_epoch_end:
            loop.epoch_progress.increment_completed()
        elif not loop.restarted_mid_epoch:
            return
        elif epoch_loop.restarted_on_train_batch_end:
            self._progress.increment_completed()
            epoch_loop._batches_that_stepped += 1
        elif epoch_loop._should_check_val_fx(self._fetcher):
            return  # Lightning finishes the validation, and then the epoch.
        else:
            loop.epoch_progress.increment_processed()
            loop.epoch_progress.increment_completed()
        for each in (loop, epoch_loop, epoch_loop.val_loop):
            each.on_iteration_done()


class SavedProgress:
    """The batch counters in a checkpoint that is about to be written.

    Lightning counts a batch four times: as ready, started, processed and completed.
    """

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint["loops"]["fit_loop"][_SAVED_PROGRESS]
        self._counters = self._saved["total"], self._saved["current"]

    @property
    def has_unprocessed_batch(self) -> bool:
        return bool(self._saved["current"]["ready"] > self._saved["current"]["processed"])

    @property
    def processed(self) -> BatchCounts:
        return BatchCounts(*(counter["processed"] for counter in self._counters))

    def wind_back_to(self, counts: BatchCounts) -> None:
        for counter, count in zip(self._counters, counts, strict=True):
            counter.update(dict.fromkeys(counter, count))
        self._saved["is_last_batch"] = False

    def finish_batch(self) -> None:
        """Set the counters to what they are in `on_train_batch_end`."""
        for counter in self._counters:
            counter.update(started=counter["ready"], processed=counter["ready"], completed=counter["ready"] - 1)


class LoaderInterceptor:
    """Takes the place of `Strategy.process_dataloader`, which sees every loader before the Trainer uses it."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._replace: weakref.WeakMethod[Any] | None = None

    @classmethod
    def install(cls, trainer: Any, replace: Any) -> None:
        """`replace` is a method that takes a loader, and returns the one to use."""
        if not isinstance(trainer.strategy.process_dataloader, cls):
            trainer.strategy.process_dataloader = cls(trainer.strategy)
        trainer.strategy.process_dataloader._replace = weakref.WeakMethod(replace)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_replace": None}

    def __call__(self, loader: Any) -> Any:
        if self._replace is not None and (replace := self._replace()) is not None:
            loader = replace(loader)
        return type(self._strategy).process_dataloader(self._strategy, loader)


class _CheckedEstimate(property):
    """Marks the property as ours, so that it is wrapped once."""


def refuse_unknown_step_count(trainer: Any, callback_class: type) -> None:
    """Make `estimated_stepping_batches` raise where it would give -1, for Trainers that have such a callback.

    No hook runs when it is read, and a property can only be replaced on the class.
    """
    trainer_class = _package_of(trainer).Trainer
    original = trainer_class.estimated_stepping_batches
    if isinstance(original, _CheckedEstimate):
        return

    def estimate(trainer: Any) -> Any:
        steps = original.fget(trainer)
        if steps == -1 and any(isinstance(callback, callback_class) for callback in trainer.callbacks):
            raise SetupError(
                "A deduplicated stream has no length, so trainer.estimated_stepping_batches would be -1, which "
                "ruins a learning-rate schedule. Pass sized=True to DedupIterableDataset, or give the Trainer "
                "max_steps."
            )
        return steps

    trainer_class.estimated_stepping_batches = _CheckedEstimate(estimate, doc=original.__doc__)


def _package_of(trainer: Any) -> ModuleType:
    loaded = (sys.modules[name] for name in PACKAGES if name in sys.modules)
    return next(package for package in loaded if isinstance(trainer, package.Trainer))
