"""The passes of a dataset that no session runs. A plain DataLoader's workers reach them in the parent process."""

import os
import secrets
import weakref
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from torch_dedup.coordinator.stalls import StallWarning
from torch_dedup.errors import DedupError, SetupError
from torch_dedup.index.base import NO_ROWS
from torch_dedup.index.rules import make_rule
from torch_dedup.index.two_stage import TwoStageSet
from torch_dedup.loading import callers
from torch_dedup.planning.orders import Integers, Offer
from torch_dedup.planning.screening import excluded_rows
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.transport.rendezvous import job_size
from torch_dedup.transport.sockets import Address, Connection, Server
from torch_dedup.worker.options import Options
from torch_dedup.worker.start import WorkerDataset


class Ticket(NamedTuple):
    """What a worker is given at its launch."""

    address: Address
    launch: int  # Counts the dataset's workers.
    refusal: SetupError | None


class Join(NamedTuple):
    """From a worker: it begins a pass. The answer is a `PassInfo`."""

    dataset: str
    iterator: tuple[int, int]  # Its base seed, and how many passes the worker has begun.
    first_launch: int  # Tells iterators apart that have the same seed.
    worker: int
    workers: int


class PassInfo(NamedTuple):
    index: int  # type: ignore[assignment]
    listings: Sequence[Any]
    excluded_kinds: frozenset[str]


class Seen(NamedTuple):
    """From a worker: a fingerprint of each source as it sees it."""

    fingerprints: Sequence[str]


class Finished(NamedTuple):
    """From a worker: it has given all its records."""


class Judged(NamedTuple):
    """The answer to an `Offer`: its rows to give, and those that are duplicates."""

    kept: Integers
    duplicates: Integers


class PlainPass:
    """Puts records through the two-stage set in the order in which they arrive."""

    def __init__(
        self, options: Options, index: int, kept: TwoStageSet, exclusion: Exclusion | None, readers: int
    ) -> None:
        listings = [options.open(each).listing() for each in options.inputs()]
        self.info = PassInfo(index, listings, exclusion.kinds if exclusion else frozenset())
        self.kept, self.unfinished_readers = kept, readers
        self._exclusion, self._audit, self._reports = exclusion, options.audit, options.on_duplicate is not None
        self._stalls, self._judged = StallWarning(readers), 0
        self._fingerprints: Sequence[str] | None = None

    def check(self, fingerprints: Sequence[str]) -> None:
        if (self._fingerprints or fingerprints) != fingerprints:
            raise SetupError(
                "The workers differ in what the source holds, or in its order, so splitting it would lose records. "
                "Shuffle it with one seed or with shuffle=True, or use DedupDataLoader, which copes with that."
            )
        self._fingerprints = fingerprints

    def stage(self, offer: Offer, warn: bool = True) -> Judged:
        """The records stay staged under their source's number, until the caller commits or rolls them back."""
        rows = np.arange(len(offer.records)) if offer.filtered is None else np.flatnonzero(~offer.filtered)
        excluded = excluded_rows(offer, self._exclusion)
        candidates = rows if excluded is None else rows[~excluded[rows]]
        is_all = len(candidates) == len(offer.records)
        kept = self.kept.stage(offer.source, offer.records if is_all else offer.records[candidates]).kept
        self._judged += len(offer.records)
        if warn and not self._audit:
            (self._stalls.found_something if len(kept) else self._stalls.found_nothing)(self._judged)
        given = rows if self._audit else kept if is_all else candidates[kept]
        return Judged(given, np.delete(candidates, kept) if self._reports else NO_ROWS)


class PlainPasses:
    """What a dataset remembers between such passes. A copy starts afresh, but a worker's knows its original."""

    def __init__(self, options: Options) -> None:
        self.name = secrets.token_hex(8)
        self.ticket: Ticket | None = None
        self._start_afresh()
        self.of(options)

    def _start_afresh(self) -> None:
        self.begun_here = self._passes = self._launches = 0
        self._last: PlainPass | None = None
        self.give_back: Any = None  # Rolls back what the last pass in this process read, but did not give.
        self._joining: dict[tuple[int, int], tuple[int, PlainPass, set[int]]] = {}
        self._exclusion: tuple[Any, Any, Exclusion | None] | None = None

    def of(self, options: Options) -> "PlainPasses":
        """These passes for a dataset that was made or copied. A shallow copy gets its own."""
        if self.name in _everyone:
            return PlainPasses(options)
        self._options = weakref.ref(options)
        _everyone[self.name] = self
        return self

    @property
    def options(self) -> Options:
        options = self._options()
        assert options is not None
        return options

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None or not _is_starting_plain_workers():
            return {"name": secrets.token_hex(8), "ticket": None}
        return {"name": self.name, "ticket": self._next_ticket()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_afresh()

    def _next_ticket(self) -> Ticket:
        global _server
        if _server is None:
            _server = Server(_WorkerConnection, _raise)
        self._launches += 1
        return Ticket(_server.address, self._launches, callers.refusal())

    def exclusion(self, only_a_share: bool = False, version_1: bool = False) -> Exclusion | None:
        """It is read once, and again only if the options that it depends on are replaced."""
        options = self.options
        terms = options.key, options.exclude_key, only_a_share, version_1
        if self._exclusion is None or self._exclusion[0] is not options.exclude or self._exclusion[1] != terms:
            self._exclusion = options.exclude, terms, options.read_exclusion(only_a_share, version_1)
        return self._exclusion[2]

    def new_pass(self, index: int = 0, kept: TwoStageSet | None = None, readers: int = 1) -> PlainPass:
        options = self.options
        kept = kept or TwoStageSet(make_rule(options.max_repeats, options.near))
        return PlainPass(options, index, kept, self.exclusion(), readers)

    def next_pass(self, readers: int) -> PlainPass:
        if job_size()[1] > 1:
            raise SetupError(
                "With several ranks, a plain DataLoader would train on duplicates and hang when a rank runs dry. "
                "Use DedupDataLoader, or under Lightning add DedupCallback to the Trainer. To look at records, "
                "iterate `dataset.source`."
            )
        last = self._last
        if last is not None and self.give_back is not None:
            self.give_back(last.kept)
        elif last is not None and last.unfinished_readers:
            raise SetupError(
                "With scope='run', the last pass through a plain DataLoader was left unfinished, and what its "
                "workers had prefetched would never be given again. Use DedupDataLoader or DedupCallback."
            )
        current = self.new_pass(self._passes, last.kept if last else None, readers)
        self._passes += 1
        self._last, self.give_back = current if self.options.scope == "run" else None, None
        return current

    def join(self, message: Join) -> PlainPass:
        first_launch, current, joined = self._joining.get(message.iterator, (0, None, set()))
        if current is None or message.worker in joined or message.first_launch >= first_launch + message.workers:
            first_launch, current, joined = message.first_launch, self.next_pass(message.workers), set()
            self._joining[message.iterator] = first_launch, current, joined
        joined.add(message.worker)
        if len(joined) == message.workers:
            del self._joining[message.iterator]
        return current


class _WorkerConnection(Connection):
    def heard(self, message: Join | Seen | Offer | Finished) -> None:
        try:
            self.send(self._answer(message))
        except Exception as error:
            self.send(error if isinstance(error, DedupError) else DedupError(repr(error)))

    def _answer(self, message: Join | Seen | Offer | Finished) -> PassInfo | Judged | None:
        if isinstance(message, Join):
            self._pass = _everyone[message.dataset].join(message)
            return self._pass.info
        if isinstance(message, Offer):
            judged = self._pass.stage(message)
            self._pass.kept.commit(message.source)
            return judged
        if isinstance(message, Seen):
            self._pass.check(message.fingerprints)
        else:
            self._pass.unfinished_readers -= 1
        return None


def _raise(error: Exception) -> None:
    raise error


_everyone: "weakref.WeakValueDictionary[str, PlainPasses]" = weakref.WeakValueDictionary()
_server: Server | None = None


def _is_starting_plain_workers() -> bool:
    # Any iterable dataset may hold ours somewhere inside. No other fork needs the server.
    dataset = callers.dataset_of_starting_loader()
    return isinstance(dataset, IterableDataset) and not isinstance(dataset, WorkerDataset)


def _before_fork() -> None:
    if everyone := list(_everyone.values()):
        is_for_us = _is_starting_plain_workers()
        for passes in everyone:
            passes.ticket = passes._next_ticket() if is_for_us else None


def _after_fork() -> None:
    global _server
    _server = None
    for passes in list(_everyone.values()):
        passes._start_afresh()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
