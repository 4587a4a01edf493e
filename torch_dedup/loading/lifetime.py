"""Closing things when their owner is garbage."""

import os
import threading
import weakref
from collections.abc import Callable


def when_dropped(owner: object, close: Callable[[], object]) -> None:
    pid = os.getpid()

    def close_somewhere() -> None:
        if pid != os.getpid():
            return
        # The garbage collector runs on any thread, also on one of ours, which closing has to wait for.
        if threading.current_thread() is threading.main_thread():
            close()
        else:
            threading.Thread(target=close, name="dedup closer").start()

    weakref.finalize(owner, close_somewhere).atexit = False
