from collections import deque
from collections.abc import Callable, Generator, Iterable
from threading import Event
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], threads: int, *, ahead: int = 0, stop: Event | None = None
) -> Generator[R, None, None]:
    """`map` on threads, in order, with a bounded number of items under way.

    If it ends early it sets `stop`, so that calls in the middle of a large file can give up.
    """
    from concurrent.futures import Future, ThreadPoolExecutor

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

    pool = ThreadPoolExecutor(threads)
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
