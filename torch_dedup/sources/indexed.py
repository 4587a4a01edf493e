"""Sources that can be indexed, and which we therefore split and shuffle ourselves."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64

from torch_dedup.errors import DigestError, stray_stop_iteration
from torch_dedup.sources import samples
from torch_dedup.sources.base import Shard, Source, hash_of, set_epoch
from torch_dedup.sources.chunker import MAX_BYTES, MAX_RECORDS, bytes_of
from torch_dedup.sources.chunks import ArrowChunk, Chunk

_COMPARED_RECORDS = 1 << 16
_COMPARED_BYTES = 32 << 20
_ROUNDS = 8
_LONGEST_RUN = 64
_FEWEST_RUNS = 64


def shard_indices(count: int, shard: Shard, block: int = MAX_RECORDS) -> Iterator[NDArray[np.int64]]:
    """This worker's share of `range(count)`, a block at a time."""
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


class SizedSource(Source):
    """A source that we split by index, and of which any record is quick to reach."""

    @abstractmethod
    def __len__(self) -> int: ...

    def extent(self, listing: Any) -> int:
        return len(self)

    def fingerprint(self, shard: Shard) -> str:
        return hash_of(len(self))

    def sample(self, shard: Shard) -> list[Chunk]:
        return self._take(shard, samples.FIRST, stride=1) + self._spread(shard, samples.SIZE - samples.FIRST)

    def _spread(self, shard: Shard, count: int) -> list[Chunk]:
        return self._take(shard, count, stride=max(1, len(self) // count))

    def _take(self, shard: Shard, count: int, stride: int) -> list[Chunk]:
        chunks = []
        for chunk in self.chunks(replace(shard.everything(), rank=stride - 1, ranks=stride), count):
            chunks.append(chunk.take(np.arange(min(count, len(chunk)))))
            count -= len(chunks[-1])
        return chunks

    def _fingerprint_of_many(self, shard: Shard, bytes_each: int) -> str:
        """Records in memory are cheap to hash, so ranks compare far more of them than the sample."""
        digests = xxh3_64()
        if shard.ranks > 1:
            with suppress(DigestError):  # Only the key need have a digest.
                for chunk in self._spread(shard, max(1, min(_COMPARED_RECORDS, _COMPARED_BYTES // bytes_each))):
                    digests.update(chunk.digests(None).tobytes())
                return hash_of(len(self), digests.intdigest())
        return hash_of(len(self))


class IndexedSource(SizedSource):
    """A list or a map-style dataset."""

    shares_objects = True

    def __init__(self, items: Any) -> None:
        self._items = items
        self._knows_epoch = False
        self._is_list = type(items) in (list, tuple)
        self.runs_user_code = not self._is_list

    def __len__(self) -> int:
        return len(self._items)

    def fingerprint(self, shard: Shard) -> str:
        if self._is_list and self._items:
            return self._fingerprint_of_many(shard, bytes_of(self._items[0]))
        return super().fingerprint(shard)

    def read(self, shard: Shard) -> Iterable[Any]:
        if not self._knows_epoch:  # Once, since it may shuffle.
            self._knows_epoch = True
            set_epoch(self._items, shard)
        items = self._items
        if self._is_list and not shard.shuffle and shard.ranks * shard.workers == 1:
            return islice(items, None)
        indices = chain.from_iterable(block.tolist() for block in shard_indices(len(items), shard))
        return map(items.__getitem__, indices) if self._is_list else _get_each(items, indices)


def _get_each(items: Any, indices: Iterable[int]) -> Iterator[Any]:
    for index in indices:
        try:
            record = items[index]
        except StopIteration as error:
            raise stray_stop_iteration(f"{type(items).__name__}.__getitem__({index})") from error
        yield record


class TableSource(SizedSource):
    """An Arrow table in memory, or these `rows` of it in this order."""

    runs_user_code = False

    def __init__(self, table: pa.Table, rows: NDArray[np.integer[Any]] | None = None) -> None:
        self._table, self._rows = table, rows

    def __len__(self) -> int:
        return len(self._table if self._rows is None else self._rows)

    def fingerprint(self, shard: Shard) -> str:
        return self._fingerprint_of_many(shard, 1 + self._table.nbytes // max(1, len(self._table)))

    def read(self, shard: Shard) -> Iterator[pa.Table]:
        table, chosen = self._table, self._rows
        if chosen is None and not shard.shuffle and shard.ranks * shard.workers == 1:
            yield table
            return
        batches = table.to_batches()
        starts = np.cumsum([0, *map(len, batches)])
        block = max(1, min(MAX_RECORDS, MAX_BYTES * len(table) // max(1, table.nbytes)))
        for indices in shard_indices(len(self), shard, block):
            indices = indices if chosen is None else chosen[indices].astype(np.int64)
            # `Table.take` would first join the table's chunks, every time.
            owners = starts.searchsorted(indices, "right") - 1
            order = owners.argsort(kind="stable")
            groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
            pieces = [_take(batches[owners[rows[0]]], indices[rows] - starts[owners[rows[0]]]) for rows in groups]
            yield pa.Table.from_batches([_take(pa.concat_batches(pieces), order.argsort())])


def _take(batch: pa.RecordBatch, rows: NDArray[np.int64]) -> pa.RecordBatch:
    return ArrowChunk(batch).take(rows).batch  # Also for the types that Arrow's own `take` lacks.
