"""Rows of `datasets` in their two forms: as they are hashed, and as the user's own iteration gives them."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import DownloadConfig, Features
from numpy.typing import NDArray

from torch_dedup.arrays import int64_array
from torch_dedup.errors import DigestError, SetupError, SourceError
from torch_dedup.hashing import Key, key_columns, needs_records
from torch_dedup.hashing.keys import missing_field
from torch_dedup.sources.chunks import ArrowChunk, Chunk, RecordChunk
from torch_dedup.sources.contents import Contents, FileReader, with_contents
from torch_dedup.sources.huggingface_internals import (
    CustomFormatter,
    PythonFormatter,
    format_example,
    format_table,
    require_decoding,
    undecoded,
    xopen,
)


class View:
    """A dataset's features and format."""

    def __init__(
        self, features: Any, formatter: Any, columns: list[str] | None = None, all_columns: bool = False
    ) -> None:
        self.features, self.formatter = features or {}, formatter
        self._columns, self._all_columns = columns, all_columns
        self.encoded_columns = {
            name for name, feature in self.features.items() if any(map(_is_encoded, _leaves(feature)))
        }
        self._plain = type(formatter) is PythonFormatter and not require_decoding(formatter.features or {})

    def shown(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if self._columns is None or self._all_columns:
            return batch
        return batch.select([name for name in batch.schema.names if name in self._columns])

    def formatted_rows(self, batch: pa.RecordBatch) -> list[Any]:
        if self._plain and not self._all_columns:
            return ArrowChunk(self.shown(batch)).records()
        table = pa.Table.from_batches([batch])
        return [
            format_table(table.slice(row, 1), 0, self.formatter, self._columns, self._all_columns)
            for row in range(len(table))
        ]

    def readers(self, key: Key, stored: bool) -> dict[str, Any]:
        """One for each encoded column that `key` may read. `stored` says that JSON is still text."""
        columns = key_columns(key)
        named = columns is not None and self.features.keys() >= set(columns)
        names = self.encoded_columns.intersection(columns or ()) if named else self.encoded_columns
        return {name: self._reader(self.features[name], stored) for name in names}

    def _reader(self, feature: Any, stored: bool) -> Any:
        if isinstance(feature, dict):
            return {name: self._reader(each, stored) for name, each in feature.items()}
        if (inner := _item_of(feature)) is not None:
            return [self._reader(inner, stored)]
        if _is_file(feature):
            return _UndecodingReader(self._read)
        return feature.decode_example if stored and _is_encoded(feature) else None

    def _read(self, path: str) -> bytes:
        tokens = self.formatter.token_per_repo_id or {}
        token = next((token for repository, token in tokens.items() if repository in path), None)
        try:
            with xopen(path, "rb", download_config=DownloadConfig(token=token)) as file:
                return bytes(file.read())
        except OSError as error:
            raise SourceError(
                f"The dataset names the file {path}, which cannot be read ({error}). Restore it, or filter its row out."
            ) from error


class _UndecodingReader(FileReader):
    def __call__(self, value: Any) -> Any:
        return super().__call__(undecoded(value))


class _ViewedChunk(Chunk):
    """Columns are hashed as stored. A key function gets what the user would, since it is written for that."""

    view: View

    def digests(self, key: Key) -> NDArray[np.uint64]:
        return self.keyed(key).digests(key)


class StoredChunk(_ViewedChunk):
    def __init__(self, batch: pa.RecordBatch, view: View) -> None:
        self.batch, self.view = batch, view

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def digests(self, key: Key) -> NDArray[np.uint64]:
        names = self.batch.schema.names
        missing = [name for name in key_columns(key) or () if name not in names]
        if missing and isinstance(self.view.formatter, CustomFormatter):
            raise DigestError(f"{missing_field(missing[0], names)} Columns are read before with_transform runs.")
        return super().digests(key)

    def keyed(self, key: Key) -> Chunk:
        if needs_records(key):
            return RecordChunk(self.records())
        batch = self.batch if key_columns(key) else self.view.shown(self.batch)
        return with_contents(batch, self.view.readers(key, stored=True))

    def take(self, rows: NDArray[np.int64]) -> "StoredChunk":
        return StoredChunk(self.batch.take(int64_array(rows)), self.view)

    def records(self) -> list[Any]:
        return self.view.formatted_rows(self.batch)

    def arrow(self) -> pa.RecordBatch:
        if isinstance(self.view.formatter, CustomFormatter):
            raise SetupError("output= gives stored columns, and would skip with_transform. Move that to transform=.")
        return self.view.shown(self.batch)


class ExampleChunk(_ViewedChunk):
    def __init__(self, examples: Sequence[dict[str, Any]], view: View) -> None:
        self._examples, self.view = RecordChunk(examples), view

    def __len__(self) -> int:
        return len(self._examples)

    def keyed(self, key: Key) -> Chunk:
        if needs_records(key):
            return RecordChunk(self.records())
        readers = self.view.readers(key, stored=self.view.formatter.features is not None)
        return Contents(self._examples, readers) if readers else self._examples

    def take(self, rows: NDArray[np.int64]) -> "ExampleChunk":
        return ExampleChunk(self._examples.take(rows).records(), self.view)

    def records(self) -> list[Any]:
        return [format_example(self.view.formatter, example) for example in self._examples.records()]

    def arrow(self) -> pa.RecordBatch:
        return self._examples.arrow()


def without_decoding(features: Any) -> Any:
    features = deepcopy(features)
    for leaf in filter(_is_encoded, _leaves(features)):
        leaf.decode = False
    return Features(features)  # Made anew, since it remembers which columns it decodes.


def _leaves(feature: Any) -> list[Any]:
    if isinstance(feature, dict):
        return [leaf for child in feature.values() for leaf in _leaves(child)]
    return [feature] if (inner := _item_of(feature)) is None else _leaves(inner)


def _item_of(feature: Any) -> Any:
    """The feature of a list's items, or None. Version 3 also spells a list as `[feature]`."""
    return feature[0] if isinstance(feature, list | tuple) else getattr(feature, "feature", None)


def _is_file(feature: Any) -> bool:
    """An image, audio, video, PDF or the like: its bytes, its path, or both."""
    stored = getattr(feature, "pa_type", None)
    return hasattr(feature, "decode_example") and isinstance(stored, pa.StructType) and "bytes" in stored.names


def _is_encoded(feature: Any) -> bool:
    return _is_file(feature) or bool(require_decoding(feature))
