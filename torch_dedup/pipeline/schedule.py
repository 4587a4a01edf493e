"""Which record goes into which batch of which rank: a function of the lanes' digests, whatever the timing.

Lanes take turns in the order in which their DataLoader delivers. A record is thus only ever dropped in favour
of an earlier batch, and the lane whose turn it is has always been asked for its batch.
"""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from torch_dedup.pipeline.backlog import LEAD, Backlog, Screen
from torch_dedup.pipeline.cursor import Cursor, Place, Step, Turn
from torch_dedup.pipeline.filling import Batch, RecordFill, TokenFill
from torch_dedup.pipeline.messages import NOBODY, Digests, End, Stop
from torch_dedup.pipeline.tally import Tally

# A lane gives up its turn after this many refusals in a row, so that an endless one cannot stall the rest.
PATIENCE = 4096
# Padding is dear, so a packed batch waits this many times longer before it leaves half full.
_PACKED_PATIENCE = 256


class Schedule:
    """Plans one pass from `cursor` on.

    `sender(replica, worker)` sends to a lane. `release(step, routes)` is told of each planned step, and of
    each (from, to) pair of replicas between which one of its batches must travel.
    """

    def __init__(
        self,
        cursor: Cursor,
        screen: Screen,
        sender: Callable[[int, int], Callable[[Any], None]],
        release: Callable[[Step, list[tuple[int, int]]], None],
    ) -> None:
        self._screen, self._rules, self._release = screen, screen.rules, release
        self.lanes = [
            [
                Backlog(
                    replica,
                    worker,
                    cursor.places.get((replica, worker), Place()),
                    screen,
                    sender(replica, worker),
                )
                for worker in range(workers)
            ]
            for replica, workers in enumerate(cursor.layout)
        ]
        self._rotations = [deque(lanes) for lanes in self.lanes]
        for replica, worker in cursor.next_workers.items():
            self._rotations[replica].rotate(-worker)
        self._tally = Tally(cursor, screen)
        self._fill = TokenFill if self._rules.packing else RecordFill
        self.step, self._stats, self._partial = cursor.step, cursor.stats, cursor.partial
        self._tails: list[Digests] = []
        self._start_step()
        screen.catching_up = self._rules.counts_repeats
        self._plan = self._steps()
        self.awaited: Backlog | None = None
        self.end: End | None = None

    def _start_step(self) -> None:
        self._turns: list[Turn] = []
        self._digests: list[Digests] = []
        self._batches: list[Batch] = []
        # What each turn of the step owes its DataLoader: a batch's index, or None for an empty parcel.
        self._owed: list[tuple[Backlog, int | None, int]] = []
        self._ended: list[Backlog] = []
        self._strikes: Counter[Backlog] = Counter()
        self._busy: set[Backlog] = set()

    def advance(self, changed: set[Backlog]) -> None:
        """Plan as far as the offers allow, and ask for more. `changed` are the lanes that have spoken."""
        self._changed = changed
        self.awaited = next(self._plan, None)
        if self.end is None:
            # A lane with a batch in the unfinished step would delay that batch by reading on.
            for lane in changed - self._busy:
                lane.top_up()

    def close(self) -> None:
        # The plan refers back to this schedule, and the set should not wait for the garbage collector.
        self._plan.close()

    @property
    def unfinished_documents(self) -> int:
        return 0 if self._rules.drop_last else len(self._partial)

    @property
    def starved(self) -> bool:
        """Whether every lane has been passed over in this step, for having nothing new."""
        return bool(self._strikes) and all(lane in self._strikes for lanes in self._rotations for lane in lanes)

    def _steps(self) -> Generator[Backlog, None, None]:
        """Yields the lane that it must wait for."""
        yield from self._prepare()
        replicas = len(self.lanes)
        live = list(self._rotations)
        while live:
            for rotation in live:
                yield from self._next_parcel(rotation)
                if len(self._batches) == replicas:
                    self._release_step()
                    break
            live = [rotation for rotation in live if rotation]
        if self._batches and not self._rules.drop_last:
            self._stretch_last_step()
            self._release_step()
        self._finish()

    def _prepare(self) -> Iterator[Backlog]:
        """Wait for the offers that must all be in before any is screened."""
        screen, everyone = self._screen, [lane for lanes in self.lanes for lane in lanes]
        if not screen.catching_up and not screen.gathering:
            return
        for lane in everyone:
            while not (lane.has_gathered if screen.gathering else lane.caught_up):
                lane.ask(1)
                yield lane
        if screen.gathering and all(lane.lasts_a_turn for lane in everyone):
            gathered = [digests for lane in everyone for digests in lane.gathered]
            screen.restorer.restore_for(np.concatenate([np.empty(0, np.uint64), *gathered]))
        else:
            screen.restorer.finish()
        screen.catching_up = screen.gathering = False
        for lane in everyone:
            lane.screen_waiting_offers()
        self._changed.update(everyone)

    def _next_parcel(self, rotation: deque[Backlog]) -> Iterator[Backlog]:
        """Give turns to one replica's lanes until one of them owes a parcel, or none is left."""
        while rotation:
            lane = rotation[0]
            fill = self._fill(lane, self._screen, self._partial)
            exhausted = yield from self._walk(lane, fill)
            self._screen.tentative.clear()
            batch = self._close_turn(lane, fill, exhausted)
            if batch is None and exhausted:
                self._ended.append(rotation.popleft())
                continue
            self._owed.append((lane, None if batch is None else len(self._batches), lane.settled))
            if batch is None:
                self._strikes[lane] += 1
            else:
                self._batches.append(batch)
                self._busy.add(lane)
            self._changed.add(lane)
            rotation.rotate(-1)
            return

    def _walk(self, lane: Backlog, fill: RecordFill) -> Generator[Backlog, None, bool]:
        """Judge the lane's records until the batch is full or patience ends. True if the lane ended."""
        # A lane that is already stale costs no more than a busy one, unless the step is waiting for it.
        pace = 64 if self._rules.packing else self._rules.capacity
        at_least = lane.reached + min(pace << min(self._strikes.get(lane, 0), 20), LEAD)
        while fill.room:
            limit = max(lane.fresh + PATIENCE, at_least)
            if lane.stretches:
                stretch = lane.stretches[0]
                stop = len(stretch.positions)
                if stretch.stop > limit:
                    stop = int(stretch.positions.searchsorted(limit))
                if stop > stretch.taken:
                    if not fill.take(stop):
                        yield lane
                    continue
            elif lane.offered < limit:
                if lane.complete:
                    lane.walked = lane.offered
                    return True
                lane.ask(fill.lacking_records())
                yield lane
                continue
            lane.walked = limit
            break
        return False

    def _close_turn(self, lane: Backlog, fill: RecordFill, exhausted: bool) -> Batch | None:
        rules = self._rules
        waits = rules.packing and not exhausted and lane.walked - lane.fresh < PATIENCE * _PACKED_PATIENCE
        if fill.room and (rules.drop_last or waits):
            batch, released = None, fill.give_back()
            if exhausted:
                self._tails.append(released)
        else:
            batch, self._partial = fill.batch(), fill.partial
            digests, positions = fill.finished()
            self._digests.append(digests)
            self._tally.add_kept(lane, digests, positions)
        turn = lane.end_turn()
        self._turns.append(turn)
        self._tally.add_turn(lane, turn)
        return batch

    def _stretch_last_step(self) -> None:
        """Halve the largest batch until each replica has one; single records are repeated."""
        batches, cut = self._batches, self._rules.packing == "blocks"
        sizes = [batch.size(cut) for batch in batches]
        self._owed = [(lane, index, 0) for lane, index, _ in self._owed]
        repeats = 0
        while len(batches) < len(self.lanes):
            largest = max(range(len(sizes)), key=sizes.__getitem__)
            if sizes[largest] > 1:
                batches[largest], extra = batches[largest].halves(cut)
                sizes[largest] = batches[largest].size(cut)
            else:
                extra = batches[repeats]
                repeats += 1
            self._owed.append((extra.lane, len(batches), 0))
            batches.append(extra)
            sizes.append(extra.size(cut))
        self._tally.repeated += repeats

    def _release_step(self) -> None:
        # Each replica keeps its own first batch; the others go to the dry ones, in order.
        homes: dict[int, int] = {}
        for index, batch in enumerate(self._batches):
            homes.setdefault(batch.lane.replica, index)
        dry = (replica for replica in range(len(self.lanes)) if replica not in homes)
        siblings: dict[int, int] = {}
        for lane, _, _ in self._owed:
            siblings[lane.replica] = siblings.get(lane.replica, 0) + 1
        stats = self._stats = self._tally.stats()
        counts = tuple(stats)
        routes = []
        for lane, owed, settled in self._owed:
            destination, positions, spans = NOBODY, b"", b""
            if owed is not None:
                batch = self._batches[owed]
                destination = lane.replica if homes[lane.replica] == owed else next(dry)
                positions, spans = (
                    batch.positions.tobytes(),
                    b"" if batch.spans is None else batch.spans.tobytes(),
                )
                routes.append((lane.replica, destination))
            lane.send((self.step, destination, siblings[lane.replica], positions, spans, settled, counts))  # An Order.
        for lane in self._ended:
            lane.send(Stop())
        digests = self._digests[0] if len(self._digests) == 1 else np.concatenate(self._digests)
        self._release(Step(digests, self._turns, self._partial, stats), routes)
        self.step += 1
        self._changed |= self._busy
        self._start_step()

    def _finish(self) -> None:
        dropped = np.concatenate([np.empty(0, np.uint64), *self._digests])
        self._screen.sieve.release(dropped)
        if self._rules.drop_last:
            dropped_last = self._screen.sieve.untrained(np.concatenate([dropped, *self._tails]))
            self.end = End(self.step, self._tally.final(self._stats, dropped_last))
        else:
            # Documents without a token are all that can be left.
            self.end = End(self.step, self._tally.final(self._tally.stats(), 0))
        for lane in self._ended:
            lane.send(Stop())
