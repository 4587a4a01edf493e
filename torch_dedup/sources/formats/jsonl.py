"""JSON Lines. A record is what `json.loads` sees, unless a schema is given."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.arrays import int64_array
from torch_dedup.errors import DigestError, SourceError
from torch_dedup.hashing import Key, key_columns
from torch_dedup.sources.chunks import Chunk, RecordChunk
from torch_dedup.sources.formats.base import DataFile, FileChunk, ReadOptions, select_columns
from torch_dedup.sources.formats.json_columns import Columns
from torch_dedup.sources.formats.json_scan import Ints, Tape, line_offsets, scan
from torch_dedup.sources.formats.lines import Place, count_pieces, read_blocks, strings
from torch_dedup.sources.formats.search import Bytes

__all__ = ["JsonChunk", "count_pieces", "read"]


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[Chunk]:
    place, check_columns = Place(file, options), not piece
    for data, offset in read_blocks(file, options, piece, count_pieces(file, options)):
        offsets = line_offsets(data)
        chunk = JsonChunk(strings(data, offsets), offsets[:-1] + np.int64(offset), place)
        if not len(chunk):
            continue
        if options.schema is not None:
            yield FileChunk(chunk.typed(options.schema), file.path)
            continue
        if check_columns:
            chunk.check_columns()
            check_columns = False
        yield chunk


class JsonChunk(Chunk):
    """Lines that stay text until their records are wanted."""

    def __init__(self, lines: pa.StringArray, positions: NDArray[np.int64], place: Place) -> None:
        self._lines = lines  # Each with its line end, and any blank lines after it.
        self._positions = positions
        self._place = place
        self.projection = place.options.columns

    def __len__(self) -> int:
        return len(self._positions)

    def digests(self, key: Key) -> NDArray[np.uint64]:
        return self._digests(key, ())

    def digests_without(self, names: Sequence[str]) -> NDArray[np.uint64]:
        """The digests of the whole records, less these fields."""
        return self._digests(None, names)

    def take(self, rows: NDArray[np.int64]) -> "JsonChunk":
        return JsonChunk(self._lines.take(int64_array(rows)), self._positions[rows], self._place)

    def records(self) -> list[Any]:
        records = self._parse()
        if names := self.projection:
            return [{name: record[name] for name in names if name in record} for record in records]
        return records

    def arrow(self) -> pa.RecordBatch:
        columns = self._all_columns
        if not columns.odd.any():
            return columns.batch
        records = self.records()
        try:
            rows = pa.array(records)
            if _makes_truth_a_float(records, rows.type):
                raise TypeError("a field holds both booleans and numbers")
            return pa.RecordBatch.from_struct_array(rows)
        except (pa.ArrowException, TypeError, OverflowError, UnicodeError) as error:
            raise SourceError(
                f"{self._place.file.path} does not fit into Arrow columns ({error}). Give each field one "
                "type, or leave some out with columns=."
            ) from error

    def text(self) -> tuple[Bytes, Ints]:
        """The lines as the file has them, and their offsets."""
        _, offsets, data = self._lines.buffers()
        return np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int32, len(self) + 1)

    def check_columns(self) -> None:
        """A line may lack a projected field, but one that all of the first lines lack is likely a typo."""
        if self.projection and self._all_columns.batch.num_columns < len(self.projection):
            names = dict.fromkeys(name for record in self._parse() for name in record)
            select_columns(self._place.file.path, list(names), self._place.options)

    def typed(self, schema: pa.Schema) -> pa.RecordBatch:
        import pyarrow.json

        names = self.projection or schema.names
        if untyped := [name for name in names if name not in schema.names]:
            raise SourceError(f"For JSONL, schema= must give a type to every column. Add {untyped[0]!r}.")
        parsing = pyarrow.json.ParseOptions(
            explicit_schema=pa.schema([schema.field(name) for name in names]),
            unexpected_field_behavior="ignore" if self.projection else "error",
        )

        def parse(text: pa.Buffer) -> pa.Table:
            reading = pyarrow.json.ReadOptions(use_threads=False, block_size=text.size + 1)
            return pyarrow.json.read_json(pa.BufferReader(text), reading, parsing)

        self.take(np.flatnonzero(self._tape.roots < 0))._parse()
        try:
            return parse(self._lines.buffers()[2]).combine_chunks().to_batches()[0]
        except pa.ArrowException:
            for row, line in enumerate(self._lines):
                try:
                    parse(line.as_buffer())
                except pa.ArrowException as error:
                    problem = f"the line does not fit schema= ({error}). Change that, or choose with columns=."
                    raise self._error(row, problem) from error
            raise

    @cached_property
    def _tape(self) -> Tape:
        return scan(*self.text())

    @cached_property
    def _all_columns(self) -> Columns:
        return Columns(self._tape, self.projection)

    def _digests(self, key: Key, omitted: Sequence[str]) -> NDArray[np.uint64]:
        columns = self._key_columns(key)
        names = [name for name in columns.batch.schema.names if name not in omitted] if columns else []
        if columns is None or not names or columns.odd.all():
            return self._digest_records(key, omitted)
        digests = self._digest_columns(columns.batch.select(names), key, columns.odd)
        if columns.odd.any():
            digests[columns.odd] = self.take(np.flatnonzero(columns.odd))._digest_records(key, omitted)
        return digests

    def _key_columns(self, key: Key) -> Columns | None:
        if key is None:
            return self._all_columns
        names = key_columns(key)
        if names is None or not set(names) <= set(self.projection or names):
            return None
        return Columns(self._tape, names, required=True)

    def _digest_columns(self, batch: pa.RecordBatch, key: Key, odd: NDArray[np.bool_]) -> NDArray[np.uint64]:
        chunk = FileChunk(batch, self._place.file.path)
        if not odd.any():
            return chunk.digests(key)
        digests = np.empty(len(self), np.uint64)
        digests[~odd] = chunk.take(np.flatnonzero(~odd)).digests(key)
        return digests

    def _digest_records(self, key: Key, omitted: Sequence[str]) -> NDArray[np.uint64]:
        records = self.records()
        for record, name in product(records, omitted):
            record.pop(name, None)
        try:
            return RecordChunk(records).digests(key)
        except DigestError:
            for row, record in enumerate(records):
                try:
                    RecordChunk([record]).digests(key)
                except DigestError as error:
                    raise self._error(row, str(error)) from error
            raise

    def _parse(self) -> list[Any]:
        lines = self._lines.to_pylist()
        if lines and self._tape.roots.min() >= 0:
            # Each line is known to be one object, so a single call gives the same as one a line.
            records: list[Any] = json.loads(f"[{','.join(lines)}]")
            return records
        return [self._parse_line(row, line) for row, line in enumerate(lines)]

    def _parse_line(self, row: int, line: str) -> dict[str, Any]:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            problem = f"this is not JSON ({cause})"
        else:
            if isinstance(record, dict):
                return record
            problem = "this is JSON, but not an object"
        raise self._error(
            row,
            f"{problem}. Each line must hold one whole object: mend the line, or check format=. "
            "`jq -c '.[]'` turns a JSON array into lines.",
        )

    def _error(self, row: int, problem: str) -> SourceError:
        return self._place.error(int(self._positions[row]), problem)


def _makes_truth_a_float(values: list[Any], kind: pa.DataType) -> bool:
    """Among floats, Arrow turns true into 1.0 without a word."""
    if pa.types.is_struct(kind):
        objects = list(filter(None, values))
        return any(_makes_truth_a_float([each.get(name) for each in objects], kind[name].type) for name in kind.names)
    if pa.types.is_list(kind):
        return _makes_truth_a_float([item for each in values for item in each or ()], kind.value_type)
    return pa.types.is_floating(kind) and bool in map(type, values)
