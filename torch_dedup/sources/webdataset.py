"""A webdataset pipeline, with the stages that guess at the job told what it is."""

from copy import copy
from itertools import islice
from typing import Any

import webdataset as wds

from torch_dedup.required import require_names, require_version
from torch_dedup.sources.base import Shard, Source, set_epoch


class WebSource(Source):
    shards_itself = True

    def __init__(self, pipeline: Any) -> None:
        require_version(wds, "0.2.100", "2")
        require_names(wds, wds, ["compat.check_empty", "detshuffle", "single_node_only", "split_by_node"])
        self._pipeline = pipeline

    def read(self, shard: Shard) -> Any:
        set_epoch(self._pipeline, shard)
        return _placed(self._pipeline, shard)


def _placed(stage: Any, shard: Shard) -> Any:
    """The stage as this worker needs it. The user's own is left as it is."""
    if stage is wds.split_by_node:
        # By itself it finds no ranks in a spawned worker, and too many where ranks share a replica.
        return lambda urls: islice(urls, shard.rank, None, shard.ranks)
    if stage is wds.single_node_only and shard.ranks == 1:
        return iter
    if stage is wds.compat.check_empty and (shard.rank or shard.worker):
        return iter  # With few shards only the first worker is sure to get one, and the others may run dry.
    if isinstance(stage, wds.detshuffle):
        # Its own count of epochs restarts in every new worker, and after a resume.
        require_names(wds, stage, ["epoch"])
        stage = copy(stage)
        stage.epoch = shard.pass_index - 1
    elif isinstance(stage, wds.DataPipeline):
        stage = copy(stage)
        stage.pipeline = [*(_placed(inner, shard) for inner in stage.pipeline), _with_urls]
    elif isinstance(stage, wds.RandomMix | wds.RoundRobin):
        stage = copy(stage)
        stage.datasets = [_placed(inner, shard) for inner in stage.datasets]
    return stage


def _with_urls(samples: Any) -> Any:
    """`map` puts `__key__` back into what it makes, but not `__url__`, and a sample is known by having both."""
    for sample in samples:
        lacks_url = isinstance(sample, dict) and "__key__" in sample and "__url__" not in sample
        yield {**sample, "__url__": ""} if lacks_url else sample
