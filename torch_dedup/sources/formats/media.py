"""The images, audio and JSON in a file that `datasets` wrote, which describes its columns in the schema's metadata."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch_dedup.errors import DigestError
from torch_dedup.sources.contents import FileReader

_FILES = "Audio", "Dicom", "Image", "Mesh", "Nifti", "Pdf", "Video"


@lru_cache(maxsize=16)
def column_readers(metadata: bytes | None) -> dict[str, Any]:
    """For `with_contents`, a reader for each column that needs one."""
    return _reader(json.loads(metadata or "{}").get("info", {}).get("features")) or {}


def _reader(feature: Any) -> Any:
    """None if nothing in the feature is encoded."""
    if isinstance(feature, list):
        return [inner] if feature and (inner := _reader(feature[0])) else None
    if not isinstance(feature, dict):
        return None
    kind = feature.get("_type")
    if not isinstance(kind, str):  # A struct is a plain dict of features.
        return {name: inner for name, each in feature.items() if (inner := _reader(each))} or None
    if kind == "Json":
        return _parse if feature.get("decode", True) else None
    return FileReader(_read) if kind in _FILES else _reader([feature.get("feature")])


def _parse(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DigestError(
            f"a Json feature holds {value!r:.80}, which is not JSON. Mend it, or compare other columns with key=."
        ) from error


def _read(path: str) -> bytes:
    # Not URLs: a table from elsewhere must not be able to make this process send requests.
    if not os.path.isfile(path):
        raise DigestError(
            f"a row names {path!r} in place of its bytes, and no such local file exists. Restore it, load the data "
            "with `datasets`, or compare other columns with key=."
        )
    return Path(path).read_bytes()
