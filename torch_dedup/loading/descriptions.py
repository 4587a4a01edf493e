"""Hashes by which the coordinator tells whether what a checkpoint knows of the data still holds."""

from collections.abc import Sequence
from typing import Any

from torch_dedup.hashing.code import describe_code
from torch_dedup.hashing.code_state import describe_state
from torch_dedup.hashing.naming import describe_key
from torch_dedup.sources.base import Source, hash_of
from torch_dedup.sources.exclusion import benchmarks_in
from torch_dedup.transport.messages import Filter
from torch_dedup.worker.options import Options


def describe_filter(function: object) -> Filter:
    if function is None:
        return Filter()
    state = describe_state(function)
    return Filter(describe_code(function), is_complete=False) if state is None else Filter(state)


def describe_benchmarks(options: Options) -> str:
    if benchmarks := [benchmark.fingerprint for benchmark in benchmarks_in(options.exclude)]:
        return hash_of(sorted(benchmarks), [describe_key(each.exclude_key) for each in options.inputs()])
    return ""


def describe_data(options: Options, sources: Sequence[Source], listings: Sequence[Any]) -> str:
    """What `sized=True` counts. If that changes, it counts again."""
    sizes = [source.extent(listing) for source, listing in zip(sources, listings, strict=True)]
    tokenizers = [describe_code(each.transform) for each in options.inputs()] if options.pack else []
    return hash_of([each.name for each in options.inputs()], sizes, tokenizers)
