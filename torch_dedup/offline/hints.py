"""Finds columns, such as an ID, that keep otherwise equal rows apart."""

import re
from datetime import date, time
from typing import Any
from uuid import UUID

import numpy as np

from torch_dedup.hashing import digest_records
from torch_dedup.offline.buckets import Digests
from torch_dedup.offline.report import Hint
from torch_dedup.sources.chunks import ArrowChunk, Chunk
from torch_dedup.tables import DigestSet

SAMPLE_ROWS = 256
_MOST_SUSPECTS = 3
# Past this many, rows are only compared with those already remembered.
_MOST_REMEMBERED = 1 << 20
_ID_NAME = re.compile(r"(^|[\W_])(?i:id|idx|index|uid|uuid|guid|url|uri|timestamp)$|[a-z]I[dD]$")
_ID_TEXT = re.compile(r"(?=.*\d)[!-~]{1,200}|\d{4}-\d\d-\d\d \d\d:\S+")


class HintFinder:
    """Suspects come from the first rows; each is then tried on the whole stream."""

    def __init__(self, sample: list[dict[str, Any]]) -> None:
        self._names = list(dict.fromkeys(name for record in sample for name in record))
        suspects = [name for name in self._names if _is_like_an_id(name, [row.get(name) for row in sample])]
        suspects = sorted(suspects, key=lambda name: not _ID_NAME.search(name))[:_MOST_SUSPECTS]
        groups = [[name] for name in suspects] + [suspects] * (len(suspects) > 1)
        self._groups = [group for group in groups if len(group) < len(self._names)]
        self._seen = [DigestSet() for _ in self._groups]
        self._wholes = DigestSet()
        self._found = [0] * len(self._groups)

    def digests(self, chunk: Chunk) -> list[Digests]:
        """The rows' digests without each group of suspects. Any thread may call this."""
        if not isinstance(chunk, ArrowChunk):
            records = chunk.records() if self._groups else []
            return [
                digest_records([{name: row[name] for name in row if name not in group} for row in records], None)
                for group in self._groups
            ]
        batch = chunk.batch
        others = ([name for name in batch.schema.names if name not in group] for group in self._groups)
        return [ArrowChunk(batch.select(names or batch.schema.names)).digests(None) for names in others]

    def add(self, whole: Digests, partial: list[Digests]) -> None:
        if not self._groups:
            return
        # Rows that repeat as a whole are duplicates already.
        new = self._wholes.insert(whole) if len(self._wholes) < _MOST_REMEMBERED else None
        for number, (seen, digests) in enumerate(zip(self._seen, partial, strict=True)):
            if new is not None:
                self._found[number] += int(np.count_nonzero(~seen.insert(digests[new])))
            else:
                # Later rows may repeat each other as a whole, unseen. So each match counts once.
                rows = np.flatnonzero(seen.contains(digests))
                matches = np.unique(digests[rows[~self._wholes.contains(whole[rows])]])
                seen.remove(matches)
                self._found[number] += len(matches)

    def finish(self) -> list[Hint]:
        self._seen.clear()
        self._wholes.clear()
        hints = [
            Hint(group, found, [name for name in self._names if name not in group])
            for group, found in zip(self._groups, self._found, strict=True)
            if found
        ]
        return [hint for hint in hints if len(hint.columns) == 1] or hints


def _is_like_an_id(name: str, values: list[Any]) -> bool:
    """Prose differs from row to row too, but leaving it out would find only rows with the same label."""
    if not all(isinstance(value, str | bytes | int | float | date | time | UUID) for value in values):
        return False
    if len(set(values)) < 0.9 * len(values):
        return False
    return bool(_ID_NAME.search(name)) or all(
        _ID_TEXT.fullmatch(value) if isinstance(value, str) else isinstance(value, int | date | UUID)
        for value in values
    )
