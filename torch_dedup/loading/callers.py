"""Finds out who is iterating, to refuse those who would resume wrongly.

A DataLoader tells its dataset nothing about itself or its user, so only the call stack can show that.
"""

import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from torch_dedup.errors import SetupError

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def _frames() -> Iterator[tuple[str, FrameType]]:
    """From the innermost outwards, as far as a worker of ours: to that, the dataset is just a source."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch_dedup.worker."):
            return
        yield module, frame


def refusal() -> SetupError | None:
    """The error for a caller that would train on a dataset or a loader without ever committing."""
    in_lightning_loader = False
    for module, _ in _frames():
        if module.startswith("torchdata.stateful_dataloader"):
            return stateful_loader_error()
        if module == "accelerate.data_loader" and not _is_evaluating():
            return SetupError(
                "Accelerate or Hugging Face's Trainer has built a loader of its own around this dataset, so nothing "
                "would commit, and a resume would lose and repeat records. For a Trainer, call "
                "torch_dedup.transformers.deduplicate(trainer). Otherwise give prepare() a DedupDataLoader."
            )
        if module.startswith(_LIGHTNING):
            in_lightning_loader |= module.endswith(".combined_loader")
            if module.endswith((".evaluation_loop", ".prediction_loop")):
                return None
            if module.endswith(".fit_loop") and in_lightning_loader:
                return SetupError("Under a Trainer nothing would commit. Add DedupCallback() to its callbacks.")
    return None


def _is_evaluating() -> bool:
    return any(
        module.startswith(("transformers.", "trl.")) and frame.f_code.co_name in ("evaluation_loop", "prediction_loop")
        for module, frame in _frames()
    )


def stateful_loader_error() -> SetupError:
    return SetupError(
        "StatefulDataLoader cannot resume a DedupIterableDataset exactly: it does not know which prefetched "
        "batches were trained on. Replace `StatefulDataLoader(` with `DedupDataLoader(`, which has the same "
        "state_dict(); under Lightning, use a plain `DataLoader(` and DedupCallback."
    )


def dataset_of_starting_loader() -> Any:
    """The dataset of the DataLoader that is starting workers in this thread, if one is."""
    loaders = (
        frame.f_locals.get("self") for _, frame in _frames() if frame.f_code.co_name in ("__iter__", "_get_iterator")
    )
    return next((loader.dataset for loader in loaders if isinstance(loader, DataLoader)), None)


def raising(error: Exception) -> Iterator[Any]:
    """Raises at the first batch. Lightning's teardown would hide an error from `iter()` behind one of its own."""
    raise error
    yield
