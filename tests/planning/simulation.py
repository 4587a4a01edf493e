"""The real coordinator, with workers that are only lists of numbers and answer in a random order."""

from collections import Counter, defaultdict, deque

import numpy as np

from torch_dedup.coordinator.coordinator import Coordinator
from torch_dedup.coordinator.ledger import Ledger
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.planning.orders import NOBODY, Lengths, More, Offer, Tokenize
from torch_dedup.planning.stats import total
from torch_dedup.transport.messages import TRAINER, Abort, End, Filter, Hello, Orders, Start


def spread(values):
    return np.asarray(values, np.uint64) * np.uint64(0x9E3779B97F4A7C15)


class Job:
    """`streams[rank][worker]` lists a worker's records, which are small integers. A mixture has one such a source."""

    def __init__(self, streams, settings, rng, state=None, length=None, key=int):
        self.sources = streams if len(settings.sources) > 1 else [streams]
        self.layout = list(map(len, self.sources[0]))
        self.settings, self.rng, self.length, self.key = settings, rng, length, key
        self.ledger = Ledger(None, [""], logged=True)
        if state is not None:
            self.ledger.load(state, ())
        self.coordinator = Coordinator(self.ledger, len(self.layout), timeout=60)
        self.orders = defaultdict(deque)
        self.offered = Counter()
        self.asked, self.sent = {}, {}
        self.first_workers = {}
        self.end = None

    def run(self):
        """Each step's batches, by rank. With packing, a batch lists (record, first token, end)."""
        for rank, workers in enumerate(self.layout):
            hello = Hello(self.settings, workers, rank, (0, 0, 0), [Filter()] * len(self.sources))
            self.coordinator.hear(0, rank, TRAINER, hello)
        self._take_mail()
        while self.end is None:
            assert self.asked, "The schedule waits for a worker that it has not asked."
            for key in self.rng.sample(list(self.asked), self.rng.randint(1, len(self.asked))):
                self._answer(*key[:2], self.asked.pop(key))
            self._take_mail()
        self.totals = total(self.end.totals.stats)
        return self._deliver()

    def _answer(self, rank, worker, question):
        stream = self.sources[question.source][rank][worker]
        if isinstance(question, Tokenize):
            lengths = [(self.length(stream[at]), stream[at]) for at in question.positions]
            answer = Lengths(question.source, np.array(lengths))
        else:
            start = self.offered[rank, worker, question.source]
            records = stream[start : start + self.rng.choice([1, 3, 10, 100])]
            self.offered[rank, worker, question.source] += len(records)
            digests = Fingerprints(spread([self.key(record) for record in records]))
            answer = Offer(question.source, digests, last=not records, bundle_size=self.rng.randint(1, 4))
        self.coordinator.hear(0, rank, worker, answer)

    def _fronts(self, rank):
        return [queue[0] for worker in range(self.layout[rank]) if (queue := self.orders[rank, worker])]

    def _take_mail(self):
        moment = len(self.sent)
        for rank, mail in self.coordinator.advance().items():
            for worker, messages in mail.items():
                for message in messages:
                    assert not isinstance(message, Abort), message
                    if isinstance(message, More | Tokenize):
                        self.asked[rank, worker, type(message), message.source] = message
                    elif isinstance(message, Orders):
                        self.orders[rank, worker].extend(message.bundles())
                        self.sent.update((order.step, moment) for order in message.orders)
                    elif isinstance(message, Start):
                        self.first_workers[rank], self.first_step = message.first_worker, message.step
                    elif isinstance(message, End):
                        self.end = message

    def _deliver(self):
        """As each rank's DataLoader would: a bundle from each worker in turn."""
        steps = [[{} for _ in self.layout] for _ in range(self.end.step - self.first_step)]
        self.stats = {}
        for rank, workers in enumerate(self.layout):
            rotation = deque(range(workers))
            rotation.rotate(-self.first_workers[rank])
            delivered = []
            while rotation:
                worker = rotation.popleft()
                if self.orders[rank, worker]:
                    bundle = self.orders[rank, worker].popleft()
                    # The trainer waits only for a bundle that was sent no later than the step that it needs.
                    wanted = min(self.sent[order.step] for queue in (bundle, *self._fronts(rank)) for order in queue)
                    assert {self.sent[order.step] for order in bundle} == {wanted}
                    delivered += [(order, worker) for order in bundle]
                    rotation.append(worker)
            numbers = [order.step for order, _ in delivered]
            assert sorted(set(numbers)) == list(range(self.first_step, self.first_step + len(set(numbers))))
            in_step = Counter(numbers)
            for order, worker in delivered:
                assert order.orders_in_step == in_step[order.step]
                self.stats[order.step] = total(order.progress.stats)._replace(replayed=0)
                if order.destination != NOBODY:
                    parts = steps[order.step - self.first_step][order.destination]
                    assert order.part not in parts
                    parts[order.part] = (
                        order.parts,
                        [item for pick in order.picks for item in self._items(rank, worker, pick)],
                    )
        assert all(batch and {parts for parts, _ in batch.values()} == {len(batch)} for step in steps for batch in step)
        return [[[item for part in sorted(batch) for item in batch[part][1]] for batch in step] for step in steps]

    def _items(self, rank, worker, pick):
        records = [self.sources[pick.source][rank][worker][at] for at in np.frombuffer(pick.positions, np.int64)]
        spans = np.frombuffer(pick.spans, np.int64).reshape(-1, 2).tolist()
        return [(record, *span) for record, span in zip(records, spans, strict=True)] if spans else records

    def state_after(self, steps):
        self.ledger.commit_until(steps)
        return self.ledger.state(None, {})


def model(streams, size, limit):
    """The schedule as the docs define it, up to a short last step: (full steps, the records left over)."""
    seen, steps, batch = Counter(), [], []
    rotations = [deque(iter(stream) for stream in workers) for workers in streams]

    def complete_the_batch(rotation):
        while rotation:
            worker = rotation.popleft()
            while len(batch) < size and (record := next(worker, None)) is not None:
                if seen[record] < limit:
                    seen[record] += 1
                    batch.append(record)
            if len(batch) == size:
                rotation.append(worker)
                return True

    made = []
    while any(rotations):
        for rank, rotation in enumerate(rotations):
            if complete_the_batch(rotation):
                made.append((rank, batch))
                batch = []
            if len(made) == len(streams):
                own = dict(reversed(made))
                spare = [each for rank, each in made if own[rank] is not each]
                steps.append([own.get(rank) or spare.pop(0) for rank in range(len(streams))])
                made = []
                break
    return steps, [record for _, each in made for record in each] + batch
