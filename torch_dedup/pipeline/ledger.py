"""The steps that are planned, the log of those that are committed, and the state that a checkpoint holds."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from torch_dedup.errors import LogError, SetupError
from torch_dedup.log import Log
from torch_dedup.log.checkpoints import state_checksum
from torch_dedup.pipeline.cursor import Cursor, Step
from torch_dedup.pipeline.messages import Digests
from torch_dedup.pipeline.stats import Stats

STATE_VERSION = 1
_MOST_UNCOMMITTED = 1000
_BLANK = Step(np.empty(0, np.uint64), [], {}, Stats())


class Ledger:
    """Steps are counted from the ledger's making, as the trainer counts the batches that it delivers."""

    def __init__(self, directory: str | None, key: str, logged: bool) -> None:
        self._directory, self._key, self._logged = directory, key, logged
        self._log = Log(directory, key)
        self._cursor = Cursor()
        self._committed = 0
        # A cursor among the steps starts a pass whose forerunner is delivered but not yet committed.
        self._ahead: deque[Step | Cursor] = deque()
        self._forgets = False

    def plan(self, step: Step) -> None:
        self._ahead.append(step)

    def commit_until(self, count: int) -> None:
        while self._ahead and (self._committed < count or isinstance(self._ahead[0], Cursor)):
            entry = self._ahead.popleft()
            if isinstance(entry, Cursor):
                self._cursor = entry
                if self._forgets and entry.pass_index > 1:
                    self._log.compact(entry.pass_index)
                continue
            self._cursor.apply(entry)
            self._committed += 1
            if self._logged:
                # Last, because it may raise on a full disk; the log then keeps the step for its next try.
                self._log.append(self._cursor.pass_index, self._cursor.step - 1, entry.digests)

    def keep_until(self, count: int) -> None:
        """Roll back every step past the first `count`, and the passes that start after them."""
        kept: deque[Step | Cursor] = deque()
        steps = self._committed
        for entry in self._ahead:
            if not isinstance(entry, Cursor):
                if steps == count:
                    break
                steps += 1
            kept.append(entry)
        self._ahead = kept

    def end_pass(self, count: int, scope: str, totals: Stats) -> None:
        self.keep_until(count)
        steps: list[Step] = []
        for entry in reversed(self._ahead):
            if isinstance(entry, Cursor):
                break
            steps.append(entry)
        self._forgets = scope == "epoch"
        if self._forgets and len(self._ahead) - len(steps) > _MOST_UNCOMMITTED:
            self._blank_previous_pass(len(steps))
        self._ahead.append(self.head.next_pass(steps[::-1], scope, totals))
        self.commit_until(self._committed)

    def _blank_previous_pass(self, later_steps: int) -> None:
        """A loader that never commits, as for validation, must not hold every step of every pass."""
        self._ahead.rotate(later_steps + 1)
        count = 0
        while not isinstance(self._ahead[-1], Cursor):
            self._ahead.pop()
            count += 1
        self._ahead.extend([_BLANK] * count)
        self._ahead.rotate(-later_steps - 1)

    @property
    def stats(self) -> Stats:
        """Of the committed pass, or of the last if this one has not begun."""
        return self._cursor.stats if self._cursor.stats.records else self._cursor.last_pass

    @property
    def head(self) -> Cursor:
        """Where the newest pass was when its uncommitted steps began."""
        return next((entry for entry in reversed(self._ahead) if isinstance(entry, Cursor)), self._cursor)

    @head.setter
    def head(self, cursor: Cursor) -> None:
        if self._ahead:
            self._ahead[-1] = cursor
        else:
            self._cursor = cursor

    @property
    def is_remote(self) -> bool:
        return self._log.is_remote

    def size(self, scope: str) -> int:
        return self._log.count(self._first_pass(scope))

    def history(self, scope: str) -> Iterator[tuple[Digests, bool]]:
        """The digests that the newest pass must refuse, each block with whether it is of that pass."""
        current = self.head.pass_index
        for block in self._log.read(self._first_pass(scope)):
            yield block.digests, block.pass_index == current
        if scope == "run":
            yield from ((entry.digests, False) for entry in self._ahead if not isinstance(entry, Cursor))

    def _first_pass(self, scope: str) -> int:
        return self.head.pass_index if scope == "epoch" else 0

    def check_key(self, key: str) -> None:
        if key != self._key:
            raise SetupError(
                f"The key changed from {self._key} to {key} within one run, so no record would match an "
                "earlier one. Keep the key, or start a new run."
            )

    def state(self, embed: bool | None, notes: Mapping[str, Any]) -> dict[str, Any]:
        cursor, log = self._cursor.to_json(**notes), self._log.snapshot(embed)
        return {
            "torch_dedup": STATE_VERSION,
            "cursor": cursor,
            "log": log,
            "checksum": state_checksum(cursor, log),
        }

    def load(self, state: Any, search: Sequence[str]) -> None:
        _check(state)
        try:
            cursor = Cursor.from_json(state["cursor"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise LogError(f"The saved state is damaged ({error!r}). Resume from another checkpoint.") from error
        self._start_over(Log.resume(state["log"], directory=self._directory, key=self._key, search=search), cursor)

    def reset(self) -> None:
        self._start_over(Log(self._directory, self._key), Cursor())

    def _start_over(self, log: Log, cursor: Cursor) -> None:
        self.close()
        self._log, self._cursor = log, cursor
        self._ahead.clear()

    def close(self) -> None:
        # All that a checkpoint points to was synced when it was saved, so a failure here loses nothing.
        with suppress(LogError):
            self._log.close()


def _check(state: Any) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("torch_dedup"), int):
        raise LogError(
            "This is not the state of a dedup loader. Pass what `state_dict()` returned on rank 0; the other "
            "ranks return an empty one."
        )
    if state["torch_dedup"] != STATE_VERSION:
        raise LogError(
            f"The saved state has format version {state['torch_dedup']}, and this release reads version "
            f"{STATE_VERSION}. Upgrade torch_dedup."
        )
    cursor, log = state.get("cursor"), state.get("log")
    if not (
        isinstance(cursor, str) and isinstance(log, bytes) and state.get("checksum") == state_checksum(cursor, log)
    ):
        raise LogError("The saved state is damaged: its checksum does not match. Resume from another checkpoint.")
