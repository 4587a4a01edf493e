"""Train on each distinct record exactly once, across workers, ranks and crashes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch_dedup.imports import when_imported

if TYPE_CHECKING:
    from torch_dedup.hashing import digest, digest_batch, normalized_text
    from torch_dedup.index import TwoStageDeduplicator
    from torch_dedup.lightning import DedupCallback
    from torch_dedup.loading.datapipe import DedupIterDataPipe
    from torch_dedup.loading.dataset import DedupIterableDataset
    from torch_dedup.loading.loader import DedupDataLoader
    from torch_dedup.log.steps import Steps
    from torch_dedup.planning.stats import Stats
    from torch_dedup.sources.containing import Containing
    from torch_dedup.sources.file_source import FileSource
    from torch_dedup.sources.mix import Mix
    from torch_dedup.worker.packing import Blocks, TokenBudget

__all__ = [
    "Blocks",
    "Containing",
    "DedupCallback",
    "DedupDataLoader",
    "DedupIterDataPipe",
    "DedupIterableDataset",
    "FileSource",
    "Mix",
    "Stats",
    "Steps",
    "TokenBudget",
    "TwoStageDeduplicator",
    "digest",
    "digest_batch",
    "normalized_text",
]

# Names load on first use: the command line must not pay for torch, nor a plain loop for Lightning.
_HOMES = {
    "Blocks": "worker.packing",
    "Containing": "sources.containing",
    "DedupCallback": "lightning",
    "DedupDataLoader": "loading.loader",
    "DedupIterDataPipe": "loading.datapipe",
    "DedupIterableDataset": "loading.dataset",
    "FileSource": "sources.file_source",
    "Mix": "sources.mix",
    "Stats": "planning.stats",
    "Steps": "log.steps",
    "TokenBudget": "worker.packing",
    "TwoStageDeduplicator": "index",
    "digest": "hashing",
    "digest_batch": "hashing",
    "normalized_text": "hashing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


# This adds `pipe.dedup(...)` to torch's DataPipes.
when_imported("torch.utils.data", lambda: import_module("torch_dedup.loading.datapipe"))
when_imported("accelerate.accelerator", lambda: import_module("torch_dedup.accelerate").take_over_prepare())
