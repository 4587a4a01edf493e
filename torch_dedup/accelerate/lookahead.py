"""Reads a pass one batch ahead, because the last accumulation window must be known before it is trained on."""

from collections.abc import Iterator
from typing import Any

from accelerate.utils import send_to_device

from torch_dedup.loading.launcher import Launcher
from torch_dedup.loading.session import Session

_END = object()


class Lookahead(Iterator[Any]):
    """The rest of the session's pass, on `device`. It leaves committing and ending the pass to its caller."""

    def __init__(self, session: Session, launcher: Launcher, device: Any, non_blocking: bool) -> None:
        self._session, self._device, self._non_blocking = session, device, non_blocking
        self._batches = session.batches(launcher)
        self._generation = session.generation
        self._upcoming = next(self._batches, _END)

    @property
    def finished(self) -> bool:
        return self._upcoming is _END

    @property
    def uncommitted(self) -> int:
        """How many batches were given out and are not committed. The one that was read ahead does not count."""
        session = self._session
        holds_one = not self.finished and session.generation == self._generation
        return max(0, session.delivered - session.committed - holds_one)

    def __next__(self) -> Any:
        if self.finished:
            raise StopIteration
        batch = self._upcoming
        if self._device is not None:
            batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
        self._upcoming = next(self._batches, _END)
        return batch
