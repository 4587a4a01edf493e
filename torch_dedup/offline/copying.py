"""Writes each distinct record of some files once."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_dedup.errors import DedupError, DigestError, SetupError, SourceError
from torch_dedup.hashing import Key
from torch_dedup.index.near import check_threshold
from torch_dedup.offline.drops import DROP
from torch_dedup.offline.exclusions import Exclusions, excluded_paths
from torch_dedup.offline.hash_stage import Wanted, hash_inputs
from torch_dedup.offline.inputs import Files, Inputs
from torch_dedup.offline.job import Job, open_job
from torch_dedup.offline.near_stage import Candidates, find_near, follow_near
from torch_dedup.offline.references import number_kept, write_references
from torch_dedup.offline.resolve_stage import resolve
from torch_dedup.offline.tally import TallyOptions
from torch_dedup.offline.targets import Shards, SingleFile, open_target
from torch_dedup.offline.write_stage import Kept, write_shards, write_single_file
from torch_dedup.sources.file_source import PathLike


@dataclass(frozen=True)
class CopyReport:
    records: int
    unique: int  # The records written.
    duplicates: int  # Equal to an earlier record.
    near_duplicates: int  # The others that are similar to a record that was written.
    excluded: int
    bad_lines: int  # Skipped by the reader, and not among the records.
    resumed: int  # Records that an earlier, interrupted run had hashed.
    output: str
    references: str


def copy(
    files: Files,
    output: PathLike,
    key: Key = None,
    *,
    near: float | None = None,
    exclude: Any = None,
    to: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    ray: str | None = None,
    progress: bool = False,
) -> CopyReport:
    """Writes the first copy of each record, in order, and beside it a table of the duplicates.

    The output appears only when it is complete. After a kill, the same call resumes.

    Args:
        files: Paths, or a `FileSource` for files that need options.
        output: A path or a URL. A file's name ends in .parquet, .jsonl, .jsonl.gz or .jsonl.zst. A folder's ends
            in / or has no suffix, and it gets a shard for each input file.
        key: What makes two records equal, as in training.
        near: Also leaves out the records whose key is at least this similar to a kept one's.
        exclude: Data, a log or a checkpoint whose records are left out, a `Containing`, or a list of such.
        to: The shards' format: "parquet", "jsonl", "jsonl.gz" or "jsonl.zst". By default each keeps its input's.
        overwrite: Whether to replace an existing output. An input is never replaced.
        threads: How many cores to use, each in a process of its own. By default all.
        ray: The address of a Ray cluster to run on, or "local" to start one.
        progress: Whether to draw a bar on standard error.
    """
    near = None if near is None else check_threshold(near)
    inputs = Inputs(files, key)
    target = open_target(os.fspath(output), to, inputs)
    try:
        target.check([file.path for file in inputs.files] + excluded_paths(exclude), overwrite)
    except DedupError:
        raise
    except Exception as error:  # Each of fsspec's file systems has its own, as for a lack of credentials.
        raise SetupError(f"{target.output} cannot be reached: {error}") from error
    sample = inputs.sample()
    wanted = Wanted(
        Exclusions(exclude, key, sample), sketches=near is not None, checks=True, schema=target.needs_schema
    )
    identity = inputs.identity(sample, wanted.exclusions.identity, near, target.identity)
    try:
        with open_job(target.work, identity, threads, ray, progress) as job:
            return _copy(job, inputs, wanted, near, target)
    except (DigestError, SourceError):
        if len(inputs.spans) <= 1:  # A larger job's work is kept, since the error may be a store's outage.
            target.work.remove_all()
        raise


def _copy(job: Job, inputs: Inputs, wanted: Wanted, near: float | None, target: SingleFile | Shards) -> CopyReport:
    hashed = hash_inputs(job, inputs, wanted)
    layout = hashed.layout
    if wanted.schema and layout.records and not hashed.schema.names:
        raise SourceError("Parquet cannot hold records without a field. Copy to a .jsonl file instead.")
    (by_position, by_kept), tally = resolve(job, hashed, TallyOptions(), list_drops=True)
    near_duplicates = 0
    if near is not None:
        found = find_near(job, Candidates(hashed, layout.exchange(job.folder, DROP, by_position)), near)
        by_position += found.drops.by_position
        by_kept = follow_near(job, layout, by_kept, found.drops) + found.drops.by_kept
        near_duplicates = found.total
    drops = layout.exchange(job.folder, DROP, by_position)
    references = number_kept(job, layout, drops, layout.exchange(job.folder, DROP, by_kept))
    tables = write_references(job, inputs, layout, references, shards=isinstance(target, Shards), near=near is not None)
    kept = Kept(inputs, layout, drops, hashed.schema if wanted.schema else None)
    if isinstance(target, Shards):
        counts = np.diff(references.kept_before).tolist()
        target.publish(job.folder, write_shards(job, kept, counts, target.form), tables)
    else:
        target.publish(job.folder, write_single_file(job, kept, target.form), tables[0])
    distinct = tally.distinct - tally.excluded_distinct
    return CopyReport(
        records=layout.records,
        unique=distinct - near_duplicates,
        duplicates=layout.records - tally.excluded - distinct,
        near_duplicates=near_duplicates,
        excluded=tally.excluded,
        bad_lines=hashed.bad_lines,
        resumed=int(np.diff(layout.spans)[job.reused["hash"]].sum()),
        output=target.output,
        references=target.references,
    )
