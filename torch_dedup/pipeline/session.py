"""A loader's progress in the trainer: batches delivered and committed, passes, and the saved state."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.util import Finalize
from typing import Any

import torch

from torch_dedup.errors import PeerError, SetupError
from torch_dedup.hashing import Key, describe_key, key_columns
from torch_dedup.pipeline.feed import Feed
from torch_dedup.pipeline.generators import draw_seeds
from torch_dedup.pipeline.hub import Hub
from torch_dedup.pipeline.launcher import Launcher
from torch_dedup.pipeline.ledger import Ledger
from torch_dedup.pipeline.lifetime import when_dropped
from torch_dedup.pipeline.messages import Abort, Hello, Seeds
from torch_dedup.pipeline.ranks import job_size
from torch_dedup.pipeline.stats import Stats

RANK_TIMEOUT = 600.0


class Session:
    """Outlives iterators and, under Lightning, loaders. Its thread starts on first use."""

    def __init__(
        self,
        key: Key,
        wal_dir: str | None = None,
        *,
        logged: bool = True,
        replica: int | None = None,
        rank_timeout: float = RANK_TIMEOUT,
    ) -> None:
        self._key_name = describe_key(key)
        self._key_note = {"function": self._key_name} if callable(key) else key_columns(key) or key
        self._wal_dir, self._logged, self._replica, self._timeout = wal_dir, logged, replica, rank_timeout
        self._loaded: tuple[Any, Sequence[str]] | None = None
        self._forget_process()

    def _forget_process(self) -> None:
        self._running: Hub | None = None
        self._pid = os.getpid()
        self._feeds: list[Feed] = []  # The newest, if there is one.
        self._seeds: Seeds | None = None
        self._scope = "epoch"
        self.generation = -1
        self.delivered = self.committed = 0
        self.pass_start = 0  # How many batches were delivered before this pass.
        self.pass_index = 0
        self.exhausted = False
        self.stats = Stats()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a spawned rank's, starts from the state that was last loaded."""
        kept = ("_key_name", "_key_note", "_wal_dir", "_logged", "_replica", "_timeout", "_loaded")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_process()

    @property
    def _hub(self) -> Hub:
        if self._running is not None and self._pid == os.getpid() and job_size()[1] <= self._running.ranks:
            return self._running
        # The first use, or the first in a forked rank, or the first since the ranks have met.
        self._forget_process()
        hub = Hub(lambda: Ledger(self._wal_dir, self._key_name, self._logged), self._timeout)
        # Unlike `atexit`, this also runs when a process that `multiprocessing` forked ends.
        at_exit = Finalize(None, _shut_down, (hub, self._feeds), exitpriority=10)
        when_dropped(self, at_exit)
        if (loaded := self._loaded) is not None:
            hub.with_ledger(lambda ledger: ledger.load(*loaded))
        self._running = hub
        return hub

    def _open(self, launcher: Launcher) -> Feed:
        hub = self._hub
        self._keep_until(max(self.committed, self.pass_start))
        if self._seeds is None:
            self._seeds = draw_seeds(launcher.loader.generator)
        if self.committed:
            self._loaded = None
        self.generation += 1
        self._scope = launcher.rules.scope
        replica = hub.rank if self._replica is None else self._replica
        hub.begin(self.generation)
        try:
            exclusion = launcher.dataset.exclusion(only_a_share=hub.rank > 0)
        except BaseException as error:
            hub.end(self.generation, Abort(PeerError(f"Rank {hub.rank} failed to read exclude=: {error!r}")))
            raise
        share = exclusion.share() if exclusion and hub.rank else None
        hub.greet(
            self.generation, Hello(launcher.rules, launcher.loader.num_workers, replica, self._seeds, share), exclusion
        )
        feed = Feed(hub, self.generation)
        self._feeds[:] = [feed]
        self.pass_index, self.stats = feed.start.pass_index, feed.stats
        pins = launcher.loader.pin_memory and torch.cuda.is_available()
        feed.attach(lambda: launcher.launch(hub.address, self.generation, feed.start.seeds), pins)
        return feed

    def batches(self, launcher: Launcher, ends_pass: bool = False) -> Iterator[Any]:
        """Roll back this pass's uncommitted batches, and go on with the pass. All ranks must call it."""
        feed = self._open(launcher)
        batches = _Batches(self, feed, ends_pass)
        when_dropped(batches, feed.close)
        return batches

    def unlogged_twin(self) -> "Session":
        twin = copy.copy(self)
        twin._wal_dir, twin._logged, twin._loaded = None, False, None
        return twin

    def commit(self, batches: int | None = None) -> None:
        """Mark the oldest `batches` uncommitted batches as trained on, or all that were delivered."""
        pending = self.delivered - self.committed
        if batches is not None and not 0 <= batches <= pending:
            raise SetupError(
                f"Cannot commit {batches} batches: {pending} are delivered and not yet committed. Call "
                "commit() without a number to commit them all."
            )
        if pending:
            self.committed = self._hub.committed = self.committed + (pending if batches is None else batches)

    def stop(self, failure: str | None = None) -> None:
        """Let the workers go. The other ranks are told of `failure`."""
        for feed in self._feeds:
            feed.close(failure)

    def _keep_until(self, count: int) -> None:
        hub = self._hub
        self.stop()
        hub.with_ledger(lambda ledger: ledger.keep_until(count), stop_planning=True)
        self.delivered, self.pass_start, self.exhausted = count, min(count, self.pass_start), False

    def rewind(self) -> None:
        """Roll back every uncommitted batch, and the end of a pass that follows one."""
        self._keep_until(self.committed)

    def end_pass(self, delivered: int | None = None) -> None:
        """End the pass after that many of all delivered batches. It ends in the state once they are committed."""
        count = self.delivered if delivered is None else delivered
        scope, totals = self._scope, self.stats
        self._keep_until(count)
        self._hub.with_ledger(lambda ledger: ledger.end_pass(count, scope, totals))
        self.pass_start = count

    def state_dict(self, embed: bool | None = None, **notes: Any) -> dict[str, Any]:
        notes["key"] = self._key_note
        return self._hub.with_ledger(lambda ledger: ledger.state(embed, notes)) or {}

    def load_state_dict(self, state: Mapping[str, Any], search: Sequence[str] = ()) -> None:
        self.rewind()
        self._hub.with_ledger(lambda ledger: ledger.load(state, search))
        self.stats = self._hub.with_ledger(lambda ledger: ledger.stats) or Stats()
        self._loaded = state, search
        self.pass_start = self.committed

    def reset(self) -> None:
        self.rewind()
        self._hub.with_ledger(Ledger.reset)
        self._loaded, self.pass_start = None, self.committed


class _Batches(Iterator[Any]):
    """Not a generator, which after an error would report that the pass has ended."""

    def __init__(self, session: Session, feed: Feed, ends_pass: bool) -> None:
        self._session, self._feed, self._ends_pass = session, feed, ends_pass
        self._ended = False

    def __next__(self) -> Any:
        session, feed = self._session, self._feed
        if self._ended:
            raise StopIteration
        if feed.closed:
            raise SetupError(
                "This iterator has failed, or was superseded by a later iter() or load_state_dict() on its loader. "
                "Call iter() again, which goes on after the last committed batch."
            )
        parcel = feed.next_parcel()
        session.stats = feed.stats
        if parcel is not None:
            session.delivered += 1
            return parcel.batch
        self._ended = session.exhausted = True
        if self._ends_pass:
            session.end_pass()
        raise StopIteration


def _shut_down(hub: Hub, feeds: list[Feed]) -> None:
    for feed in feeds:
        feed.close()
    hub.close()
