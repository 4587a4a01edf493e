"""Train on each distinct record exactly once, across workers, ranks and crashes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch_dedup.pipeline.registration import register_datapipe

if TYPE_CHECKING:
    from torch_dedup.hashing import digest, digest_batch, normalized_text
    from torch_dedup.index import TwoStageDeduplicator
    from torch_dedup.lightning import DedupCallback
    from torch_dedup.pipeline.datapipe import DedupIterDataPipe
    from torch_dedup.pipeline.dataset import DedupIterableDataset
    from torch_dedup.pipeline.loader import DedupDataLoader
    from torch_dedup.pipeline.packing import Blocks, TokenBudget
    from torch_dedup.pipeline.stats import Stats
    from torch_dedup.sources.containing import Containing
    from torch_dedup.sources.file_source import FileSource

__all__ = [
    "Blocks",
    "Containing",
    "DedupCallback",
    "DedupDataLoader",
    "DedupIterDataPipe",
    "DedupIterableDataset",
    "FileSource",
    "Stats",
    "TokenBudget",
    "TwoStageDeduplicator",
    "digest",
    "digest_batch",
    "normalized_text",
]

# Names load on first use: the command line must not pay for torch, nor a plain loop for Lightning.
_HOMES = {
    "Blocks": "pipeline.packing",
    "Containing": "sources.containing",
    "DedupCallback": "lightning",
    "DedupDataLoader": "pipeline.loader",
    "DedupIterDataPipe": "pipeline.datapipe",
    "DedupIterableDataset": "pipeline.dataset",
    "FileSource": "sources.file_source",
    "Stats": "pipeline.stats",
    "TokenBudget": "pipeline.packing",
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


register_datapipe()
