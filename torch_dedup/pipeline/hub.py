"""A rank's switchboard: it joins the rank's lanes and trainer to the arbiter, which it hosts on rank 0."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from torch_dedup.errors import DedupError, PeerError
from torch_dedup.pipeline.arbiter import Arbiter
from torch_dedup.pipeline.ledger import Ledger
from torch_dedup.pipeline.local import Connection, Server, Wire
from torch_dedup.pipeline.messages import AT_ONCE, TRAINER, Abort, Connect, Hello, Here, Parcel, Start, Stop, Taken
from torch_dedup.pipeline.ranks import Link, job_size
from torch_dedup.sources.exclusion import Exclusion

T = TypeVar("T")
_logger = logging.getLogger("torch_dedup")


class _LaneConnection(Connection):
    """Its first message is (generation, worker, process ID)."""

    def __init__(self, wire: Wire, hub: "Hub") -> None:
        super().__init__(wire)
        self._hub = hub
        self._introduced = False
        self.name: tuple[int, int, int] | None = None  # None again once it has left or been dismissed.

    def heard(self, message: Any) -> None:
        if not self._introduced:
            self._introduced, self.name = True, message
            self._hub.lane_came(self, *message[:2])
        elif isinstance(message, Stop):
            self.name = None
        elif self.name is not None:
            self._hub.tell_arbiter(self.name[0], self.name[1], message)

    def left(self) -> None:
        if self.name is not None:
            self._hub.lane_died(*self.name)


class Hub:
    """The trainer's thread calls the methods down to `close`; all else runs on the server's thread."""

    def __init__(self, make_ledger: Callable[[], Ledger], timeout: float) -> None:
        self.rank, self.ranks = job_size()
        self.inbox: SimpleQueue[tuple[int, Any]] = SimpleQueue()  # For the trainer, with the generation.
        self.committed = 0  # The ledger catches up with this whenever the thread wakes.
        self.activity = 0
        self._timeout = timeout
        self._ledger = make_ledger() if self.rank == 0 else None
        self._arbiter = None if self._ledger is None else Arbiter(self._ledger, self.ranks, timeout)
        self._link: Link | None = None
        self._generation = -1
        self._start: Start | None = None
        self._lanes: dict[int, _LaneConnection] = {}
        self._mail: dict[int, list[Any]] = defaultdict(list)  # For lanes that have not connected yet.
        self._open = False
        self._arbiter_lost: PeerError | None = None
        self._flush_due = False
        self._reported: set[str] = set()
        self._server = Server(lambda wire: _LaneConnection(wire, self), self._fail)
        self.address = self._server.address

    def with_ledger(self, function: Callable[[Ledger], T], stop_planning: bool = False) -> T | None:
        """Run `function` on the ledger, once that has every commit. Does nothing on the other ranks."""
        ledger, arbiter = self._ledger, self._arbiter
        if ledger is None or arbiter is None:
            return None

        def run() -> T:
            if stop_planning:
                arbiter.cancel()
            ledger.commit_until(self.committed)
            return function(ledger)

        return self._server.call(run)

    def begin(self, generation: int) -> None:
        if self.ranks > 1 and self._link is None:
            self._link = Link(self._timeout, self._from_rank, lambda *loss: self._server.post(self._lose, *loss))
            for peer in range(1, self.ranks) if self.rank == 0 else [0]:
                self._link.connect(peer)
            self._server.post(self._tick)
        self._server.post(self._begin, generation)

    def greet(self, generation: int, hello: Hello, exclusion: Exclusion | None) -> None:
        if self._arbiter is not None:
            self._server.post(setattr, self._arbiter, "exclusion", exclusion)
        self._server.post(self.tell_arbiter, generation, TRAINER, hello)

    def end(self, generation: int, abort: Abort | None) -> None:
        """Dismiss the lanes. With `abort`, the pass is unfinished, and the other ranks are told."""
        self._server.post(self._end, generation, abort)

    def send(self, rank: int, generation: int, message: Parcel | Taken) -> None:
        assert self._link is not None
        self._link.send(rank, (generation, message))

    def close(self) -> None:
        self._server.call(self._flush)
        if self._link is not None:
            self._link.close()
        self._server.close()
        if self._ledger is not None:
            self._ledger.close()

    def _begin(self, generation: int) -> None:
        self._generation, self._start, self._open = generation, None, True
        self._mail.clear()
        if self._arbiter_lost is not None:
            self._abort_here(self._arbiter_lost)
        self.tell_arbiter(generation, TRAINER, Here())

    def _end(self, generation: int, abort: Abort | None) -> None:
        if generation == self._generation:
            self._open = False
            for lane in self._lanes.values():
                lane.name = None
                lane.hang_up()
            self._lanes.clear()
            self._mail.clear()
        if abort is not None:
            self.tell_arbiter(generation, TRAINER, abort)

    def lane_came(self, lane: _LaneConnection, generation: int, worker: int) -> None:
        if generation == self._generation and self._open:
            self._lanes[worker] = lane
            lane.send([self._start, *self._mail.pop(worker, [])])
        else:
            lane.name = None
            lane.hang_up()

    def lane_died(self, generation: int, worker: int, pid: int) -> None:
        reason = f"DataLoader worker {worker} (pid {pid}) of rank {self.rank} was killed."
        self.tell_arbiter(generation, TRAINER, Abort(PeerError(f"{reason} Launch again to resume.")))

    def tell_arbiter(self, generation: int, worker: int, message: Any) -> None:
        self.activity += 1
        if self._arbiter is not None:
            self._hear(self.rank, generation, worker, message)
        elif self._link is not None:
            self._link.send(0, (generation, worker, message))

    def _from_rank(self, peer: int, message: tuple[Any, ...]) -> None:
        if len(message) == 3:
            self._server.post(self._hear, peer, *message)
        elif isinstance(message[1], dict):
            self._server.post(self._deliver, *message)
        else:
            self.inbox.put(message)

    def _hear(self, rank: int, generation: int, worker: int, message: Any) -> None:
        assert self._arbiter is not None
        self.activity += 1
        self._arbiter.hear(generation, rank, worker, message)
        self._flush_soon()

    def _flush_soon(self) -> None:
        # All that has arrived is heard first, so that one round of planning answers it.
        if not self._flush_due:
            self._flush_due = True
            self._server.post_later(0, self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self._arbiter is None or self._ledger is None:
            return
        for rank, mail in self._arbiter.advance().items():
            if rank == self.rank:
                self._deliver(self._arbiter.generation, mail)
            elif self._link is not None:
                self._link.send(rank, (self._arbiter.generation, mail))
        self._ledger.commit_until(self.committed)

    def _tick(self) -> None:
        self._server.post_later(min(1.0, self._timeout / 4), self._tick)
        self._flush()

    def _deliver(self, generation: int, mail: dict[int, list[Any]]) -> None:
        self.activity += 1
        for message in mail.pop(TRAINER, []):
            if isinstance(message, Connect):
                assert self._link is not None
                self._link.connect(message.peer)
                continue
            if isinstance(message, Start) and generation == self._generation:
                self._start = message
            elif isinstance(message, Abort) and message.step == AT_ONCE and self.ranks > 1:
                self._report(str(message.error))
            self.inbox.put((generation, message))
        if generation == self._generation and self._open:
            for worker, messages in mail.items():
                if worker in self._lanes:
                    self._lanes[worker].send(messages)
                else:
                    self._mail[worker] += messages

    def _report(self, reason: str) -> None:
        # The trainer may be inside a collective, whose own error will name no one. The first reasons to arrive
        # include the cause; the rest are its consequences.
        if reason not in self._reported and len(self._reported) < 3:
            self._reported.add(reason)
            _logger.error("torch_dedup on rank %d: %s", self.rank, reason)

    def _lose(self, peer: int, error: PeerError, in_good_order: bool) -> None:
        # A rank that leaves in good order has already said at which step it stopped.
        if self._arbiter is not None:
            self._arbiter.lose(error)
            self._flush_soon()
        if peer == 0:
            self._arbiter_lost = error
            if not in_good_order or self._start is None:
                self._abort_here(error)
        elif not in_good_order:
            self._fail(error)

    def _abort_here(self, error: DedupError) -> None:
        workers = {worker: [Stop()] for worker in self._lanes}
        self._deliver(self._generation, {TRAINER: [Abort(error)], **workers})
        self._open = False

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, DedupError):
            details = "".join(traceback.format_exception(error))
            error = PeerError(f"The dedup thread of rank {self.rank} failed:\n{details}")
        if self._arbiter is not None:
            self._arbiter.abort(Abort(error))
            if self._open:
                self._flush_soon()
        else:
            self.tell_arbiter(self._generation, TRAINER, Abort(error))
            self._abort_here(error)
