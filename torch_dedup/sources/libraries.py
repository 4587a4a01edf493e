"""Recognizes other libraries' datasets, without importing a library that the user has not."""

import sys
from typing import Any

from torch_dedup.sources.base import Source


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library of which the value cannot be an instance."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def library_source(source: Any, made_in_worker: bool = False) -> Source | None:
    if _is_read_like(source, "datasets", "Dataset"):
        from torch_dedup.sources.huggingface import DatasetSource

        return DatasetSource(source)
    if _is_read_like(source, "datasets", "IterableDataset"):
        from torch_dedup.sources.huggingface import IterableDatasetSource

        return IterableDatasetSource(source, made_in_worker)
    if any(_is_read_like(source, "webdataset", name) for name in ("DataPipeline", "RandomMix", "RoundRobin")):
        from torch_dedup.sources.webdataset import WebSource

        return WebSource(source)
    return None


def _is_read_like(value: Any, module: str, name: str) -> bool:
    """False for a subclass that gives its records in a way of its own, which must not be bypassed."""
    if not is_instance(value, module, name):
        return False
    base = getattr(sys.modules[module], name)
    return all(getattr(type(value), way, None) is getattr(base, way, None) for way in ("__iter__", "__getitem__"))
