"""Runs stages of tasks on an executor, and remembers which tasks are done.

Tasks hand their data to later stages as files in the job's folder. A finished task leaves a receipt there, with
its result and its files' checksums. A task whose receipt still holds is not run again.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from typing import Any, BinaryIO, TypeVar

import msgspec
from xxhash import xxh3_64_digest

from torch_dedup.errors import SetupError
from torch_dedup.offline import cluster
from torch_dedup.offline.folders import Folder
from torch_dedup.offline.processes import run_in_processes
from torch_dedup.threads import count_cores

Item = TypeVar("Item")
Result = TypeVar("Result")
Executor = Callable[[Callable[[Any], Any], Sequence[Any]], Generator[Any, None, None]]

_IDENTITY = "job"


class Task:
    """Names the files that one task writes."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name = folder, name
        self.files: list[str] = []

    def create(self) -> tuple[str, AbstractContextManager[BinaryIO]]:
        self.files.append(name := f"{self.name}-{len(self.files)}")
        return name, self.folder.create(name)


class _Receipt(msgspec.Struct):
    checksums: dict[str, int | None]
    result: bytes


class Job:
    def __init__(self, folder: Folder, executor: Executor, resuming: bool, progress: bool) -> None:
        self.folder, self._executor, self._resuming, self._progress = folder, executor, resuming, progress
        self.reused: dict[str, list[int]] = defaultdict(list)  # By stage, the tasks that an earlier run finished.

    def run(
        self, stage: str, function: Callable[[Task, Item], Result], items: Sequence[Item], kind: type[Result]
    ) -> Generator[Result, None, None]:
        """Runs a task for each item, and gives their results in order. `kind` is a type that msgspec can store."""
        outcomes = self._executor(partial(_attempt, self.folder, stage, function), list(enumerate(items)))
        with closing(outcomes), _bar(stage, len(items), self._progress) as advance:
            for number, (result, reused) in enumerate(outcomes):
                if reused and self._resuming:
                    self.reused[stage].append(number)
                yield msgspec.msgpack.decode(result, type=kind)
                advance()


@contextmanager
def open_job(work: Folder, identity: str, threads: int | None, ray: str | None, progress: bool) -> Iterator[Job]:
    """Takes up the work that `work` holds if it has this identity. Removes `work` unless there is an error."""
    if threads is not None and threads < 1:
        raise SetupError(f"threads= must be at least 1, not {threads}.")
    # No other process sees fsspec's file system in memory.
    workers = 1 if work.location.startswith("memory://") else threads or count_cores()
    with ExitStack() as stack:
        if ray:
            stack.enter_context(cluster.connect(ray, workers))
        try:
            stack.enter_context(work.lock())
        except BlockingIOError:
            raise SetupError(f"Another copy or scan is writing {work.location}. Wait for it to end.") from None
        # Each identity has a folder of its own, so that stragglers of another job cannot write into this one.
        folder, earlier = work.child(identity), work.read(_IDENTITY) or b""
        if earlier != identity.encode():
            if earlier.isalnum():
                work.child(earlier.decode()).remove_all()
            work.write(_IDENTITY, identity.encode())
        resuming = folder.kind(_IDENTITY) is not None
        folder.write(_IDENTITY, identity.encode())
        yield Job(folder, cluster.run_on_ray if ray else partial(run_in_processes, workers), resuming, progress)
    work.remove_all()  # NFS cannot remove the lock's file while it is open.


def _attempt(
    folder: Folder, stage: str, function: Callable[[Task, Any], Any], numbered: tuple[int, Any]
) -> tuple[bytes, bool]:
    """The task's encoded result, and whether it was there already."""
    number, item = numbered
    task = Task(folder, f"{stage}-{number}")
    if folder.kind(_IDENTITY) is None:
        raise SetupError(
            f"A worker cannot see {folder.location}. With ray=, the output of a copy or the scratch= of a scan must "
            "be a URL or on a disk that all nodes share. Otherwise, it was deleted or another job has taken it over."
        )
    receipt = _read_receipt(folder, task.name)
    if receipt and all(folder.checksum(name) == checksum for name, checksum in receipt.checksums.items()):
        return receipt.result, True
    result = msgspec.msgpack.encode(function(task, item))
    data = msgspec.msgpack.encode(_Receipt({name: folder.checksum(name) for name in task.files}, result))
    folder.write(task.name, xxh3_64_digest(data) + data)
    return result, False


def _read_receipt(folder: Folder, name: str) -> _Receipt | None:
    data = folder.read(name) or b""
    return msgspec.msgpack.decode(data[8:], type=_Receipt) if data[:8] == xxh3_64_digest(data[8:]) else None


@contextmanager
def _bar(label: str, total: int, shown: bool) -> Iterator[Callable[[], object]]:
    if not shown:
        yield lambda: None
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=total, desc=label, bar_format=layout, leave=False) as bar:
        yield bar.update
