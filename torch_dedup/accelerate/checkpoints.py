"""Adds the prepared loaders' states to `accelerator.save_state` and `load_state`."""

from pathlib import Path
from typing import Any

from torch_dedup.accelerate import internals
from torch_dedup.accelerate.state_file import log_folders, read_states, write_states
from torch_dedup.errors import LogError, SetupError
from torch_dedup.loading.loader import DedupDataLoader
from torch_dedup.log.checkpoints import STATE_FILE


def add_state_file(accelerator: Any) -> None:
    """Wraps both methods, because Accelerate has no hook that runs after either."""
    if not isinstance(getattr(accelerator.save_state, "__self__", None), _Checkpoints):
        checkpoints = _Checkpoints(accelerator)
        accelerator.save_state, accelerator.load_state = checkpoints.save_state, checkpoints.load_state
        accelerator.register_load_state_pre_hook(checkpoints.load_loaders)


class _Checkpoints:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._save_state, self._load_state = accelerator.save_state, accelerator.load_state

    @property
    def _loaders(self) -> list[DedupDataLoader]:
        return [each for each in internals.prepared_loaders(self._accelerator) if isinstance(each, DedupDataLoader)]

    def save_state(self, output_dir: str | None = None, *more: Any, **named: Any) -> Any:
        """The states are written last, so a folder without them is a save that was cut short."""
        states = [loader.state_dict() for loader in self._loaders]
        writes = states and self._accelerator.is_main_process
        if writes and output_dir is not None:
            Path(output_dir, STATE_FILE).unlink(missing_ok=True)
        folder = self._save_state(output_dir, *more, **named)
        if writes:
            write_states(Path(folder), states)
        return folder

    def load_state(self, *arguments: Any, **named: Any) -> None:
        self._load_state(*arguments, **named)
        if self._loaders:
            # A window that was half done comes again from its start. Ranks that the checkpoint lacks count from 0 too.
            internals.restart_accumulation(self._accelerator)

    def load_loaders(self, models: Any, input_dir: str) -> None:
        folder, loaders = Path(input_dir), self._loaders
        if not loaders:
            return
        # Only rank 0's state counts, and another node may not see its file.
        states = read_states(folder) if self._accelerator.is_main_process else [{}] * len(loaders)
        if states is None:
            raise LogError(
                f"{folder} has no {STATE_FILE}, so its save was cut short, or it was made without a dedup loader. "
                "Load an earlier checkpoint. To go on from this one with an empty set, call load_state() before "
                "the loader is prepared."
            )
        if len(states) != len(loaders):
            raise SetupError(
                f"{folder} has the state of {len(states)} dedup loaders, and {len(loaders)} are prepared. Prepare "
                "the same loaders, in the same order."
            )
        for loader, state in zip(loaders, states, strict=True):
            loader._controls.session.load_state_dict(state, log_folders(folder))
