"""Runs generators on all cores, and gives their items in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Generic, TypeVar

Task = TypeVar("Task")
Item = TypeVar("Item")


def in_order(
    produce: Callable[[Task], Iterable[Item]], tasks: Iterable[Task], *, threads: int, ahead: int
) -> Generator[Item, None, None]:
    """Each task's items, task by task. A task pauses when `ahead` of its items are waiting.

    Close the result: that stops the threads.
    """
    remaining = iter(tasks)
    running: deque[tuple[_Pipe[Item], Future[None]]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="torch-dedup") as pool:
        try:
            while True:
                for task in islice(remaining, threads + 1 - len(running)):
                    pipe: _Pipe[Item] = _Pipe(ahead)
                    running.append((pipe, pool.submit(pipe.fill, produce, task)))
                if not running:
                    return
                yield from running[0][0].drain()
                running.popleft()[1].result()
        finally:
            for pipe, future in running:
                future.cancel()
                pipe.close()


class _Pipe(Generic[Item]):
    def __init__(self, room: int) -> None:
        self._room = room
        self._items: deque[Item] = deque()
        self._changed = threading.Condition()
        self._closed = False

    def fill(self, produce: Callable[[Task], Iterable[Item]], task: Task) -> None:
        try:
            for item in produce(task):
                with self._changed:
                    self._items.append(item)
                    self._changed.notify()
                    self._changed.wait_for(lambda: self._closed or len(self._items) < self._room)
                    if self._closed:
                        return
        finally:
            self.close()

    def drain(self) -> Iterator[Item]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._items)
                if not self._items:
                    return
                item = self._items.popleft()
                self._changed.notify()
            yield item

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
