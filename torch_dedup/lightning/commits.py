"""Follows a Trainer's loop, commits the batches that the weights hold, and ends passes with their epochs."""

import weakref
from typing import Any

from torch_dedup.errors import SetupError
from torch_dedup.lightning.internals import BatchCounts, FitLoop, SavedProgress
from torch_dedup.lightning.loaders import TrainingLoader
from torch_dedup.lightning.steps import StepWatcher, strategy_accumulates
from torch_dedup.loading.session import Session

NO_PASS = -1


class CommitTracker:
    """Counts the Trainer's batches since its last `iter()`. The n-th holds each loader's n-th batch, if it had one.

    An epoch can end with gradients that wait for a step of the next epoch: under manual optimization, and under a
    strategy that counts windows across epochs. We call its last batches *carried over*. Their pass ends with the epoch,
    but they are committed only at that step. A checkpoint has no gradients, so a resume gives them again first.
    """

    def __init__(self, trainer: Any, loop: FitLoop) -> None:
        self._trainer, self._loop = weakref.proxy(trainer), loop
        self.loaders: list[TrainingLoader] = []
        self.iterated = False  # Since the loaders were last set up.
        # Both go into checkpoints.
        self.carried_passes: dict[Session, int] = {}  # The last pass that had batches carried over.
        self.cycled_at_commit: list[bool] | None = None

        self._steps: StepWatcher | None = None  # While training runs.
        self._batches_before_iter: dict[Session, int] = {}
        self._started = self._committed = 0
        self._in_batch = False
        self._logged_step = 0
        self._window_start: BatchCounts | None = None  # Lightning's counts before the first uncommitted batch.
        self._epochs_ended = self._empty_epochs = 0
        self._passes_ended = self._carrying_over = self._has_stray_gradients = False

    @property
    def _has_uncommitted(self) -> bool:
        return self._started > self._committed

    @property
    def source_is_empty(self) -> bool:
        return self._empty_epochs >= 2  # One empty epoch may be the remainder of a resumed pass.

    def forget_loaders(self) -> None:
        self.loaders, self.iterated = [], False

    def add(self, loader: TrainingLoader) -> None:
        session = loader.session
        loader.on_iter = lambda: self._restart(session)
        loader.is_replaying = lambda: session.pass_index <= self.carried_passes.get(session, NO_PASS)
        self.loaders.append(loader)

    def _restart(self, session: Session) -> None:
        """Lightning has called `iter()`: to go on with the pass, or to cycle a loader that ran out first."""
        self.iterated = True
        cycled = self._loop.cycled_loaders
        if session.exhausted and cycled and not all(cycled):
            session.end_pass()
            return
        if self._has_stray_gradients:
            raise SetupError(
                f"An epoch ended early, while {type(self._trainer.strategy).__name__} held gradients of batches "
                "that would now come again. End epochs with limit_train_batches, not with a -1 from "
                "on_train_batch_start."
            )
        if not self._carrying_over:
            session.rewind()
        self._batches_before_iter[session] = max(session.committed, session.pass_start)
        self._started = self._committed = 0
        self._passes_ended, self.cycled_at_commit = False, None

    def start(self, saved_cycled: list[bool] | None) -> None:
        """Training starts, or goes on from a checkpoint."""
        self._loop.check_fetcher()
        self._loop.leave_finished_epoch()
        self._loop.keep_resumed_epoch_open()
        self._epochs_ended = self._loop.epochs_ended
        self._in_batch, self._window_start = False, None
        cycled = self._loop.cycled_loaders
        if cycled and len(cycled) > 1 and any(loader.launcher.dataset.scope == "run" for loader in self.loaders):
            raise SetupError(
                "With several train loaders Lightning restarts the shorter ones, and one with scope='run' has "
                "nothing more to give, which would end the epoch early. Use CombinedLoader(loaders, 'max_size')."
            )
        if cycled and saved_cycled and len(saved_cycled) == len(cycled):
            self.cycled_at_commit = saved_cycled
            cycled[:] = [now or before for now, before in zip(cycled, saved_cycled, strict=True)]
        if self._steps is not None:
            self._steps.close()
        self._steps = StepWatcher(self._trainer, self._commit)

    def finish(self) -> None:
        self.catch_up()
        self._loop.restore_epoch_length()
        if self._steps is not None:
            self._steps.close()
        # Another `fit` starts without gradients.
        self._steps, self._carrying_over, self._has_stray_gradients = None, False, False

    def start_batch(self) -> None:
        self._in_batch, self._logged_step = True, self._loop.logged_step
        if not self._has_uncommitted:
            self._window_start = self._loop.earlier_batches
        self._started += 1
        self._loop.end_epoch_with_the_stream()
        if self._steps is not None:
            self._steps.tell_deepspeed(steps_now=self._loop.on_last_batch_of_window or self._loop.on_last_batch)

    def end_batch(self) -> None:
        if not self._in_batch:
            self._skip_batch()
        self.catch_up()
        self._in_batch = False

    def _skip_batch(self) -> None:
        """For a batch of None, Lightning calls no start hook and takes no step, not even at a window's end."""
        no_gradients = not (self._has_uncommitted or self._carrying_over)
        self.start_batch()
        if no_gradients or (self._lightning_accumulates and self._loop.on_last_batch_of_window):
            self._commit()

    @property
    def _lightning_accumulates(self) -> bool:
        """Only then does an epoch's last batch always get a step."""
        return self._trainer.lightning_module.automatic_optimization and not strategy_accumulates(self._trainer)

    def catch_up(self) -> None:
        """Act on what the loop has done. Another callback may save before our hook has run."""
        if self._steps is None:
            return
        self._steps.poll()
        if self._loop.epochs_ended != self._epochs_ended:
            self._epochs_ended = self._loop.epochs_ended
            self._end_epoch()
            self._loop.restore_epoch_length()
        elif self._in_batch and not self._has_uncommitted and self._loop.on_last_batch:
            self._end_passes()  # With `dataloader_iter`, the last batch is known only after its step.

    def _trained_batches(self, session: Session) -> int:
        """How many of all the session's batches the module has had. Any others are prefetched."""
        if self._loop.module_fetches:
            return session.delivered
        return min(self._batches_before_iter[session] + self._started, session.delivered)

    def _commit(self) -> None:
        if not self._has_uncommitted:
            return
        self._committed, self._carrying_over = self._started, False
        for loader in self.loaders:
            session = loader.session
            session.commit(self._trained_batches(session) - session.committed, step=self._logged_step)
        cycled = self._loop.cycled_loaders
        self.cycled_at_commit = list(cycled) if cycled else None
        if self._loop.on_last_batch:
            self._end_passes()

    def _end_passes(self, carry_over: bool = False) -> None:
        if self._passes_ended:
            return
        self._passes_ended, self.cycled_at_commit = True, None
        for loader in self.loaders:
            session = loader.session
            count = self._trained_batches(session) if carry_over else session.committed
            # A pass that Lightning began only to fill a batch that never came has not happened.
            if count > session.pass_start or session.exhausted:
                if carry_over:
                    self.carried_passes[session] = session.pass_index
                session.end_pass(count)

    def _end_epoch(self) -> None:
        self._in_batch = False
        complete = self._loop.out_of_batches
        self._empty_epochs = self._empty_epochs + 1 if complete and not self._started else 0
        if not self._has_uncommitted:
            if complete:
                self._end_passes(carry_over=self._carrying_over)
        elif not complete:
            # These batches will come again, so their gradients must not wait for a step as well.
            self._trainer.lightning_module.zero_grad()
            self._carrying_over = False
            self._has_stray_gradients = strategy_accumulates(self._trainer)  # It keeps them out of our reach.
        elif not self._lightning_accumulates:
            self._end_passes(carry_over=True)
            self._committed, self._carrying_over = self._started, True

    def correct_saved_counts(self, checkpoint: dict[str, Any]) -> None:
        """Make Lightning's batch counts in a checkpoint those of the batches that its weights hold."""
        if not self.loaders:
            return
        if self._steps is not None and strategy_accumulates(self._trainer):
            self._steps.check_steps_are_visible()
        saved = SavedProgress(checkpoint)
        if self._has_uncommitted and self._window_start is not None:
            saved.wind_back_to(self._window_start)
        elif self._in_batch:
            saved.finish_batch()  # An exception came after the step.
        elif not self._passes_ended and (saved.has_unprocessed_batch or self._loop.out_of_batches):
            # Lightning has counted a batch, or marked it as the last, and no hook has seen it yet.
            saved.wind_back_to(saved.processed)
