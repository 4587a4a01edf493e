"""A step that is being planned, and the orders that it becomes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from torch_dedup.planning.cursor import CursorUpdate, Move
from torch_dedup.planning.filling import BatchPiece
from torch_dedup.planning.orders import NOBODY, Order, Pick, Progress
from torch_dedup.planning.values import Value

WorkerId = tuple[int, int]  # Its replica, and its number there.


class Turn(Value):
    """What one worker's DataLoader delivers for one turn: a batch, a part of one, or nothing."""

    worker: WorkerId
    batch: int | None  # An index among the step's batches.
    pieces: Sequence[BatchPiece]
    settled: Sequence[int]


class PlannedStep(Value):
    number: int  # Also names the step's records in the two-stage set.
    step: CursorUpdate
    continued: Sequence[int]  # Digests of documents that earlier steps began.
    orders: list[tuple[WorkerId, Order]]


@dataclass(slots=True)
class OpenStep:
    batches: list[list[BatchPiece]] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    finished: list[WorkerId] = field(default_factory=list)  # They have no more records.
    next_workers: dict[int, int] = field(default_factory=dict)

    def rearrange(self, batches: list[list[BatchPiece]]) -> None:
        """Only for the last step of a pass. No step follows it, so workers may deliver out of turn."""
        self.batches = batches
        self.turns = [
            Turn(worker, index, list(picks), ())
            for index, batch in enumerate(batches)
            for worker, picks in groupby(batch, lambda piece: (piece.queue.replica, piece.queue.worker))
        ]

    def orders(self, number: int, progress: Progress) -> list[tuple[WorkerId, Order]]:
        destinations = self._destinations()
        parts, made, in_replica = [0] * len(destinations), [0] * len(destinations), [0] * len(destinations)
        for turn in self.turns:
            in_replica[turn.worker[0]] += 1
            if turn.batch is not None:
                parts[turn.batch] += 1
        orders = []
        for turn in self.turns:
            destination, part, count = NOBODY, 0, 0
            if (batch := turn.batch) is not None:
                destination, part, count = destinations[batch], made[batch], parts[batch]
                made[batch] += 1
            picks, others = tuple(map(_as_pick, turn.pieces)), in_replica[turn.worker[0]]
            orders.append((turn.worker, Order(number, destination, part, count, others, picks, turn.settled, progress)))
        return orders

    def _destinations(self) -> list[int]:
        """Each replica keeps the first batch that its workers completed. The others go to replicas without one."""
        destinations = [batch[-1].queue.replica for batch in self.batches]
        if len(makers := set(destinations)) < len(destinations):
            without, served = [replica for replica in range(len(destinations)) if replica not in makers], set()
            without.reverse()
            for index, replica in enumerate(destinations):
                destinations[index] = without.pop() if replica in served else replica
                served.add(replica)
        return destinations


def _as_pick(piece: BatchPiece) -> Pick:
    spans = b"" if piece.spans is None else piece.spans.tobytes()
    return Pick(piece.queue.source, piece.positions.tobytes(), spans)
