"""Images, audio and the like in files that `datasets` wrote are compared by their bytes, as through `datasets`.

It stores each as `{"bytes", "path"}`, and describes its columns in the schema's metadata.
"""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torch_dedup.errors import DigestError
from torch_dedup.hashing import Key, key_columns, needs_records
from torch_dedup.sources.chunks import ArrowChunk, Chunk, RecordChunk

_FILES = "Audio", "Dicom", "Image", "Mesh", "Nifti", "Pdf", "Video"
_JSON = "Json"  # Stored as text, and compared as the value that it spells.


def with_contents(chunk: ArrowChunk, key: Key) -> Chunk:
    """The rows with each file's bytes in its place, as far as `key` reads them."""
    batch = chunk.batch
    features = _encoded_features((batch.schema.metadata or {}).get(b"huggingface"))
    if not features or needs_records(key):  # A function gets what the user gets.
        return chunk
    left = {}
    for name in features.keys() & batch.schema.names & set(key_columns(key) or features):
        column = batch.column(name)
        is_file = (
            _kind(features[name]) in _FILES and isinstance(column, pa.StructArray) and "bytes" in column.type.names
        )
        embedded = column.flatten()[column.type.get_field_index("bytes")] if is_file else None
        if embedded is not None and embedded.null_count == column.null_count:
            batch = batch.set_column(batch.schema.get_field_index(name), name, embedded)
        else:
            left[name] = features[name]
    return _Contents(ArrowChunk(batch), left) if left else ArrowChunk(batch)


class _Contents(Chunk):
    """Rows whose files are read when they are hashed, one row's at a time."""

    def __init__(self, rows: Chunk, features: dict[str, Any]) -> None:
        self._rows, self._features = rows, features

    def __len__(self) -> int:
        return len(self._rows)

    def digests(self, key: Key) -> NDArray[np.uint64]:
        each = (RecordChunk([_content(self._features, row)]) for row in self._rows.records())
        return np.array([row.digests(key)[0] for row in each], np.uint64)

    def take(self, rows: NDArray[np.int64]) -> "_Contents":
        return _Contents(self._rows.take(rows), self._features)

    def records(self) -> list[Any]:
        return [_content(self._features, row) for row in self._rows.records()]

    def arrow(self) -> pa.RecordBatch:
        return RecordChunk(self.records()).arrow()


@lru_cache(maxsize=16)
def _encoded_features(metadata: bytes | None) -> dict[str, Any]:
    features = json.loads(metadata or "{}").get("info", {}).get("features") or {}
    return {name: feature for name, feature in features.items() if _holds_encoded(feature)}


def _kind(feature: Any) -> str | None:
    """None for a struct, which is a plain dict of features, and for a list that is written as `[feature]`."""
    kind = feature.get("_type") if isinstance(feature, dict) else None
    return kind if isinstance(kind, str) else None


def _holds_encoded(feature: Any) -> bool:
    if isinstance(feature, list):
        return any(map(_holds_encoded, feature))
    return isinstance(feature, dict) and (_kind(feature) in (*_FILES, _JSON) or _holds_encoded(list(feature.values())))


def _content(feature: Any, value: Any) -> Any:
    if value is None or not feature:
        return value
    kind = _kind(feature)
    if kind in _FILES and isinstance(value, dict):
        return _read(value.get("path")) if value.get("bytes") is None else value["bytes"]
    if kind == _JSON and isinstance(value, str):
        return json.loads(value)
    inner = feature[0] if isinstance(feature, list) else feature.get("feature") if kind else None
    if isinstance(value, list):
        return [_content(inner, item) for item in value]
    if isinstance(value, dict):
        # Before its version 4, `datasets` stored a `Sequence` of structs as a struct of lists.
        fields = {name: [each] for name, each in inner.items()} if inner else feature
        return {name: _content(fields.get(name), item) for name, item in value.items()}
    return value


def _read(path: str | None) -> bytes | None:
    # Not URLs: a table from elsewhere must not be able to make this process send requests.
    if path is not None and not os.path.isfile(path):
        raise DigestError(
            f"a row names {path!r} in place of its bytes, and no such local file exists. Restore it, load the data "
            "with `datasets`, or compare other columns with key=."
        )
    return None if path is None else Path(path).read_bytes()
