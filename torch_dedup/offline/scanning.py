"""Counts the duplicates in files."""

import os
import tempfile
from contextlib import ExitStack
from itertools import product
from typing import Any

import numpy as np

from torch_dedup.errors import DigestError, SetupError
from torch_dedup.hashing import Key, describe_key, digest, key_columns
from torch_dedup.index.near import check_threshold
from torch_dedup.offline.differences import differences
from torch_dedup.offline.drops import DROP
from torch_dedup.offline.exclusions import Exclusions, Matches
from torch_dedup.offline.folders import Folder
from torch_dedup.offline.hash_stage import Wanted, hash_inputs
from torch_dedup.offline.hints import Suspects
from torch_dedup.offline.inputs import Files, Inputs
from torch_dedup.offline.job import Job, open_job
from torch_dedup.offline.near_stage import Candidates, count_by_threshold, find_near
from torch_dedup.offline.previews import preview, read_again, to_records
from torch_dedup.offline.report import FileCount, Leak, LeakedItem, NearPair, NearReport, Repeat, ScanReport, Stretch
from torch_dedup.offline.resolve_stage import resolve
from torch_dedup.offline.tally import TallyOptions
from torch_dedup.sources.containing import Containing
from torch_dedup.sources.file_source import PathLike

_MOST_STEPS = 120
_SAMPLE_ROWS = 256
_BLANKS: tuple[Any, ...] = (None, "", b"", [])


def scan(
    files: Files,
    key: Key = None,
    *,
    near: float | None = None,
    exclude: Any = None,
    top: int = 10,
    threads: int | None = None,
    ray: str | None = None,
    scratch: PathLike | None = None,
    progress: bool = False,
) -> ScanReport:
    """Counts the records that training would drop as duplicates.

    Args:
        files: Paths, or a `FileSource` for files that need options.
        key: What makes two records equal, as in training.
        near: Also counts the records whose key is at least this similar to a kept one's.
        exclude: Data, a log, a checkpoint, a `Containing` or a list of such, whose overlap with the files is counted.
        top: How many to show of the most repeated records, of near pairs, and of each benchmark's items.
        threads: How many cores to use, each in a process of its own. By default all.
        ray: The address of a Ray cluster to run on, or "local" to start one.
        scratch: A folder or URL for the work, from which the same call resumes. By default a temporary folder.
        progress: Whether to draw a bar on standard error.
    """
    if top < 0:
        raise SetupError(f"top= must not be negative, and is {top}.")
    near = None if near is None else check_threshold(near)
    inputs = Inputs(files, key)
    sample = inputs.sample()
    exclusions = Exclusions(exclude, key, sample)
    first_records = to_records(sample)[:_SAMPLE_ROWS] if sample and key is None else []
    suspects = Suspects(first_records)
    blanks = _blank_digests(key, key_columns(key) or list(first_records[0] if first_records else ()))
    identity = inputs.identity(sample, exclusions.identity, near, top)
    with ExitStack() as stack:
        location = os.fspath(scratch or stack.enter_context(tempfile.TemporaryDirectory()))
        work = Folder.at(location, inputs.storage_options(location)).child(f".scan-{identity}.partial")
        job = stack.enter_context(open_job(work, identity, threads, ray, progress))
        hashed = hash_inputs(job, inputs, Wanted(exclusions, sketches=near is not None, without=suspects.groups))
        layout, records = hashed.layout, hashed.layout.records
        step = _round_up(records / _MOST_STEPS)
        drops, tally = resolve(job, hashed, TallyOptions(top, step, blanks), list_drops=near is not None)
        shown = read_again(job, "repeats", inputs, layout, (leader.position for leader in tally.leaders))
        candidates = Candidates(hashed, layout.exchange(job.folder, DROP, drops.by_position))
        near_report = None if near is None else _scan_near(job, inputs, candidates, near, top)
    file_sizes = np.diff(layout.files).tolist()
    null_keys = tally.blanks.get(blanks[0], 0)
    return ScanReport(
        key=describe_key(key),
        records=records,
        unique=tally.distinct,
        duplicates=records - tally.distinct,
        null_keys=null_keys,
        empty_keys=sum(tally.blanks.values()) - null_keys,
        bad_lines=hashed.bad_lines,
        excluded=None if exclude is None else tally.excluded,
        excluded_unique=None if exclude is None else tally.excluded_distinct,
        excluded_equal=hashed.matches.equal if exclusions.has_values else None,
        leaks=[_leak(each, number, hashed.matches, top) for number, each in enumerate(exclusions.benchmarks)],
        near=near_report,
        files=[FileCount(file.path, file_sizes[n], tally.by_file.get(n, 0)) for n, file in enumerate(inputs.files)],
        most_repeated=[Repeat(times, f"{value:016x}", shown[at].preview) for times, at, value in tally.leaders],
        hints=suspects.hints(tally.distinct, tally.distinct_without) if records else [],
        repeat_counts=dict(sorted(tally.by_times.items())),
        stream=[Stretch(min(step, records - n), tally.by_step.get(n // step, 0)) for n in range(0, records, step)],
    )


def _scan_near(job: Job, inputs: Inputs, candidates: Candidates, threshold: float, top: int) -> NearReport:
    layout, found = candidates.hashed.layout, find_near(job, candidates, threshold)
    ranked = sorted(found.first_pairs)
    pairs = [ranked[round(rank)] for rank in np.linspace(0, len(ranked) - 1, min(top, len(ranked)))]
    shown = read_again(job, "pairs", inputs, layout, (at for pair in pairs for at in (pair.position, pair.kept)))

    def locate(position: int) -> tuple[str, int]:
        (file,) = layout.file_of(np.array([position]))
        return inputs.files[file].path, position - int(layout.files[file])

    examples = [
        NearPair(round(similarity, 3), *locate(at), *locate(kept), differences(shown[kept].text, shown[at].text))
        for similarity, at, kept in pairs
    ]
    return NearReport(threshold, found.total, examples, *count_by_threshold(job, candidates, threshold))


def _leak(benchmark: Containing, number: int, matches: Matches, top: int) -> Leak:
    counts = {item: count for (each, item), count in matches.by_item.items() if each == number}
    items = sorted(counts, key=lambda item: (-counts[item], item))[:top]
    texts = (preview({"text": text}, None) for text in benchmark.texts(items))
    most_matched = [LeakedItem(counts[item], text) for item, text in zip(items, texts, strict=True)]
    records = matches.by_benchmark.get(number, 0)
    return Leak(benchmark.name, benchmark.item_count, len(counts), records, most_matched, benchmark.without_shingles)


def _round_up(number: float) -> int:
    """The first of 1, 2, 5, 10, 20... that is not less."""
    return next(n for power in range(19) for lead in (1, 2, 5) if (n := int(lead * 10**power)) >= number)


def _blank_digests(key: Key, names: list[str]) -> tuple[int, ...]:
    """First the digest of a key that is all null, then those of the other keys that hold nothing."""
    if not names:
        return tuple(dict.fromkeys(map(digest, _BLANKS)))
    mixed = len(names) <= 4
    digests = []
    for row in product(_BLANKS, repeat=len(names)) if mixed else ([blank] * len(names) for blank in _BLANKS):
        try:
            digests.append(digest(dict(zip(names, row, strict=True)), key))
        except DigestError:  # The key takes no such value, so no record had one.
            digests.append(0)
    return tuple(dict.fromkeys(digests))
