"""Decodes the next chunks in a thread while the consumer works on this one."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait

from torch_dedup.sources.chunks import Chunk
from torch_dedup.threads import Pool

_DEPTH = 2
_running: set[Future[Chunk | None]] = set()

# A child must not inherit a lock that a decoding thread holds.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: wait(_running.copy()))


class ReadAhead:
    """Reads a lane's parts on request, and bets that the next request is for the next part."""

    def __init__(self, read_part: Callable[[int], Iterator[Chunk]], parts: Sequence[int]) -> None:
        self._read_part = read_part
        self._parts = parts
        self._bets: dict[tuple[int, int], _Stream] = {}

    def read(self, position: int) -> Iterator[Chunk]:
        # A forked child inherits the bet, but not its thread.
        stream = self._bets.pop((os.getpid(), position), None)
        stream = stream or _Stream(_chain(self._read_part, self._parts, position))
        self._bets.clear()
        while (chunk := stream.next()) is not None:
            yield chunk
        if position + 1 < len(self._parts):
            self._bets[os.getpid(), position + 1] = stream


def _chain(read: Callable[[int], Iterator[Chunk]], parts: Sequence[int], start: int) -> Iterator[Chunk | None]:
    for part in parts[start:]:
        yield from read(part)
        yield None


class _Stream:
    """The thread never waits for the consumer. Once abandoned, it ends with the chunks already asked for."""

    def __init__(self, chunks: Iterator[Chunk | None]) -> None:
        self._chunks = chunks
        self._thread = Pool(1, thread_name_prefix="torch-dedup-read")
        self._pending: deque[Future[Chunk | None]] = deque()

    def next(self) -> Chunk | None:
        while len(self._pending) <= _DEPTH:
            future = self._thread.submit(next, self._chunks, None)
            _running.add(future)
            future.add_done_callback(_running.discard)
            self._pending.append(future)
        return self._pending.popleft().result()
