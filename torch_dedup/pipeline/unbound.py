"""Iterating the dataset by itself or in a plain DataLoader: duplicates are dropped, and nothing is logged."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from operator import length_hint
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torch_dedup.errors import SetupError
from torch_dedup.pipeline.columnar import to_columns
from torch_dedup.pipeline.commons import Commons, Join, OpenPass
from torch_dedup.pipeline.local import Client
from torch_dedup.pipeline.makers import transformed
from torch_dedup.pipeline.messages import Digests, Integers, Rules
from torch_dedup.pipeline.orphans import leave_nothing_behind
from torch_dedup.pipeline.reader import Reader
from torch_dedup.sources.base import Shard
from torch_dedup.sources.chunker import MAX_RECORDS
from torch_dedup.sources.chunks import Chunk

if TYPE_CHECKING:
    from torch_dedup.pipeline.dataset import DedupIterableDataset

Judge = Callable[[Digests, Digests | None], tuple[Integers, Integers | None]]


def iterate(dataset: "DedupIterableDataset", commons: Commons) -> Iterator[Any]:
    if dataset.pack is not None:
        raise SetupError("pack= makes whole batches, which needs DedupDataLoader, or DedupCallback under Lightning.")
    info = get_worker_info()
    if info is None:
        return chain.from_iterable(_in_this_process(dataset, commons))
    commons.passes_here += 1
    return chain.from_iterable(_in_a_worker(dataset, commons, info, commons.passes_here))


def count_records(dataset: "DedupIterableDataset") -> int:
    from torch_dedup.pipeline.sieve import make_sieve

    current = OpenPass(dataset, 0, make_sieve(Rules(max_repeats=dataset.max_repeats)), 1)
    reader, count = Reader(dataset, Shard(whole=True), current.kinds), 0
    while not (offer := reader.read(MAX_RECORDS)[0]).last:
        count += len(offer.digests if dataset.audit else current.sift(*offer[:2])[0])
    return count


def _in_this_process(dataset: "DedupIterableDataset", commons: Commons) -> Iterator[Iterable[Any]]:
    from torch_dedup.pipeline.recognize import refuse_stateful_loader

    refuse_stateful_loader(dataset)
    current = commons.begin(dataset, 1)
    drawn_seed = int(torch.randint(2**31, (), device="cpu")) if dataset.shards_itself else 0
    shard = Shard(pass_index=current.index, shuffle=dataset.shuffle, seed=dataset.seed, drawn_seed=drawn_seed)
    commons.leftover = partial(_not_given, np.empty(0, np.uint64), iter(()))
    for chunk, digests in _survivors(dataset, Reader(dataset, shard, current.kinds), current.judge):
        items = iter(_items(dataset, chunk))
        if dataset.scope == "run":
            commons.leftover = partial(_not_given, digests, items)
        yield transformed(items, dataset.transform)


def _not_given(digests: Digests, items: Iterator[Any]) -> Digests:
    return digests[len(digests) - length_hint(items) :]


def _in_a_worker(dataset: "DedupIterableDataset", commons: Commons, info: Any, nth: int) -> Iterator[Iterable[Any]]:
    from torch_dedup.pipeline.recognize import refuse_later_sharding, refuse_stateful_loader

    if commons.origin is None:
        raise SetupError(
            "This DedupIterableDataset was made inside a DataLoader worker, where it cannot see the other workers' "
            "records. Make it before the DataLoader, and give it a function that opens the source."
        )
    refuse_later_sharding(info.dataset)
    refuse_stateful_loader(dataset)
    if nth == 1:
        leave_nothing_behind()
    address, launch = commons.origin
    with closing(Client(address)) as client:

        def ask(message: Any) -> Any:
            client.send(message)
            (answer,) = client.receive()
            if isinstance(answer, Exception):
                raise answer
            return answer

        base_seed = info.seed - info.id
        index, kinds = ask(Join(commons.token, (base_seed, nth), launch - info.id, info.id, info.num_workers))
        shard = Shard(0, 1, info.id, info.num_workers, index, dataset.shuffle, dataset.seed, base_seed)
        for chunk, _ in _survivors(dataset, Reader(dataset, shard, kinds), lambda *digests: ask(digests)):
            yield transformed(_items(dataset, chunk), dataset.transform)
        ask(None)


def _items(dataset: "DedupIterableDataset", chunk: Chunk) -> list[Any]:
    return chunk.records() if dataset.output == "records" else [to_columns([chunk], dataset.output)]


def _survivors(dataset: "DedupIterableDataset", reader: Reader, judge: Judge) -> Iterator[tuple[Chunk, Digests]]:
    read = 0
    while True:
        # Never further ahead than it has come, so that a slow source's first records are not held up.
        offer, chunk = reader.read(max(1, read))
        if chunk is None:
            return
        read += len(chunk)
        kept, excluded = judge(offer.digests, offer.exclusion_digests)
        if dataset.on_duplicate is not None:
            rows = np.setdiff1d(np.arange(len(chunk)), kept if excluded is None else np.union1d(kept, excluded))
            for record, digest in zip(chunk.take(rows).records(), offer.digests[rows].tolist(), strict=True):
                dataset.on_duplicate(record, digest)
        if dataset.audit:
            yield chunk, offer.digests[:0]
        elif len(kept):
            yield chunk if len(kept) == len(chunk) else chunk.take(kept), offer.digests[kept]
