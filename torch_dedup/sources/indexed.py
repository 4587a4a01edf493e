"""Sources that can be indexed, and which we therefore split and shuffle ourselves."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.sources.base import Part, Shard, Source
from torch_dedup.sources.chunker import MAX_BYTES, MAX_RECORDS
from torch_dedup.sources.streams import set_epoch

_ROUNDS = 8
_LONGEST_RUN = 64
_FEWEST_RUNS = 64


def lane_indices(count: int, shard: Shard, block: int = MAX_RECORDS) -> Iterator[NDArray[np.int64]]:
    """This lane's share of `range(count)`, a block at a time."""
    of_rank = len(range(shard.rank, count, shard.ranks))
    # Neighbours share pages, which each forked worker that touches them must copy. So workers take runs.
    run = max(1, min(_LONGEST_RUN, of_rank // (shard.workers * _FEWEST_RUNS)))
    rounds, rest = divmod(of_rank, run * shard.workers)
    share = rounds * run + max(0, min(run, rest - shard.worker * run))
    keys = np.random.default_rng([shard.seed % 2**64, shard.pass_index]).integers(2**63, size=_ROUNDS, dtype=np.uint64)
    for start in range(0, share, block):
        runs, offsets = np.divmod(np.arange(start, min(share, start + block)), run)
        indices = ((runs * shard.workers + shard.worker) * run + offsets) * shard.ranks + shard.rank
        yield _permute(indices, count, keys) if shard.shuffle else indices


def _permute(indices: NDArray[np.int64], count: int, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """A Feistel network: a permutation that no worker has to hold in memory."""
    half = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = indices.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):  # Values past the end are sent through again.
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


class IndexedSource(Source):
    """A list or a map-style dataset."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def parts(self, shard: Shard) -> list[Part]:
        set_epoch(self._items, shard)
        return [Part(partial(self._read, shard))]

    def _read(self, shard: Shard) -> Iterable[Any]:
        items, stride = self._items, shard.ranks * shard.workers
        if type(items) in (list, tuple) and not shard.shuffle and stride == 1:
            return islice(items, None)
        indices = chain.from_iterable(block.tolist() for block in lane_indices(len(items), shard))
        return map(items.__getitem__, indices)


class TableSource(Source):
    """An Arrow table in memory, or these `rows` of it in this order."""

    def __init__(self, table: pa.Table, rows: NDArray[np.integer[Any]] | None = None) -> None:
        self._table, self._rows = table, rows

    def parts(self, shard: Shard) -> list[Part]:
        return [Part(partial(self._read, shard))]

    def _read(self, shard: Shard) -> Iterator[pa.Table]:
        table, chosen = self._table, self._rows
        if chosen is None and not shard.shuffle and shard.ranks * shard.workers == 1:
            yield table
            return
        batches = table.to_batches()
        starts = np.cumsum([0, *map(len, batches)])
        block = max(1, min(MAX_RECORDS, MAX_BYTES * len(table) // max(1, table.nbytes)))
        for indices in lane_indices(len(table if chosen is None else chosen), shard, block):
            indices = indices if chosen is None else chosen[indices].astype(np.int64)
            # `Table.take` would first join the table's chunks, every time.
            owners = starts.searchsorted(indices, "right") - 1
            order = owners.argsort(kind="stable")
            groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
            pieces = [batches[owners[rows[0]]].take(indices[rows] - starts[owners[rows[0]]]) for rows in groups]
            yield pa.Table.from_batches(pieces).combine_chunks().take(order.argsort())
