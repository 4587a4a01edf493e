"""Finds the dedup wrapper in what a loader was given."""

from typing import Any

from torch_dedup import torch_private
from torch_dedup.loading.datapipe import DedupIterDataPipe
from torch_dedup.loading.dataset import DedupIterableDataset
from torch_dedup.loading.stages import refuse_hidden_wrapper


def dedup_dataset_of(dataset: Any) -> DedupIterableDataset | None:
    """The wrapper if `dataset` is one, or None if there is none in it."""
    dataset = torch_private.unwrap_pipe(dataset)
    if isinstance(dataset, DedupIterDataPipe):
        return dataset.dataset
    if isinstance(dataset, DedupIterableDataset) and type(dataset).__iter__ is DedupIterableDataset.__iter__:
        return dataset
    refuse_hidden_wrapper(dataset)
    return None
