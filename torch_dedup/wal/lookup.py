"""Whether a checkpoint was trained on given records, and at which step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, LogError
from torch_dedup.log.history import named_logs
from torch_dedup.log.log import Log
from torch_dedup.log.storage import StrPath
from torch_dedup.wal.audit import Progress, no_progress
from torch_dedup.wal.records import as_records, matching_key, read_chunks

if TYPE_CHECKING:
    from torch_dedup.hashing import Key


@dataclass(frozen=True)
class Found:
    """Each record's first commit, in the order of the records. -1 where `trained` is False."""

    trained: NDArray[np.bool_]
    pass_index: NDArray[np.int64]
    step: NDArray[np.int64]  # The optimizer step, unless `counts_batches`.
    log: NDArray[np.int64]  # An index into `logs`.
    logs: list[str]  # The loaders of a checkpoint, or the runs of a folder.
    notes: list[str]
    counts_batches: NDArray[np.bool_]  # True where version 1 logged the record.
    files: dict[str, int] = field(default_factory=dict)  # Where each file's records begin.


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
    records = as_records(records)
    files: dict[str, int] = {}

    def digests(description: str) -> NDArray[np.uint64]:
        matching = matching_key(description, key)
        parts, count = [np.empty(0, np.uint64)], 0
        for file, _, chunk in read_chunks(records):
            if file is not None:
                files.setdefault(file, count)
            parts.append(chunk.digests(matching))
            count += len(chunk)
            progress(len(chunk))
        return np.concatenate(parts)[None]

    return replace(_look_up(named_logs(path, search), digests, progress, []), files=files)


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
        key = matching_key(description, None)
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
    number, pass_index, counts_batches, step = merged
    if old := np.count_nonzero(counts_batches > 0):
        notes.append(f"torch_dedup 0.1 logged {old:,} of these, and its steps count batches, not optimizer steps.")
    return Found(number >= 0, pass_index, step, number, [name for name, _ in logs], notes, counts_batches > 0)


def _first_commits(digests: NDArray[np.uint64], logs: list[tuple[int, Log]], progress: Progress) -> NDArray[np.int64]:
    """Four rows: the log, the pass, whether the step counts batches, and the step."""
    from torch_dedup.tables import DigestMap

    waiting = DigestMap()
    first_rows = waiting.setdefault(digests, np.arange(len(digests)))
    answer = np.full((4, len(digests)), -1)
    for number, log in logs:
        for block in log.read_own():
            rows = waiting.get(block.digests)
            hits = np.flatnonzero(rows >= 0)
            hits = hits[answer[0, rows[hits]] < 0]
            if len(hits):
                rows, first = np.unique(rows[hits], return_index=True)
                answer[:3, rows] = [[number], [block.pass_index], [not block.optimizer_steps]]
                answer[3, rows] = block.steps[hits[first]]
            progress(len(block.digests))
    return answer[:, first_rows]
