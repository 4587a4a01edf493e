"""The one owner of a job's set. It hears messages and answers with mail; how they travel is not its concern."""

import time
from collections import defaultdict
from typing import Any

from torch_dedup.coordinator.ledger import Ledger
from torch_dedup.coordinator.outbox import Outbox
from torch_dedup.coordinator.running_pass import RunningPass
from torch_dedup.errors import PeerError
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.transport.messages import Abort, End, Hello, Here, Mail
from torch_dedup.transport.rendezvous import missing_ranks


class Coordinator:
    """Waits for all ranks to begin a generation, runs it, and tells every rank how it ends."""

    def __init__(self, ledger: Ledger, ranks: int, timeout: float) -> None:
        self._ledger, self._ranks, self._timeout = ledger, ranks, timeout
        self.exclusion: Exclusion | None = None
        self.generation = -1
        self._hellos: dict[int, dict[int, Hello | None]] = defaultdict(dict)  # By generation and rank.
        self._deadline = 0.0
        self._abort: Abort | None = None
        self._lost: PeerError | None = None
        self._running: RunningPass | None = None
        self._outbox = Outbox()

    def hear(self, generation: int, rank: int, worker: int, message: Any) -> None:
        if isinstance(message, Here | Hello):
            if generation <= self.generation:
                late = PeerError(f"Rank {rank} came too late: the others had stopped waiting for it.")
                self._outbox.tell_trainer(rank, self._abort or Abort(late))
                return
            self._give_up_before(generation, rank)
            if not self._hellos:
                self._deadline = time.monotonic() + self._timeout
            self._hellos[generation][rank] = message if isinstance(message, Hello) else None
        elif isinstance(message, Abort):
            if generation > self.generation:
                self._enter(generation)
            if generation == self.generation:
                self.abort(message)
        elif generation == self.generation and self._running is not None:
            self._running.hear(rank, worker, message)

    def _give_up_before(self, generation: int, rank: int) -> None:
        """An earlier `iter()` of this rank that never said `Hello` was interrupted, and never will."""
        for earlier, hellos in sorted(self._hellos.items()):
            if earlier < generation and rank in hellos and hellos[rank] is None:
                self._enter(earlier)
                self.abort(Abort(PeerError(f"Rank {rank} was interrupted in iter(). Call it again on every rank.")))

    def lose(self, error: PeerError) -> None:
        """A rank has left, so no later generation can begin."""
        self._lost = self._lost or error

    def advance(self) -> dict[int, Mail]:
        """Act on all that was heard, and hand out each rank's mail for the current generation."""
        if self._hellos:
            self._meet()
        outcome = None if self._running is None else self._running.advance()
        if isinstance(outcome, End):
            self._tell_trainers(outcome)
            self.cancel()
        elif outcome is not None:
            self.abort(outcome)
        return self._outbox.take()

    def cancel(self) -> None:
        """Stop planning, and free the set."""
        if self._running is not None:
            self._running.close()
            self._running = None

    def abort(self, message: Abort) -> None:
        if self._running is not None:
            self._running.stop_workers()
        self.cancel()
        if self._abort is None or message.step < self._abort.step:  # Every rank that it stops repeats it.
            self._abort = message
            self._tell_trainers(message)

    def _tell_trainers(self, message: End | Abort) -> None:
        for rank in range(self._ranks):
            self._outbox.tell_trainer(rank, message)

    def _meet(self) -> None:
        generation = min(self._hellos)
        hellos = self._hellos[generation]
        missing = [rank for rank in range(self._ranks) if rank not in hellos]
        ready = [hello for rank in range(self._ranks) if (hello := hellos.get(rank))]
        overdue = missing and time.monotonic() >= self._deadline
        if len(ready) < self._ranks and not self._lost and not overdue:
            return
        self._enter(generation)
        if self._lost or missing:
            self.abort(Abort(self._lost or missing_ranks(missing, self._timeout)))
        else:
            self._running = RunningPass(ready, self._ledger, self.exclusion, self._outbox)

    def _enter(self, generation: int) -> None:
        self.cancel()
        self._outbox = Outbox()
        self.generation, self._abort = generation, None
        self._hellos.pop(generation, None)
