"""Makes one chunk of the chunks of several files, so that taking a batch from it costs no more than from one."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.errors import SourceError
from torch_dedup.hashing import Key
from torch_dedup.sources.chunks import ArrowChunk, Chunk, RecordChunk
from torch_dedup.sources.file_rows import FileRows, MixedRows, Origins
from torch_dedup.sources.formats.file_chunk import FileChunk
from torch_dedup.sources.formats.jsonl import JsonChunk
from torch_dedup.sources.formats.lines import Place

_IN_PLACE_OF_A_PATH = "The shuffled data"


def join(chunks: Sequence[FileRows]) -> MixedRows:
    """All their rows, those of one kind next to each other."""
    origins = chunks[0].origins
    kinds = defaultdict[Hashable, list[tuple[Chunk, NDArray[np.int64]]]](list)
    for chunk in chunks:
        for rows, ids in chunk.rows.apart(chunk.ids) if isinstance(chunk.rows, _Kinds) else [(chunk.rows, chunk.ids)]:
            kinds[_kind(rows)].append((rows, ids))
    parts = [part for alike in kinds.values() for part in _concatenate([rows for rows, _ in alike], origins)]
    ids = np.concatenate([ids for alike in kinds.values() for _, ids in alike])
    joined = MixedRows(parts[0] if len(parts) == 1 else _Kinds(parts, np.arange(len(ids))), ids, origins)
    joined.bad_lines = sum(chunk.bad_lines for chunk in chunks)
    return joined


def _kind(chunk: Chunk) -> Hashable:
    if not isinstance(chunk, ArrowChunk):
        return type(chunk)
    # Of the metadata only this bears on the records: it tells which columns hold images and the like.
    schema = chunk.batch.schema
    return type(chunk), schema.remove_metadata().serialize().to_pybytes(), (schema.metadata or {}).get(b"huggingface")


def _concatenate(chunks: list[Any], origins: Origins) -> list[Chunk]:
    """Chunks of one kind as one, where that can be done."""
    first = chunks[0]
    if isinstance(first, FileChunk):
        joined = copy(first)
        joined.path = _IN_PLACE_OF_A_PATH
        try:
            joined.batch = pa.concat_batches([chunk.batch for chunk in chunks]) if chunks[1:] else first.batch
        except pa.ArrowException:  # The dictionaries of several files may not fit into one.
            return chunks
        return [joined]
    if isinstance(first, JsonChunk):
        lines = [line for chunk in chunks for line in chunk.lines()]
        place = Place(origins.pieces[0].file._replace(path=_IN_PLACE_OF_A_PATH), origins.files.options)
        return [JsonChunk(lines, np.zeros(len(lines), np.int64), place)]
    if isinstance(first, RecordChunk):
        return [RecordChunk([record for chunk in chunks for record in chunk.records()])]
    return chunks


class _Kinds(Chunk):
    """Rows of differing kinds. With the parts laid end to end, row `i` is at `order[i]`."""

    def __init__(self, parts: list[Chunk], order: NDArray[np.int64]) -> None:
        self._parts, self._order = parts, order
        self._starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return len(self._order)

    def apart(self, ids: NDArray[np.int64]) -> list[tuple[Chunk, NDArray[np.int64]]]:
        """Each part, with those of `ids` that belong to its rows."""
        return list(zip(self._parts, np.split(ids[self._order.argsort()], self._starts[1:-1]), strict=True))

    def digests(self, key: Key) -> NDArray[np.uint64]:
        return np.concatenate([part.digests(key) for part in self._parts])[self._order]

    def take(self, rows: NDArray[np.int64]) -> Chunk:
        wanted, order = np.unique(self._order[rows], return_inverse=True)
        shares = np.split(wanted, wanted.searchsorted(self._starts[1:-1]))
        taken = zip(self._parts, shares, self._starts, strict=False)
        parts = [part.take(share - start) for part, share, start in taken if len(share)]
        return _Kinds(parts, order) if len(parts) > 1 else (parts or self._parts)[0].take(order)

    def records(self) -> list[Any]:
        records = [record for part in self._parts for record in part.records()]
        return [records[row] for row in self._order.tolist()]

    def arrow(self) -> pa.RecordBatch:
        tables = [pa.Table.from_batches([part.arrow()]) for part in self._parts]
        try:
            (batch,) = pa.concat_tables(tables, promote_options="permissive").combine_chunks().to_batches()
        except (pa.ArrowException, ValueError) as error:
            raise SourceError(
                f"The rows of one batch do not fit into common columns ({error}). Give every file the same types."
            ) from error
        return ArrowChunk(batch).take(self._order).batch

    def keyed(self, key: Key) -> Chunk:
        return _Kinds([part.keyed(key) for part in self._parts], self._order)
