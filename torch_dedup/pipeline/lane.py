"""One worker of one rank: it reads and hashes records, and makes the batches that the arbiter orders."""

import traceback
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from torch_dedup.pipeline import generators
from torch_dedup.pipeline.dataset import DedupIterableDataset
from torch_dedup.pipeline.holdings import Holdings
from torch_dedup.pipeline.local import Client, DirectClient
from torch_dedup.pipeline.makers import Batching, make_maker
from torch_dedup.pipeline.messages import (
    NOBODY,
    Duplicates,
    Failed,
    More,
    Offer,
    Order,
    Orders,
    Parcel,
    Retain,
    Start,
    Weigh,
    Weights,
)
from torch_dedup.pipeline.reader import Reader
from torch_dedup.sources.base import Shard
from torch_dedup.sources.chunks import Chunk

_BUNDLE_SECONDS = 0.002
_MOST_BUNDLED = 16


class Lane:
    def __init__(
        self,
        dataset: DedupIterableDataset,
        batching: Batching,
        client: Client | DirectClient,
        start: Start,
        worker: int,
        workers: int,
        in_trainer: bool,
    ) -> None:
        """The global generators must be as the source should find them."""
        self._dataset, self._client = dataset, client
        self._name = f"Worker {worker} of rank {start.members[start.replica][0]}"
        self._waits_a_round = worker < start.first_worker
        self._shield = generators.Shield(in_trainer)
        self._source_states = generators.get_states()
        shard = Shard(
            rank=start.replica,
            ranks=len(start.members),
            worker=worker,
            workers=workers,
            pass_index=start.pass_index,
            shuffle=dataset.shuffle,
            seed=dataset.seed,
            drawn_seed=start.shared_seed,
            same_workers=start.same_workers,
        )
        self._reader = Reader(dataset, shard, start.excluded_kinds, start.done_parts, start.bookmarks.get(worker))
        self._holdings = Holdings()
        self._maker = make_maker(dataset, batching, self._holdings, self._shield, start)
        self._orders: deque[list[Order]] = deque()
        self._to_weigh: Weigh | None = None
        self._wanted, self._bundle_size = 0, 1
        self._offered = self._settled = self._refused = 0
        self._complete = self._stopped = False
        self._failure: Exception | None = None

    def parcels(self, mail: list[list[Any]]) -> Iterator[list[Parcel]]:
        self._read_mail(mail)
        if self._waits_a_round:
            yield []  # Moves the DataLoader on, towards the lane whose turn it is.
        while self._orders or not self._stopped:
            if len(self._orders) <= 2 and not self._stopped:
                self._listen(wait=False)
                if self._to_weigh is not None:
                    positions, self._to_weigh = self._to_weigh.positions, None
                    self._send(Weights(self._maker.weigh(positions)))
            if self._orders and self._reader.reads_files and self._has_room and not self._complete:
                self._offer()  # The chunk is decoded already, and the arbiter can judge it meanwhile.
            elif self._orders:
                yield self._fill_all(self._orders.popleft())
            elif self._stopped:
                break
            elif not self._complete and (self._wanted or self._has_room):
                self._offer()
            else:
                self._listen(wait=True)
        if self._failure is not None:
            raise self._failure

    @property
    def _has_room(self) -> bool:
        # Never further ahead than the lane has come, so that a slow source's first batches are not held up.
        return self._offered - self._settled < min(2 * self._reader.appetite, self._settled)

    def _offer(self) -> None:
        size, self._wanted = max(self._wanted, self._settled, self._refused), 0
        try:
            offer, chunk = self._reader.read(size) if self._reader.reads_files else self._read_user_source(size)
        except Exception as error:
            # It is raised after the batches that come before it, as it would be without reading ahead.
            self._failure, self._complete = error, True
            self._send(Failed(f"{self._name} failed:\n{traceback.format_exc()}"))
            return
        self._offered += offer.skipped + len(offer.digests)
        self._complete = offer.last
        if chunk is not None:
            self._holdings.add(self._offered, chunk, offer.digests)
        self._send(offer._replace(bundle_size=self._bundle_size))

    def _read_user_source(self, size: int) -> tuple[Offer, Chunk | None]:
        with self._shield:
            generators.set_states(self._source_states)
            result = self._reader.read(size)
            self._source_states = generators.get_states()
        return result

    def _fill_all(self, orders: list[Order]) -> list[Parcel]:
        started = perf_counter()
        parcels = [self._fill(order) for order in orders]
        if any(order.destination != NOBODY for order in orders):
            each = (perf_counter() - started) / len(orders)
            self._bundle_size = max(1, int(_BUNDLE_SECONDS / max(each, _BUNDLE_SECONDS / _MOST_BUNDLED)))
        return parcels

    def _fill(self, order: Order) -> Parcel:
        batch = None if order.destination == NOBODY else self._maker.make(order)
        if order.settled > self._settled:
            self._settled = order.settled
            self._holdings.release(order.settled)
        return Parcel(order.step, order.destination, order.siblings, order.stats, batch)

    def _send(self, message: Any) -> None:
        try:
            self._client.send(message)
        except ConnectionError:
            self._dismiss()

    def _listen(self, wait: bool) -> None:
        try:
            mail = self._client.receive(wait)
        except ConnectionError:
            self._dismiss()
        else:
            self._read_mail(mail)

    def _dismiss(self) -> None:
        self._orders.clear()
        self._stopped = True

    def _read_mail(self, mail: list[list[Any]]) -> None:
        for messages in mail:
            for message in messages:
                if isinstance(message, Orders):
                    self._orders.extend(message.bundles())
                elif isinstance(message, Retain):
                    self._refused += self._holdings.retain(*message)
                elif isinstance(message, More):
                    self._wanted = message.records if message.offered == self._offered else 0
                elif isinstance(message, Weigh):
                    self._to_weigh = message
                elif isinstance(message, Duplicates):
                    self._report(message.positions)
                else:
                    self._stopped = True

    def _report(self, positions: np.ndarray[Any, Any]) -> None:
        assert self._dataset.on_duplicate is not None
        records = (record for chunk in self._holdings.chunks(positions) for record in chunk.records())
        for record, digest in zip(records, self._holdings.digests(positions), strict=True):
            self._dataset.on_duplicate(record, digest)
