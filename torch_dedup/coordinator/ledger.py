"""The steps that are planned, the log of those that are committed, and the state that a checkpoint holds."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from torch_dedup.coordinator import saved_state
from torch_dedup.coordinator.saved_state import Saved
from torch_dedup.errors import LogError
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.hashing.naming import same_form, same_key
from torch_dedup.index.rules import Once
from torch_dedup.index.two_stage import TwoStageSet
from torch_dedup.log import Log
from torch_dedup.log.checkpoints import pack_state, unpack_state
from torch_dedup.planning.cursor import Cursor, CursorUpdate
from torch_dedup.planning.orders import Progress
from torch_dedup.planning.stats import Stats
from torch_dedup.planning.values import Value
from torch_dedup.transport.messages import Size

_MOST_UNCOMMITTED = 1000


class _Planned(Value):
    step: CursorUpdate
    kept: TwoStageSet  # The step's records are staged there, under `number`.
    number: int
    continued: Sequence[int]


_BLANK = _Planned(CursorUpdate((), {}, (), (), Progress(())), TwoStageSet(Once()), 0, ())


class Ledger:
    """Counts steps from its making, as the trainer counts the batches that it delivers.

    `keys` describe the dataset's key, or those of a mixture's sources.
    """

    def __init__(self, directory: str | None, keys: Sequence[str], logged: bool) -> None:
        self._directory, self._keys, self._logged = directory, keys, logged
        self._log = Log(directory, keys[0])
        self._cursor = Cursor()
        self._committed = self.optimizer_step = 0
        self.size: Size | None = None
        # What is not committed yet. A cursor among the steps is the start of the next pass.
        self._ahead: deque[_Planned | Cursor] = deque()
        self._forgets_passes = False

    @property
    def key(self) -> str:
        return self._log.key

    def plan(self, step: CursorUpdate, kept: TwoStageSet, number: int, continued: Sequence[int]) -> None:
        self._ahead.append(_Planned(step, kept, number, continued))

    def commit_until(self, count: int, optimizer_step: int | None = None) -> None:
        """One optimizer step, by default the next, has consumed the steps before `count`."""
        if count > self._committed:
            optimizer_step = self.optimizer_step if optimizer_step is None else optimizer_step
            self.optimizer_step = optimizer_step + 1
        failure = None
        while self._ahead and (self._committed < count or isinstance(self._ahead[0], Cursor)):
            entry = self._ahead.popleft()
            if isinstance(entry, Cursor):
                self._cursor = entry
                if self._forgets_passes and entry.pass_index > 1:
                    self._log.compact(entry.pass_index)
                continue
            self._cursor.apply(entry.step)
            self._committed += 1
            try:
                self._append(self.optimizer_step - 1, entry.kept.commit(entry.number), entry.continued)
            except LogError as error:  # On a full disk the log keeps the step for its next try.
                failure = error
        if failure is not None:
            raise failure

    def _append(self, step: int, records: Fingerprints, continued: Sequence[int] = ()) -> None:
        if self._logged:
            digests = np.array(continued, np.uint64) if continued else None
            self._log.append(self._cursor.pass_index, step, records.digests, records.sketches, digests)

    def flush(self) -> None:
        with suppress(LogError):  # The next checkpoint tries again, and reports it.
            self._log.flush()

    def keep_until(self, count: int) -> None:
        """Roll back every step past the first `count`, and the passes that start after them."""
        kept: deque[_Planned | Cursor] = deque()
        steps = self._committed
        for entry in self._ahead:
            if not isinstance(entry, Cursor):
                if steps == count:
                    break
                steps += 1
            kept.append(entry)
        self._ahead = kept

    def end_pass(self, count: int, scope: str, totals: dict[str, Stats]) -> None:
        self.keep_until(count)
        steps: list[CursorUpdate] = []
        for entry in reversed(self._ahead):
            if isinstance(entry, Cursor):
                break
            steps.append(entry.step)
        self._forgets_passes = scope == "epoch"
        if self._forgets_passes and len(self._ahead) - len(steps) > _MOST_UNCOMMITTED:
            self._blank_previous_pass(len(steps))
        self._ahead.append(self.newest.next_pass(steps[::-1], scope, totals))
        self.commit_until(self._committed)

    def _blank_previous_pass(self, later_steps: int) -> None:
        """A loader that never commits, as for validation, must not hold every step of every pass.

        A blank takes each step's place, so that the count of steps stays right.
        """
        entries = list(self._ahead)
        end = len(entries) - later_steps - 1  # The cursor with which the newest pass began.
        start = end
        while start and not isinstance(entries[start - 1], Cursor):
            start -= 1
        if start:  # The first pass is kept, so that a late commit still logs its records.
            entries[start:end] = [_BLANK] * (end - start)
            self._ahead = deque(entries)

    @property
    def stats(self) -> dict[str, Stats]:
        """By source: of the committed pass, or of the last if this one has not begun."""
        stats = self._cursor.stats
        return stats if any(each.records for each in stats.values()) else self._cursor.last_totals

    @property
    def newest(self) -> Cursor:
        """Where the newest pass was when its uncommitted steps began."""
        return next((entry for entry in reversed(self._ahead) if isinstance(entry, Cursor)), self._cursor)

    @newest.setter
    def newest(self, cursor: Cursor) -> None:
        if self._ahead:
            self._ahead[-1] = cursor
        else:
            self._cursor = cursor

    def count(self, scope: str) -> int:
        """About how many records `history` gives."""
        return self._log.count(self._first_pass(scope))

    def history(self, scope: str) -> Iterator[Fingerprints]:
        """The records that the newest pass must not give again, oldest first."""
        yield from (block.fingerprints for block in self._log.read(self._first_pass(scope)))
        if scope == "run":
            yield from (entry.kept.staged(entry.number) for entry in self._ahead if not isinstance(entry, Cursor))

    def _first_pass(self, scope: str) -> int:
        return self.newest.pass_index if scope == "epoch" else 0

    def state(self, embed: bool | None, notes: Mapping[str, Any]) -> dict[str, Any]:
        text = saved_state.encode(Saved(self._cursor, self.optimizer_step, self.size), notes)
        return pack_state(text, self._log.snapshot(embed))

    def load(self, state: Any, search: Sequence[str]) -> None:
        version, text, snapshot = unpack_state(state)
        saved = saved_state.decode(text, version)
        # The sources of a mixture come and go, so their keys are compared one by one, when the pass begins.
        earlier = {source.key for source in saved.cursor.sources.values() if source.key}
        is_mixed = len(earlier) > 1 or len(set(self._keys)) > 1
        fits = is_mixed and any(same_key(a, b) or same_form(a, b) for a in earlier for b in self._keys)
        log = Log.resume(snapshot, directory=self._directory, key=None if fits else self._keys[0], search=search)
        self._start_over(log, saved)
        # Version 1 logged a packed document with its last token, and not with its first.
        if version == 1 and saved.cursor.unfinished:
            digests = np.array([each.digest for each in saved.cursor.unfinished], np.uint64)
            self._append(self.optimizer_step, Fingerprints(digests))

    def reset(self) -> None:
        self._start_over(Log(self._directory, self._keys[0]), Saved(Cursor()))

    def _start_over(self, log: Log, saved: Saved) -> None:
        self.close()
        self._log, self._cursor, self.optimizer_step = log, saved.cursor, saved.optimizer_step
        self.size = saved.size or self.size
        self._ahead.clear()

    def close(self) -> None:
        # All that a checkpoint points to was synced when it was saved, so a failure here loses nothing.
        with suppress(LogError):
            self._log.close()
