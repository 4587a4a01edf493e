"""Tars as webdataset lays them out: neighbours that share a name up to its first dot are one record."""

import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SourceError
from torch_dedup.hashing import Key
from torch_dedup.sources.chunks import Chunk, RecordChunk
from torch_dedup.sources.formats.base import CHUNK_BYTES, DataFile, ReadOptions, open_bytes, select_columns
from torch_dedup.sources.formats.lines import MAX_RECORD_BYTES

_PART = re.compile(r"(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]*)")  # Not metadata, hidden or without a suffix.
_TABLES = {"arrow", "csv", "jsonl", "parquet", "tsv"}


def piece_sizes(file: DataFile, options: ReadOptions) -> list[int]:
    return [file.decompressed_size]


def read(file: DataFile, piece: int, options: ReadOptions) -> Iterator[Chunk]:
    if options.schema is not None:
        raise SourceError(f"{file.path} is a tar, whose parts are bytes. Leave out schema=, and decode in transform=.")
    for number, samples in enumerate(_runs(file, options)):
        if not number:
            select_columns(file.path, list(dict.fromkeys(name for sample in samples for name in sample)), options)
        if names := options.columns:
            samples = [{name: sample[name] for name in names if name in sample} for sample in samples]
        yield _SampleChunk(samples, file.path)


class _SampleChunk(RecordChunk):
    def __init__(self, samples: list[dict[str, Any]], path: str) -> None:
        super().__init__(samples)
        self.path = path

    def digests(self, key: Key) -> NDArray[np.uint64]:
        try:
            return super().digests(key)
        except DigestError as error:
            raise SourceError(f"{self.path}: {error}") from error

    def take(self, rows: NDArray[np.int64]) -> "_SampleChunk":
        return _SampleChunk(super().take(rows).records(), self.path)


def _runs(file: DataFile, options: ReadOptions) -> Iterator[list[dict[str, Any]]]:
    """The samples, about `CHUNK_BYTES` at a time."""
    samples: list[dict[str, Any]] = []
    size = 0
    first_parts: dict[str, str] = {}
    for key, members in groupby(_members(file, options), itemgetter(0)):
        sample: dict[str, Any] = {"__key__": key, "__url__": file.path}
        for _, part, data in members:
            if part in sample:
                raise SourceError(f"{file.path} holds {key}.{part} twice in a row. Give each sample its own name.")
            sample[part] = data
            size += len(data) + tarfile.BLOCKSIZE
        if len(sample) == 3 and part.partition(".")[0] in _TABLES:
            raise SourceError(
                f"{file.path} holds tables such as {key}.{part}, not samples. Unpack it, or pass "
                f"'tar://**/*.{part}::{file.path}'."
            )
        if first_parts.setdefault(key, part) not in sample:
            raise SourceError(
                f"In {file.path} the parts of {key!r} are not next to each other. Pack it again with `tar --sort=name`."
            )
        samples.append(sample)
        if size >= CHUNK_BYTES:
            yield samples
            samples, size = [], 0
    if samples:
        yield samples


def _members(file: DataFile, options: ReadOptions) -> Iterator[tuple[str, str, bytes]]:
    with open_bytes(file, options) as raw, tarfile.open(fileobj=raw, mode="r|", tarinfo=_Header) as archive:
        for member in archive:
            if member.isdir() or not (found := _PART.fullmatch(member.name)):
                continue
            if not member.isfile() or member.size > MAX_RECORD_BYTES:
                raise SourceError(
                    f"{file.path}: {member.name} is a link, a device or over 1 GiB long. Pack the tar again without "
                    "it, or with `tar --dereference --hard-dereference`."
                )
            content = archive.extractfile(member)
            assert content is not None
            yield found[1], found[2].lower(), content.read()


class _Header(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive, and says nothing."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ != "EOFHeaderError":
                raise tarfile.ReadError(f"{error} at byte {archive.offset}") from error
            if any(rest.strip(b"\0") for rest in iter(lambda: archive.fileobj.read(1 << 16), b"")):
                raise tarfile.ReadError(f"more data follows its end, at byte {archive.offset}") from error
            raise
