"""How many threads are worth starting, the pool that runs them, and a `map` on top of that."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool(ThreadPoolExecutor):
    """Python's pools refuse work once the main thread has returned, though another may still be training."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        try:
            return super().submit(function, *arguments, **options)
        except RuntimeError as error:
            if not str(error).startswith("cannot schedule"):
                raise
        self.shutdown()  # Earlier work comes first.
        future: Future[T] = Future()
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], threads: int, *, ahead: int = 0, stop: Event | None = None
) -> Generator[R, None, None]:
    """`map` on threads, in order, with a bounded number of items under way.

    If it ends early it sets `stop`, so that calls in the middle of a large file can give up.
    """
    stop = stop or Event()
    failures: list[BaseException] = []

    def call(item: T) -> R:
        try:
            return function(item)
        except BaseException as error:
            # At once, since an earlier call may be waiting for this one.
            failures.append(error)
            stop.set()
            raise

    def result() -> R:
        if waiting[0].exception():
            raise failures[0]
        return waiting.popleft().result()

    pool = Pool(threads)
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(call, item))
            while waiting and (len(waiting) > (ahead or threads) or waiting[0].done()):
                yield result()
        while waiting:
            yield result()
    except BaseException:
        stop.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
