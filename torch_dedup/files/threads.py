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

    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            while waiting and (len(waiting) > (ahead or threads) or waiting[0].done()):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BaseException:
        if stop:
            stop.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
