"""Commits what the optimizer has consumed, and keeps the dedup state in the Trainer's checkpoints."""

import os
import posixpath
import sys
import traceback
import warnings
import weakref
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import torch

from torch_dedup.errors import SetupError
from torch_dedup.lightning.loaders import EvaluationLoader, StandIn, TrainingLoader, is_dedup_loader
from torch_dedup.lightning.tracker import Tracker
from torch_dedup.log.checkpoints import LOG_FOLDER
from torch_dedup.pipeline.launcher import Launcher
from torch_dedup.pipeline.session import RANK_TIMEOUT, Session
from torch_dedup.pipeline.stats import Stats

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # The two packages have separate classes, and LightningCLI checks for its own.
    _packages = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    _bases = tuple(import_module(name).Callback for name in _packages or ["lightning.pytorch"])
    _Callback = type("_Callback", _bases, {})


class DedupCallback(_Callback):
    """Makes the Trainer's `DedupIterableDataset`s exact across ranks, checkpoints and resumes.

    Args:
        wal_dir: A folder or fsspec URL for the log. By default, `dedup/` beside the checkpoints.
        embed: Whether a checkpoint carries the log itself. "auto" does so up to about a million records.
        rank_timeout: Seconds to wait for a rank that is silent or has not begun to iterate.
    """

    def __init__(
        self,
        wal_dir: str | os.PathLike[str] | None = None,
        *,
        embed: bool | Literal["auto"] = "auto",
        rank_timeout: float = RANK_TIMEOUT,
    ) -> None:
        if embed not in (True, False, "auto"):
            raise SetupError(f"embed= is True, False or 'auto', not {embed!r}.")
        self.wal_dir = None if wal_dir is None else os.fspath(wal_dir)
        self.embed, self.rank_timeout = embed, rank_timeout
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.stats = Stats()  # The current pass's counts, or the last one's totals, over all train loaders.
        self._trainer: Any = lambda: None
        self._tracker: Tracker | None = None
        self._sessions: list[Session] = []
        self._evaluation_loaders: weakref.WeakSet[StandIn] = weakref.WeakSet()
        self._saved: dict[str, Any] | None = None  # From the checkpoint, until training starts.
        self._search: list[str] = []
        self._stale_fetcher = False
        self._hooks: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in vars(self) if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_afresh()

    def _update_stats(self) -> None:
        self.stats = Stats(*map(sum, zip(*(session.stats for session in self._sessions), strict=True)))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._trainer() is not trainer:
            self._start_afresh()
            self._trainer, self._tracker = weakref.ref(trainer), Tracker(trainer)
        if not isinstance(trainer.strategy.process_dataloader, _Interceptor):
            trainer.strategy.process_dataloader = _Interceptor(trainer.strategy)
        trainer.strategy.process_dataloader.callback = weakref.ref(self)
        if stage == "fit":
            self._track.loaders, self._track.iterated = [], False

    @property
    def _track(self) -> Tracker:
        assert self._tracker is not None
        return self._tracker

    def _stand_in(self, loader: Any) -> Any:
        loader = loader.original if isinstance(loader, StandIn) else loader
        if not is_dedup_loader(loader):
            return loader
        trainer, tracker, launcher = self._trainer(), self._track, Launcher(loader)
        # Tensor-parallel ranks have the same data-parallel rank, and so get the same batches.
        replica = (trainer.distributed_sampler_kwargs or {}).get("rank")
        options: dict[str, Any] = {"replica": replica, "rank_timeout": self.rank_timeout}
        if not trainer.training:
            evaluation = EvaluationLoader(loader, launcher, Session(launcher.dataset.key, logged=False, **options))
            self._evaluation_loaders.add(evaluation)
            return evaluation
        _warn_of_no_length(trainer)
        if tracker.iterated:
            tracker.loaders, tracker.iterated = [], False
        index = len(tracker.loaders)
        if index == len(self._sessions):
            wal_dir = self.wal_dir or getattr(loader, "wal_dir", None) or _beside_checkpoints(trainer)
            self._sessions.append(Session(launcher.dataset.key, wal_dir, **options))
            tracker.owed.append(-1)
            self._restore(index)
        training = TrainingLoader(loader, launcher, self._sessions[index])
        training.restarted = tracker.restarted
        tracker.loaders.append(training)
        if self._saved is not None and index < len(self._saved["owed"]):
            training.owed_pass = self._saved["owed"][index]
        return training

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        path = str(trainer.ckpt_path or "")
        self._search = [posixpath.join(posixpath.dirname(path), LOG_FOLDER)] if path else []
        if self.state_key not in checkpoint["callbacks"]:
            _warn_once(
                trainer,
                f"{path or 'The checkpoint'} was saved without DedupCallback, so it does not say which records "
                "were trained on. Resuming with an empty set: they may be trained on once more.",
            )
            self.load_state_dict(_no_state())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
        for index in range(len(self._sessions)):
            self._restore(index)
        # FSDP and DeepSpeed restore callbacks late, perhaps after Lightning has fetched a batch.
        self._stale_fetcher = self._track.iterated
        for loader, owed in zip(self._track.loaders, state_dict["owed"], strict=False):
            loader.owed_pass = owed

    def _restore(self, index: int) -> None:
        if self._saved is None:
            return
        if index < len(self._saved["loaders"]):
            self._sessions[index].load_state_dict(self._saved["loaders"][index], self._search)
            self._track.owed[index] = self._saved["owed"][index]
            self._update_stats()
        else:
            self._sessions[index].reset()
            self._track.owed[index] = -1

    def state_dict(self) -> dict[str, Any]:
        if not self._sessions:
            return self._saved or _no_state()
        trainer, tracker = self._trainer(), self._track
        tracker.catch_up()
        embed = None if self.embed == "auto" else bool(self.embed)
        states = [session.state_dict(embed, global_step=trainer.global_step) for session in self._sessions]
        return {"loaders": states, "owed": list(tracker.owed), "cycled": tracker.cycled}

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._tracker is not None:
            self._tracker.save(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        tracker, saved = self._track, self._saved
        if not tracker.loaders:
            raise SetupError(
                "DedupCallback found no train loader whose dataset is a DedupIterableDataset. Use "
                "DataLoader(DedupIterableDataset(source), ...), or remove the callback."
            )
        if saved is not None and len(saved["loaders"]) not in (0, len(tracker.loaders)):
            raise SetupError(
                f"The checkpoint has the state of {len(saved['loaders'])} dedup loaders, and this run has "
                f"{len(tracker.loaders)}. Resume with the same train loaders, in the same order."
            )
        self._follow(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._saved is not None:  # A tuner callback has just run the loop, and restored a checkpoint.
            self._follow(trainer)

    def _follow(self, trainer: Any) -> None:
        tracker = self._track
        if self._stale_fetcher:
            iter(trainer.fit_loop._data_fetcher)
        tracker.begin(self._saved["cycled"] if self._saved else None)
        self._saved, self._stale_fetcher = None, False
        self._remove_hooks()
        # The hook fires before `global_step` moves, and also for a raw optimizer, which never moves it.
        self._hooks = [
            optimizer.register_step_post_hook(tracker.stepped)
            for optimizer in trainer.optimizers
            if isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "_optimizer_step_post_hooks")
        ]

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._track.start_batch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._track.end_batch()
        self._report(trainer, to_loggers=trainer._logger_connector.should_update_logs)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._track.catch_up()
        if self._track.found_nothing and trainer.max_epochs == -1:
            _warn_once(trainer, "The source has no record left to train on, so training stops before max_steps.")
            trainer.should_stop = True
        self._report(trainer, to_loggers=True)

    def _report(self, trainer: Any, to_loggers: bool) -> None:
        # `pl_module.log` would cost a fast step more than all the rest.
        self._update_stats()
        stats = self.stats
        metrics = {"dedup/kept": stats.unique, "dedup/dropped": stats.records - stats.unique}
        trainer._logger_connector._progress_bar_metrics.update(metrics)
        if to_loggers:
            metrics |= {"dedup/duplicates": stats.duplicates, "dedup/excluded": stats.excluded}
            trainer.callback_metrics.update({name: torch.tensor(count) for name, count in metrics.items()})
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release(f"Rank {trainer.global_rank} failed: {exception!r}" if isinstance(exception, Exception) else None)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._release()

    def _release(self, failure: str | None = None) -> None:
        """Let the workers go. The sessions stay, for a later `save_checkpoint` or `fit`."""
        self._remove_hooks()
        if self._tracker is not None:
            self._tracker.finish()
        for session in (*self._sessions, *(loader.session for loader in self._evaluation_loaders)):
            session.stop(failure)

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class _Interceptor:
    """Takes the place of `Strategy.process_dataloader`, which sees every loader before the Trainer uses it."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.callback: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "callback": None}

    def __call__(self, loader: Any) -> Any:
        callback = self.callback and self.callback()
        if callback is not None and callback._trainer() is not None:
            loader = callback._stand_in(loader)
        return type(self._strategy).process_dataloader(self._strategy, loader)


def _no_state() -> dict[str, Any]:
    return {"loaders": [], "owed": [], "cycled": None}


def _warn_of_no_length(trainer: Any) -> None:
    asked = any(frame.f_code.co_name == "estimated_stepping_batches" for frame, _ in traceback.walk_stack(None))
    if asked and trainer.max_steps == -1 and not isinstance(trainer.limit_train_batches, int):
        _warn_once(
            trainer,
            "A deduplicated stream has no length, so trainer.estimated_stepping_batches is -1, which ruins a "
            "learning-rate schedule. Set Trainer(max_steps=...); dataset.count() gives the number of records.",
        )


def _beside_checkpoints(trainer: Any) -> str | None:
    folders = [getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks]
    return next((posixpath.join(str(folder), LOG_FOLDER) for folder in folders if folder), None)


def _warn_once(trainer: Any, message: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(message, stacklevel=2)
