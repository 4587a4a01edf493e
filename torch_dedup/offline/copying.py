"""Writes each distinct record of some files once."""

import base64
import os
from collections import Counter, deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from torch_dedup.errors import SetupError, SourceError
from torch_dedup.hashing import ENCODING_VERSION, Key, describe_key
from torch_dedup.offline.inputs import Files, Inputs
from torch_dedup.offline.journal import EXCLUDED, KEPT, Journal, Ledger, Segment, seal
from torch_dedup.offline.outputs import Encoded, JsonlOutput, Output, ParquetOutput, SchemaTooNarrow, as_batch, unify
from torch_dedup.offline.parallel import in_order
from torch_dedup.offline.references import write_references
from torch_dedup.sources.file_source import FileSource, PathLike
from torch_dedup.sources.formats.listing import REFERENCES_SUFFIX, classify, list_files
from torch_dedup.tables import DigestSet

_OUTPUTS = ("parquet", None), ("jsonl", None), ("jsonl", "gzip"), ("jsonl", "zstd")
_CHUNKS_AHEAD = 3
_MOST_CHUNKS_IN_SEGMENT = 256  # So that a stretch of duplicates is not done twice after a kill.


@dataclass(frozen=True)
class CopyReport:
    records: int
    unique: int  # The records written.
    duplicates: int
    excluded: int
    resumed: int  # Records that an earlier, interrupted run had dealt with.
    output: str
    references: str


class _Converted(NamedTuple):
    piece: int
    end: int  # The row of the piece that follows this chunk.
    digests: NDArray[np.uint64]
    rows: Any


def copy(
    files: Files,
    output: PathLike,
    key: Key = None,
    *,
    exclude: Any = None,
    overwrite: bool = False,
    threads: int | None = None,
    progress: bool = False,
) -> CopyReport:
    """Writes the first copy of each record, in order, and beside it a table of the duplicates.

    The output appears only when it is complete. After a kill, the same call resumes.

    Args:
        files: Paths, or a `FileSource` for files that need options.
        output: A local file whose name ends in .parquet, .jsonl, .jsonl.gz or .jsonl.zst.
        key: What makes two records equal, as in training.
        exclude: Data, a log or a checkpoint whose records are left out.
        overwrite: Whether to replace an existing output. An input is never replaced.
        threads: By default, one a core.
        progress: Whether to draw a bar on standard error.
    """
    format, compression = classify(os.fspath(output))
    if "://" in os.fspath(output):
        raise SetupError(f"The output must be a local file, not {output}. Upload it afterwards.")
    if (format, compression) not in _OUTPUTS:
        raise SetupError(f"The output's name must end in .parquet, .jsonl, .jsonl.gz or .jsonl.zst: {output}")
    target = Path(output).expanduser()
    references = target.with_name(target.name + REFERENCES_SUFFIX)
    inputs = Inputs(files, key, exclude, threads)
    _check_target(target, references, inputs.paths + _local_files(exclude), overwrite)
    with Journal(target) as journal:
        run = _Run(inputs, key, journal, progress)
        try:
            writer = run.to_parquet() if format == "parquet" else run.to(JsonlOutput(compression))
            tail = writer.tail(journal.footers(len(writer.head)))
        except SourceError:
            if not journal.segments:
                journal.discard()
            raise
        per_file = np.zeros(len(inputs.paths), np.int64)
        for segment in journal.segments:
            for file, count in segment.records:
                per_file[file] += count
        with ThreadPoolExecutor(1) as pool:
            finished = pool.submit(journal.finish_output, tail)
            write_references(journal.folder / "references", journal.read_ledger, inputs.paths, per_file)
            with open(journal.folder / "references", "rb") as written:
                os.fsync(written.fileno())
            finished.result()
        os.replace(journal.folder / "references", references)
        if isinstance(writer, ParquetOutput):
            joined = journal.folder / "joined"
            writer.join(journal.output_path, [segment.size for segment in journal.segments], joined)
            with open(joined, "rb") as written:
                os.fsync(written.fileno())
            journal.output_path = joined
        journal.publish(target)
    kept, duplicates, excluded = run.fates.tolist()
    return CopyReport(int(per_file.sum()), kept, duplicates, excluded, run.resumed, str(target), str(references))


def _local_files(exclude: Any) -> list[str]:
    """The files that `exclude` reads, as far as they can be told."""
    if isinstance(exclude, FileSource):
        return [file.path for file in exclude.files]
    if isinstance(exclude, list | tuple):
        return [path for each in exclude for path in _local_files(each)]
    if isinstance(exclude, str | os.PathLike):
        with suppress(SourceError):  # A log or a checkpoint, whose name no output has.
            return [file.path for file in list_files(os.fspath(exclude), "text", {})]
    return []


def _check_target(target: Path, references: Path, inputs: list[str], overwrite: bool) -> None:
    for path in filter(Path.exists, (target, references)):
        if any(os.path.exists(each) and path.samefile(each) for each in inputs):
            raise SetupError(f"{path} is one of the inputs, which are never overwritten. Name another output.")
        if path.is_dir():
            raise SetupError(f"{path} is a folder. Name a file as the output.")
    if target.exists() and not overwrite:
        raise SetupError(f"{target} exists. Name another output, or pass overwrite=True.")


class _Run:
    def __init__(self, inputs: Inputs, key: Key, journal: Journal, progress: bool) -> None:
        self._inputs, self._key, self._journal, self._progress = inputs, key, journal, progress
        self._seen = DigestSet()
        self.fates = np.zeros(3, np.int64)
        self.resumed = 0
        source = inputs.source
        # A function is known only by its name, so what it makes of the first records must agree too.
        first = inputs.first_chunk() if callable(key) else None
        rules = describe_key(key), first and first.digests(key).tolist(), ENCODING_VERSION, pa.__version__
        self._job = xxh3_64_hexdigest(ascii((source.files, source.options.describe(), rules)).encode())

    def to_parquet(self) -> Output:
        """Bets that the first chunk's schema holds for all. If not, reads them all for it and starts over."""
        pieces = range(len(self._inputs.pieces))
        begun = self._journal.job()
        if begun and begun["job"] == self._job:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(begun["schema"])))
        else:
            first = self._inputs.first_chunk()
            schema = as_batch(first).schema if first else pa.schema([])
        try:
            return self.to(ParquetOutput(schema), schema)
        except SchemaTooNarrow:
            with closing(in_order(self._schemas, pieces, threads=self._inputs.threads, ahead=256)) as schemas:
                schema = unify(schemas)
        if not schema.names:
            raise SourceError("Parquet cannot hold records without a field. Copy to a .jsonl file instead.")
        return self.to(ParquetOutput(schema), schema)

    def to(self, output: Output, schema: pa.Schema | None = None) -> Output:
        self._seen.clear()
        self.fates[:] = 0
        stored = None if schema is None else base64.b64encode(schema.serialize()).decode()
        self._journal.resume({"job": self._job, "schema": stored}, output.head, self._replay)
        self.resumed = int(self.fates.sum())

        def encode(segment: Segment, ledger: Ledger, rows: list[Any]) -> tuple[Segment, Ledger, Encoded]:
            encoded = output.encode(rows)
            return seal(segment, ledger, encoded), ledger, encoded

        pending: deque[Future[tuple[Segment, Ledger, Encoded]]] = deque()
        with ThreadPoolExecutor(self._inputs.threads) as pool, closing(self._segments(output)) as segments:
            for segment in segments:
                pending.append(pool.submit(encode, *segment))
                while pending and (pending[0].done() or len(pending) >= max(2, self._inputs.threads)):
                    self._journal.append(*pending.popleft().result())
            for future in pending:
                self._journal.append(*future.result())
        self._seen.clear()
        return output

    def _schemas(self, piece: int) -> Iterator[pa.Schema]:
        return (as_batch(chunk).schema for chunk in self._inputs.read(piece))

    def _segments(self, output: Output) -> Generator[tuple[Segment, Ledger, list[Any]], None, None]:
        """Where segments end depends on the records alone, so a resumed copy makes the same ones."""
        inputs = self._inputs
        first_piece, skipped = self._journal.segments[-1][:2] if self._journal.segments else (0, 0)

        def convert(piece: int) -> Iterator[_Converted]:
            row, start = 0, skipped if piece == first_piece else 0
            for chunk in inputs.read(piece):
                row += len(chunk)
                if row > start:
                    rest = chunk if row - len(chunk) >= start else chunk.take(np.arange(start - row, 0) + len(chunk))
                    yield _Converted(piece, row, rest.digests(self._key), output.convert(rest))

        def close_segment() -> tuple[Segment, Ledger, list[Any]]:
            ledger = Ledger(*map(np.concatenate, zip(*ledgers, strict=True)))
            return Segment(*position, list(records.items())), ledger, rows

        pieces = range(first_piece, len(inputs.pieces))
        converted = in_order(convert, pieces, threads=inputs.threads, ahead=_CHUNKS_AHEAD)
        records: Counter[int] = Counter()
        ledgers, rows, size = [], [], 0
        with closing(converted), inputs.progress("copy", self._progress) as advance:
            for piece, end, digests, chunk in converted:
                position, ledger = (piece, end), self._decide(digests)
                self.fates += ledger.count_fates()
                kept = np.flatnonzero(ledger.fates == KEPT)
                records[inputs.file_of_piece[piece]] += len(digests)
                ledgers.append(ledger)
                rows.append(output.select(chunk, kept))
                size += rows[-1].nbytes
                if size >= output.segment_bytes or len(rows) == _MOST_CHUNKS_IN_SEGMENT:
                    yield close_segment()
                    records, ledgers, rows, size = Counter(), [], [], 0
                advance(piece, int(self.fates.sum()))
        if rows:
            yield close_segment()

    def _decide(self, digests: NDArray[np.uint64]) -> Ledger:
        fates = (~self._seen.insert(digests)).view(np.uint8)  # KEPT is 0, and DUPLICATE 1.
        fates[self._inputs.excluded(digests)] = EXCLUDED
        return Ledger(digests, fates)

    def _replay(self, ledger: Ledger) -> bool:
        """Takes over a segment, unless the excluded records have changed in a way that bears on it."""
        if (self._inputs.excluded(ledger.digests) != (ledger.fates == EXCLUDED)).any():
            return False
        self.fates += self._decide(ledger.digests).count_fates()
        return True
