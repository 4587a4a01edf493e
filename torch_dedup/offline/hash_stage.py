"""The first stage: reads each span, and sends each record's digest to that digest's bucket."""

from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.errors import DigestError
from torch_dedup.hashing import Key, digest_batch, digest_records, key_columns, needs_records
from torch_dedup.hashing.format import CHECK_SEED
from torch_dedup.hashing.sketches import SKETCH_BYTES, sketch_keys
from torch_dedup.offline.exchange import MOST_BUCKETS, Block, Exchange, Spill, bucket_of, make_rows
from torch_dedup.offline.exclusions import Exclusions, Matches
from torch_dedup.offline.hints import digests_without
from torch_dedup.offline.inputs import Inputs, Layout
from torch_dedup.offline.job import Job, Task
from torch_dedup.offline.previews import preview
from torch_dedup.offline.schemas import as_batch, unify
from torch_dedup.sources.chunks import ArrowChunk, Chunk, RecordChunk, sample_columns, samples_only
from torch_dedup.sources.keys import encoded_keys

# Positions are not known until all spans are counted. So `place` is a span's number above these bits, and a row in it.
ROW_BITS = 40
RECORD = np.dtype([("digest", "<u8"), ("place", "<i8"), ("excluded", "?")])
CHECKED_RECORD = np.dtype([("check", "<u8"), *RECORD.descr])
_DIGEST = np.dtype([("digest", "<u8")])
_SKETCH = np.dtype([("sketch", "u1", SKETCH_BYTES)])

_BUCKET_BYTES = 1 << 20  # Of the input.


@dataclass(frozen=True)
class Wanted:
    """What to find out besides the digests."""

    exclusions: Exclusions
    sketches: bool
    checks: bool = False  # A second 64 bits of each key.
    schema: bool = False  # One that holds all records.
    without: tuple[list[str], ...] = ()  # The digests of the records without each of these groups of columns.

    @property
    def dtype(self) -> np.dtype[np.void]:
        return CHECKED_RECORD if self.checks else RECORD


class Hashed(NamedTuple):
    layout: Layout
    records: Exchange
    sketches: list[Exchange]  # For each span, in order, in one bucket.
    without: list[Exchange]
    matches: Matches
    schema: pa.Schema
    bad_lines: int


class _Span(NamedTuple):
    piece_rows: list[int]
    records: list[Block]
    sketches: list[Block]
    without: list[list[Block]]
    matches: Matches
    schema: bytes | None
    bad_lines: int


def hash_inputs(job: Job, inputs: Inputs, wanted: Wanted) -> Hashed:
    buckets = min(inputs.size // _BUCKET_BYTES + 1, MOST_BUCKETS)
    spans = list(job.run("hash", partial(_hash_span, inputs, wanted, buckets), range(len(inputs.spans)), _Span))
    matches = Matches()
    for span in spans:
        matches.merge(span.matches)
    return Hashed(
        layout=Layout(inputs, [rows for span in spans for rows in span.piece_rows]),
        records=Exchange(job.folder, wanted.dtype, buckets, [block for span in spans for block in span.records]),
        sketches=[Exchange(job.folder, _SKETCH, 1, span.sketches) for span in spans if wanted.sketches],
        without=[
            Exchange(job.folder, _DIGEST, buckets, [block for span in spans for block in span.without[group]])
            for group in range(len(wanted.without))
        ],
        matches=matches,
        schema=unify(pa.ipc.read_schema(pa.py_buffer(span.schema)) for span in spans if span.schema),
        bad_lines=sum(span.bad_lines for span in spans),
    )


def _hash_span(inputs: Inputs, wanted: Wanted, buckets: int, task: Task, span: int) -> _Span:
    hasher, piece_rows, bad_lines = _Hasher(wanted, buckets, task, span), [], 0
    schemas: list[pa.Schema] = []
    for piece in inputs.spans[span]:
        file, number = inputs.pieces[piece]
        # All of a Parquet file has one schema, so its other columns need not be decoded for that.
        whole = wanted.schema and file.format != "parquet"
        if wanted.schema and not whole and (number == 0 or piece == inputs.spans[span].start):
            schemas += [as_batch(chunk).schema for chunk in islice(inputs.read(piece), 1)]
        piece_rows.append(0)
        for chunk in inputs.read(piece, None if whole else key_columns(inputs.key)):
            bad_lines += chunk.bad_lines
            piece_rows[-1] += len(chunk)
            if len(chunk):
                hasher.add(chunk, inputs.key, file.path)
                schemas = [unify([*schemas, as_batch(chunk).schema])] if whole else schemas
    schema = unify(schemas).serialize().to_pybytes() if schemas else None
    without = [spill.finish() for spill in hasher.without]
    return _Span(
        piece_rows, hasher.records.finish(), hasher.sketches.finish(), without, hasher.matches, schema, bad_lines
    )


class _Hasher:
    def __init__(self, wanted: Wanted, buckets: int, task: Task, span: int) -> None:
        self._wanted, self._buckets, self._place = wanted, buckets, span << ROW_BITS
        self.records, self.sketches = Spill(task, buckets), Spill(task, 1)
        self.without = [Spill(task, buckets) for _ in wanted.without]
        self.matches = Matches()

    def add(self, chunk: Chunk, key: Key, path: str) -> None:
        wanted = self._wanted
        try:
            keys, field = _decode_keys(chunk, key, path)
            digests = keys.digests(field)
        except DigestError:
            chunk.digests(key)  # The reader's own error names the file and the line.
            raise
        places = self._place + np.arange(len(chunk))
        self._place += len(chunk)
        excluded = wanted.exclusions.find(keys, field, digests, self.matches)
        rows = make_rows(wanted.dtype, len(chunk), digest=digests, place=places, excluded=excluded)
        if wanted.checks:
            rows["check"] = _checks(keys, field)
        self.records.add(rows, bucket_of(digests, self._buckets))
        if wanted.sketches:
            self.sketches.add(sketch_keys(encoded_keys(keys, field)).view(_SKETCH).ravel(), np.zeros(len(chunk)))
        for spill, partial_digests in zip(self.without, digests_without(keys, wanted.without), strict=True):
            spill.add(partial_digests.view(_DIGEST), bucket_of(partial_digests, self._buckets))


def _decode_keys(chunk: Chunk, key: Key, path: str) -> tuple[Chunk, Key]:
    """A chunk and a key with the same digests, which can be hashed again without parsing or calling again."""
    chunk = chunk.keyed(key)
    if not needs_records(key):
        return chunk if isinstance(chunk, ArrowChunk) else RecordChunk(chunk.records()), key
    values = []
    for record in chunk.records():
        try:
            values.append((key(record),))
        except Exception as error:
            error.add_note(f"The key raised this for a record of {path}: {preview(record, None)}")
            raise
    return RecordChunk(values), 0


def _checks(chunk: Chunk, key: Key) -> NDArray[np.uint64]:
    if isinstance(chunk, ArrowChunk):
        return digest_batch(sample_columns(chunk.batch) if key is None else chunk.batch, key, seed=CHECK_SEED)
    return digest_records(samples_only(chunk.records()) if key is None else chunk.records(), key, seed=CHECK_SEED)
