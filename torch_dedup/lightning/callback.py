"""Commits what the optimizer has consumed, and keeps the dedup state in the Trainer's checkpoints."""

import os
import posixpath
import sys
import warnings
import weakref
from collections import Counter
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import torch

from torch_dedup.errors import SetupError
from torch_dedup.lightning.commits import NO_PASS, CommitTracker
from torch_dedup.lightning.internals import PACKAGES, FitLoop, LoaderInterceptor, refuse_unknown_step_count
from torch_dedup.lightning.loaders import EvaluationLoader, SessionLoader, TrainingLoader, is_dedup_loader
from torch_dedup.lightning.signals import DeferredSignals
from torch_dedup.loading.launcher import Launcher
from torch_dedup.loading.session import RANK_TIMEOUT, Session
from torch_dedup.log.checkpoints import LOG_FOLDER
from torch_dedup.planning.stats import Stats

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # The two packages have separate classes, and LightningCLI checks for its own.
    _packages = [name for name in PACKAGES if name in sys.modules]
    _bases = tuple(import_module(name).Callback for name in _packages or ["lightning.pytorch"])
    _Callback = type("_Callback", _bases, {})


class _State(TypedDict):
    """What a checkpoint holds. The keys are a stored format."""

    loaders: list[dict[str, Any]]  # Each train loader's state.
    owed: list[int]  # For each, the last pass that had batches carried over into the next epoch, or -1.
    cycled: list[bool] | None  # Under "max_size_cycle", which loaders had run out in this epoch.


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
        self._sessions: list[Session] = []  # One for each train loader.
        self._evaluation_loaders: weakref.WeakSet[SessionLoader] = weakref.WeakSet()
        self._loaded: _State | None = None  # From the checkpoint, until training starts.
        self._log_folders: list[str] = []  # Where that checkpoint's log may be.
        self._fetched_before_load = False
        self._signals: DeferredSignals | None = None  # While training runs.

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in vars(self) if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_afresh()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._trainer() is not trainer:
            self._start_afresh()
            self._loop = FitLoop(trainer)
            self._trainer, self._tracker = weakref.ref(trainer), CommitTracker(trainer, self._loop)
        LoaderInterceptor.install(trainer, self._replace_loader)
        refuse_unknown_step_count(trainer, DedupCallback)
        if stage == "fit":
            self._tracker.forget_loaders()

    def _replace_loader(self, loader: Any) -> Any:
        trainer = self._trainer()
        loader = loader.original if isinstance(loader, SessionLoader) else loader
        if trainer is None or not is_dedup_loader(loader):
            return loader
        tracker, launcher = self._tracker, Launcher(loader)
        # Tensor-parallel ranks have the same data-parallel rank, and so get the same batches.
        replica = (trainer.distributed_sampler_kwargs or {}).get("rank")
        options: dict[str, Any] = {"replica": replica, "rank_timeout": self.rank_timeout}
        if not trainer.training:
            evaluation = EvaluationLoader(loader, launcher, Session(launcher.dataset.key, logged=False, **options))
            self._evaluation_loaders.add(evaluation)
            return evaluation
        if tracker.iterated:  # Lightning is reloading the train loaders, and this is the first.
            tracker.forget_loaders()
        index = len(tracker.loaders)
        if index == len(self._sessions):
            wal_dir = self.wal_dir or getattr(loader, "wal_dir", None) or _beside_checkpoints(trainer)
            self._sessions.append(Session(launcher.dataset.key, wal_dir, **options))
            self._restore(index)
        training = TrainingLoader(loader, launcher, self._sessions[index])
        tracker.add(training)
        return training

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        path = str(trainer.ckpt_path or "")
        self._log_folders = [posixpath.join(posixpath.dirname(path), LOG_FOLDER)] if path else []
        if self.state_key not in checkpoint["callbacks"]:
            _warn_once(
                trainer,
                f"{path or 'The checkpoint'} was saved without DedupCallback, so it does not say which records "
                "were trained on. Resuming with an empty set: they may be trained on once more.",
            )
            self.load_state_dict(_empty_state())

    def load_state_dict(self, state_dict: Any) -> None:
        self._loaded = state_dict
        for index in range(len(self._sessions)):
            self._restore(index)
        # FSDP and DeepSpeed restore callbacks late, perhaps after Lightning has fetched a batch.
        self._fetched_before_load = bool(self._sessions) and self._tracker.iterated

    def _restore(self, index: int) -> None:
        if self._loaded is None:
            return
        session = self._sessions[index]
        if index < len(self._loaded["loaders"]):
            session.load_state_dict(self._loaded["loaders"][index], self._log_folders)
            self._tracker.carried_passes[session] = self._loaded["owed"][index]
            self._update_stats()
        else:
            session.reset()
            self._tracker.carried_passes[session] = NO_PASS

    def state_dict(self) -> Any:
        if not self._sessions:
            return self._loaded or _empty_state()
        tracker = self._tracker
        tracker.catch_up()
        embed = None if self.embed == "auto" else bool(self.embed)
        return _State(
            loaders=[session.state_dict(embed, global_step=self._trainer().global_step) for session in self._sessions],
            owed=[tracker.carried_passes.get(session, NO_PASS) for session in self._sessions],
            cycled=tracker.cycled_at_commit,
        )

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._sessions:
            self._tracker.correct_saved_counts(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loaders, loaded = self._tracker.loaders, self._loaded
        if not loaders:
            raise SetupError(
                "DedupCallback found no train loader whose dataset is a DedupIterableDataset. Use "
                "DataLoader(DedupIterableDataset(source), ...), or remove the callback."
            )
        if loaded is not None and len(loaded["loaders"]) not in (0, len(loaders)):
            raise SetupError(
                f"The checkpoint has the state of {len(loaded['loaders'])} dedup loaders, and this run has "
                f"{len(loaders)}. Resume with the same train loaders, in the same order."
            )
        self._start_tracking()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loaded is not None:  # A tuner callback has just run the loop, and restored a checkpoint.
            self._start_tracking()

    def _start_tracking(self) -> None:
        if self._fetched_before_load:
            self._loop.restart_fetcher()
        self._tracker.start(self._loaded["cycled"] if self._loaded else None)
        self._loaded, self._fetched_before_load = None, False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._defer_signals(trainer)  # Only now has every `on_train_start` had its turn to set a handler.
        self._tracker.start_batch()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._signals is not None:
            self._signals.optimizer_is_stepping = True

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._tracker.end_batch()
        self._report(trainer, to_loggers=self._loop.logs_this_batch)
        self._defer_signals(trainer).run_after_batch()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._signals is not None:
            self._signals.run_pending()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._tracker.catch_up()
        if self._tracker.source_is_empty and trainer.max_epochs == -1:
            _warn_once(trainer, "The source has no record left to train on, so training stops before max_steps.")
            trainer.should_stop = True
        self._report(trainer, to_loggers=True)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if (signals := self._stop_deferring_signals()) is not None:
            signals.run_pending()

    def _defer_signals(self, trainer: Any) -> DeferredSignals:
        if self._signals is None:
            self._signals = DeferredSignals(trainer, self._loop.requeue_signal)
        return self._signals

    def _stop_deferring_signals(self) -> DeferredSignals | None:
        signals, self._signals = self._signals, None
        if signals is not None:
            signals.uninstall()
        return signals

    def _update_stats(self) -> None:
        self.stats = Stats(*map(sum, zip(*(session.stats for session in self._sessions), strict=True)))

    def _report(self, trainer: Any, to_loggers: bool) -> None:
        self._update_stats()
        stats = self.stats
        self._loop.show_in_progress_bar({"dedup/kept": stats.unique, "dedup/dropped": stats.records - stats.unique})
        if to_loggers:
            totals: Counter[str] = Counter()
            for session in self._sessions:
                totals.update(session.metrics())
            metrics = {f"dedup/{name}": count for name, count in totals.items()}
            trainer.callback_metrics.update({name: torch.tensor(count) for name, count in metrics.items()})
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=self._loop.logged_step)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release(f"Rank {trainer.global_rank} failed: {exception!r}" if isinstance(exception, Exception) else None)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._release()

    def _release(self, failure: str | None = None) -> None:
        """Let the workers go. The sessions stay, for a later `save_checkpoint` or `fit`."""
        self._stop_deferring_signals()
        if self._sessions:
            self._tracker.finish()
        for session in (*self._sessions, *(loader.session for loader in self._evaluation_loaders)):
            session.stop(failure)


def _empty_state() -> _State:
    return _State(loaders=[], owed=[], cycled=None)


def _beside_checkpoints(trainer: Any) -> str | None:
    folders = [getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks]
    return next((posixpath.join(str(folder), LOG_FOLDER) for folder in folders if folder), None)


def _warn_once(trainer: Any, message: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(message, stacklevel=2)
