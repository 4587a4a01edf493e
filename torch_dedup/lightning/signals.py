"""Holds signals back until the end of a batch, because their handlers may save a checkpoint.

Python runs a handler between any two lines. Inside `optimizer.step` the weights may hold all of a step, part of
it or none of it, and no saved state could match them.
"""

import os
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

# What schedulers send before they end a job.
_WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class DeferredSignals:
    """Wraps the Python handlers that are in place when it is made."""

    def __init__(self, trainer: Any, requeue_signal: int | None) -> None:
        self._trainer, self._pid = weakref.proxy(trainer), os.getpid()
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._pending: dict[int, FrameType | None] = {}
        self.optimizer_is_stepping = False
        self._requeue = requeue_signal
        if threading.current_thread() is threading.main_thread():
            self._install()

    def _install(self) -> None:
        for number in {*_WARNINGS, signal.SIGINT, self._requeue or signal.SIGUSR1}:
            handler = signal.getsignal(number)
            if callable(handler):
                self._handlers[number] = handler
                signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            # Ctrl-C must work in a job that hangs, so it waits only for the optimizer, and only once.
            waits = self.optimizer_is_stepping and number not in self._pending
        else:
            waits = self._trainer.training  # Validation changes no weights, and may be long.
        if waits and os.getpid() == self._pid:
            self._pending[number] = frame
        else:
            self._handlers[number](number, frame)

    def run_after_batch(self) -> None:
        """All ranks must call this."""
        self.optimizer_is_stepping = False
        waiting_for_peers = None
        if self._requeue is not None and self._trainer.world_size > 1:
            # Ranks get the signal at different moments. One that saved a batch before the others would hang.
            arrived_everywhere = self._trainer.strategy.reduce_boolean_decision(self._requeue in self._pending)
            waiting_for_peers = None if arrived_everywhere else self._requeue
        self.run_pending(except_for=waiting_for_peers)

    def run_pending(self, except_for: int | None = None) -> None:
        for number in [number for number in self._pending if number != except_for]:
            self._handlers[number](number, self._pending.pop(number))

    def uninstall(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, handler)
