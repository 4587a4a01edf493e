"""One worker's pass: it offers records, and makes the batches that the coordinator orders."""

import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch_dedup.errors import SetupError
from torch_dedup.planning.orders import NOBODY, Duplicates, Lengths, More, Order, Retain, Tokenize
from torch_dedup.sources.base import Shard
from torch_dedup.sources.marks import Skip, hash_name
from torch_dedup.transport import tensors
from torch_dedup.transport.messages import Delivery, Failed, Orders, Ready, Shares, Welcome
from torch_dedup.transport.sockets import Client, DirectClient
from torch_dedup.worker import seeding
from torch_dedup.worker.batches import Batching, Preparer, TokenPreparer, collate, make_preparer
from torch_dedup.worker.options import Options
from torch_dedup.worker.reader import Reader
from torch_dedup.worker.user_code import apply

_BUNDLE_SECONDS = 0.002
_MOST_BUNDLED = 16


@dataclass
class _Stream:
    """The worker's progress in one source."""

    reader: Reader
    preparer: Preparer
    random_states: seeding.States
    sizes: dict[int, int]  # Of the checkpoint's bookmarks, in records.
    offered: int = 0
    settled: int = 0
    dropped: int = 0
    wanted: int = 0
    complete: bool = False

    @property
    def has_room(self) -> bool:
        # Never further ahead than the worker has come, so that a slow source's first batches are not held up.
        return not self.complete and self.offered - self.settled < min(2 * self.reader.most_records, self.settled)


class Worker:
    def __init__(
        self,
        options: Options,
        batching: Batching,
        client: Client | DirectClient,
        welcome: Welcome,
        worker: int,
        workers: int,
        in_trainer: bool,
    ) -> None:
        """The global generators must be as the sources should find them."""
        start = self._start = welcome.start
        self._options, self._batching, self._client = options, batching, client
        self._name = f"Worker {worker} of rank {start.members[start.replica][0]}"
        self._skips_first_turn = worker < start.first_worker
        self._keep_random_states = seeding.KeepStates(in_trainer)
        self._streams = []
        for index, (listing, resume) in enumerate(zip(welcome.listings, start.sources, strict=True)):
            shard = Shard(
                rank=start.replica,
                ranks=len(start.members),
                worker=worker,
                workers=workers,
                pass_index=start.pass_index,
                drawn_seed=start.shared_seed,
                same_workers=start.same_workers,
                listing=listing,
                version_1=start.version_1,
            )
            reader = Reader(options, index, shard, start.excluded_kinds, resume)
            preparer = make_preparer(options, reader.input, batching, reader.source.shares_objects)
            self._streams.append(_Stream(reader, preparer, seeding.get_states(), dict(resume.sizes)))
        transforms = any(stream.reader.input.transform is not None for stream in self._streams)
        self._runs_user_code = batching.is_custom or (transforms and options.pack is None)
        self._orders: deque[Sequence[Order]] = deque()
        self._to_tokenize: deque[Tokenize] = deque()
        self._bundle_size = 1
        self._has_shares = self._stopped = False
        self._failure: Exception | None = None

    def deliveries(self, mail: list[list[Any]]) -> Iterator[list[Delivery]]:
        """Each list is one item of the DataLoader."""
        self._send(Ready([self._fingerprint(stream) for stream in self._streams]))
        self._read_mail(mail)
        if self._skips_first_turn:
            yield []  # Moves the DataLoader on, towards the worker whose turn it is.
        while not self._has_shares and not self._stopped:
            self._listen(wait=True)
        while self._orders or not self._stopped:
            if len(self._orders) <= 2 and not self._stopped:
                self._listen(wait=False)
                while self._to_tokenize:
                    self._tokenize(self._to_tokenize.popleft())
            if (stream := self._next_to_read()) is not None:
                self._offer(stream)
            elif self._orders:
                yield self._fill(self._orders.popleft())
            elif not self._stopped:
                self._listen(wait=True)
        if self._failure is not None:
            raise self._failure

    def _next_to_read(self) -> _Stream | None:
        if self._stopped:
            return None
        if self._orders:  # Only what is decoded already may come first. The coordinator can judge it meanwhile.
            return next((each for each in self._streams if each.has_room and not each.reader.runs_user_code), None)
        wanted = next((each for each in self._streams if each.wanted and not each.complete), None)
        return wanted or next((each for each in self._streams if each.has_room), None)

    @contextmanager
    def _reading(self, stream: _Stream) -> Iterator[None]:
        if not stream.reader.runs_user_code:
            yield
            return
        with self._keep_random_states:
            seeding.set_states(stream.random_states)
            yield
            stream.random_states = seeding.get_states()

    def _fingerprint(self, stream: _Stream) -> str:
        with self._reading(stream):
            return stream.reader.fingerprint()

    def _offer(self, stream: _Stream) -> None:
        size, stream.wanted = max(stream.wanted, stream.settled, stream.dropped), 0
        try:
            with self._reading(stream):
                offer, chunk = stream.reader.read(size)
        except Exception as error:
            # It is raised after the batches that come before it, as it would be without reading ahead.
            self._failure, stream.complete = self._failure or error, True
            self._send(Failed(f"{self._name} failed:\n{traceback.format_exc()}", self._streams.index(stream)))
            return
        skipped = sum(stream.sizes[hash_name(mark.name)] for mark in offer.marks if isinstance(mark, Skip))
        stream.offered += skipped + len(offer.records)
        stream.complete = offer.last
        if chunk is not None and (self._options.pack or not self._start.counting):
            stream.preparer.held.add(stream.offered, chunk, offer.records.digests)
        self._send(offer._replace(bundle_size=self._bundle_size))

    def _tokenize(self, request: Tokenize) -> None:
        preparer = self._streams[request.source].preparer
        assert isinstance(preparer, TokenPreparer)
        seed = self._start.shared_seed, self._start.pass_index if self._options.scope == "epoch" else 0
        with self._keep_random_states:
            self._send(Lengths(request.source, preparer.tokenize(request.positions, seed)))

    def _fill(self, orders: Sequence[Order]) -> list[Delivery]:
        started = perf_counter()
        with self._keep_random_states if self._runs_user_code else seeding.KeepStates(False):
            deliveries = [self._deliver(order) for order in orders]
        if any(order.destination != NOBODY for order in orders):
            each = (perf_counter() - started) / len(orders)
            self._bundle_size = max(1, int(_BUNDLE_SECONDS / max(each, _BUNDLE_SECONDS / _MOST_BUNDLED)))
        return deliveries

    def _deliver(self, order: Order) -> Delivery:
        batch = None if order.destination == NOBODY or self._start.counting else self._make(order)
        for stream, settled in zip(self._streams, order.settled, strict=False):
            if settled > stream.settled:
                stream.settled = settled
                stream.preparer.release(settled)
        return Delivery(
            order.step, order.destination, order.part, order.parts, order.orders_in_step, order.progress, batch
        )

    def _make(self, order: Order) -> Any:
        if self._runs_user_code:
            seeding.seed_from(*self._start.seeds, self._start.replica, order.step, order.destination, order.part)
        items = [item for pick in order.picks for item in self._streams[pick.source].preparer.items(pick)]
        if order.parts == 1:
            return collate(items, self._options, self._batching)
        try:
            return tensors.dumps(items)
        except Exception as error:
            raise SetupError(
                f"A batch takes records from several workers, and these cannot be pickled ({error}). Let transform= "
                "return plain data, or objects of a class that is defined at the top level of a module."
            ) from error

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
        for message in (message for messages in mail for message in messages):
            if isinstance(message, Orders):
                self._orders.extend(message.bundles())
            elif isinstance(message, Retain):
                stream = self._streams[message.source]
                stream.dropped += stream.preparer.held.retain(message.stop, message.positions)
            elif isinstance(message, More):
                stream = self._streams[message.source]
                stream.wanted = message.records if message.offered == stream.offered else 0
            elif isinstance(message, Tokenize):
                self._to_tokenize.append(message)
            elif isinstance(message, Duplicates):
                self._report(message)
            elif isinstance(message, Shares):
                self._has_shares = True
                for stream, share in zip(self._streams, message.shares, strict=True):
                    stream.reader.take_share(share)
            else:
                self._stopped = True

    def _report(self, message: Duplicates) -> None:
        stream, on_duplicate = self._streams[message.source], self._options.on_duplicate
        assert on_duplicate is not None
        chunk, digests = stream.preparer.held.chunk(message.positions), stream.preparer.held.digests(message.positions)
        pairs = zip(chunk.records(), digests, strict=True)
        apply(lambda pair: on_duplicate(*pair), "on_duplicate", chunk, pairs, stream.reader.input.key)
