"""The two-stage set for users' own streams: safe for threads, and durable if it has a folder."""

import os
import threading
from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from torch_dedup.errors import LogError
from torch_dedup.hashing import digest
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.index.rules import Once
from torch_dedup.index.two_stage import TwoStageSet
from torch_dedup.log import Log
from torch_dedup.tables.digest_tables import Digests, Mask, as_digests

# The caller picks what to hash, so the log has no key of its own to record.
_LOG_KEY = "TwoStageDeduplicator"


class TwoStageDeduplicator:
    """Refuses every record that is staged in some batch or committed. Threads may share it.

    With `wal_dir`, a commit is on disk when it returns, and the folder reopens with all that was committed.
    """

    def __init__(self, *, wal_dir: str | os.PathLike[str] | None = None) -> None:
        self._rule = Once(inherit=True)
        self._set = TwoStageSet(self._rule)
        self._unconfirmed: dict[Hashable, list[Digests]] = {}  # Commits that have not returned yet.
        self._commits = 0
        self._lock = threading.Lock()
        self._closed = False
        self._log = None
        if wal_dir is not None:
            self._log = Log.reopen(wal_dir, _LOG_KEY)
            try:
                self._set.restore((Fingerprints(block.digests) for block in self._log.read()), self._log.count())
            except BaseException:
                self._log.close()
                raise

    @property
    def staged_count(self) -> int:
        with self._lock:
            return self._set.staged_count

    @property
    def committed_count(self) -> int:
        with self._lock:
            return len(self._rule) - self._set.staged_count

    def try_stage(self, batch_id: Hashable, payload: Any) -> int | None:
        """Stage one record and return its digest, or None if it is a duplicate."""
        value = digest(payload)
        return value if self.stage_digests(batch_id, np.array([value], np.uint64))[0] else None

    def stage_digests(self, batch_id: Hashable, digests: Digests) -> Mask:
        """Add the new ones of `digests` to the batch, and return True for each of those."""
        records = Fingerprints(as_digests(digests))
        hash(batch_id)  # An ID that cannot name a batch must fail before anything is staged.
        keep = np.zeros(len(records), np.bool_)
        with self._lock:
            keep[self._set.stage(batch_id, records).kept] = True
        return keep

    def commit_batch(self, batch_id: Hashable) -> Digests:
        """Make the batch's digests permanent, and return them.

        If the log cannot be written this raises, and can be called again. The batch can no longer be
        rolled back, because some of it may be on disk.
        """
        with self._lock:
            if self._closed:
                raise LogError("This deduplicator is closed. Open its wal_dir again to commit more.")
            digests = self._set.commit(batch_id).digests
            if self._log is None:
                return digests
            self._unconfirmed.setdefault(batch_id, []).append(digests)
            self._commits += 1
            self._log.append(0, self._commits, digests)
            self._log.sync()
            return np.concatenate(self._unconfirmed.pop(batch_id))

    def rollback_batch(self, batch_id: Hashable) -> None:
        """Forget the batch's digests, so that its records can be staged again."""
        with self._lock:
            self._set.roll_back(batch_id)

    def clear_staged(self) -> None:
        """Roll back every batch."""
        with self._lock:
            for batch_id in self._set.open_batches:
                self._set.roll_back(batch_id)

    def close(self) -> None:
        """Close the log, if there is one. What is still staged is not in it."""
        with self._lock:
            if self._log is not None and not self._closed:
                self._log.close()
                self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
