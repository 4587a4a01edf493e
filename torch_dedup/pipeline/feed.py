"""One `iter()` of a loader, in the trainer: it pulls parcels from the lanes and returns this rank's batches."""

import os
from collections import Counter
from collections.abc import Callable, Iterator

from torch_dedup.errors import PeerError
from torch_dedup.pipeline.hub import Hub
from torch_dedup.pipeline.messages import AT_ONCE, NOBODY, Abort, End, Parcel, Start, Taken
from torch_dedup.pipeline.stats import Stats

# A rank waits once this many of its batches lie unused at another, which bounds that one's memory.
_MOST_UNTAKEN = 8


class Feed:
    def __init__(self, hub: Hub, generation: int) -> None:
        """Waits until every rank has called `iter()`."""
        self._hub, self._generation, self._pid = hub, generation, os.getpid()
        self.closed = False
        self._parcels: Iterator[list[Parcel]] | None = None
        self._pulled: dict[int, list[Parcel]] = {}  # By step.
        self._handed: dict[int, Parcel] = {}
        self._untaken: Counter[int] = Counter()
        self._end: End | None = None
        self._abort: Abort | None = None
        self._start: Start | None = None
        self._step = 0
        self._pins = False
        try:
            while self._start is None:
                self._wait()
        except BaseException:
            self.close()
            raise
        self.start: Start = self._start
        self._step = self.start.step
        self.stats: Stats = self.start.stats

    def attach(self, launch: Callable[[], Iterator[list[Parcel]]], pins: bool) -> None:
        self._pins = pins
        if self.start.members[self.start.replica][0] == self._hub.rank:
            self._parcels = launch()

    def next_parcel(self) -> Parcel | None:
        """This rank's batch of the next step, or None at the end of the pass."""
        try:
            parcel = self._assemble()
        except BaseException as error:
            told = self._abort is not None and error is self._abort.error
            self.close(None if told else f"Rank {self._hub.rank} failed to load a batch: {error!r}")
            raise
        if parcel is None:
            self.close()
        else:
            self._step += 1
            self.stats = Stats(*parcel.stats)
        return parcel

    def _assemble(self) -> Parcel | None:
        while not self._hub.inbox.empty():
            self._read_inbox()
        if self._abort is not None and self._abort.step == AT_ONCE:
            raise self._abort.error
        # Other ranks wait for these parcels, so all of the step's are pulled before this rank's is returned.
        while not (parcels := self._pulled.get(self._step, [])) or len(parcels) < parcels[0].siblings:
            if (bundle := self._pull()) is None:
                break
            for parcel in bundle:
                self._pulled.setdefault(parcel.step, []).append(parcel)
        own = None
        for parcel in self._pulled.pop(self._step, []):
            for rank in () if parcel.destination == NOBODY else self.start.members[parcel.destination]:
                if rank == self._hub.rank:
                    own = parcel
                else:
                    self._hand_over(rank, parcel)
        return own or self._receive()

    def _pull(self) -> list[Parcel] | None:
        while self._parcels is not None:
            activity = self._hub.activity
            try:
                return next(self._parcels)
            except StopIteration:
                self._parcels = None
            except RuntimeError as error:
                # `timeout=` is for a stuck source, not for one that is busy with records which we drop.
                if not str(error).startswith("DataLoader timed out") or activity == self._hub.activity:
                    raise
        return None

    def _hand_over(self, rank: int, parcel: Parcel) -> None:
        while self._untaken[rank] >= _MOST_UNTAKEN:
            self._wait()
        parcel.sender = self._hub.rank
        self._hub.send(rank, self._generation, parcel)
        self._untaken[rank] += 1

    def _receive(self) -> Parcel | None:
        while self._step not in self._handed:
            if self._end is not None and self._end.step == self._step:
                self.stats = self._end.stats
                return None
            self._wait()
        parcel = self._handed.pop(self._step)
        self._hub.send(parcel.sender, self._generation, Taken(self._hub.rank))
        return parcel.pin_memory() if self._pins else parcel

    def _wait(self) -> None:
        if self._abort is not None and (self._abort.step <= self._step or self._start is None):
            raise self._abort.error
        self._read_inbox()

    def _read_inbox(self) -> None:
        generation, message = self._hub.inbox.get()
        if isinstance(message, Abort):
            if generation >= self._generation and (self._abort is None or message.step < self._abort.step):
                self._abort = message
        elif generation != self._generation:
            return
        elif isinstance(message, Parcel):
            self._handed[message.step] = message
        elif isinstance(message, Taken):
            self._untaken[message.rank] -= 1
        elif isinstance(message, End):
            self._end = message
        else:
            self._start = message

    def close(self, failure: str | None = None) -> None:
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        abort: Abort | None = None
        if failure is not None:
            abort = Abort(PeerError(failure))
        elif self._abort is not None and self._abort.step <= self._step:
            pass
        elif self._end is None or self._end.step > self._step:
            reason = f"Rank {self._hub.rank} stopped iterating. All ranks must take the same number of batches."
            abort = Abort(PeerError(reason), self._step)
        self._hub.end(self._generation, abort)
        parcels, self._parcels = self._parcels, None
        self._pulled.clear()
        self._handed.clear()
        # Left to the garbage collector, as a traceback would leave it, this takes five seconds a worker.
        if hasattr(parcels, "_shutdown_workers") and not getattr(parcels, "_persistent_workers", True):
            parcels._shutdown_workers()  # type: ignore[union-attr]
