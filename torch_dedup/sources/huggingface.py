"""`datasets.Dataset` and `datasets.IterableDataset`, read as they are stored and formatted only for survivors."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import groupby
from operator import attrgetter
from time import perf_counter
from typing import Any

import fsspec.asyn
import pyarrow as pa
from datasets import iterable_dataset as streaming
from datasets.formatting import TensorFormatter, get_formatter
from torch.utils.data import get_worker_info

from torch_dedup.errors import SetupError
from torch_dedup.sources.base import Shard, Source
from torch_dedup.sources.chunker import MAX_BYTES, MAX_SECONDS, Chunker, bulk_chunks
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.huggingface_rows import ExampleChunk, StoredChunk, View, without_decoding
from torch_dedup.sources.indexed import SizedSource, TableSource

_SHUFFLE = streaming.BufferShuffledExamplesIterable
_GROUP_ROWS = 1024
_MEDIA_ROWS = 128  # A row of a few bytes may name a large file, which hashing must read.


class DatasetSource(SizedSource):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, shard: Shard) -> Iterator[Chunk]:
        dataset = self._dataset
        formatter = get_formatter(dataset._format_type, features=dataset.features, **(dataset._format_kwargs or {}))
        view = View(dataset.features, formatter, dataset._format_columns, dataset._output_all_columns)
        rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
        return _stored_chunks(TableSource(dataset.data.table, rows).read(shard), view)


class IterableDatasetSource(Source):
    """It splits itself by node and by worker. Only its last stage, which decodes and formats, is put off."""

    shards_itself = True

    def __init__(self, stream: Any, made_in_worker: bool) -> None:
        self._stream, self._made_in_worker = stream, made_in_worker
        self._stages: Any = None
        self._loaded: dict[str, Any] | None = None
        self._within: dict[str, Any] | None = None  # The position, while the stages are ahead of it.

    def state_dict(self) -> dict[str, Any]:
        return dict(self._within or {"stages": self._stages.state_dict(), "skip": 0})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def read(self, shard: Shard) -> Iterable[Any]:
        stream = copy(self._stream)
        stream.__dict__ = dict(stream.__dict__)  # Its `copy` shares them.
        stream._ex_iterable = _own_copy(stream._ex_iterable)
        # Not `set_epoch`: that adds to a number in shared memory, which workers would do at once.
        stream._epoch, stream._starting_state_dict = shard.pass_index, None
        if shard.whole:
            stream._distributed = None
        self._check_split(stream, shard)
        return self._from_arrow(stream) if _gives_arrow(stream) else self._from_examples(stream)

    def _check_split(self, stream: Any, shard: Shard) -> None:
        """Workers take their shares by position, so they lose records unless they all see one order."""
        node, shards = stream._distributed, stream._ex_iterable.num_shards
        by_rank = node is not None and node.world_size > 1 and shard.ranks > 1
        by_row = by_rank and (node.strategy == "examples" or (node.strategy == "auto" and shards % node.world_size))
        if by_row and not shard.same_workers:
            raise SetupError(
                f"split_dataset_by_node splits this stream of {shards} shards row by row, which loses records when "
                "ranks differ in num_workers. Give all ranks the same number, or split with strategy='shards'."
            )
        by_shard = by_rank or (self._made_in_worker and shard.workers > 1 and shards > 1)
        for stage in _all_stages(stream._ex_iterable):
            if (by_row or (by_shard and isinstance(stage, _SHUFFLE))) and _is_unseeded(stage):
                raise SetupError(
                    "This stream is shuffled or mixed without a seed, so each rank or worker would split another "
                    "order, and records would be lost. Pass seed=, the same on all ranks. Each pass still differs."
                )

    def _open(self, stages: Any) -> bool:
        """Split by worker as the stream itself would, and go to the loaded position. False if nothing is left."""
        if (info := get_worker_info()) is not None:
            fsspec.asyn.reset_lock()
            if not stages.split_shard_indices_by_worker(info.num_workers, info.id, contiguous=False):
                return False
            stages = stages.shard_data_sources(info.num_workers, info.id, contiguous=False)
            stages = streaming.shift_ex_examples_rngs(stages, info.id)
        stages._init_state_dict()
        if self._loaded is not None:
            stages.load_state_dict(self._loaded["stages"])
        self._stages = stages
        return True

    def _from_arrow(self, stream: Any) -> Iterator[Chunk]:
        formatting, tokens = stream._formatting, stream._token_per_repo_id
        decoded = stream.features if formatting or not stream._ex_iterable.is_typed else None
        formatter = get_formatter(formatting and formatting.format_type, features=decoded, token_per_repo_id=tokens)
        view = View(stream.features, formatter)
        stream._formatting = streaming.FormattingConfig("arrow")
        stages = stream._prepare_ex_iterable_for_iteration()
        if stream._ex_iterable.iter_arrow:
            stages.ex_iterable = stages.ex_iterable.ex_iterable  # The stage between would cut tables into rows.
        if not self._open(stages):
            return
        # A refilled shuffle buffer gives other rows than those that were counted.
        skip = 0 if self._loaded is None or _shuffles(stages) else self._loaded["skip"]
        tables = (table for _, table in self._stages.iter_arrow())
        while True:
            self._within = {"stages": self._stages.state_dict(), "skip": 0}
            if not (group := _next_group(tables)):
                return
            for chunk in _stored_chunks(group, view):
                self._within["skip"] += len(chunk)
                rest, skip = chunk.batch.slice(min(skip, len(chunk))), max(0, skip - len(chunk))
                yield StoredChunk(rest, view)

    def _from_examples(self, stream: Any) -> Iterable[Any]:
        features, formatting = stream.features, stream._formatting
        decoded = None if stream._ex_iterable.is_typed else features
        tokens = stream._token_per_repo_id
        view = View(
            features, get_formatter(formatting and formatting.format_type, features=decoded, token_per_repo_id=tokens)
        )
        stream._formatting = None
        if decoded:
            stream._info = stream._info.copy()
            stream._info.features = without_decoding(decoded)
        if not self._open(stream._prepare_ex_iterable_for_iteration()):
            return ()
        examples = (example for _, example in self._stages)
        plain = not view.encoded_columns and not isinstance(view.formatter, TensorFormatter)
        return examples if plain else _example_chunks(examples, view)


def _own_copy(stage: Any) -> Any:
    """Stages keep their position in themselves, and streams made from one stream share them."""
    stage = copy(stage)
    if hasattr(stage, "ex_iterable"):
        stage.ex_iterable = _own_copy(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        stage.ex_iterables = [_own_copy(inner) for inner in stage.ex_iterables]
    return stage


def _gives_arrow(stream: Any) -> bool:
    stages, formatting = stream._ex_iterable, stream._formatting
    if not stages.iter_arrow:
        return bool(formatting and formatting.is_table)
    does_so_itself = formatting or (stream.features and stages.features != stream.features)
    # Tables are shuffled otherwise than rows, so a later `take` or `skip` would choose other records.
    return bool(does_so_itself) or not _shuffles(stages)


def _all_stages(stage: Any) -> list[Any]:
    inner = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return [stage, *(found for each in inner for found in _all_stages(each))]


def _shuffles(stages: Any) -> bool:
    return any(isinstance(stage, _SHUFFLE) for stage in _all_stages(stages))


def _is_unseeded(stage: Any) -> bool:
    """Without a seed, numpy draws 128 bits of entropy."""
    entropy = stage.generator.bit_generator.seed_seq.entropy if hasattr(stage, "generator") else 0
    return isinstance(entropy, int) and entropy >= 2**64


def _next_group(tables: Iterator[pa.Table]) -> list[pa.Table]:
    """The next table, or several small ones joined: interleaved streams give a table for each row."""
    group, rows, size, begun = [], 0, 0, perf_counter()
    for table in tables:
        group.append(table)
        rows += len(table)
        size += 0 if rows >= _GROUP_ROWS else table.nbytes
        if rows >= _GROUP_ROWS or size >= MAX_BYTES or perf_counter() - begun > MAX_SECONDS:
            break
    small = [pa.concat_tables(alike).combine_chunks() for _, alike in groupby(group[:-1], attrgetter("schema"))]
    return small + group[-1:]


def _stored_chunks(tables: Iterable[pa.Table], view: View) -> Iterator[StoredChunk]:
    for chunk in bulk_chunks(tables):
        step = _MEDIA_ROWS if view.encoded_columns else len(chunk)
        yield from (StoredChunk(chunk.arrow().slice(start, step), view) for start in range(0, len(chunk), step))


def _example_chunks(examples: Iterator[Any], view: View) -> Iterator[Chunk]:
    chunker = Chunker(examples)
    while isinstance(chunk := chunker.read(_MEDIA_ROWS), Chunk):
        yield ExampleChunk(chunk.records(), view)
