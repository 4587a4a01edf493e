"""The table that lists each duplicate with the record that was kept."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torch_dedup.arrays import int64_array
from torch_dedup.offline.drops import DROP, Mask
from torch_dedup.offline.exchange import Block, Exchange, Integers, Rows, Spill
from torch_dedup.offline.inputs import Inputs, Layout
from torch_dedup.offline.job import Job, Task
from torch_dedup.printing import printable

_PATH = pa.dictionary(pa.int64(), pa.string())
_SCHEMA = pa.schema(
    {"file": _PATH, "row": pa.int64(), "kept_file": _PATH, "kept_row": pa.int64(), "output_row": pa.int64()}
)
_NEAR_SCHEMA = pa.schema([*_SCHEMA, ("similarity", pa.float32()), ("equal", pa.bool_())])


class References(NamedTuple):
    drops: Exchange  # By the stretch of their position, each with its `output_row`.
    kept_before: Integers  # For each file, and for the end, how many records before it are kept.


class _Numbered(NamedTuple):
    drops: list[Block]
    kept_before: list[int]


def number_kept(job: Job, layout: Layout, by_position: Exchange, by_kept: Exchange) -> References:
    """A kept record's row in the output is known only where all drops of its stretch are."""
    number = partial(_number, layout, by_position, by_kept)
    results = list(job.run("number", number, by_kept.partitions(), _Numbered))
    drops = layout.exchange(job.folder, DROP, [block for result in results for block in result.drops])
    return References(drops, np.array([count for result in results for count in result.kept_before], np.int64))


def _number(layout: Layout, by_position: Exchange, by_kept: Exchange, task: Task, stretches: range) -> _Numbered:
    mask, spill, kept_before = Mask(by_position, layout.stretch), Spill(task, layout.stretches), []
    for stretch in stretches:
        start, stop = stretch * layout.stretch, (stretch + 1) * layout.stretch
        kept = ~mask.between(start, stop)
        output_rows = np.cumsum(kept) - kept + (start - by_position.sizes[:stretch].sum())
        kept_before += output_rows[layout.files[(start <= layout.files) & (layout.files < stop)] - start].tolist()
        for drops in by_kept.read(range(stretch, stretch + 1)):
            drops["output_row"] = output_rows[drops["kept"] - start]
            spill.add(drops, drops["position"] // layout.stretch)
    return _Numbered(spill.finish(), kept_before)


def write_references(
    job: Job, inputs: Inputs, layout: Layout, references: References, *, shards: bool, near: bool
) -> list[str]:
    """The names of the tables in the job's folder. With `shards` there may be several, and rows count in a shard."""
    tables = references.drops.partitions() if shards else [range(layout.stretches)]
    paths = [printable(file.path) for file in inputs.files]
    first_rows = references.kept_before * shards
    return list(job.run("list", partial(_write, paths, layout, references.drops, first_rows, near), tables, str))


def _write(
    paths: list[str], layout: Layout, drops: Exchange, first_rows: Integers, near: bool, task: Task, stretches: range
) -> str:
    def locate(positions: Integers, files: Integers) -> list[pa.Array]:
        # Each row group stores its dictionary, which must not grow with all the files of the job.
        used = np.bincount(files, minlength=1) > 0
        names = _text_array([paths[file] for file in np.flatnonzero(used).tolist()])
        indices = int64_array((np.cumsum(used) - 1)[files])
        return [pa.DictionaryArray.from_arrays(indices, names), int64_array(positions - layout.files[files])]

    name, opened = task.create()
    schema = _NEAR_SCHEMA if near else _SCHEMA
    options = {"use_dictionary": ["file", "kept_file"], "store_schema": False}
    with opened as file, pq.ParquetWriter(file, schema, **options) as writer:
        for stretch in stretches:
            if len(rows := drops.read_bucket(stretch)):
                rows = rows.take(np.argsort(rows["position"]))
                kept_files = layout.file_of(rows["kept"])
                columns = [
                    *locate(rows["position"], layout.file_of(rows["position"])),
                    *locate(rows["kept"], kept_files),
                    int64_array(rows["output_row"] - first_rows[kept_files]),
                ]
                if near:
                    columns += _near_columns(rows)
                writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))
    return name


# These two avoid `pa.array`, which imports pandas wherever it is installed.
def _near_columns(rows: Rows) -> list[pa.Array]:
    values = {pa.float32(): rows["similarity"].copy(), pa.bool_(): np.packbits(rows["equal"], bitorder="little")}
    return [pa.Array.from_buffers(type, len(rows), [None, pa.py_buffer(data)]) for type, data in values.items()]


def _text_array(texts: list[str]) -> pa.StringArray:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
