"""One generation, from the ranks' greetings to its last step: it feeds the schedule, and addresses its orders."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch_dedup.coordinator import beginning
from torch_dedup.coordinator.ledger import Ledger
from torch_dedup.coordinator.monitor import Monitor
from torch_dedup.coordinator.outbox import Outbox
from torch_dedup.errors import PeerError, SetupError
from torch_dedup.planning.cursor import AUDIT
from torch_dedup.planning.orders import NOBODY, Lengths, Offer, Stop, ToWorker
from torch_dedup.planning.queues import Queue
from torch_dedup.planning.schedule import Schedule
from torch_dedup.planning.settings import Settings
from torch_dedup.planning.shares import share_out
from torch_dedup.planning.steps import PlannedStep, WorkerId
from torch_dedup.sources.base import hash_of
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.transport.messages import Abort, Connect, End, Failed, Hello, Ready, Shares, Size, Start

_COUNTED_RECORDS = 4096  # In one turn, when a pass is only counted.
_COUNTED_TOKENS = 1 << 18
_logger = logging.getLogger("torch_dedup")


class RunningPass:
    def __init__(self, hellos: Sequence[Hello], ledger: Ledger, exclusion: Exclusion | None, outbox: Outbox) -> None:
        self._outbox = outbox
        settings = self._settings = beginning.agreed_settings(hellos)
        groups = defaultdict(list)
        for rank, hello in enumerate(hellos):
            groups[hello.replica].append(rank)
            if exclusion is not None and hello.excluded is not None:
                exclusion.add(hello.excluded)
        self._members = [groups[replica] for replica in sorted(groups)]
        self._readers = [members[0] for members in self._members]
        self._replicas = {rank: replica for replica, rank in enumerate(self._readers)}
        layout = self._layout = [max(1, hellos[rank].workers) for rank in self._readers]
        rule = settings.scope, settings.max_repeats, settings.near, settings.audit, exclusion and exclusion.fingerprint
        filters = [AUDIT * settings.audit + hash_of(rule, hellos[0].benchmarks, each) for each in hellos[0].filters]
        self._filters = [hellos[rank].filters for rank in self._readers]
        seeds = ledger.newest.seeds or [hellos[rank].seeds for rank in self._readers]

        self._counting = None
        if hellos[0].to_count is not None:
            data = sorted({str(hello.to_count) for hello in hellos})
            size = Size(hash_of(filters, data, settings.packing, [source.key for source in settings.sources]))
            self._counting = ledger.size if ledger.size and ledger.size.data_hash == size.data_hash else size
            ledger, settings = Ledger(None, [ledger.key], logged=False), self._for_counting()
        elif hellos[0].size is not None:
            ledger.size = hellos[0].size
        self._ledger = ledger
        cursor = self._cursor = ledger.newest.for_launch(settings, layout, filters, seeds)
        beginning.check_resumable(cursor, settings)
        screen = self._screen = beginning.restored_screen(ledger, cursor, settings, exclusion)
        for source, saved in zip(settings.sources, cursor.sources_in_use, strict=True):
            saved.key = saved.key or source.key
        ledger.newest = cursor

        self._schedule = Schedule(cursor, screen, self._send, self._release)
        self._changed = {queue for queues in self._schedule.queues.values() for queue in queues}
        self._monitor = Monitor(settings, cursor, ledger, is_counting=self._counting is not None)
        self._ready: dict[WorkerId, Sequence[str]] = {}
        self._failure_at_start: str | None = None
        self._connected: set[tuple[int, int]] = set()

        resumes = beginning.what_workers_must_know(ledger, cursor, screen, hellos[0].filters)
        for replica, members in enumerate(self._members):
            outbox.bundle_sizes[members[0]] = dict.fromkeys(range(layout[replica]), 1)
            start = Start(
                pass_index=cursor.pass_index,
                step=cursor.step,
                progress=cursor.progress,
                retired={
                    name: stats for name, stats in cursor.stats.items() if name not in cursor.weights and stats.records
                },
                replica=replica,
                members=self._members,
                seeds=cursor.seeds[replica],
                shared_seed=cursor.seeds[0][2],
                first_worker=cursor.next_workers.get(replica, 0),
                sources=resumes,
                excluded_kinds=exclusion.kinds if exclusion else frozenset(),
                same_workers=len({hellos[rank].workers for rank in self._readers}) == 1,
                version_1=cursor.version_1,
                counting=self._counting,
            )
            for rank in members:
                outbox.tell_trainer(rank, start)

    def _for_counting(self) -> Settings:
        settings = replace(self._settings, drop_last=False, reports_duplicates=False)
        if settings.near is not None:
            return settings  # How many records are near others depends on their order, and so on the turns.
        return replace(settings, capacity=_COUNTED_TOKENS if settings.packing else _COUNTED_RECORDS, row_size=1)

    def hear(self, rank: int, worker: int, message: Ready | Offer | Lengths | Failed) -> None:
        queues = self._schedule.queues[self._replicas[rank], worker]
        if isinstance(message, Ready):
            self._ready[self._replicas[rank], worker] = message.fingerprints
            if len(self._ready) == len(self._schedule.queues):
                self._share_out()
            return
        queues = queues if message.source is None else [queues[message.source]]
        if isinstance(message, Offer):
            if message.sample is not None:  # The worker has checked it against the saved one.
                source = self._cursor.sources_in_use[message.source]
                source.key, source.sample = self._settings.sources[message.source].key, message.sample
            queues[0].add(message)
            self._monitor.offered(queues[0], message)
            self._outbox.bundle_sizes[rank][worker] = message.bundle_size
        elif isinstance(message, Lengths):
            queues[0].add_lengths(message.documents)
        else:
            for queue in queues:
                queue.failure = queue.failure or message.reason
            if len(self._ready) < len(self._schedule.queues):  # No worker can start without it.
                self._failure_at_start = message.reason
        self._changed.update(queues)

    def _share_out(self) -> None:
        shares = []
        for index, source in enumerate(self._settings.sources):
            seen = [
                [self._view(replica, worker, index) for worker in range(count)]
                for replica, count in enumerate(self._layout)
            ]
            shares.append(share_out(seen))
            if len({fingerprint for each in seen for fingerprint in each}) > 1:
                self._note_disagreement(f"source {source.name!r}" if source.name else "the source")
        for replica, worker in self._ready:
            self._outbox.add(self._readers[replica], worker, Shares([each[replica][worker] for each in shares]))

    def _view(self, replica: int, worker: int, source: int) -> str:
        """Ranks with different filters must not split a source either: one could drop what only it was to read."""
        fingerprint = self._ready[replica, worker][source]
        return (
            "" if self._settings.sources[source].shards_itself else hash_of(fingerprint, self._filters[replica][source])
        )

    def _note_disagreement(self, source: str) -> None:
        cause = f"Ranks or workers differ in what {source} holds, in its order or in filter="
        if self._settings.counts_repeats:
            raise SetupError(
                f"{cause}, so a record that several of them hold would pass for a repeat, which max_repeats= and "
                "audit= train on. Give all the same data in the same order, or pass a function that returns each "
                "worker's own share."
            )
        if self._cursor.step == 0:
            _logger.warning(
                "torch_dedup: %s, so each reads all that it has. That is exact. If they are meant to hold the same, "
                "it wastes reading: sort the data, and shuffle it with one seed or with shuffle=True.",
                cause,
            )

    def advance(self) -> End | Abort | None:
        """Plan as far as what was heard allows. Returns what ends the generation, if anything does."""
        schedule = self._schedule
        if not self._changed:
            return None
        changed, self._changed = self._changed, set[Queue]()
        schedule.advance(changed)
        if schedule.totals is not None:
            self._monitor.ended(schedule.unfinished_documents)
            return End(schedule.step, schedule.totals)
        if failure := self._failure_at_start or (schedule.awaited and schedule.awaited.failure):
            return Abort(PeerError(failure), schedule.step)
        if schedule.is_stalled:
            self._monitor.stalled()
        return None

    def stop_workers(self) -> None:
        for worker in self._schedule.queues:
            self._send(worker, Stop())

    def close(self) -> None:
        self._monitor.close()
        self._schedule.close()

    def _send(self, worker: WorkerId, message: ToWorker) -> None:
        self._outbox.add(self._readers[worker[0]], worker[1], message)

    def _release(self, planned: PlannedStep) -> None:
        if self._counting is None:
            self._ledger.plan(planned.step, self._screen.two_stage, planned.number, planned.continued)
        else:
            self._screen.two_stage.commit(planned.number)
        self._monitor.stepped()
        for (replica, _), order in planned.orders:
            sender = self._readers[replica]
            for rank in () if order.destination == NOBODY else self._members[order.destination]:
                if rank != sender and (sender, rank) not in self._connected:
                    self._connected.add((sender, rank))
                    self._outbox.tell_trainer(sender, Connect(rank))
                    self._outbox.tell_trainer(rank, Connect(sender))
