"""Follows a Trainer's loop, to know which batches the weights hold and where passes end."""

import math
import weakref
from itertools import chain
from typing import Any

from torch_dedup.errors import SetupError
from torch_dedup.lightning.loaders import TrainingLoader
from torch_dedup.pipeline.session import Session


class Tracker:
    """The n-th training batch since the fetcher started holds each loader's n-th batch, if it had one."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.proxy(trainer)
        self.loaders: list[TrainingLoader] = []
        self.iterated = False  # Since the loaders were last set up.
        self.owed: list[int] = []
        self._bases: dict[Session, int] = {}
        self._started = self._committed = 0
        self._in_batch = False
        self._global_step = self._epochs = self._empty_epochs = 0
        self._running = False
        self._safe: tuple[int, int] | None = None  # Batches in the run and the epoch, at the last commit.
        self.cycled: list[bool] | None = None
        self._passes_ended = False
        # Under manual optimization, the gradients of an epoch's last batches may wait for the next epoch's step.
        self._carrying = False

    @property
    def _loop(self) -> Any:
        return self._trainer.fit_loop

    @property
    def _progress(self) -> Any:
        return self._loop.epoch_loop.batch_progress

    @property
    def _cycle_flags(self) -> list[bool] | None:
        """Under "max_size_cycle", which loaders have run out in this epoch."""
        combined = self._loop._combined_loader
        return None if combined is None else getattr(combined._iterator, "_consumed", None)

    def restarted(self, loader: TrainingLoader) -> None:
        """Lightning has called `iter()`: to go on with the pass, or to cycle a loader that ran out first."""
        self.iterated = True
        session, flags = loader.session, self._cycle_flags
        if session.exhausted and flags and not all(flags):
            session.end_pass()
            return
        if not self._carrying:
            session.rewind()
        self._bases[session] = max(session.committed, session.pass_start)
        self._started = self._committed = 0
        self._passes_ended = False
        self.cycled = None

    def begin(self, cycled: list[bool] | None) -> None:
        self._global_step = self._trainer.global_step
        self._in_batch = False
        self._safe = None
        self._leave_finished_epoch()
        self._epochs, self._running = self._loop.epoch_progress.total.processed, True
        flags = self._cycle_flags
        if flags and len(flags) > 1 and any(loader.launcher.rules.scope == "run" for loader in self.loaders):
            raise SetupError(
                "With several train loaders Lightning restarts the shorter ones, and one with scope='run' has "
                "nothing more to give, which would end the epoch early. Use CombinedLoader(loaders, 'max_size')."
            )
        if flags and cycled and len(cycled) == len(flags):
            self.cycled = cycled
            flags[:] = [now or before for now, before in zip(flags, cycled, strict=True)]

    def _leave_finished_epoch(self) -> None:
        """After a checkpoint at an epoch's end, start the next one in the ordinary way.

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
        elif epoch_loop._should_check_val_fx(loop._data_fetcher):
            return  # Lightning finishes the validation, and then the epoch.
        else:
            loop.epoch_progress.increment_processed()
            loop.epoch_progress.increment_completed()
        for each in (loop, epoch_loop, epoch_loop.val_loop):
            each.on_iteration_done()

    def start_batch(self) -> None:
        if self._in_batch:
            return
        self._in_batch = True
        progress = self._progress
        if self._started == self._committed:
            self._safe = progress.total.ready - 1, progress.current.ready - 1
        self._started += 1
        if self._trainer.accumulate_grad_batches > 1:
            self._look_ahead()

    def _look_ahead(self) -> None:
        """With an int `limit_train_batches` Lightning does not prefetch, so it would miss a stream's end and
        leave the last window unstepped."""
        fetcher, combined = self._loop._data_fetcher, self._loop._combined_loader
        if fetcher.length is None or fetcher.done or not hasattr(fetcher, "batches"):
            return
        try:
            fetcher.iterator = chain([next(combined)], iter(combined.__next__, None))
        except StopIteration:
            self._progress.is_last_batch = fetcher.done = True

    def end_batch(self) -> None:
        if not self._in_batch:
            self._decline_batch()
        self.catch_up()
        self._in_batch = False

    def _decline_batch(self) -> None:
        """For a batch of None, Lightning calls no start hook and takes no step, not even at a window's end."""
        alone = self._started == self._committed
        self.start_batch()
        if alone or (self._trainer.lightning_module.automatic_optimization and not self._loop._should_accumulate()):
            self.stepped()

    def catch_up(self) -> None:
        """Act on what the loop has done. Another callback may save before our hook has run."""
        if not self._running:
            return
        # A step that a gradient scaler skips moves `global_step`, and fires no optimizer hook.
        if self._trainer.global_step != self._global_step:
            self._global_step = self._trainer.global_step
            self.stepped()
        if self._loop.epoch_progress.total.processed != self._epochs:
            self._epochs = self._loop.epoch_progress.total.processed
            self._end_epoch()
        elif self._in_batch and self._progress.is_last_batch and self._started == self._committed:
            self._end_passes()  # With `dataloader_iter`, the last batch is known only after its step.

    @property
    def found_nothing(self) -> bool:
        return self._empty_epochs >= 2

    def finish(self) -> None:
        self.catch_up()
        self._running = False

    def stepped(self, *_: Any) -> None:
        if self._started == self._committed:
            return
        self._committed, self._carrying = self._started, False
        # With `dataloader_iter`, the module itself fetches, and nothing is prefetched.
        started = self._started if hasattr(self._loop._data_fetcher, "batches") else math.inf
        for loader in self.loaders:
            session = loader.session
            session.commit(int(min(self._bases[session] + started, session.delivered)) - session.committed)
        flags = self._cycle_flags
        self.cycled = list(flags) if flags else None
        if self._is_last_batch:
            self._end_passes()

    @property
    def _is_last_batch(self) -> bool:
        return bool(self._progress.is_last_batch or self._progress.current.ready == self._trainer.num_training_batches)

    def _end_passes(self, keep_uncommitted: bool = False) -> None:
        if self._passes_ended:
            return
        self._passes_ended, self.cycled = True, None
        for index, loader in enumerate(self.loaders):
            session = loader.session
            trained = min(self._bases[session] + self._started, session.delivered)
            count = trained if keep_uncommitted else session.committed
            if keep_uncommitted:
                self.owed[index] = session.pass_index
            # A pass that Lightning began only to fill a batch that never came has not happened.
            if count > session.pass_start or session.exhausted:
                session.end_pass(count)

    def _end_epoch(self) -> None:
        self._in_batch = False
        unstepped = self._started > self._committed
        done = self._loop._data_fetcher.done
        # One empty epoch may be the remainder of a resumed pass.
        self._empty_epochs = self._empty_epochs + 1 if done and not self._started else 0
        if done:
            if not unstepped:
                self._end_passes()
            elif not self._trainer.lightning_module.automatic_optimization:
                self._end_passes(keep_uncommitted=True)
                self._committed, self._carrying = self._started, True
        elif unstepped:
            # These batches will come again, so their gradients must not wait for a step as well.
            self._trainer.lightning_module.zero_grad()

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Make the saved batch counts those of the batches that the weights hold."""
        saved = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
        if saved is None or not self.loaders:
            return
        counts = saved["total"], saved["current"]
        fetching = saved["current"]["ready"] > saved["current"]["processed"]
        if self._started > self._committed and self._safe is not None:
            for tracker, count in zip(counts, self._safe, strict=True):
                tracker.update(dict.fromkeys(tracker, count))
            saved["is_last_batch"] = False
        elif self._in_batch:
            # The step came before an exception: save it as `on_train_batch_end` would have.
            for tracker in counts:
                tracker.update(started=tracker["ready"], processed=tracker["ready"], completed=tracker["ready"] - 1)
        elif not self._passes_ended and (fetching or getattr(self._loop._data_fetcher, "done", False)):
            # Lightning has counted a batch, or marked it as the last, and no hook has seen it yet.
            for tracker in counts:
                tracker.update(dict.fromkeys(tracker, tracker["processed"]))
            saved["is_last_batch"] = False
