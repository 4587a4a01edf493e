"""The set that the workers of a plain DataLoader share. It lives in the process that launched them."""

import os
import secrets
import weakref
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torch_dedup.errors import DedupError, SetupError
from torch_dedup.hashing import Key
from torch_dedup.pipeline.drought import Drought
from torch_dedup.pipeline.local import Address, Connection, Server
from torch_dedup.pipeline.messages import Digests, Integers, Rules
from torch_dedup.pipeline.ranks import job_size

if TYPE_CHECKING:
    from torch_dedup.pipeline.dataset import DedupIterableDataset
    from torch_dedup.pipeline.sieve import Sieve
    from torch_dedup.sources.exclusion import Exclusion


class Join(NamedTuple):
    """A worker begins a pass."""

    token: str
    iterator: tuple[int, int]  # Its base seed, and how many passes the worker has begun.
    first_launch: int  # Tells iterators apart that have the same seed.
    worker: int
    workers: int


class OpenPass:
    """Judges records in the order in which they arrive."""

    def __init__(self, dataset: "DedupIterableDataset", index: int, sieve: "Sieve", readers: int) -> None:
        self.index, self.sieve, self.unfinished = index, sieve, readers
        self._drought = None if dataset.audit else Drought(readers)
        self._judged = 0
        self.exclusion = dataset.exclusion()
        self.kinds = self.exclusion.kinds if self.exclusion else frozenset()

    def judge(self, digests: Digests, exclusion_digests: Digests | None) -> tuple[Integers, Integers | None]:
        """The rows to keep, and the rows that are excluded."""
        kept, excluded = self.sift(digests, exclusion_digests)
        self._judged += len(digests)
        if self._drought is not None:
            (self._drought.relieved if len(kept) else self._drought.goes_on)(self._judged)
        return kept, excluded

    def sift(self, digests: Digests, exclusion_digests: Digests | None) -> tuple[Integers, Integers | None]:
        if self.exclusion is None:
            return self.sieve.admit(digests, len(digests)), None
        excluded = self.exclusion.digests.contains(digests if exclusion_digests is None else exclusion_digests)
        rows = np.flatnonzero(~excluded)
        return rows[self.sieve.admit(digests[rows], len(rows))], np.flatnonzero(excluded)


class Commons:
    """What a dataset remembers between passes. A copy starts afresh, but knows where its original is."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(8)
        self.origin: tuple[Address, int] | None = None  # Set for a child process: its parent, and its number.
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.passes_here = self._passes = self._launches = 0
        self.leftover: Any = None
        self._last: OpenPass | None = None
        self._joining: dict[tuple[int, int], tuple[int, OpenPass, set[int]]] = {}
        self._exclusion: tuple[Any, tuple[Key, bool], Exclusion] | None = None

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            return {"token": secrets.token_hex(8), "origin": None}
        return {"token": self.token, "origin": self._next_origin()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_afresh()

    def adopt(self, dataset: "DedupIterableDataset") -> None:
        if self.token in _datasets:  # A shallow copy.
            dataset._commons = Commons()
        _datasets[dataset._commons.token] = dataset

    def _next_origin(self) -> tuple[Address, int]:
        global _server
        if _server is None:
            _server = Server(_WorkerConnection, _raise)
        self._launches += 1
        return _server.address, self._launches

    def exclusion(self, dataset: "DedupIterableDataset", only_a_share: bool) -> "Exclusion | None":
        from torch_dedup.sources.exclusion import Exclusion

        renamed = dataset.exclude_key is not None
        exclude, key = dataset.exclude, dataset.exclude_key if renamed else dataset.key
        if exclude is None:
            return None
        if self._exclusion is None or self._exclusion[0] is not exclude or self._exclusion[1] != (key, only_a_share):
            loaded = Exclusion(exclude, key, renamed=renamed, only_a_share=only_a_share)
            self._exclusion = exclude, (key, only_a_share), loaded
        return self._exclusion[2]

    def begin(self, dataset: "DedupIterableDataset", readers: int) -> OpenPass:
        from torch_dedup.pipeline.sieve import make_sieve

        if job_size()[1] > 1:
            raise SetupError(
                "With several ranks, a plain DataLoader would train on duplicates and hang when a rank runs dry. "
                "Use DedupDataLoader, or under Lightning add DedupCallback to the Trainer. To look at records, "
                "iterate `dataset.source`."
            )
        last = self._last
        if last is not None and self.leftover is not None:
            last.sieve.release(self.leftover())
        elif last is not None and last.unfinished:
            raise SetupError(
                "With scope='run', the last pass through a plain DataLoader was left unfinished, and what its "
                "workers had prefetched would never be given again. Use DedupDataLoader or DedupCallback."
            )
        sieve = make_sieve(Rules(max_repeats=dataset.max_repeats)) if last is None else last.sieve
        current = OpenPass(dataset, self._passes, sieve, readers)
        self._passes += 1
        self._last, self.leftover = current if dataset.scope == "run" else None, None
        return current

    def join(self, dataset: "DedupIterableDataset", message: Join) -> OpenPass:
        first_launch, current, joined = self._joining.get(message.iterator, (0, None, set()))
        if current is None or message.worker in joined or message.first_launch >= first_launch + message.workers:
            first_launch, current, joined = message.first_launch, self.begin(dataset, message.workers), set()
            self._joining[message.iterator] = first_launch, current, joined
        joined.add(message.worker)
        if len(joined) == message.workers:
            del self._joining[message.iterator]
        return current


class _WorkerConnection(Connection):
    def heard(self, message: Any) -> None:
        try:
            if isinstance(message, Join):
                dataset = _datasets[message.token]
                self._pass = dataset._commons.join(dataset, message)
                self.send((self._pass.index, self._pass.kinds))
            elif message is None:
                self._pass.unfinished -= 1
                self.send(None)
            else:
                self.send(self._pass.judge(*message))
        except Exception as error:
            self.send(error if isinstance(error, DedupError) else DedupError(repr(error)))


def _raise(error: Exception) -> None:
    raise error


_datasets: "weakref.WeakValueDictionary[str, DedupIterableDataset]" = weakref.WeakValueDictionary()
_server: Server | None = None


def _before_fork() -> None:
    # A DataLoader tells its dataset nothing before it forks, so every fork might be a worker's.
    for dataset in list(_datasets.values()):
        dataset._commons.origin = dataset._commons._next_origin()


def _after_fork() -> None:
    global _server
    _server = None
    for dataset in list(_datasets.values()):
        dataset._commons._start_afresh()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
