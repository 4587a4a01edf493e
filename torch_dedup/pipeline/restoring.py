"""Rebuilds a pass's set from the log, after the first batches where that spares the trainer a wait."""

from collections.abc import Callable

from torch_dedup.index.bitmap import DigestBitmap
from torch_dedup.pipeline.messages import Digests
from torch_dedup.pipeline.sieve import History, Sieve


class Restorer:
    def __init__(self, sieve: Sieve, history: Callable[[], History], size: int) -> None:
        self._sieve, self._history, self._size = sieve, history, size
        self._finished = False

    def restore_for(self, digests: Digests) -> None:
        """Make the sieve right about these alone. Looking through the log is far quicker than inserting it."""
        bitmap = DigestBitmap(digests)
        self._sieve.restore(((bitmap.filter(block), this_pass) for block, this_pass in self._history()), len(digests))

    def finish(self) -> None:
        if not self._finished:
            self._sieve.restore(self._history(), self._size)
            self._finished = True
