"""`datasets.Dataset` and `datasets.IterableDataset`, read as they are stored and formatted only for survivors."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from time import perf_counter
from typing import Any

import pyarrow as pa

from torch_dedup.errors import SetupError
from torch_dedup.sources.base import Shard, Source
from torch_dedup.sources.chunker import MAX_BYTES, MAX_SECONDS, Chunker, bulk_chunks
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.huggingface_internals import VERSION, Stream, TensorFormatter, stored
from torch_dedup.sources.huggingface_rows import ExampleChunk, StoredChunk, View, without_decoding
from torch_dedup.sources.indexed import SizedSource, TableSource

_GROUP_ROWS = 1024
_MEDIA_ROWS = 128  # A row of a few bytes may name a large file, which hashing must read.


class DatasetSource(SizedSource):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, shard: Shard) -> Iterator[Chunk]:
        parts = stored(self._dataset)
        view = View(self._dataset.features, parts.formatter, parts.columns, parts.all_columns)
        return _stored_chunks(TableSource(parts.table, parts.rows).read(shard), view)


class IterableDatasetSource(Source):
    """It splits itself by node and by worker. Only its last stage, which decodes and formats, is put off."""

    shards_itself = True

    def __init__(self, stream: Any, made_in_worker: bool) -> None:
        self._given, self._made_in_worker = stream, made_in_worker
        self._stream: Stream | None = None
        self._loaded: dict[str, Any] | None = None
        self._within: dict[str, Any] | None = None  # The position, while the stages are ahead of it.

    def state_dict(self) -> dict[str, Any] | None:
        """None if the stream's own state would lose records. A resume then reads it from the start."""
        if self._stream is None or not self._stream.has_exact_state:
            return None
        return {"datasets": VERSION, **(self._within or {"stages": self._stream.state_dict(), "skip": 0})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state of another release may mean another position. Reading from the start is always exact."""
        self._loaded = state if state.get("datasets") == VERSION else None

    def read(self, shard: Shard) -> Iterable[Any]:
        self._stream = stream = Stream(self._given, shard.pass_index, shard.whole)
        self._check_split(stream, shard)
        start = self._loaded if self._loaded and stream.has_exact_state else {"stages": None, "skip": 0}
        if stream.gives_tables:
            return self._from_tables(stream, start["stages"], start["skip"])
        return _from_examples(stream, start["stages"])

    def _check_split(self, stream: Stream, shard: Shard) -> None:
        """Workers take their shares by position, so they lose records unless they all see one order."""
        by_rank = stream.is_split_by_node and shard.ranks > 1
        by_row = by_rank and stream.is_split_by_row
        if by_row and not shard.same_workers:
            raise SetupError(
                f"split_dataset_by_node splits this stream of {stream.shards} shards row by row, which loses records "
                "when ranks differ in num_workers. Give all ranks the same number, or the stream a number of shards "
                "that the ranks divide."
            )
        by_shard = by_rank or (self._made_in_worker and shard.workers > 1 and stream.shards > 1)
        if by_shard and stream.lacks_a_seed(mixing_too=by_row):
            raise SetupError(
                "This stream is shuffled or mixed without a seed, so each rank or worker would split another "
                "order, and records would be lost. Pass seed=, the same on all ranks. Each pass still differs."
            )

    def _from_tables(self, stream: Stream, state: Any, skip: Any) -> Iterator[Chunk]:
        view = View(stream.features, stream.formatter(decodes=stream.is_formatted or not stream.is_decoded))
        tables = stream.tables(state)
        while True:
            self._within = {"stages": stream.state_dict(), "skip": 0}
            if not (group := _next_group(tables)):
                return
            for chunk in _stored_chunks(group, view):
                self._within["skip"] += len(chunk)
                rest, skip = chunk.batch.slice(min(skip, len(chunk))), max(0, skip - len(chunk))
                yield StoredChunk(rest, view)


def _from_examples(stream: Stream, state: Any) -> Iterable[Any]:
    decodes = bool(stream.features) and not stream.is_decoded
    view = View(stream.features, stream.formatter(decodes))
    examples = stream.examples(without_decoding(stream.features) if decodes else stream.features, state)
    plain = not view.encoded_columns and not isinstance(view.formatter, TensorFormatter)
    return examples if plain else _example_chunks(examples, view)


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
