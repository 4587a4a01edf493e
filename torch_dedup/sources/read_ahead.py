"""Decodes the next chunks in a thread while the consumer works on this one."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from torch_dedup.threads import Pool

T = TypeVar("T")

_DEPTH = 3
_running: set[Future[Any]] = set()

# A child must not inherit a lock that a decoding thread holds.
os.register_at_fork(before=lambda: wait(_running.copy()))


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The thread never waits for the consumer. Once abandoned, it ends with the items already asked for."""
    thread, pending = Pool(1, thread_name_prefix="torch-dedup-read"), deque[Future[T | None]]()
    while True:
        while len(pending) <= _DEPTH:
            pending.append(thread.submit(next, items, None))
            _running.add(pending[-1])
            pending[-1].add_done_callback(_running.discard)
        if (item := pending.popleft().result()) is None:
            return
        yield item
