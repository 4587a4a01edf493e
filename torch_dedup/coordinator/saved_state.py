"""The JSON in a saved state: the cursor, and a few numbers beside it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from torch_dedup.errors import LogError
from torch_dedup.planning.cursor import AUDIT, Cursor, Seeds, SourceCursor, Unfinished
from torch_dedup.planning.stats import Count, Stats, total
from torch_dedup.transport.messages import Size


@dataclass
class Saved:
    cursor: Cursor
    optimizer_step: Count = 0  # The number of the next one.
    size: Size | None = None


@dataclass
class _Beside:
    optimizer_step: Count
    size: Size | None


@dataclass
class _Version1:
    pass_index: Count
    step: Count
    stats: dict[str, Count]
    last_pass: dict[str, Count]
    seeds: list[Seeds]
    partial: list[tuple[tuple[int, int], Count]]
    filters: str  # The scope, the seed, max_repeats, audit and the excluded set.
    global_step: Count | None = None  # Under Lightning.


def encode(saved: Saved, notes: Mapping[str, Any]) -> str:
    """`notes` and the totals are for those who inspect a checkpoint."""
    cursor = saved.cursor
    totals = {
        "stats": total(cursor.stats.values())._asdict(),
        "last_pass": total(cursor.last_totals.values())._asdict(),
    }
    beside = _Beside(saved.optimizer_step, saved.size)
    return msgspec.json.encode({**json.loads(json.dumps(notes)), **totals, **vars(beside), **vars(cursor)}).decode()


def decode(text: str, version: int) -> Saved:
    try:
        if version == 1:
            return _from_version_1(msgspec.json.decode(text, type=_Version1))
        cursor, beside = msgspec.json.decode(text, type=Cursor), msgspec.json.decode(text, type=_Beside)
        return Saved(cursor, beside.optimizer_step, beside.size)
    except (ValueError, TypeError, RecursionError) as error:
        raise LogError(f"The saved state is damaged ({error}). Resume from another checkpoint.") from error


def _from_version_1(old: _Version1) -> Saved:
    """Its workers' places and finished parts are left behind, so the rest of the pass begins with a replay.

    Version 1 counted a packed document when its last token was trained on, and kept 63 bits of its tokens' hash.
    """
    stats = Stats(**old.stats)
    stats = stats._replace(records=stats.records + len(old.partial), unique=stats.unique + len(old.partial))
    cursor = Cursor(
        old.pass_index,
        old.step,
        old.seeds,
        [Unfinished(digest, content >> 1, used) for (digest, content), used in old.partial],
        {"": SourceCursor(stats=stats, filters=AUDIT * (old.filters.split()[3:4] == ["True"]))},
        {"": Stats(**old.last_pass)},
        version_1=True,
    )
    return Saved(cursor, old.step if old.global_step is None else old.global_step)
