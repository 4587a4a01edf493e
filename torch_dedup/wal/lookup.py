"""Whether a checkpoint was trained on given records, and at which step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, LogError
from torch_dedup.log.history import named_logs
from torch_dedup.log.log import Log
from torch_dedup.log.storage import StrPath
from torch_dedup.wal.audit import Progress, no_progress

if TYPE_CHECKING:
    from torch_dedup.hashing import Key
    from torch_dedup.sources.chunks import Chunk


@dataclass(frozen=True)
class Found:
    """Each record's first commit, in the order of the records. -1 where `trained` is False."""

    trained: NDArray[np.bool_]
    pass_index: NDArray[np.int64]
    step: NDArray[np.int64]
    log: NDArray[np.int64]  # An index into `logs`.
    logs: list[str]  # The loaders of a checkpoint, or the runs of a folder.
    notes: list[str]


def find(
    path: StrPath,
    records: Iterable[Any] | StrPath,
    *,
    key: "Key" = None,
    search: Sequence[StrPath] = (),
    progress: Progress = no_progress,
) -> Found:
    """Looks up `records`, or those of a data file, in a checkpoint or in all runs of a log folder.

    They are digested with the log's own key. Pass `key` if that is a function, or if the fields have other
    names here.
    """
    if isinstance(records, dict):
        raise DigestError("`records` is one record. Put it in a list.")
    if isinstance(records, Iterator):
        records = list(records)  # Each key of the logs reads them once.

    def digests(description: str) -> NDArray[np.uint64]:
        matching = _matching_key(description, key)
        parts = [np.empty(0, np.uint64)]
        for chunk in read_chunks(records):
            parts.append(chunk.digests(matching))
            progress(len(chunk))
        return np.concatenate(parts)[None]

    return _look_up(named_logs(path, search), digests, progress, [])


def find_text(
    path: StrPath,
    texts: str | Iterable[str],
    *,
    search: Sequence[StrPath] = (),
    progress: Progress = no_progress,
) -> Found:
    """Looks up texts as values of the key's one field, or as records that hold nothing else."""
    from torch_dedup.hashing import digest_records

    wanted = [texts] if isinstance(texts, str) else list(texts)
    notes = []

    def digests(description: str) -> NDArray[np.uint64]:
        key = _matching_key(description, None)
        fields: Any = getattr(key, "fields", key)
        if fields is None:
            notes.append(
                "The key is the whole record, so a text matches only a record that is that text or "
                '{"text": it}. Give any other record in full.'
            )
            return np.stack([digest_records(wanted, key), digest_records([{"text": t} for t in wanted], key)])
        if len(fields) > 1:
            raise DigestError(f"The key is {description}, which a text alone cannot match. Give the whole record.")
        return digest_records([{fields[0]: text} for text in wanted], key)[None]

    return _look_up(named_logs(path, search), digests, progress, notes)


def read_chunks(records: Iterable[Any] | StrPath) -> Iterator["Chunk"]:
    from torch_dedup.sources.adapt import as_source
    from torch_dedup.sources.base import Shard

    return as_source(records).chunks(Shard(whole=True))


def _look_up(
    logs: list[tuple[str, Log]],
    digests_for: Callable[[str], NDArray[np.uint64]],
    progress: Progress,
    notes: list[str],
) -> Found:
    """`digests_for(key)` has a row for each form that the records may have had."""
    by_key = defaultdict(list)
    for number, (_, log) in enumerate(logs):
        by_key[log.key].append((number, log))
    answers, failures = [], []
    for key, group in by_key.items():
        try:
            forms = digests_for(key)
        except DigestError as error:  # Another loader's key may still fit these records.
            failures.append(error)
            notes.append(f"Did not look in {', '.join(logs[number][0] for number, _ in group)}: {error}")
        else:
            answers += np.split(_first_commits(forms.ravel(), group, progress), len(forms), axis=1)
    if not answers:
        raise failures[0] if failures else LogError("The log is empty: nothing has been committed yet.")
    merged = answers[0]
    for answer in answers[1:]:
        merged = np.where(merged[0] >= 0, merged, answer)
    number, pass_index, step = merged
    return Found(number >= 0, pass_index, step, number, [name for name, _ in logs], notes)


def _first_commits(digests: NDArray[np.uint64], logs: list[tuple[int, Log]], progress: Progress) -> NDArray[np.int64]:
    """Three rows: the log, the pass and the step."""
    from torch_dedup.tables import DigestMap

    waiting = DigestMap()
    first_rows = waiting.setdefault(digests, np.arange(len(digests)))
    answer = np.full((3, len(digests)), -1)
    for number, log in logs:
        for block in log.read_own():
            rows = waiting.get(block.digests)
            hits = np.flatnonzero(rows >= 0)
            hits = hits[answer[0, rows[hits]] < 0]
            if len(hits):
                rows, first = np.unique(rows[hits], return_index=True)
                answer[:2, rows] = [[number], [block.pass_index]]
                answer[2, rows] = block.steps[hits[first]]
            progress(len(block.digests))
    return answer[:, first_rows]


def _matching_key(description: str, given: "Key") -> "Key":
    """A key that makes the digests that the described one made."""
    from torch_dedup.hashing import describe_key, key_form
    from torch_dedup.hashing.naming import normalized_like, parse_key

    try:
        logged = parse_key(description)
    except DigestError:
        if given is None:
            raise
        if describe_key(given) == description:
            return given
    else:
        if given is None:
            return logged
        if not callable(given) and hasattr(logged, "fields"):
            given = normalized_like(given, description)
        if key_form(given) == key_form(logged):
            return given
    raise DigestError(
        f"The log's key is {description}, and digests by {describe_key(given)} would never match it. Give "
        "a key of the same form."
    )
