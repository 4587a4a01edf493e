"""Which record goes into which batch of which rank: a function of the workers' records, whatever the timing.

Workers take turns in the order in which their DataLoader delivers. A record is thus only ever dropped in favour
of an earlier batch, and the worker whose turn it is has always been asked for its batch.
"""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from operator import attrgetter

from torch_dedup.planning.cursor import Cursor, CursorUpdate, Unfinished
from torch_dedup.planning.filling import OpenBatch, RecordFiller, TokenFiller
from torch_dedup.planning.last_step import spread
from torch_dedup.planning.mixing import Mixer
from torch_dedup.planning.orders import Progress, Stop, ToWorker
from torch_dedup.planning.queues import MOST_READ_AHEAD, Queue
from torch_dedup.planning.screening import Screen
from torch_dedup.planning.steps import OpenStep, PlannedStep, Turn, WorkerId
from torch_dedup.planning.tally import Tally

# A worker gives up its turn after this many dropped records in a row, so that an endless one cannot stall the rest.
PATIENCE = 4096
_settled = attrgetter("settled")


class Schedule:
    """Plans one pass from `cursor` on.

    `send` reaches a worker, and `release` is told of each planned step.
    """

    def __init__(
        self,
        cursor: Cursor,
        screen: Screen,
        send: Callable[[WorkerId, ToWorker], None],
        release: Callable[[PlannedStep], None],
    ) -> None:
        self._screen, self._settings, self._send, self._release = screen, screen.settings, send, release
        self._layout, sources = cursor.layout, cursor.sources_in_use
        self.queues = {
            (replica, worker): [
                Queue(
                    (replica, worker, index),
                    source.places[replica][worker],
                    source.bookmarks,
                    screen,
                    partial(send, (replica, worker)),
                )
                for index, source in enumerate(sources)
            ]
            for replica, workers in enumerate(self._layout)
            for worker in range(workers)
        }
        # For each replica, its workers that have records left. The first one's turn is next.
        self._rotations = [deque((replica, n) for n in range(workers)) for replica, workers in enumerate(self._layout)]
        for replica, worker in cursor.next_workers.items():
            self._rotations[replica].rotate(-worker)
        self._open_queues = [len(self.queues)] * len(sources)
        self._is_over = False
        self._is_mixture = len(sources) > 1
        self._mixer = Mixer(list(cursor.weights.values()), [source.credit for source in sources])
        self._tallies = [Tally(source, self._settings) for source in sources]
        self._filler = (TokenFiller if self._settings.packing else RecordFiller)(screen, self._tallies)
        self.step = cursor.step
        self._start_step()
        self._batch = self._new_batch()
        self._plan = self._steps()
        self.awaited: Queue | None = None
        self.totals: Progress | None = None  # Set when the pass is planned to its end.

    def advance(self, changed: set[Queue]) -> None:
        """Plan as far as the offers allow, and ask for more. `changed` are the queues that have news."""
        self._changed = changed
        self.awaited = next(self._plan, None)
        if self.totals is None:
            # A worker with records in the open step would delay them by reading on.
            for queue in changed - self._busy:
                queue.top_up()

    def close(self) -> None:
        # The plan refers back to this schedule, and the set's memory should not wait for the garbage collector.
        self._plan.close()
        self._screen.two_stage.close()

    @property
    def unfinished_documents(self) -> int:
        ends_early = self._settings.drop_last or self._settings.until == "first"
        return 0 if ends_early else len(self._screen.unfinished)

    @property
    def is_stalled(self) -> bool:
        """Whether every worker that could add to the open batch has given up its turn, for having nothing new."""
        return bool(self._turns_given_up) and all(
            queue in self._turns_given_up or queue.ended or not self._batch.room[queue.source]
            for queues in self.queues.values()
            for queue in queues
        )

    def _start_step(self) -> None:
        self._open = OpenStep()
        self._filler.start_step(self.step)
        self._turns_given_up: dict[Queue, int] = {}  # How often each has given up its turn in this step.
        self._busy: set[Queue] = set()

    def _new_batch(self) -> OpenBatch:
        capacity, row = self._settings.capacity, self._settings.row_size
        return OpenBatch(
            [row * rows for rows in self._mixer.quotas(capacity // row)] if self._is_mixture else [capacity]
        )

    def _steps(self) -> Generator[Queue, None, None]:
        """Yields the queue that it must wait for."""
        yield from self._catch_up()
        while not self._is_over:
            for rotation in filter(None, self._rotations):
                yield from self._give_turns(rotation)
                if len(self._open.batches) == len(self._layout):
                    self._close_step()
                    break
        self._finish()

    def _catch_up(self) -> Iterator[Queue]:
        """After a resume, wait for the offers that must be in before the first turn."""
        everyone = [queue for queues in self.queues.values() for queue in queues]
        if self._screen.catching_up:
            for queue in everyone:
                while not queue.caught_up:
                    queue.ask(1)
                    yield queue
            self._screen.catching_up = False
            for queue in everyone:
                queue.finish_catching_up()
            self._changed.update(everyone)
        if not self._is_mixture:
            return
        # Which sources are dry decides the first batch's shares. They are read again, since they may have grown.
        for queue in everyone:
            while queue.resumed.ended and not queue.size and not queue.complete:
                queue.ask(1)
                yield queue
            if queue.resumed.ended and not queue.size:
                self._end(queue)
                self._note_move(queue)
        self._batch = self._new_batch()

    def _give_turns(self, rotation: deque[WorkerId]) -> Iterator[Queue]:
        """Give one replica's workers a turn each, until one of them completes the batch."""
        for _ in range(len(rotation)):
            if self._is_over:
                return
            worker, batch = rotation[0], self._batch
            queues, before = self.queues[worker], len(batch.pieces)
            for queue in queues:
                if batch.room[queue.source] and not queue.ended:
                    yield from self._walk(queue, batch)
                    self._note_move(queue)
            self._open.next_workers[worker[0]] = (worker[1] + 1) % self._layout[worker[0]]
            pieces = batch.pieces[before:]
            if pieces or not all(queue.ended for queue in queues):
                index = len(self._open.batches) if pieces else None
                self._open.turns.append(Turn(worker, index, pieces, tuple(map(_settled, queues))))
                self._changed.update(queues)
                if pieces:
                    self._busy.update(queues)
                rotation.rotate(-1)
            else:
                self._open.finished.append(rotation.popleft())
            if batch.pieces and not any(batch.room):
                self._close_batch()
                return

    def _walk(self, queue: Queue, batch: OpenBatch) -> Iterator[Queue]:
        """Judge the queue's records until its part of the batch is full, or it ends, or patience does."""
        # A worker that has run out of patience before gets only a batch's worth of records a turn, so that it does
        # not slow the others. That doubles with each turn that it gives up in one step, which is then waiting for it.
        pace = 64 if self._settings.packing else self._settings.capacity
        at_least = queue.reached + min(pace << min(self._turns_given_up.get(queue, 0), 20), MOST_READ_AHEAD)
        while room := batch.room[queue.source]:
            limit = max(queue.fresh + PATIENCE, at_least)
            if queue.waiting:
                first = queue.waiting[0]
                stop = len(first.positions) if first.stop <= limit else int(first.positions.searchsorted(limit))
                if stop > first.judged:
                    if not self._filler.fill(batch, queue, stop):
                        yield queue
                    continue
            elif queue.offered < limit:
                if queue.complete:
                    self._end(queue)
                    return
                queue.ask(self._filler.records_for(queue, room))
                yield queue
                continue
            queue.walked = limit
            self._turns_given_up[queue] = self._turns_given_up.get(queue, 0) + 1
            return

    def _note_move(self, queue: Queue) -> None:
        move = queue.end_turn()
        self._open.moves.append(move)
        self._tallies[queue.source].add_turn(queue, move.place)

    def _end(self, queue: Queue) -> None:
        queue.end()
        source, room = queue.source, self._batch.room
        self._open_queues[source] -= 1
        self._is_over = not (all if self._settings.until == "first" else any)(self._open_queues)
        if self._is_mixture and not self._open_queues[source]:
            self._mixer.retire(source)
            if not self._is_over:  # The credits make up for this choice in the next batch.
                room[self._mixer.heaviest] += room[source]
                room[source] = 0

    def _close_batch(self) -> None:
        self._open.batches.append(self._batch.pieces)
        if self._is_mixture:
            self._mixer.charge([used / self._settings.row_size for used in self._batch.used])
        self._batch = self._new_batch()

    def _close_step(self) -> None:
        stats = tuple([tally.deliver() for tally in self._tallies])
        step, progress = self._open, Progress(stats, self._mixer.dry if self._is_mixture else ())
        unfinished = self._screen.unfinished and [
            Unfinished(*key, used) for key, used in self._screen.unfinished.items()
        ]
        planned = PlannedStep(
            self.step,
            CursorUpdate(tuple(step.moves), step.next_workers, unfinished or (), self._mixer.credits, progress),
            self._filler.continued,
            step.orders(self.step, progress),
        )
        for worker, order in planned.orders:
            self._send(worker, order)
        for worker in step.finished:
            self._send(worker, Stop())
        self._release(planned)
        self.step += 1
        self._changed |= self._busy
        self._start_step()

    def _finish(self) -> None:
        batches = self._open.batches + [self._batch.pieces] * bool(self._batch.pieces)
        if self._settings.drop_last:
            continued = Counter(self._filler.continued_sources)
            totals = [tally.final(continued[n]) for n, tally in enumerate(self._tallies)]
        else:
            if batches:
                batches, repeated = spread(batches, len(self._layout), self._settings.packing == "blocks")
                for piece in repeated:
                    self._tallies[piece.queue.source].repeated += 1
                self._open.rearrange(batches)
                self._close_step()
            for tally in self._tallies:
                tally.deliver()  # Documents without a token may be left, which need no batch.
            totals = [tally.final(0) for tally in self._tallies]
        for worker in [*self._open.finished, *(worker for rotation in self._rotations for worker in rotation)]:
            self._send(worker, Stop())
        self.totals = Progress(tuple(map(tuple, totals)), self._mixer.dry if self._is_mixture else ())
