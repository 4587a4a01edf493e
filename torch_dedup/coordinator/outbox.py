"""The coordinator's outgoing messages. Cheap batches are bundled, to share a trip through the DataLoader."""

from collections import defaultdict
from typing import Any

from torch_dedup.planning.orders import Order, Stop
from torch_dedup.transport.messages import TRAINER, Mail, Orders


class Outbox:
    def __init__(self) -> None:
        self._mail: dict[int, Mail] = defaultdict(lambda: defaultdict(list))
        self._orders: dict[int, dict[int, list[Order]]] = defaultdict(lambda: defaultdict(list))
        self._stopping: dict[int, list[int]] = defaultdict(list)
        # By rank and worker, for those that are running: how many batches each would make at once.
        self.bundle_sizes: dict[int, dict[int, int]] = {}

    def add(self, rank: int, worker: int, message: Any) -> None:
        if type(message) is Order:
            self._orders[rank][worker].append(message)
        elif type(message) is Stop:
            self._stopping[rank].append(worker)
        else:
            self._mail[rank][worker].append(message)

    def tell_trainer(self, rank: int, message: Any) -> None:
        self._mail[rank][TRAINER].append(message)

    def take(self) -> dict[int, Mail]:
        for rank, orders in self._orders.items():
            # A DataLoader delivers its workers in turn. Bundles keep that order only if they hold whole rounds.
            sizes = self.bundle_sizes[rank]
            whole = len(orders) == len(sizes) and rank not in self._stopping
            rounds, size = min(map(len, orders.values())) if whole else 0, min(sizes.values())
            for worker, queue in orders.items():
                self._mail[rank][worker].append(Orders(queue, rounds, size))
        for rank, workers in self._stopping.items():
            for worker in workers:
                self._mail[rank][worker].append(Stop())
                self.bundle_sizes[rank].pop(worker, None)
        mail = {rank: dict(mail) for rank, mail in self._mail.items()}
        for pending in (self._mail, self._orders, self._stopping):
            pending.clear()
        return mail
