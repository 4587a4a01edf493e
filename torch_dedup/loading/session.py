"""A loader's progress in the trainer: batches delivered and committed, passes, and the saved state.

Every trainer is a thin layer on this class: it takes `batches`, calls `commit` after each optimizer step, and puts
`state_dict` into its checkpoints.
"""

import copy
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.util import Finalize
from typing import Any

from torch_dedup.coordinator.ledger import Ledger
from torch_dedup.errors import PeerError, SetupError
from torch_dedup.hashing import Key, describe_key, key_columns
from torch_dedup.hashing.naming import describe_key_and_code
from torch_dedup.loading.descriptions import describe_benchmarks, describe_data, describe_filter
from torch_dedup.loading.launcher import Launcher
from torch_dedup.loading.lifetime import when_dropped
from torch_dedup.loading.receiver import Receiver
from torch_dedup.loading.router import Router
from torch_dedup.planning.cursor import Seeds
from torch_dedup.planning.orders import Progress
from torch_dedup.planning.stats import Stats, total
from torch_dedup.transport.messages import Abort, Hello, Size
from torch_dedup.transport.rendezvous import job_size
from torch_dedup.worker.seeding import draw_seeds

RANK_TIMEOUT = 600.0
_logger = logging.getLogger("torch_dedup")


class Session:
    """Outlives iterators and, under a trainer, loaders. Its thread starts on first use."""

    def __init__(
        self,
        key: Key | Mapping[str, Key],
        wal_dir: str | None = None,
        *,
        logged: bool = True,
        replica: int | None = None,
        rank_timeout: float = RANK_TIMEOUT,
    ) -> None:
        keys = [key[name] for name in sorted(key)] if isinstance(key, Mapping) else [key]
        self._keys = [describe_key_and_code(each) for each in keys]
        self._key_note = {"function": describe_key(keys[0])} if callable(keys[0]) else key_columns(keys[0]) or keys[0]
        self._wal_dir, self._logged, self._replica, self._timeout = wal_dir, logged, replica, rank_timeout
        self._loaded: tuple[Any, Sequence[str]] | None = None
        self._forget_process()

    def _forget_process(self) -> None:
        self._running: Router | None = None
        self._pid = os.getpid()
        self._receivers: list[Receiver] = []  # The newest, if there is one.
        self._seeds: Seeds | None = None
        self._scope = "epoch"
        self._size: Size | None = None
        self._replicas = 1
        self.generation = -1
        self.delivered = self.committed = 0
        self.pass_start = 0  # How many batches were delivered before this pass.
        self.pass_index = 0
        self.exhausted = False
        self._dry: list[tuple[int, str]] = []  # Sources that have run dry, each after so many batches.
        self._show({})

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a spawned rank's, starts from the state that was last loaded."""
        kept = ("_keys", "_key_note", "_wal_dir", "_logged", "_replica", "_timeout", "_loaded")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_process()

    @property
    def _router(self) -> Router:
        if self._running is not None and self._pid == os.getpid() and job_size()[1] <= self._running.ranks:
            return self._running
        # The first use, or the first in a forked rank, or the first since the ranks have met.
        self._forget_process()
        router = Router(lambda: Ledger(self._wal_dir, self._keys, self._logged), self._timeout)
        # Unlike `atexit`, this also runs when a process that `multiprocessing` forked ends.
        at_exit = Finalize(None, _shut_down, (router, self._receivers), exitpriority=10)
        when_dropped(self, at_exit)
        if (loaded := self._loaded) is not None:
            router.with_ledger(lambda ledger: ledger.load(*loaded))
        self._running = router
        return router

    @property
    def source_stats(self) -> dict[str, Stats]:
        """By the name of each source. A source that is in no mixture has the name ""."""
        return {**self._fixed_stats, **dict(zip(self._names, self._progress.stats, strict=True))}

    @property
    def stats(self) -> Stats:
        return total(self.source_stats.values())

    def metrics(self) -> dict[str, int]:
        """The counts that a trainer logs: of the job, and of each source of a mixture."""
        named = {f"{name}/": stats for name, stats in self.source_stats.items() if name}
        return {
            prefix + name: n
            for prefix, stats in {"": self.stats, **named}.items()
            for name, n in stats.metrics().items()
        }

    def _show(self, fixed: Mapping[str, Stats], names: Sequence[str] = (), progress: Progress | None = None) -> None:
        self._fixed_stats, self._names, self._progress = fixed, names, progress or Progress(())

    def note_progress(self, progress: Progress) -> None:
        """`progress` is as of the last batch that was delivered."""
        if len(progress.dry) > len(self._progress.dry):
            self._dry += [(self.delivered, self._names[n]) for n in progress.dry if n not in self._progress.dry]
            self._report_dry()
        self._progress = progress

    def _report_dry(self) -> None:
        """Trainers fetch ahead, so a batch's step is known only at its commit. Some loops never commit."""
        while self._dry and (self._dry[0][0] <= self.committed or not self.committed):
            _, name = self._dry.pop(0)
            if (step := self._router.with_ledger(lambda ledger: ledger.optimizer_step)) is not None:
                _logger.warning("torch_dedup: the source %r has run dry at step %d.", name, step - bool(self.committed))

    def _meet(self, launcher: Launcher, counting: bool) -> Receiver:
        """Begin a generation on all ranks, and start its workers."""
        router, dataset = self._router, launcher.dataset
        self._keep_until(max(self.committed, self.pass_start))
        if self._seeds is None:
            self._seeds = draw_seeds(launcher.loader.generator)
        if self.committed:
            self._loaded = None
        self.generation += 1
        self._scope = launcher.settings.scope
        router.begin(self.generation)
        try:
            exclusion = dataset.exclusion(
                router.rank > 0, bool(router.with_ledger(lambda ledger: ledger.newest.version_1))
            )
            sources = [dataset.open(each) for each in dataset.inputs()]
            listings = [source.listing() for source in sources]
            hello = Hello(
                launcher.settings,
                launcher.loader.num_workers,
                router.rank if self._replica is None else self._replica,
                self._seeds,
                [describe_filter(each.filter) for each in dataset.inputs()],
                describe_benchmarks(dataset),
                exclusion.share() if exclusion and router.rank else None,
                describe_data(dataset, sources, listings) if counting else None,
                self._size if dataset.sized else None,
            )
        except BaseException as error:
            router.end(self.generation, Abort(PeerError(f"Rank {router.rank} failed to open its data: {error!r}")))
            raise
        router.greet(self.generation, hello, listings, exclusion)
        receiver = Receiver(router, self.generation)
        self._receivers[:] = [receiver]
        self._replicas, size = len(receiver.start.members), receiver.start.counting
        if receiver.has_workers and (size is None or size.amount is None):
            receiver.attach(*launcher.launch(router.address, self.generation, receiver.start))
        return receiver

    def length(self, launcher: Launcher) -> int:
        """The steps of a whole pass. Unless a loaded state knows them, the first call reads all of the data.

        All ranks must make that call.
        """
        self._router  # noqa: B018  A count made before the ranks met is void.
        if self._size is None:
            receiver = self._meet(launcher, counting=True)
            size = receiver.start.counting
            assert size is not None
            if size.amount is None:
                while receiver.next_step() is not None:
                    pass
                size = size._replace(amount=launcher.settings.amount(total(receiver.progress.stats)))
            receiver.close()
            self._size = size
        return launcher.settings.steps_for(self._size.amount or 0, self._replicas)

    def batches(self, launcher: Launcher, ends_pass: bool = False) -> Iterator[Any]:
        """Roll back this pass's uncommitted batches, and go on with the pass. All ranks must call it."""
        if launcher.dataset.sized:
            self.length(launcher)
        receiver = self._meet(launcher, counting=False)
        self.pass_index = receiver.start.pass_index
        self._show(receiver.start.retired, [source.name for source in launcher.settings.sources], receiver.progress)
        batches = _Batches(self, launcher, receiver, ends_pass)
        when_dropped(batches, receiver.close)
        return batches

    def use_defaults(self, wal_dir: str | None, replica: int) -> None:
        """For the settings that the user left out. A log that is open already stays where it is."""
        self._wal_dir = self._wal_dir or wal_dir
        self._replica = replica if self._replica is None else self._replica

    def unlogged_twin(self) -> "Session":
        twin = copy.copy(self)
        twin._wal_dir, twin._logged, twin._loaded = None, False, None
        return twin

    def commit(self, batches: int | None = None, step: int | None = None) -> None:
        """The optimizer step `step`, by default the next, has consumed the oldest `batches` uncommitted batches."""
        pending = self.delivered - self.committed
        if batches is not None and not 0 <= batches <= pending:
            raise SetupError(
                f"Cannot commit {batches} batches: {pending} are delivered and not yet committed. Call "
                "commit() without a number to commit them all."
            )
        if pending and batches != 0:
            count = self.committed + (pending if batches is None else batches)
            (self._running or self._router).commit(count, step)
            self.committed = count
            if self._dry:
                self._report_dry()

    @property
    def is_iterating(self) -> bool:
        return any(not receiver.closed for receiver in self._receivers)

    def stop(self, failure: str | None = None) -> None:
        """Let the workers go. The other ranks are told of `failure`."""
        for receiver in self._receivers:
            receiver.close(failure)

    def _keep_until(self, count: int) -> None:
        router = self._router
        self.stop()
        router.with_ledger(lambda ledger: ledger.keep_until(count), stop_planning=True)
        self.delivered, self.pass_start, self.exhausted = count, min(count, self.pass_start), False
        self._dry = [(after, name) for after, name in self._dry if after <= count]

    def rewind(self) -> None:
        """Roll back every uncommitted batch, and the end of a pass that follows one."""
        self._keep_until(self.committed)

    def end_pass(self, delivered: int | None = None) -> None:
        """End the pass after that many of all delivered batches. It ends in the state once they are committed."""
        count = self.delivered if delivered is None else delivered
        scope, totals = self._scope, self.source_stats
        self._keep_until(count)
        self._router.with_ledger(lambda ledger: ledger.end_pass(count, scope, totals))
        self.pass_start = count

    def state_dict(self, embed: bool | None = None, **notes: Any) -> dict[str, Any]:
        notes["key"] = self._key_note
        return self._router.with_ledger(lambda ledger: ledger.state(embed, notes)) or {}

    def load_state_dict(self, state: Mapping[str, Any], search: Sequence[str] = ()) -> None:
        self.rewind()
        self._router.with_ledger(lambda ledger: ledger.load(state, search))
        self._show(self._router.with_ledger(lambda ledger: ledger.stats) or {})
        self._loaded = state, search
        self.pass_start = self.committed

    def reset(self) -> None:
        self.rewind()
        self._router.with_ledger(Ledger.reset)
        self._loaded, self.pass_start = None, self.committed


class _Batches(Iterator[Any]):
    """Not a generator, which after an error would report that the pass has ended."""

    def __init__(self, session: Session, launcher: Launcher, receiver: Receiver, ends_pass: bool) -> None:
        self._session, self._launcher, self._receiver, self._ends_pass = session, launcher, receiver, ends_pass
        self._ended = False

    def __next__(self) -> Any:
        session, receiver = self._session, self._receiver
        if self._ended:
            raise StopIteration
        if receiver.closed:
            raise SetupError(
                "This iterator has failed, or was superseded by a later iter() or load_state_dict() on its loader. "
                "Call iter() again, which goes on after the last committed batch."
            )
        parts = receiver.next_step()
        if parts is None:
            session.note_progress(receiver.progress)
            self._ended = session.exhausted = True
            if self._ends_pass:
                session.end_pass()
            raise StopIteration
        try:
            batch = self._launcher.batch_of(parts, receiver.start)
        except BaseException as error:
            receiver.close(f"Rank {job_size()[0]} failed to collate a batch: {error!r}")
            raise
        session.delivered += 1
        session.note_progress(receiver.progress)
        return batch


def _shut_down(router: Router, receivers: list[Receiver]) -> None:
    for receiver in receivers:
        receiver.close()
    router.close()
