"""Iterating the dataset by itself or in a plain DataLoader: duplicates are dropped, and nothing is logged."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torch_dedup.errors import SetupError
from torch_dedup.index.two_stage import TwoStageSet
from torch_dedup.loading import callers
from torch_dedup.loading.plain_passes import Finished, Join, Judged, PassInfo, PlainPasses, Seen
from torch_dedup.loading.stages import refuse_later_sharding
from torch_dedup.planning.mixing import Mixer
from torch_dedup.planning.orders import Integers, Offer
from torch_dedup.sources.base import Shard
from torch_dedup.sources.chunker import MAX_RECORDS
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.indexed import SizedSource
from torch_dedup.transport.sockets import Client
from torch_dedup.worker.batches import editable_records
from torch_dedup.worker.cleanup import leave_nothing_behind
from torch_dedup.worker.columnar import to_columns
from torch_dedup.worker.options import Options
from torch_dedup.worker.reader import Reader
from torch_dedup.worker.user_code import apply, blame

Judge = Callable[[Offer], Judged]


def iterate(options: Options, passes: PlainPasses) -> Iterator[Any]:
    info = get_worker_info()
    refusal = callers.refusal() if info is None else passes.ticket and passes.ticket.refusal
    if refusal is not None:
        return callers.raising(refusal)
    if options.pack is not None:
        raise SetupError("pack= makes whole batches, which needs DedupDataLoader, or DedupCallback under Lightning.")
    if info is None:
        return chain.from_iterable(_in_this_process(options, passes))
    passes.begun_here += 1
    return chain.from_iterable(_in_a_worker(options, passes, info, passes.begun_here))


def count(options: Options, passes: PlainPasses) -> int:
    if options.until == "first":
        raise SetupError("With until='first', the count depends on the batches. Count each source by itself.")
    return sum(len(rows) for _, rows in _first_pass(options, passes))


def indices(options: Options, passes: PlainPasses) -> list[int]:
    inputs = options.inputs()
    if inputs[0].name or not isinstance(options.open(inputs[0]), SizedSource):
        raise SetupError("indices() needs a source that can be indexed: a list, a table or a map-style dataset.")
    kept = [start + rows for start, rows in _first_pass(options, passes)]
    return np.concatenate([np.empty(0, np.int64), *kept]).tolist()  # type: ignore[no-any-return]


def _first_pass(options: Options, passes: PlainPasses) -> Iterator[tuple[int, Integers]]:
    """For each chunk of an unshuffled pass: the index of its first record, and the rows that are kept."""
    current = passes.new_pass()
    for reader in _readers(replace(options.options(), shuffle=False), current.info, Shard(whole=True)):
        start = 0
        while not (offer := reader.read(MAX_RECORDS)[0]).last:
            yield start, current.stage(offer, warn=False).kept
            current.kept.commit(offer.source)
            start += len(offer.records)


def _readers(options: Options, info: PassInfo, shard: Shard) -> list[Reader]:
    return [
        Reader(options, index, replace(shard, pass_index=info.index, listing=listing), info.excluded_kinds)
        for index, listing in enumerate(info.listings)
    ]


def _in_this_process(options: Options, passes: PlainPasses) -> Iterator[Iterable[Any]]:
    current = passes.next_pass(readers=1)
    is_stream = any(options.open(each).shards_itself for each in options.inputs())
    shard = Shard(drawn_seed=int(torch.randint(2**31, (), device="cpu")) if is_stream else 0)
    being_given: dict[int, Iterator[Any]] = {}  # By source: what is left of its staged chunk.
    if options.scope == "run":
        passes.give_back = partial(_give_back, being_given)

    def judge(offer: Offer) -> Judged:
        current.kept.commit(offer.source)  # The chunk before this one has been given.
        return current.stage(offer)

    return _mixed(
        options, [_runs(options, each, judge, being_given) for each in _readers(options, current.info, shard)]
    )


def _give_back(being_given: dict[Any, Iterator[Any]], kept: TwoStageSet) -> None:
    """A loop that stops in the middle of a chunk must not cost the next pass the rest of it."""
    given = {}
    for source in reversed(kept.open_batches):
        records = kept.roll_back(source)
        given[source] = records[: max(0, len(records) - length_hint(being_given.get(source, ())))]
    for source, records in reversed(given.items()):
        kept.stage(source, records)
        kept.commit(source)


def _in_a_worker(options: Options, passes: PlainPasses, info: Any, nth: int) -> Iterator[Iterable[Any]]:
    if passes.ticket is None:
        raise SetupError(
            "This DedupIterableDataset was made inside a DataLoader worker, or is hidden in another dataset, so it "
            "cannot see the other workers' records. Make it the DataLoader's dataset, and give it a function that "
            "opens the source."
        )
    refuse_later_sharding(info.dataset)
    if nth == 1:
        leave_nothing_behind()
    with closing(Client(passes.ticket.address)) as client:

        def ask(message: Any) -> Any:
            client.send(message)
            (answer,) = client.receive()
            if isinstance(answer, Exception):
                raise answer
            return answer

        base_seed = info.seed - info.id
        current = ask(Join(passes.name, (base_seed, nth), passes.ticket.launch - info.id, info.id, info.num_workers))
        readers = _readers(options, current, Shard(worker=info.id, workers=info.num_workers, drawn_seed=base_seed))
        ask(Seen([reader.fingerprint() for reader in readers]))
        yield from _mixed(options, [_runs(options, reader, ask, {}) for reader in readers])
        ask(Finished())


def _runs(
    options: Options, reader: Reader, judge: Judge, being_given: dict[int, Iterator[Any]]
) -> Iterator[Iterable[Any]]:
    """One source's items, a chunk at a time."""
    input, read = reader.input, 0
    # Never further ahead than it has come, so that a slow source's first records are not held up.
    while not (result := reader.read(max(1, read)))[0].last:
        offer, chunk = result
        if chunk is None:
            continue
        read += len(chunk)
        kept, duplicates = judge(offer)
        if (on_duplicate := options.on_duplicate) is not None and len(duplicates):
            dropped = chunk.take(duplicates)
            pairs = zip(dropped.records(), offer.records.digests[duplicates].tolist(), strict=True)
            apply(lambda pair: on_duplicate(*pair), "on_duplicate", dropped, pairs, input.key)
        if len(kept):
            chunk = chunk if len(kept) == len(chunk) else chunk.take(kept)
            items = chunk.records() if options.output == "records" else [to_columns([chunk.arrow()], options.output)]
            being_given[offer.source] = iter(items)
            yield (
                being_given[offer.source]
                if input.transform is None
                else _transformed(reader, chunk, being_given[offer.source])
            )


def _transformed(reader: Reader, chunk: Chunk, items: Iterator[Any]) -> Iterator[Any]:
    transform = reader.input.transform
    assert transform is not None
    for row, item in enumerate(editable_records(items, reader.source.shares_objects)):
        try:
            result = transform(item)
        except Exception as error:
            blame(error, "transform", chunk, row, reader.input.key)
        yield result


def _mixed(options: Options, sources: Sequence[Iterator[Iterable[Any]]]) -> Iterator[Iterable[Any]]:
    if len(sources) == 1:
        yield from sources[0]
        return
    streams, mixer = list(map(chain.from_iterable, sources)), Mixer([each.weight for each in options.inputs()])
    while len(mixer.dry) < (1 if options.until == "first" else len(streams)):
        quotas = mixer.quotas(1)
        if item := list(islice(streams[quotas.index(1)], 1)):
            mixer.charge(quotas)
            yield item
        else:
            mixer.retire(quotas.index(1))
