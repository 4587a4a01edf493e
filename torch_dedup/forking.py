"""Makes a fork wait for our threads, so that the child inherits no lock that nobody will release."""

# Imported for its own fork hook, which must come after ours: a thread that we wait for may need its lock.
import concurrent.futures.thread  # noqa: F401
import os
import threading
from typing import Any

# A thread that holds one of the first may take one of the second, so a fork takes them in this order.
outer_locks: set[Any] = set()
inner_locks: set[Any] = set()
_forking = threading.local()


def _acquire() -> None:
    _forking.held = []
    for locks in (outer_locks, inner_locks):
        for lock in list(locks):
            lock.acquire()
            _forking.held.append(lock)


def _release() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
