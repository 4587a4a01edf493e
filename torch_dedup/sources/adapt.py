"""Decides what kind of source an object is, and thus who shards it."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from torch_dedup.errors import SetupError
from torch_dedup.sources.base import Source
from torch_dedup.sources.file_shards import FileShards
from torch_dedup.sources.file_source import FileSource
from torch_dedup.sources.indexed import IndexedSource, TableSource
from torch_dedup.sources.libraries import is_instance, library_source
from torch_dedup.sources.streams import PipeSource, StreamSource, refuse_mapping

__all__ = ["as_source", "is_instance", "is_path"]


def is_path(source: Any) -> bool:
    """A list of `str` is records, so only a list of `Path`s is files."""
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(item, os.PathLike) for item in source)
    return isinstance(source, str | os.PathLike)


def as_source(source: Any) -> Source:
    if isinstance(source, Source):
        return source
    if is_path(source) or isinstance(source, FileSource):
        return FileShards(source if isinstance(source, FileSource) else FileSource(source))
    # Classes come before duck typing: each of these has methods of the other kind.
    if (known := library_source(source)) is not None:
        return known
    if is_instance(source, "torch.utils.data", "IterDataPipe"):
        return PipeSource(source)
    if is_instance(source, "torch.utils.data", "IterableDataset"):
        return StreamSource(source)
    if is_instance(source, "pandas", "DataFrame"):
        return TableSource(pa.Table.from_pandas(source, preserve_index=False))
    if is_instance(source, "pandas", "Series"):
        return IndexedSource(source.tolist())  # Its own indexing goes by label.
    if isinstance(source, pa.Array | pa.ChunkedArray):
        return IndexedSource(source.to_pylist())
    if isinstance(source, pa.Table | pa.RecordBatch) or is_instance(source, "polars", "DataFrame"):
        return TableSource(pa.table(source))
    if isinstance(source, Iterator):
        raise SetupError(
            f"The source is a {type(source).__name__}, which can be read only once, so no second epoch or resume "
            "could work. Pass the function that makes it: `my_generator`, or `lambda: my_generator(args)`."
        )
    refuse_mapping(source)
    if hasattr(type(source), "__getitem__") and hasattr(type(source), "__len__"):
        return IndexedSource(source)
    if isinstance(source, Iterable) or callable(source):
        return StreamSource(source)
    raise SetupError(
        f"A {type(source).__name__} cannot be a source. Pass a list, a dataset, a path, or a function that "
        "returns an iterable. A map-style dataset needs both __getitem__ and __len__."
    )
