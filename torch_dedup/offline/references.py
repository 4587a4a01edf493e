"""The table that lists each duplicate with the copy that was kept."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from torch_dedup.arrays import int64_array
from torch_dedup.offline.journal import DUPLICATE, KEPT, Ledger
from torch_dedup.offline.parallel import in_order
from torch_dedup.printing import printable
from torch_dedup.tables import DigestMap, DigestSet

Integers = NDArray[np.int64]

_PATH = pa.dictionary(pa.int64(), pa.string())
_SCHEMA = pa.schema(
    {"file": _PATH, "row": pa.int64(), "kept_file": _PATH, "kept_row": pa.int64(), "output_row": pa.int64()}
)
_GROUP_ROWS = 1 << 17


def write_references(
    path: Path, read_ledger: Callable[[], Iterator[Ledger]], paths: list[str], records: Integers
) -> None:
    """`records` counts each file's. Done after the copy, when only repeated records need be remembered."""
    starts = np.cumsum(records) - records
    names = pa.array(map(printable, paths), pa.string())

    def locate(positions: Integers) -> list[pa.Array]:
        files = np.searchsorted(starts, positions, side="right") - 1
        return [
            pa.DictionaryArray.from_arrays(int64_array(files), names),
            int64_array(positions - starts[files]),
        ]

    with (
        closing(in_order(_gather, [_find_references(read_ledger)], threads=1, ahead=2)) as groups,
        pq.ParquetWriter(path, _SCHEMA, use_dictionary=["file", "kept_file"], store_schema=False) as writer,
    ):
        for positions, kept_positions, output_rows in groups:
            columns = [*locate(positions), *locate(kept_positions), int64_array(output_rows)]
            writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=_SCHEMA))


def _find_references(read_ledger: Callable[[], Iterator[Ledger]]) -> Iterator[Integers]:
    """Three rows: positions of duplicates in the input, of their kept copies there, and in the output."""
    repeated = DigestSet()
    for digests, fates in read_ledger():
        repeated.insert(digests.compress(fates == DUPLICATE))
    slots, kept_at = DigestMap(), np.empty((len(repeated), 2), np.int64)
    slots.reserve(len(repeated))
    position = output_row = 0
    for digests, fates in read_ledger():
        kept = np.flatnonzero(fates == KEPT)
        firsts = np.flatnonzero(repeated.contains(digests[kept]))
        fresh = slice(len(slots), len(slots) + len(firsts))
        slots.setdefault(digests[kept[firsts]], np.arange(fresh.start, fresh.stop))
        kept_at[fresh].T[:] = position + kept[firsts], output_row + firsts
        duplicates = np.flatnonzero(fates == DUPLICATE)
        yield np.vstack([position + duplicates, kept_at.take(slots.get(digests[duplicates]), axis=0).T])
        position, output_row = position + len(fates), output_row + len(kept)


def _gather(blocks: Iterator[Integers]) -> Iterator[Integers]:
    held, rows = [], 0
    for block in blocks:
        held.append(block)
        rows += block.shape[1]
        if rows >= _GROUP_ROWS:
            yield np.hstack(held)
            held, rows = [], 0
    if rows:
        yield np.hstack(held)
