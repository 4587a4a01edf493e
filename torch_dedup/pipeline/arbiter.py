"""The one owner of a job's set. It hears digests and answers with orders; how they travel is not its concern."""

import time
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from typing import Any

from torch_dedup.errors import PeerError, SetupError
from torch_dedup.pipeline.backlog import Backlog, Screen
from torch_dedup.pipeline.cursor import Cursor, Step
from torch_dedup.pipeline.ledger import Ledger
from torch_dedup.pipeline.messages import (
    Abort,
    Connect,
    Failed,
    Hello,
    Here,
    Offer,
    Rules,
    Start,
    Stop,
    Weights,
)
from torch_dedup.pipeline.outbox import Mail, Outbox
from torch_dedup.pipeline.ranks import missing_ranks
from torch_dedup.pipeline.restoring import Restorer
from torch_dedup.pipeline.schedule import Schedule
from torch_dedup.pipeline.sieve import make_sieve
from torch_dedup.pipeline.watch import Watch
from torch_dedup.sources.exclusion import Exclusion

_LATE_DIGESTS_PER_LANE = 1 << 20


class Arbiter:
    """A generation is one `iter()` on all ranks. Messages of any but the newest are ignored."""

    def __init__(self, ledger: Ledger, ranks: int, timeout: float) -> None:
        self._ledger, self._ranks, self._timeout = ledger, ranks, timeout
        self.exclusion: Exclusion | None = None
        self.generation = -1
        self._hellos: dict[int, dict[int, Hello | None]] = defaultdict(dict)
        self._deadline = 0.0
        self._last_abort: Abort | None = None
        self._lost: PeerError | None = None
        self._connected: set[tuple[int, int]] = set()
        self._schedule: Schedule | None = None
        self._changed: set[Backlog] = set()
        self._outbox = Outbox()

    def hear(self, generation: int, rank: int, worker: int, message: Any) -> None:
        if isinstance(message, Here | Hello):
            if generation <= self.generation:
                late = PeerError(f"Rank {rank} came too late: the others had stopped waiting for it.")
                self._outbox.tell(rank, self._last_abort or Abort(late))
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
        elif generation == self.generation and self._schedule is not None:
            lane = self._schedule.lanes[self._replicas[rank]][worker]
            if isinstance(message, Offer):
                self._watch.offered(lane, message)
                lane.add(message)
                self._outbox.bundle_sizes[rank][worker] = message.bundle_size
            elif isinstance(message, Weights):
                lane.add_weights(message.documents)
            elif isinstance(message, Failed):
                lane.failure = lane.failure or message.reason
            self._changed.add(lane)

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
        """Act on all that was heard, and hand out the messages for the current generation."""
        if self._hellos:
            self._meet()
        schedule = self._schedule
        if schedule is not None and self._changed:
            changed, self._changed = self._changed, set()
            schedule.advance(changed)
            if schedule.end is not None:
                self._watch.ended(schedule.unfinished_documents)
                self._tell_trainers(schedule.end)
                self.cancel()
            elif schedule.awaited is not None and schedule.awaited.failure:
                self.abort(Abort(PeerError(schedule.awaited.failure), schedule.step))
            elif schedule.starved:
                self._watch.starved()
        return self._outbox.take()

    def cancel(self) -> None:
        """Stop planning, and free the set: the next `iter()` builds it again from the log."""
        if self._schedule is not None:
            self._watch.close()
            self._schedule.close()
        self._schedule = None
        self._changed = set()

    def abort(self, message: Abort) -> None:
        if self._schedule is not None:
            for lanes in self._schedule.lanes:
                for lane in lanes:
                    lane.send(Stop())
        self._last_abort = self._last_abort or message
        self._tell_trainers(message)
        self.cancel()

    def _tell_trainers(self, message: Any) -> None:
        for rank in range(self._ranks):
            self._outbox.tell(rank, message)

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
            self._begin(ready)

    def _enter(self, generation: int) -> None:
        self.cancel()
        self._outbox = Outbox()
        self.generation, self._last_abort = generation, None
        self._hellos.pop(generation, None)

    def _begin(self, hellos: list[Hello]) -> None:
        rules = _agreed_rules(hellos)
        self._ledger.check_key(rules.key)
        groups = defaultdict(list)
        for rank, hello in enumerate(hellos):
            groups[hello.replica].append(rank)
        self._members = [groups[replica] for replica in sorted(groups)]
        readers = [members[0] for members in self._members]
        self._replicas = {rank: replica for replica, rank in enumerate(readers)}
        for hello in hellos:
            if self.exclusion is not None and hello.excluded is not None:
                self.exclusion.add(hello.excluded)
        excluded = self.exclusion and self.exclusion.fingerprint
        filters = f"{rules.scope} {rules.shuffle_seed} {rules.max_repeats} {rules.audit} {excluded}"
        layout = [max(1, hellos[rank].workers) for rank in readers]
        cursor = self._ledger.head.fitted(layout, filters, [hellos[rank].seeds for rank in readers])
        if cursor.partial and rules.packing != "blocks":
            raise SetupError(
                "The checkpoint was saved in the middle of a packed document, which would be trained on twice. "
                "Resume with pack=Blocks(...), as it was saved."
            )
        self._ledger.head = cursor
        for rank, workers in zip(readers, layout, strict=True):
            self._outbox.bundle_sizes[rank] = dict.fromkeys(range(workers), 1)
        self._watch = Watch(rules, sum(layout), cursor.stats.records, self._ledger.size(rules.scope))
        self._watch.expect(self._ledger.history("epoch"))
        # Skipped records are not seen, so they can neither cancel a commit nor be told from a duplicate.
        skips = not rules.counts_repeats and not self._tells_replays(rules, cursor)
        self._schedule = Schedule(
            cursor,
            self._screen(rules, cursor, skips),
            lambda replica, worker: partial(self._outbox.add, readers[replica], worker),
            self._release,
        )
        self._changed = {lane for lanes in self._schedule.lanes for lane in lanes}
        for replica, members in enumerate(self._members):
            start = Start(
                cursor.pass_index,
                cursor.step,
                cursor.stats._replace(replayed=0),
                replica,
                self._members,
                cursor.seeds[replica],
                cursor.seeds[0][2],
                cursor.next_workers.get(replica, 0),
                dict(cursor.done_parts) if skips else {},
                {worker: mark for (owner, worker), mark in cursor.bookmarks.items() if skips and owner == replica},
                self.exclusion.kinds if self.exclusion else frozenset(),
                len({hellos[rank].workers for rank in readers}) == 1,
            )
            for rank in members:
                self._outbox.tell(rank, start)

    @staticmethod
    def _tells_replays(rules: Rules, cursor: Cursor) -> bool:
        """Whether `on_duplicate` needs a second set, since the lanes' places do not say what is a replay."""
        return rules.reports_duplicates and sum(place.walked for place in cursor.places.values()) < cursor.stats.records

    def _screen(self, rules: Rules, cursor: Cursor, skips: bool) -> Screen:
        sieve = make_sieve(rules, self._tells_replays(rules, cursor))
        restorer = Restorer(sieve, partial(self._ledger.history, rules.scope), self._ledger.size(rules.scope))
        gathering = skips and self._restores_late(rules, cursor)
        if not gathering:
            restorer.finish()
        return Screen(rules, sieve, restorer, self.exclusion.digests if self.exclusion else None, gathering=gathering)

    def _restores_late(self, rules: Rules, cursor: Cursor) -> bool:
        """It reads the log twice, which pays if the lanes skip ahead and the log is far longer than their offers."""
        is_long = self._ledger.size(rules.scope) >= _LATE_DIGESTS_PER_LANE * sum(cursor.layout)
        return is_long and bool(cursor.done_parts) and not self._ledger.is_remote

    def _release(self, step: Step, routes: list[tuple[int, int]]) -> None:
        self._ledger.plan(step)
        self._watch.stepped()
        for origin, destination in routes:
            sender = self._members[origin][0]
            for rank in self._members[destination]:
                if rank != sender and (sender, rank) not in self._connected:
                    self._connected.add((sender, rank))
                    self._outbox.tell(sender, Connect(rank))
                    self._outbox.tell(rank, Connect(sender))


def _agreed_rules(hellos: list[Hello]) -> Rules:
    rules = hellos[0].rules
    for rank, hello in enumerate(hellos):
        for name, value in asdict(hello.rules).items():
            if value != getattr(rules, name):
                option = {"capacity": "batch size", "shuffle_seed": "shuffle seed"}.get(name, name)
                raise SetupError(
                    f"Rank {rank} has {option} {value!r} where rank 0 has {getattr(rules, name)!r}. Build the "
                    "dataset and the loader with the same options on every rank."
                )
    return rules
