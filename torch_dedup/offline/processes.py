"""The default executor: processes of this machine."""

import gc
import multiprocessing
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

from torch_dedup.errors import PeerError

_MOST_DEATHS = 3  # In a row, with no task finished between them.
_function: Callable[[Any], Any]  # In a worker.


def run_in_processes(workers: int, function: Callable[[Any], Any], items: Sequence[Any]) -> Generator[Any, None, None]:
    """Each item's result, in order.

    Workers are forked, as a DataLoader's are. So they start at once with the kernels loaded, a key need not be
    picklable, and the caller's script needs no main guard.
    """
    if min(workers, len(items)) <= 1 or multiprocessing.current_process().daemon:  # A daemon may have no children.
        for item in items:
            yield function(item)
        return
    done = deaths = 0
    while done < len(items):
        try:
            with _pool(min(workers, len(items) - done), function) as pool:
                for future in [pool.submit(_call, item) for item in items[done:]]:
                    yield future.result()
                    done, deaths = done + 1, 0
        except BrokenProcessPool as error:
            deaths += 1
            if deaths == _MOST_DEATHS:
                raise PeerError(
                    f"A worker process died {deaths} times at the same place, perhaps for lack of memory or in "
                    "the key function. Try again with a smaller threads=; with 1, all runs in this process."
                ) from error


@contextmanager
def _pool(workers: int, function: Callable[[Any], Any]) -> Iterator[ProcessPoolExecutor]:
    # Workers exit when this pipe is written to, after an error, or closed, by the death of this process.
    watched, held = os.pipe()
    try:
        with ProcessPoolExecutor(
            workers, multiprocessing.get_context("fork"), _start, (function, watched, held)
        ) as pool:
            try:
                yield pool
            except BaseException:
                os.write(held, b"x")
                raise
    finally:
        os.close(watched)
        os.close(held)


def _start(function: Callable[[Any], Any], watched: int, held: int) -> None:
    global _function
    _function = function
    gc.freeze()  # A collection would write to every inherited object, and so copy its page.
    os.close(held)
    threading.Thread(target=_exit_when_readable, args=(watched,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads are gone after a fork, and a key would wait for them.


def _exit_when_readable(pipe: int) -> None:
    poll = select.poll()
    poll.register(pipe)
    poll.poll()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
