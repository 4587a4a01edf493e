"""All that we use of transformers' private parts. Each name is checked before training starts."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from packaging.version import Version

from torch_dedup.required import require_names, require_version

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object

_OLDEST, _TOO_NEW = "4.57", "6"
_NAMES = (
    "_get_collator_with_removed_columns",
    "_get_output_dir",
    "_get_train_sampler",
    "_inner_training_loop",
    "_save_checkpoint",
    "_set_signature_columns_if_needed",
    "_signature_columns",
    "_train_batch_size",
    "callback_handler.callbacks",
    "get_batch_samples",
    "get_tp_size",
    "set_initial_training_values",
)
# Earlier releases may take no optimizer step for a stream's last window, if it is short.
_STEPS_SHORT_WINDOWS = "5.27"


def check(trainer: Any) -> None:
    require_version(transformers, _OLDEST, _TOO_NEW)
    require_names(transformers, trainer, _NAMES)


def batch_size(trainer: Any) -> int:
    """Of one process, after `auto_find_batch_size`."""
    return int(trainer._train_batch_size)


def sampler(trainer: Any) -> Any:
    return trainer._get_train_sampler()


def collator(trainer: Any) -> Any:
    """The Trainer's collator, behind `remove_unused_columns`. The key is read before, so it may be such a column."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator, description="training")


def model_columns(trainer: Any) -> list[str]:
    """The columns that `remove_unused_columns` keeps."""
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns)


def uses_flash_attention(config: Any) -> bool:
    """If this name goes, the check that packed documents stay apart fails."""
    return "flash" in str(getattr(config, "_attn_implementation", ""))


def put_first(trainer: Any, callback: Any) -> None:
    trainer.callback_handler.callbacks.insert(0, callback)


class PrivateOverrides(_Trainer):  # type: ignore[misc]
    """Overrides the Trainer's private methods, and passes them on under names of our own."""

    dedup_checkpoint: Path | None = None  # The one that the loop resumes from.

    def _inner_training_loop(
        self, batch_size: Any = None, args: Any = None, resume_from_checkpoint: Any = None, **named: Any
    ) -> Any:
        """A subclass's `train` may have chosen the checkpoint, so only this call shows it."""
        self.dedup_checkpoint = None if resume_from_checkpoint is None else Path(resume_from_checkpoint)
        return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, **named)

    def _save_checkpoint(self, model: Any, trial: Any, *more: Any, **named: Any) -> None:
        """`on_save` would be too late for our state: by then older checkpoints are deleted."""
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        with self.dedup_saving(folder):
            super()._save_checkpoint(model, trial, *more, **named)

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **named: Any) -> Any:
        """The loop calls this as it starts. The first result is its number of epochs, and the last `max_steps`."""
        limits = self.dedup_start_run(dataloader)
        _, *between, max_steps = super().set_initial_training_values(args, dataloader, *more, **named)
        epochs, max_steps = limits(max_steps)
        return epochs, *between, max_steps

    def dedup_saving(self, folder: Path) -> Any:
        raise NotImplementedError

    def dedup_start_run(self, loader: Any) -> Callable[[int], tuple[int, int]]:
        raise NotImplementedError


class ShortWindows:
    """Makes older releases step after a window that is shorter than `gradient_accumulation_steps`.

    Their loop steps when its count of batches is a multiple of that setting. So the setting is 1 from when the
    loop takes the window's last batch until it calls `on_step_begin`, which is before any of the user's code.
    """

    def __init__(self, args: Any) -> None:
        self._args, self._steps = args, args.gradient_accumulation_steps
        self._needed = Version(transformers.__version__) < Version(_STEPS_SHORT_WINDOWS)

    def ending_in_a_step(self, batches: list[Any]) -> list[Any]:
        return _ShortWindow(batches, self._args) if self._needed and 0 < len(batches) < self._steps else batches

    def restore_setting(self) -> None:
        self._args.gradient_accumulation_steps = self._steps


class _ShortWindow(list[Any]):
    def __init__(self, batches: list[Any], args: Any) -> None:
        super().__init__(batches)
        self._args = args

    def __iter__(self) -> Iterator[Any]:
        yield from self[:-1]
        self._args.gradient_accumulation_steps = 1
        yield self[-1]
