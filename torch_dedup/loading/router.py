"""Joins a rank's workers and trainer to the coordinator, which it hosts on rank 0."""

import logging
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from torch_dedup.coordinator.coordinator import Coordinator
from torch_dedup.coordinator.ledger import Ledger
from torch_dedup.errors import DedupError, PeerError
from torch_dedup.planning.orders import Stop
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.transport.messages import (
    AT_ONCE,
    TRAINER,
    Abort,
    Connect,
    Delivery,
    FromCoordinator,
    Hello,
    Here,
    Mail,
    Start,
    Taken,
    ToCoordinator,
    ToTrainer,
    Welcome,
    WorkerHello,
)
from torch_dedup.transport.ranks import Link
from torch_dedup.transport.rendezvous import job_size
from torch_dedup.transport.sockets import Connection, Server, Wire

T = TypeVar("T")

_TICK_SECONDS = 0.5
_logger = logging.getLogger("torch_dedup")


class _WorkerConnection(Connection):
    def __init__(self, wire: Wire, router: "Router") -> None:
        super().__init__(wire)
        self._router = router
        self.hello: WorkerHello | None = None  # None again once it has left or been dismissed.

    def heard(self, message: Any) -> None:
        if isinstance(message, WorkerHello):
            self.hello = message
            self._router.worker_came(self, message)
        elif isinstance(message, Stop):
            self.hello = None
        elif self.hello is not None:
            self._router.tell_coordinator(self.hello.generation, self.hello.worker, message)

    def left(self) -> None:
        if self.hello is not None:
            self._router.worker_died(self.hello)

    def dismiss(self) -> None:
        self.hello = None
        self.hang_up()


class Router:
    """The trainer's thread calls the methods down to `close`; all else runs on the server's thread."""

    def __init__(self, make_ledger: Callable[[], Ledger], timeout: float) -> None:
        self.rank, self.ranks = job_size()
        self.inbox: SimpleQueue[ToTrainer] = SimpleQueue()
        self.activity = 0  # Rises with every message, to tell a busy job from a stuck one.
        self._timeout = timeout
        self._commits: deque[tuple[int, int | None]] = deque()
        self._ledger = make_ledger() if self.rank == 0 else None
        self._coordinator = None if self._ledger is None else Coordinator(self._ledger, self.ranks, timeout)
        self._link: Link | None = None
        self._generation = -1
        self._start: Start | None = None
        self._listings: Sequence[Any] = ()
        self._workers: dict[int, _WorkerConnection] = {}
        self._mail: Mail = defaultdict(list)  # For workers that have not connected yet.
        self._open = False
        self._coordinator_lost: PeerError | None = None
        self._flush_due = False
        self._reported: set[str] = set()
        self._server = Server(lambda wire: _WorkerConnection(wire, self), self._fail)
        self.address = self._server.address
        if self._ledger is not None:
            self._server.post(self._tick)

    def commit(self, count: int, optimizer_step: int | None) -> None:
        """Takes no lock and wakes no thread, so it costs a training step nothing, and a signal cannot split it."""
        if self._ledger is not None:
            self._commits.append((count, optimizer_step))

    def with_ledger(self, function: Callable[[Ledger], T], stop_planning: bool = False) -> T | None:
        """Run `function` on the ledger, once that has every commit. Does nothing on the other ranks."""
        ledger, coordinator = self._ledger, self._coordinator
        if ledger is None or coordinator is None:
            return None

        def run() -> T:
            if stop_planning:
                coordinator.cancel()
            self._apply_commits(ledger)
            return function(ledger)

        return self._server.call(run)

    def begin(self, generation: int) -> None:
        if self.ranks > 1 and self._link is None:
            self._link = Link(self._timeout, self._from_rank, lambda *loss: self._server.post(self._lose, *loss))
            for peer in range(1, self.ranks) if self.rank == 0 else [0]:
                self._link.connect(peer)
        self._server.post(self._begin, generation)

    def greet(self, generation: int, hello: Hello, listings: Sequence[Any], exclusion: Exclusion | None) -> None:
        self._server.post(self._greet, generation, hello, listings, exclusion)

    def end(self, generation: int, abort: Abort | None) -> None:
        """Dismiss the workers. With `abort`, the pass is unfinished, and the other ranks are told."""
        self._server.post(self._end, generation, abort)

    def send(self, rank: int, generation: int, message: Delivery | Taken) -> None:
        assert self._link is not None
        self._link.send(rank, ToTrainer(generation, message))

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
        if self._coordinator_lost is not None:
            self._abort_here(self._coordinator_lost)
        self.tell_coordinator(generation, TRAINER, Here())

    def _greet(self, generation: int, hello: Hello, listings: Sequence[Any], exclusion: Exclusion | None) -> None:
        self._listings = listings
        if self._coordinator is not None:
            self._coordinator.exclusion = exclusion
        self.tell_coordinator(generation, TRAINER, hello)

    def _end(self, generation: int, abort: Abort | None) -> None:
        if generation == self._generation:
            self._open = False
            for worker in self._workers.values():
                worker.dismiss()
            self._workers.clear()
            self._mail.clear()
        if abort is not None:
            self.tell_coordinator(generation, TRAINER, abort)
            # Also directly: a rank that exchanges batches with this one must hear it even if rank 0 has left.
            if self._link is not None and self.rank:
                for peer in self._link.peers - {0}:
                    self._link.send(peer, ToTrainer(generation, abort))

    def worker_came(self, connection: _WorkerConnection, hello: WorkerHello) -> None:
        if hello.generation == self._generation and self._open and self._start is not None:
            self._workers[hello.worker] = connection
            connection.send([Welcome(self._start, self._listings), *self._mail.pop(hello.worker, [])])
        else:
            connection.dismiss()

    def worker_died(self, hello: WorkerHello) -> None:
        reason = f"DataLoader worker {hello.worker} (pid {hello.pid}) of rank {self.rank} was killed."
        self.tell_coordinator(hello.generation, TRAINER, Abort(PeerError(f"{reason} Launch again to resume.")))

    def tell_coordinator(self, generation: int, worker: int, message: Any) -> None:
        self.activity += 1
        if self._coordinator is not None:
            self._hear(self.rank, generation, worker, message)
        elif self._link is not None:
            self._link.send(0, ToCoordinator(generation, worker, message))

    def _from_rank(self, peer: int, message: ToCoordinator | FromCoordinator | ToTrainer) -> None:
        if isinstance(message, ToCoordinator):
            self._server.post(self._hear, peer, *message)
        elif isinstance(message, FromCoordinator):
            self._server.post(self._deliver, *message)
        else:
            self.inbox.put(message)

    def _hear(self, rank: int, generation: int, worker: int, message: Any) -> None:
        assert self._coordinator is not None
        self.activity += 1
        self._coordinator.hear(generation, rank, worker, message)
        self._flush_soon()

    def _flush_soon(self) -> None:
        # All that has arrived is heard first, so that one round of planning answers it.
        if not self._flush_due:
            self._flush_due = True
            self._server.post_later(0, self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self._coordinator is None or self._ledger is None:
            return
        for rank, mail in self._coordinator.advance().items():
            if rank == self.rank:
                self._deliver(self._coordinator.generation, mail)
            elif self._link is not None:
                self._link.send(rank, FromCoordinator(self._coordinator.generation, mail))
        self._apply_commits(self._ledger)

    def _apply_commits(self, ledger: Ledger) -> None:
        while self._commits:
            ledger.commit_until(*self._commits.popleft())

    def _tick(self) -> None:
        """Notices ranks that are overdue, and keeps the log on disk within a second of the training."""
        assert self._ledger is not None
        self._server.post_later(min(_TICK_SECONDS, self._timeout / 4), self._tick)
        self._flush()
        self._ledger.flush()

    def _deliver(self, generation: int, mail: Mail) -> None:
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
            self.inbox.put(ToTrainer(generation, message))
        if generation == self._generation and self._open:
            for worker, messages in mail.items():
                if worker in self._workers:
                    self._workers[worker].send(messages)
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
        if self._coordinator is not None:
            self._coordinator.lose(error)
            self._flush_soon()
        if peer == 0:
            self._coordinator_lost = error
            if not in_good_order or self._start is None:
                self._abort_here(error)
        elif not in_good_order:
            self._fail(error)

    def _abort_here(self, error: DedupError) -> None:
        workers = {worker: [Stop()] for worker in self._workers}
        self._deliver(self._generation, {TRAINER: [Abort(error)], **workers})
        self._open = False

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, DedupError):
            details = "".join(traceback.format_exception(error))
            error = PeerError(f"The dedup thread of rank {self.rank} failed:\n{details}")
        if self._coordinator is not None:
            self._coordinator.abort(Abort(error))
            if self.ranks > 1:
                self._report(str(error))
            if self._open:
                self._flush_soon()
        else:
            self.tell_coordinator(self._generation, TRAINER, Abort(error))
            self._abort_here(error)
