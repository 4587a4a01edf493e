"""Whether a checkpoint was trained on given records, and at which step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, LogError
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.log.history import named_logs
from torch_dedup.log.log import Log
from torch_dedup.log.reader import Block
from torch_dedup.log.storage import StrPath
from torch_dedup.printing import counted
from torch_dedup.wal.audit import Progress, no_progress
from torch_dedup.wal.records import as_records, keyed_sources, matching_key, read_chunks

if TYPE_CHECKING:
    from torch_dedup.wal.records import Keys

_TOKEN_KEYS = 'field "input_ids"', 'field "token_ids"'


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
    similarity: NDArray[np.float64]  # Estimated, of the record that was trained on: 1 if it is equal, 0 if none.
    files: dict[str, int] = field(default_factory=dict)  # Where each file's records begin.


def find(
    path: StrPath,
    records: Iterable[Any] | StrPath,
    *,
    key: "Keys" = None,
    near: float | None = None,
    search: Sequence[StrPath] = (),
    progress: Progress = no_progress,
) -> Found:
    """Looks up `records`, or those of a data file, in a checkpoint or in all runs of a log folder.

    They are digested with the log's own key. Pass `key` if that is a function, or if the fields have other
    names here. With `near`, a record that was not trained on is also matched by one that is at least this similar.
    """
    from torch_dedup.sources.file_source import FileSource
    from torch_dedup.sources.keys import fingerprints, key_values

    records = as_records(records)
    logs = named_logs(path, search)
    files: dict[str, int] = {}

    def read(source: Any, description: str) -> Fingerprints:
        parts: list[Fingerprints] = []
        count = 0
        for part, matching in keyed_sources(source, description, key):
            for file, _, chunk in read_chunks(part):
                if file is not None:
                    files.setdefault(file, count)
                if description in _TOKEN_KEYS and isinstance(key_values(chunk.keyed(matching), matching)[0], str):
                    raise _text_for_tokens(description)
                parts.append(fingerprints(chunk, matching, near is not None))
                count += len(chunk)
                progress(len(chunk))
        return Fingerprints.join(parts)

    def forms(description: str) -> list[Fingerprints]:
        now = read(records, description)
        # Version 1 compared some files otherwise: images with their paths, and records without their `__key__`.
        if isinstance(records, FileSource) and any(log.began_in_version_1 for _, log in logs):
            then = read(records.as_of_version_1(), description)
            return [now, then] if len(then) == len(now) else [now]
        return [now]

    return replace(_look_up(logs, forms, near, progress, []), files=files)


def find_text(
    path: StrPath,
    texts: str | Iterable[str],
    *,
    near: float | None = None,
    search: Sequence[StrPath] = (),
    progress: Progress = no_progress,
) -> Found:
    """Looks up texts as values of the key's one field, or as records that hold nothing else."""
    from torch_dedup.sources.chunks import RecordChunk
    from torch_dedup.sources.keys import fingerprints

    wanted = [texts] if isinstance(texts, str) else list(texts)
    notes = []

    def forms(description: str) -> list[Fingerprints]:
        key = matching_key(description, None)
        if description in _TOKEN_KEYS:
            raise _text_for_tokens(description)
        fields: Any = getattr(key, "fields", key)
        if fields is not None and len(fields) > 1:
            raise DigestError(f"The key is {description}, which a text alone cannot match. Give the whole record.")
        lists: list[list[Any]] = [[{fields[0] if fields else "text": text} for text in wanted]]
        if fields is None:
            notes.append(
                "The key is the whole record, so a text matches only a record that is that text or "
                '{"text": it}. Give any other record in full.'
            )
            lists.append(wanted)
        return [fingerprints(RecordChunk(records), key, near is not None) for records in lists]

    return _look_up(named_logs(path, search), forms, near, progress, notes)


def _text_for_tokens(description: str) -> DigestError:
    return DigestError(
        f"The log's key is {description}, which holds token IDs, so no text would match. Give records that "
        "are tokenized as the run's were."
    )


# What is known of each record.
_ANSWER = np.dtype([("log", "i8"), ("pass", "i8"), ("step", "i8"), ("batches", "?"), ("similarity", "f8")])
_NOT_FOUND = np.array((-1, -1, -1, False, 0), _ANSWER)
_Answers = NDArray[Any]


def _look_up(
    logs: list[tuple[str, Log]],
    forms_for: Callable[[str], list[Fingerprints]],
    near: float | None,
    progress: Progress,
    notes: list[str],
) -> Found:
    """`forms_for(key)` gives the records in each form that they may have had."""
    by_key = defaultdict(list)
    for number, (_, log) in enumerate(logs):
        by_key[log.key].append((number, log))
    found: list[_Answers] = []
    failures = []
    for key, group in by_key.items():
        try:
            forms = forms_for(key)
            records = Fingerprints.join(forms)
            answers = _first_commits(records.digests, group, progress)
            if near is not None:
                _add_near(answers, records, near, group, progress, notes)
            found += np.split(answers, len(forms))
        except DigestError as error:  # Another loader's key may still fit these records.
            failures.append(error)
            notes.append(f"Did not look in {', '.join(logs[number][0] for number, _ in group)}: {error}")
    if not found:
        raise failures[0] if failures else LogError("The log is empty: nothing has been committed yet.")
    best = reduce(lambda kept, other: np.where(other["similarity"] > kept["similarity"], other, kept), found)
    if not (best["log"] >= 0).any():
        notes.append(
            f"Compared whole values of {' and '.join(by_key)}. To find text inside longer records, scan the "
            "training data with --exclude-containing."
        )
    if old := np.count_nonzero(best["batches"]):
        notes.append(f"torch_dedup 0.1 logged {old:,} of these, and its steps count batches, not optimizer steps.")
    return Found(
        trained=best["log"] >= 0,
        pass_index=best["pass"].copy(),
        step=best["step"].copy(),
        log=best["log"].copy(),
        logs=[name for name, _ in logs],
        notes=notes,
        counts_batches=best["batches"].copy(),
        similarity=best["similarity"].copy(),
    )


def _blocks(logs: list[tuple[int, Log]], progress: Progress) -> Iterator[tuple[int, Block]]:
    for number, log in logs:
        for block in log.read_own():
            yield number, block
            progress(len(block.digests))


def _matches(log: int, block: Block, rows: NDArray[np.int64], similarity: Any) -> _Answers:
    answers = np.full(len(rows), np.array((log, block.pass_index, 0, not block.optimizer_steps, 0), _ANSWER))
    answers["step"], answers["similarity"] = block.steps[rows], similarity
    return answers


def _first_commits(digests: NDArray[np.uint64], logs: list[tuple[int, Log]], progress: Progress) -> _Answers:
    from torch_dedup.tables import DigestMap

    waiting = DigestMap()
    first_rows = waiting.setdefault(digests, np.arange(len(digests)))
    answers = np.full(len(digests), _NOT_FOUND)
    for number, block in _blocks(logs, progress):
        rows = waiting.get(block.digests)
        hits = np.flatnonzero(rows >= 0)
        hits = hits[answers["log"][rows[hits]] < 0]
        if len(hits):
            rows, first = np.unique(rows[hits], return_index=True)
            answers[rows] = _matches(number, block, hits[first], 1)
    return answers[first_rows]


def _add_near(
    answers: _Answers,
    records: Fingerprints,
    threshold: float,
    logs: list[tuple[int, Log]],
    progress: Progress,
    notes: list[str],
) -> None:
    """Judges the records that were not found as training would have, against one block at a time to save memory."""
    from torch_dedup.index.near import Near, check_threshold

    check_threshold(threshold)
    sketched = unsketched = 0
    for number, block in _blocks(logs, progress):
        if block.sketches is None:
            unsketched += len(block.digests)
            continue
        sketched += len(block.digests)
        if len(waiting := np.flatnonzero(answers["log"] < 0)):
            kept = Near(threshold)
            kept.load([block.fingerprints], len(block.digests))
            partners = kept.partners(records[waiting])
            hits = partners.numbers >= 0
            answers[waiting[hits]] = _matches(number, block, partners.numbers[hits], partners.similarities[hits])
    if unsketched and not sketched:
        raise DigestError(
            "The run was trained without near=, so its log has no sketches and can only match equal records. "
            "Ask for those, or compare with the training data itself."
        )
    if unsketched:
        notes.append(f"Without near=, {counted(unsketched, 'record')} got no sketch, and can only match an equal one.")
