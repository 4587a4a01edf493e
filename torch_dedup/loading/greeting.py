"""Hashes by which the coordinator tells whether what a checkpoint knows of the data still holds."""

from collections.abc import Sequence
from typing import Any

from torch_dedup.hashing.code import describe_code
from torch_dedup.hashing.naming import describe_key_and_code
from torch_dedup.sources.base import Source, hash_of
from torch_dedup.sources.exclusion import benchmarks_in
from torch_dedup.worker.options import Options


def describe_filters(options: Options) -> list[str]:
    """For each source, what its workers leave out. If that changes, finished data is read again."""
    benchmarks = [benchmark.fingerprint for benchmark in benchmarks_in(options.exclude)]
    compared = describe_key_and_code(options.exclude_key)
    return [
        hash_of(each.filter and describe_code(each.filter, with_state=True), benchmarks, benchmarks and compared)
        for each in options.inputs()
    ]


def describe_data(options: Options, sources: Sequence[Source], listings: Sequence[Any]) -> str:
    """What `sized=True` counts. If that changes, it counts again."""
    sizes = [source.extent(listing) for source, listing in zip(sources, listings, strict=True)]
    tokenizers = [describe_code(each.transform) for each in options.inputs()] if options.pack else []
    return hash_of([each.name for each in options.inputs()], sizes, tokenizers)
