"""Reports long runs without a new record."""

import time
import warnings

_LEAST_RECORDS = 1 << 14
_QUIET_SECONDS = 60


class StallWarning:
    """It only warns, since an endless source cannot be told from a finite one with a long run of repeats."""

    def __init__(self, readers: int, to_replay: int = 0) -> None:
        self._least = max(_LEAST_RECORDS * readers, 2 * to_replay)
        self.found_something(0)

    def found_something(self, records: int) -> None:
        self._last_find, self._since = records, time.monotonic()
        self._report_at = records + max(self._least, 2 * records)

    def found_nothing(self, records: int) -> None:
        if records >= self._report_at or time.monotonic() - self._since > _QUIET_SECONDS:
            self._since, self._report_at = time.monotonic(), 8 * records
            warnings.warn(
                f"Nothing new in the last {records - self._last_find:,} records; still reading. If the source is "
                "endless (resampled shards, `repeat()`, `cycle`), all of it has been trained on and this pass will "
                "never end: make the source finite, and use epochs to repeat it.",
                stacklevel=1,
            )
