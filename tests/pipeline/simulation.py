"""The real arbiter, with lanes that are only arrays of digests and answer in a random order."""

from collections import Counter, defaultdict, deque
from itertools import count

import numpy as np

from torch_dedup.pipeline.arbiter import Arbiter
from torch_dedup.pipeline.ledger import Ledger
from torch_dedup.pipeline.messages import (
    NOBODY,
    TRAINER,
    Abort,
    End,
    Hello,
    More,
    Offer,
    Orders,
    Start,
    Weigh,
    Weights,
)


def spread(values):
    return np.asarray(values, np.uint64) * np.uint64(0x9E3779B97F4A7C15)


class Job:
    """`streams[rank][worker]` lists a lane's records, which are small integers."""

    def __init__(self, streams, rules, rng, state=None, weight=None, key=int):
        self.streams, self.rules, self.rng, self.weight = streams, rules, rng, weight
        self.key = key
        self.ledger = Ledger(None, rules.key, logged=True)
        if state is not None:
            self.ledger.load(state, ())
        self.arbiter = Arbiter(self.ledger, len(streams), timeout=60)
        self.orders = defaultdict(deque)
        self.offered = Counter()
        self.asked, self.sent = {}, {}
        self.first_workers = {}
        self.end = None

    def run(self):
        """Each step's batches, by rank. With packing, a batch lists (record, first token, end)."""
        for rank, lanes in enumerate(self.streams):
            self.arbiter.hear(0, rank, TRAINER, Hello(self.rules, len(lanes), rank, (0, 0, 0)))
        self._take_mail()
        while self.end is None:
            assert self.asked, "The schedule waits for a lane that it has not asked."
            for key in self.rng.sample(list(self.asked), self.rng.randint(1, len(self.asked))):
                self._answer(key, self.asked.pop(key))
            self._take_mail()
        return self._deliver()

    def _answer(self, key, question):
        rank, worker, _ = key
        stream = self.streams[rank][worker]
        if isinstance(question, Weigh):
            answer = Weights(np.array([(self.weight(stream[at]), stream[at]) for at in question.positions]))
        else:
            start = self.offered[rank, worker]
            records = stream[start : start + self.rng.choice([1, 3, 10, 100])]
            self.offered[rank, worker] += len(records)
            answer = Offer(
                spread([self.key(record) for record in records]), last=not records, bundle_size=self.rng.randint(1, 4)
            )
        self.arbiter.hear(0, rank, worker, answer)

    def _fronts(self, rank):
        return [queue[0] for worker in range(len(self.streams[rank])) if (queue := self.orders[rank, worker])]

    def _take_mail(self):
        moment = len(self.sent)
        for rank, mail in self.arbiter.advance().items():
            for worker, messages in mail.items():
                for message in messages:
                    assert not isinstance(message, Abort), message
                    if isinstance(message, More | Weigh):
                        self.asked[rank, worker, type(message)] = message
                    elif isinstance(message, Orders):
                        self.orders[rank, worker].extend(message.bundles())
                        self.sent.update((order[0], moment) for order in message.orders)
                    elif isinstance(message, Start):
                        self.first_workers[rank], self.first_step = message.first_worker, message.step
                    elif isinstance(message, End):
                        self.end = message

    def _deliver(self):
        """As each rank's DataLoader would: a bundle from each worker in turn."""
        steps = [[None] * len(self.streams) for _ in range(self.end.step - self.first_step)]
        self.stats = {}
        for rank, lanes in enumerate(self.streams):
            rotation = deque(range(len(lanes)))
            rotation.rotate(-self.first_workers[rank])
            delivered = []
            while rotation:
                worker = rotation.popleft()
                if self.orders[rank, worker]:
                    bundle = self.orders[rank, worker].popleft()
                    # The trainer waits only for a bundle that was sent no later than the step that it needs.
                    wanted = min(self.sent[order.step] for queue in (bundle, *self._fronts(rank)) for order in queue)
                    assert {self.sent[order.step] for order in bundle} == {wanted}
                    delivered += [(order, lanes[worker]) for order in bundle]
                    rotation.append(worker)
            numbers = [order.step for order, _ in delivered]
            assert sorted(set(numbers)) == list(range(self.first_step, self.first_step + len(set(numbers))))
            siblings = Counter(numbers)
            for order, stream in delivered:
                assert order.siblings == siblings[order.step]
                self.stats[order.step] = order.stats[:-1]
                if order.destination != NOBODY:
                    batch = [stream[position] for position in np.frombuffer(order.positions, np.int64)]
                    if order.spans:
                        spans = np.frombuffer(order.spans, np.int64).reshape(-1, 2).tolist()
                        batch = [(record, *span) for record, span in zip(batch, spans, strict=True)]
                    assert steps[order.step - self.first_step][order.destination] is None
                    steps[order.step - self.first_step][order.destination] = batch
        assert all(all(step) for step in steps), "A rank has no batch in some step."
        return steps

    def state_after(self, steps):
        self.ledger.commit_until(steps)
        return self.ledger.state(None, {})


def model(streams, size, drop_last, limit):
    """The schedule as the docs define it, up to a short last step: (full steps, the batches left over)."""
    seen, steps = Counter(), []
    rotations = [deque(iter(lane) for lane in lanes) for lanes in streams]

    def next_batch(rotation):
        while rotation:
            lane, batch = rotation.popleft(), []
            while len(batch) < size and (record := next(lane, None)) is not None:
                if seen[record] < limit:
                    seen[record] += 1
                    batch.append(record)
            if len(batch) == size or (batch and not drop_last):
                rotation.append(lane)
                return batch
            seen.subtract(batch)

    while True:
        home, spare = [None] * len(streams), []
        for turn in count():
            sweep, rank = divmod(turn, len(streams))
            made = [batch for batch in home if batch] + spare
            if len(made) == len(streams):
                break
            if not any(rotations):
                return steps, made
            if batch := next_batch(rotations[rank]):
                if sweep == 0:
                    home[rank] = batch
                else:
                    spare.append(batch)
        steps.append([batch or spare.pop(0) for batch in home])
