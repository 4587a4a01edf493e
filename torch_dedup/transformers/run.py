"""One call of `trainer.train()`: it feeds the windows of batches, commits them, and decides where epochs end."""

import json
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from torch_dedup.accelerate.lookahead import Lookahead
from torch_dedup.accelerate.state_file import log_folders, read_states
from torch_dedup.errors import DedupError, SetupError
from torch_dedup.log.checkpoints import unpack_state
from torch_dedup.transformers import checkpoints
from torch_dedup.transformers.epochs import Epochs
from torch_dedup.transformers.internals import ShortWindows
from torch_dedup.transformers.loader import TrainLoader
from torch_dedup.transformers.packing import check_documents_stay_apart


def own_loop_error(trainer: Any) -> SetupError:
    return SetupError(
        f"This {type(trainer).__name__} has a loader or a training loop of its own: it does not take one optimizer "
        "step for each window of our batches, so there is no telling which of them the weights hold. Use the "
        "Trainer's loop, or prepare a DedupDataLoader with Accelerate in yours."
    )


class TrainingRun(TrainerCallback):  # type: ignore[misc]
    """Runs before all other callbacks, so that any of them may save a checkpoint.

    The Trainer's loop over epochs is made endless. We end an epoch with its pass, and training with the last pass.
    """

    def __init__(self, trainer: Any, loader: TrainLoader, wal_dir: str, embed: bool | None) -> None:
        self._trainer, self._loader, self._embed = trainer, loader, embed
        self.session = loader.session = loader.new_session(wal_dir)
        self._short_windows = ShortWindows(trainer.args)
        self._batches: Lookahead | None = None  # The current pass, once it has begun.
        self._left_in_window = 0
        self._first_step = 0
        self._saved_step: int | None = None
        self._epochs = Epochs(loader.rows_per_batch, trainer.args.gradient_accumulation_steps, batches=0)

    @property
    def _epoch_limit(self) -> float | None:
        """None if `max_steps` decides."""
        args = self._trainer.args
        return None if args.max_steps > 0 else float(args.num_train_epochs)

    def resume(self, checkpoint: Path) -> None:
        """All ranks must call this. Rank 0 reads the state, which other nodes may not see."""
        outcome: Any = None
        if self._trainer.is_world_process_zero():
            try:
                outcome = self._load(checkpoint)
            except DedupError as error:
                outcome = error
        (outcome,) = broadcast_object_list([outcome])
        if isinstance(outcome, DedupError):
            raise outcome
        self._first_step, self._epochs.finished, self._epochs.rows = outcome
        self._saved_step = self._first_step

    def _load(self, checkpoint: Path) -> tuple[int, int, int]:
        """The step, the finished epochs, and the rows of the current one."""
        saved, states = checkpoints.trainer_state(checkpoint), read_states(checkpoint)
        assert saved is not None  # The Trainer has read it.
        if not states:
            warnings.warn(
                f"{checkpoint} was saved without deduplicate(), so it does not say which records were trained on. "
                "Its epoch starts again with an empty set: they may be trained on once more.",
                stacklevel=1,
            )
            return saved["global_step"], int(saved["epoch"] or 0), 0
        self.session.load_state_dict(states[0], log_folders(checkpoint))
        notes = json.loads(unpack_state(states[0])[1])
        return saved["global_step"], notes["epochs"], notes["rows"]

    def limits(self, max_steps: int) -> tuple[int, int]:
        """What replaces the Trainer's number of epochs, and its `max_steps`."""
        epochs, source = self._epochs, self._loader.launcher.dataset.source
        if self._loader.sized:
            epochs.batches = len(self._loader)
        elif has_length(source) and self._loader.to_inputs is None:
            epochs.batches = math.ceil(len(source) / epochs.rows_per_batch)
        else:
            epochs.batches = max_steps * epochs.accumulation
        if self._epoch_limit is not None:
            max_steps = self._first_step + epochs.steps_until(self._epoch_limit)
        # The Trainer would take one more step after it resumed a finished run.
        return sys.maxsize if self._first_step < max_steps else 0, max_steps

    def next_window(self, size: int) -> list[Any]:
        """The batches of one optimizer step."""
        loader = self._loader
        if self._batches is None:
            self._batches = loader.rest_of_pass(self.session, loader.launcher)
        window = list(islice(self._batches, size))
        if not window:
            self._trainer.control.should_epoch_stop = True
        return list(map(loader.to_inputs, window)) if loader.to_inputs else window

    def expect_step_after(self, window: list[Any]) -> list[Any]:
        self._left_in_window = len(window)
        return self._short_windows.ending_in_a_step(window)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch = self._epochs.position
        state.num_train_epochs = math.ceil(
            self._epoch_limit or state.max_steps * self._epochs.accumulation / max(1, self._epochs.batches)
        )
        if self._loader.to_inputs is not None:
            check_documents_stay_apart(self._trainer, self._loader.to_inputs)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._short_windows.restore_setting()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._left_in_window -= 1
        if self._left_in_window < 1:
            raise own_loop_error(self._trainer)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._left_in_window != 1:
            raise own_loop_error(self._trainer)
        if self._trainer.is_deepspeed_enabled:  # Its engine has stepped already, in `backward`.
            self._commit(state)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._commit(state)

    def _commit(self, state: Any) -> None:
        if self._batches is None or not self._left_in_window:
            return
        count, self._left_in_window = self._batches.uncommitted, 0
        self.session.commit(count, step=state.global_step + 1)  # As the Trainer logs its loss.
        self._epochs.advance(count)
        if self._batches.finished:
            self._end_pass()

    def _end_pass(self) -> None:
        self.session.end_pass(self.session.committed)
        self._epochs.finish_epoch()
        self._batches = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch = self._epochs.position
        if self._batches is None:
            control.should_epoch_stop = True
        if self._epoch_limit is not None:
            # The Trainer stops, and saves for the last time, when the two are equal.
            state.max_steps = state.global_step + self._epochs.steps_until(self._epoch_limit)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._batches is not None and control.should_epoch_stop and not control.should_training_stop:
            # A callback has cut the epoch short, or the pass had nothing left.
            self._trainer.model.zero_grad()
            self._end_pass()
            state.epoch = self._epochs.position
        if self._epoch_limit is not None and not self._epochs.steps_until(self._epoch_limit):
            control.should_training_stop = True

    @contextmanager
    def saving(self, checkpoint: Path) -> Iterator[None]:
        """Surrounds the Trainer's own save."""
        trainer, step = self._trainer, self._trainer.state.global_step
        writes = trainer.args.should_save
        state = self.session.state_dict(
            self._embed, global_step=step, epochs=self._epochs.finished, rows=self._epochs.rows
        )
        if step == self._saved_step:
            trainer.accelerator.wait_for_everyone()  # No rank may be writing into the folder while it moves.
            if writes:
                checkpoints.set_aside(checkpoint)
            trainer.accelerator.wait_for_everyone()
        if writes:
            checkpoints.begin_save(checkpoint, state or None)
        yield
        self._saved_step = step
        if writes:
            checkpoints.discard_set_aside(checkpoint)

    def close(self, failure: str | None) -> None:
        self._short_windows.restore_setting()
        self.session.stop(failure)
