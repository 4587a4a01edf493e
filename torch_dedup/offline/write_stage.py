"""The last stage of a copy: reads the files again, and writes the records that are kept."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from torch_dedup.offline import outputs
from torch_dedup.offline.drops import Mask
from torch_dedup.offline.exchange import Exchange, split
from torch_dedup.offline.folders import Folder
from torch_dedup.offline.inputs import Inputs, Layout, changed
from torch_dedup.offline.job import Job, Task
from torch_dedup.offline.outputs import Form, shard_form
from torch_dedup.sources.chunks import Chunk


@dataclass(frozen=True)
class Kept:
    """The records to write, and the schema for those that become Parquet."""

    inputs: Inputs
    layout: Layout
    drops: Exchange
    schema: pa.Schema | None

    def chunks(self, pieces: range, dropped: Mask) -> Iterator[Chunk]:
        for piece in pieces:
            start, stop = self.layout.pieces[piece : piece + 2].tolist()
            for chunk in self.inputs.read(piece):
                start += len(chunk)
                if start > stop:
                    break
                rows = np.flatnonzero(~dropped.between(start - len(chunk), start))
                if len(rows):
                    yield chunk if len(rows) == len(chunk) else chunk.take(rows)
            if start != stop:
                raise changed(self.inputs.pieces[piece][0].path)

    def write(self, task: Task, parts: list[tuple[range, Form]]) -> list[str]:
        """A file for each run of pieces."""
        mask = Mask(self.drops, self.layout.stretch)
        for pieces, form in parts:
            with task.create()[1] as file, warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # The readers gave theirs in the first stage.
                outputs.write(self.chunks(pieces, mask), file, form, self.schema)
        return task.files

    def write_shards(self, form: Form | None, task: Task, shards: list[tuple[range, int]]) -> list[str]:
        """Each shard is one file's pieces, and how many records they keep."""
        files, options = [self.inputs.pieces[pieces[0]][0] for pieces, _ in shards], self.inputs.source.options
        parts = zip(files, shards, strict=True)
        return self.write(task, [(pieces, shard_form(file, options, form, count)) for file, (pieces, count) in parts])


def write_shards(job: Job, kept: Kept, counts: list[int], form: Form | None) -> dict[int, str]:
    """By the number of its file, the name of each shard in the job's folder. `counts` are the files' kept records."""
    inputs = kept.inputs
    files = [file for file, count in enumerate(counts) if count]  # `datasets` fails on an empty shard.
    shards = [(range(*inputs.first_pieces[file : file + 2].tolist()), counts[file]) for file in files]
    runs = split([sum(inputs.piece_bytes[pieces.start : pieces.stop]) for pieces, _ in shards], inputs.span_bytes)
    written = job.run(
        "write", partial(kept.write_shards, form), [shards[run.start : run.stop] for run in runs], list[str]
    )
    return dict(zip(files, [name for names in written for name in names], strict=True))


def write_single_file(job: Job, kept: Kept, form: Form) -> str:
    """Workers write a part for each span, and this process joins them as they come.

    Arrow cannot join Parquet files without encoding them again, so for Parquet the parts are left unencoded.
    """
    part_form = Form("arrow") if form.format == "parquet" else form
    tasks = [[(span, part_form)] for span in kept.inputs.spans or [range(0)]]
    with closing(job.run("write", kept.write, tasks, list[str])) as parts, job.folder.create("output") as output:
        if form.format == "parquet":
            batches = map(partial(_read_batches, job.folder), parts)
            outputs.write_parquet((batch for each in batches for batch in each), output, kept.schema)
        else:
            for (name,) in parts:
                with job.folder.open(name) as part:
                    shutil.copyfileobj(part, output, 1 << 18)
    return "output"


def _read_batches(folder: Folder, names: list[str]) -> Iterator[pa.RecordBatch]:
    with folder.open(names[0]) as part:
        yield from pa.ipc.open_stream(part)
