"""Finds columns, such as an ID, that keep otherwise equal rows apart."""

import re
from collections.abc import Sequence
from datetime import date, time
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from torch_dedup.offline.report import Hint
from torch_dedup.sources.chunks import ArrowChunk, Chunk, RecordChunk

_MOST_SUSPECTS = 3
_ID_NAME = re.compile(r"(^|[\W_])(?i:id|idx|index|uid|uuid|guid|url|uri|timestamp)$|[a-z]I[dD]$")
_ID_TEXT = re.compile(r"(?=.*\d)[!-~]{1,200}|\d{4}-\d\d-\d\d \d\d:\S+")


class Suspects:
    """They come from the first records. Each group of them is then left out of every record, to count again."""

    def __init__(self, sample: list[dict[str, Any]]) -> None:
        self._names = list(dict.fromkeys(name for record in sample for name in record))
        suspects = [name for name in self._names if _is_like_an_id(name, [row.get(name) for row in sample])]
        suspects = sorted(suspects, key=lambda name: not _ID_NAME.search(name))[:_MOST_SUSPECTS]
        groups = [[name] for name in suspects] + [suspects] * (len(suspects) > 1)
        self.groups = tuple(group for group in groups if len(group) < len(self._names))

    def hints(self, distinct: int, distinct_without: list[int]) -> list[Hint]:
        hints = [
            Hint(group, distinct - fewer, [name for name in self._names if name not in group])
            for group, fewer in zip(self.groups, distinct_without, strict=True)
            if fewer < distinct
        ]
        return [hint for hint in hints if len(hint.columns) == 1] or hints


def digests_without(chunk: Chunk, groups: Sequence[list[str]]) -> list[NDArray[np.uint64]]:
    if not groups:
        return []
    if isinstance(chunk, ArrowChunk):
        names = chunk.batch.schema.names
        others = ([name for name in names if name not in group] for group in groups)
        return [ArrowChunk(chunk.batch.select(each or names)).digests(None) for each in others]
    records = chunk.records()
    # A digest leaves out null fields.
    return [RecordChunk([record | blank for record in records]).digests(None) for blank in map(dict.fromkeys, groups)]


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
