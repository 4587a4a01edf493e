"""A step that is being planned, and the orders that it becomes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from torch_dedup.planning.cursor import Move, Step
from torch_dedup.planning.filling import Picked
from torch_dedup.planning.orders import NOBODY, Order, Pick, Progress

Worker = tuple[int, int]  # Its replica, and its number there.


class Turn(NamedTuple):
    """What one worker's DataLoader delivers for one turn: a batch, a part of one, or nothing."""

    worker: Worker
    batch: int | None  # An index among the step's batches.
    picks: Sequence[Picked]
    settled: Sequence[int]


class PlannedStep(NamedTuple):
    number: int  # Also names the step's records in the two-stage set.
    step: Step
    continued: Sequence[int]  # Digests of documents that earlier steps began.
    orders: list[tuple[Worker, Order]]
    finished: list[Worker]  # They have no more records.


@dataclass
class OpenStep:
    batches: list[list[Picked]] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    finished: list[Worker] = field(default_factory=list)
    next_workers: dict[int, int] = field(default_factory=dict)

    def rearrange(self, batches: list[list[Picked]]) -> None:
        """Only for the last step of a pass. No step follows it, so workers may deliver out of turn."""
        self.batches = batches
        self.turns = [
            Turn(worker, index, list(picks), ())
            for index, batch in enumerate(batches)
            for worker, picks in groupby(batch, lambda picked: (picked.queue.replica, picked.queue.worker))
        ]

    def orders(self, number: int, progress: Progress) -> list[tuple[Worker, Order]]:
        destinations = self._destinations()
        parts, in_replica = [0] * len(self.batches), Counter[int]()
        for turn in self.turns:
            in_replica[turn.worker[0]] += 1
            if turn.batch is not None:
                parts[turn.batch] += 1
        orders, made = [], [0] * len(self.batches)
        for worker, batch, picked, settled in self.turns:
            destination, part, count = NOBODY, 0, 0
            if batch is not None:
                destination, part, count = destinations[batch], made[batch], parts[batch]
                made[batch] += 1
            picks = [
                Pick(queue.source, positions.tobytes(), b"" if spans is None else spans.tobytes())
                for queue, positions, spans in picked
            ]
            order = Order(number, destination, part, count, in_replica[worker[0]], picks, settled, progress)
            orders.append((worker, order))
        return orders

    def _destinations(self) -> list[int]:
        """Each replica keeps the first batch that its workers completed. The others go to replicas without one."""
        makers = [batch[-1].queue.replica for batch in self.batches]
        homes: dict[int, int] = {}
        for index, replica in enumerate(makers):
            homes.setdefault(replica, index)
        others = (replica for replica in range(len(makers)) if replica not in homes)
        return [replica if homes[replica] == index else next(others) for index, replica in enumerate(makers)]
