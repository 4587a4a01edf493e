"""One `iter()` of a loader, in the trainer: it pulls the workers' deliveries, and returns this rank's."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch_dedup import torch_private
from torch_dedup.errors import PeerError
from torch_dedup.loading.router import Router
from torch_dedup.planning.orders import NOBODY, Progress
from torch_dedup.transport.messages import AT_ONCE, Abort, Delivery, End, Start, Taken

# A rank waits once this many of its deliveries for earlier steps lie unused at another. That bounds the other's memory.
_MOST_UNTAKEN = 8


class Receiver:
    def __init__(self, router: Router, generation: int) -> None:
        """Waits until every rank has called `iter()`."""
        self._router, self._generation, self._pid = router, generation, os.getpid()
        self.closed = False
        self._bundles: Iterator[list[Delivery]] | None = None
        self._stop_workers: Callable[[], object] = lambda: None
        self._pulled: dict[int, list[Delivery]] = {}  # From this rank's workers, by step.
        self._handed: dict[int, list[Delivery]] = {}  # From other ranks, by step.
        self._untaken: dict[int, deque[int]] = defaultdict(deque)  # The steps of what each rank was handed.
        self._end: End | None = None
        self._abort: Abort | None = None
        self._start: Start | None = None
        self.step = 0
        try:
            while self._start is None:
                self._wait()
        except BaseException:
            self.close()
            raise
        self.start: Start = self._start
        self.step = self.start.step
        self.progress: Progress = self.start.progress

    @property
    def has_workers(self) -> bool:
        return self.start.members[self.start.replica][0] == self._router.rank

    def attach(self, bundles: Iterator[list[Delivery]], stop_workers: Callable[[], object]) -> None:
        self._bundles, self._stop_workers = bundles, stop_workers

    def next_step(self) -> list[Delivery] | None:
        """The parts of this rank's next batch, usually one. None at the end of the pass."""
        try:
            parts = self._collect()
        except BaseException as error:
            told = self._abort is not None and error is self._abort.error
            self.close(None if told else f"Rank {self._router.rank} failed to load a batch: {error!r}")
            raise
        if parts is None:
            self.close()
        else:
            self.step += 1
            self.progress = parts[0].progress
        return parts

    def _collect(self) -> list[Delivery] | None:
        while not self._router.inbox.empty():
            self._read_inbox()
        if self._abort is not None and self._abort.step == AT_ONCE:
            raise self._abort.error
        # Other ranks wait for these deliveries, so all of the step's are pulled before this rank's are returned.
        while not (pulled := self._pulled.get(self.step, [])) or len(pulled) < pulled[0].orders_in_step:
            if (bundle := self._pull()) is None:
                break
            for delivery in bundle:
                self._pulled.setdefault(delivery.step, []).append(delivery)
        own = []
        for delivery in self._pulled.pop(self.step, []):
            for rank in () if delivery.destination == NOBODY else self.start.members[delivery.destination]:
                if rank == self._router.rank:
                    own.append(delivery)
                else:
                    self._hand_over(rank, delivery)
        return own if own and len(own) == own[0].parts else self._receive(own)

    def _pull(self) -> list[Delivery] | None:
        while self._bundles is not None:
            activity = self._router.activity
            try:
                return next(self._bundles)
            except StopIteration:
                self._bundles = None
            except RuntimeError as error:
                # `timeout=` is for a stuck source, not for one that is busy with records which we drop.
                if not torch_private.is_timeout(error) or activity == self._router.activity:
                    raise
        return None

    def _hand_over(self, rank: int, delivery: Delivery) -> None:
        untaken = self._untaken[rank]
        while len(untaken) >= _MOST_UNTAKEN and untaken[0] < self.step:
            self._wait()
        self._router.send(rank, self._generation, replace(delivery, sender=self._router.rank))
        untaken.append(self.step)

    def _receive(self, own: list[Delivery]) -> list[Delivery] | None:
        while not (parts := own + self._handed.get(self.step, [])) or len(parts) < parts[0].parts:
            if self._end is not None and self._end.step == self.step:
                self.progress = self._end.totals
                return None
            self._wait()
        for delivery in self._handed.pop(self.step):
            self._router.send(delivery.sender, self._generation, Taken(self._router.rank))
        return parts

    def _wait(self) -> None:
        if self._abort is not None and (self._abort.step <= self.step or self._start is None):
            raise self._abort.error
        self._read_inbox()

    def _read_inbox(self) -> None:
        generation, message = self._router.inbox.get()
        if isinstance(message, Abort):
            if generation >= self._generation and (self._abort is None or message.step < self._abort.step):
                self._abort = message
        elif generation != self._generation:
            return
        elif isinstance(message, Delivery):
            self._handed.setdefault(message.step, []).append(message)
        elif isinstance(message, Taken):
            self._untaken[message.rank].popleft()
        elif isinstance(message, End):
            self._end = message
        else:
            self._start = message

    def close(self, failure: str | None = None) -> None:
        """Unless the pass is complete, the other ranks are told where this one stops, so that none waits for it."""
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        abort: Abort | None = None
        if failure is not None:
            abort = Abort(PeerError(failure))
        elif self._abort is not None and self._abort.step <= self.step:
            abort = self._abort
        elif self._end is None or self._end.step > self.step:
            reason = f"Rank {self._router.rank} stopped iterating. All ranks must take the same number of batches."
            abort = Abort(PeerError(reason), self.step)
        self._router.end(self._generation, abort)
        stop_workers, self._stop_workers, self._bundles = self._stop_workers, lambda: None, None
        self._pulled.clear()
        self._handed.clear()
        stop_workers()
