"""JSON Lines. A record is what `json.loads` sees, unless a schema is given."""

import gc
import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SourceError
from torch_dedup.hashing import Key
from torch_dedup.sources.chunks import Chunk, RecordChunk, without_provenance
from torch_dedup.sources.formats.base import DataFile, ReadOptions, select_columns
from torch_dedup.sources.formats.file_chunk import FileChunk
from torch_dedup.sources.formats.lines import (
    BadLines,
    Block,
    Place,
    piece_sizes,
    read_piece,
    split_lines,
    wrong_encoding,
)

__all__ = ["JsonChunk", "checked", "piece_sizes", "read"]

_decode = msgspec.json.Decoder(dict).decode


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[Chunk]:
    if options.records_field is not None:
        raise SourceError(f"{file.path} is read as one record a line. For field=, pass format='json'.")
    place, blocks = read_piece(file, piece, options)
    return checked((_split(block, place) for block in blocks), place)


def _split(block: Block, place: Place) -> "JsonChunk":
    lines = split_lines(block.data)
    chunk = JsonChunk(lines, np.arange(len(lines)) + block.line, place)
    if min(lines)[:1] > b" ":  # Then no line is blank.
        return chunk
    return chunk.take(np.flatnonzero([bool(line.strip()) for line in lines]))


def checked(chunks: Iterable["JsonChunk"], place: Place) -> Iterator[Chunk]:
    """The chunks as the options want them: without bad lines, and typed."""
    options, bad = place.options, BadLines(place)
    check_columns = options.columns is not None and not place.start
    for chunk in chunks:
        if options.skip_bad_lines or options.schema is not None:
            chunk = chunk.parsed(bad)
        if options.schema is not None:
            yield bad.counted_in(FileChunk(chunk.typed(options.schema, bad), place.file.path, options))
            continue
        if check_columns and len(chunk):
            chunk.check_columns()
            check_columns = False
        yield bad.counted_in(chunk)


class JsonChunk(Chunk):
    """Lines that stay text, which is compact, until their digests or records are wanted."""

    def __init__(self, lines: list[bytes], numbers: NDArray[np.int64], place: Place) -> None:
        self._lines, self._numbers, self._place = lines, numbers, place
        self._objects: list[dict[str, Any]] | None = None
        self.path = place.file.path
        self.projection = place.options.columns

    def __len__(self) -> int:
        return len(self._lines)

    def lines(self) -> list[bytes]:
        """Each row's line as the file has it, with all its fields and without blanks at its ends."""
        return list(map(bytes.strip, self._lines))

    def digests(self, key: Key) -> NDArray[np.uint64]:
        records = self.records()
        if key is None and self._place.options.version_1:
            records = [without_provenance(record) if "__key__" in record else record for record in records]
        try:
            return RecordChunk(records).digests(key)
        except DigestError:
            for number, record in zip(self._numbers.tolist(), records, strict=True):
                try:
                    RecordChunk([record]).digests(key)
                except DigestError as error:
                    raise self._place.error(number, str(error)) from error
            raise

    def take(self, rows: NDArray[np.int64]) -> "JsonChunk":
        indices = rows.tolist()
        chunk = JsonChunk([self._lines[row] for row in indices], self._numbers[rows], self._place)
        if self._objects is not None:
            chunk._objects = [self._objects[row] for row in indices]
        return chunk

    def records(self) -> list[Any]:
        if names := self.projection:
            return [{name: record[name] for name in names if name in record} for record in self._whole_records()]
        return list(self._whole_records())

    def arrow(self) -> pa.RecordBatch:
        records = self.records()
        try:
            rows = pa.array(records, None if records else pa.struct([]))
            if "double" in str(rows.type) and _makes_truth_a_float(records, rows.type):
                raise TypeError("a field holds both booleans and numbers")
            return pa.RecordBatch.from_struct_array(rows)
        except (pa.ArrowException, TypeError, OverflowError, UnicodeError) as error:
            raise SourceError(
                f"{self.path} does not fit into Arrow columns ({error}). Give each field one type, or leave some out "
                "with columns=."
            ) from error

    def parsed(self, bad: BadLines) -> "JsonChunk":
        """The rows whose lines each hold an object. The others are added to `bad`."""
        try:
            self._objects = _decode_all(self._lines)
            return self
        except (ValueError, RecursionError):
            objects = [self._parse_line(row, bad) for row in range(len(self))]
        good = self.take(np.flatnonzero([each is not None for each in objects]))
        good._objects = [each for each in objects if each is not None]
        return good

    def check_columns(self) -> None:
        """A line may lack a projected field, but one that all of the first lines lack is likely a typo."""
        names = dict.fromkeys(name for record in self._whole_records() for name in record)
        select_columns(self.path, list(names), self._place.options)

    def typed(self, schema: pa.Schema, bad: BadLines) -> pa.RecordBatch:
        import pyarrow.json

        names = self.projection or schema.names
        if untyped := [name for name in names if name not in schema.names]:
            raise SourceError(f"For JSON, schema= must give a type to every column. Add {untyped[0]!r}.")
        schema = pa.schema([schema.field(name) for name in names])
        parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore" if self.projection else "error")

        def parse(start: int, stop: int) -> list[pa.RecordBatch]:
            """Arrow does not say which line is at fault, so halves are tried until one is left."""
            text = b"\n".join([*self._lines[start:stop], b""])
            reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
            try:
                return list(pyarrow.json.read_json(pa.BufferReader(text), reading, parsing).to_batches())
            except pa.ArrowException as error:
                if stop - start > 1:
                    return parse(start, (start + stop) // 2) + parse((start + stop) // 2, stop)
                problem = f"the line does not fit schema= ({error}). Change that, or choose with columns=."
            bad.add(int(self._numbers[start]), problem)
            return []

        batches = parse(0, len(self)) if len(self) else []
        return pa.concat_batches(batches) if batches else pa.RecordBatch.from_pylist([], schema)

    def _whole_records(self) -> list[dict[str, Any]]:
        if self._objects is None:
            self._objects = self.parsed(BadLines(self._place))._objects
        assert self._objects is not None
        return self._objects

    def _parse_line(self, row: int, bad: BadLines) -> dict[str, Any] | None:
        try:
            record = _loads(self._lines[row].rstrip(b"\r\n"))
        except UnicodeDecodeError:
            problem = wrong_encoding(self._place.options)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            problem = f"this is not JSON ({cause}). {self._remedy()}"
        else:
            if isinstance(record, dict):
                return record
            problem = f"this is JSON, but not an object. {self._remedy()}"
        bad.add(int(self._numbers[row]), problem)
        return None

    def _remedy(self) -> str:
        if self._place.file.format == "json":
            return "Each record must be one whole object."
        return "Each line must hold one whole object; for an array or indented JSON, pass format='json'."


def _decode_all(lines: list[bytes]) -> list[dict[str, Any]]:
    collecting = gc.isenabled()
    gc.disable()  # JSON has no cycles, and the search for them would take longer than decoding nested records.
    try:
        return list(map(_decode, lines))
    finally:
        if collecting:
            gc.enable()


def _loads(line: bytes) -> Any:
    try:
        return _decode(line)
    except msgspec.DecodeError:  # It refuses NaN, Infinity, 1e999 and lone surrogates, which `json` writes and reads.
        return json.loads(line.decode())


def _makes_truth_a_float(values: list[Any], kind: pa.DataType) -> bool:
    """Among floats, Arrow turns true into 1.0 without a word."""
    if pa.types.is_struct(kind):
        objects = list(filter(None, values))
        return any(_makes_truth_a_float([each.get(name) for each in objects], kind[name].type) for name in kind.names)
    if pa.types.is_list(kind):
        return _makes_truth_a_float([item for each in values for item in each or ()], kind.value_type)
    return pa.types.is_floating(kind) and bool in map(type, values)
