"""From a chunk of records to what the index compares."""

from collections.abc import Sequence
from typing import Any

from torch_dedup.hashing import Key
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.hashing.frames import Frames, hash_values
from torch_dedup.hashing.key_values import Fields, encode_records, encode_rows
from torch_dedup.hashing.keys import apply_key, key_fields, pick
from torch_dedup.hashing.normalize import NormalizedText
from torch_dedup.hashing.sketches import sketch_keys
from torch_dedup.sources.chunks import ArrowChunk, Chunk, sample_columns, samples_only


def fingerprints(chunk: Chunk, key: Key, near: bool) -> Fingerprints:
    """Each record's digest, and with `near` its sketch."""
    if not near:
        return Fingerprints(chunk.digests(key))
    chunk = chunk.keyed(key)
    if _is_function(key):
        keys = encoded_keys(chunk, key)
        return Fingerprints(hash_values(keys), sketch_keys(keys))
    return Fingerprints(chunk.digests(key), sketch_keys(encoded_keys(chunk, key)))


def encoded_keys(chunk: Chunk, key: Key) -> Frames:
    """Each record's key, ready to be split into words. `chunk` is what `keyed(key)` returned."""
    if _is_function(key) or not len(chunk):
        return encode_records(key_values(chunk, key))
    if isinstance(chunk, ArrowChunk):
        return encode_rows(sample_columns(chunk.batch) if key is None else chunk.batch, _fields(key))
    return encode_records(_records(chunk, key), _fields(key))


def key_values(chunk: Chunk, key: Key) -> Sequence[Any]:
    """The same keys as Python values. Several fields are a list."""
    records = _records(chunk, key)
    if callable(key) and _is_function(key):
        return apply_key(key, records)
    fields = _fields(key)
    if fields is None:
        return records
    if len(fields) == 1:
        return [pick(record, fields[0]) for record in records]
    return [[pick(record, field) for field in fields] for record in records]


def _is_function(key: Key) -> bool:
    return callable(key) and not isinstance(key, NormalizedText)


def _fields(key: Key) -> Fields:
    # Words are normalized in any case, so `normalized_text` only chooses the fields.
    return key.fields if isinstance(key, NormalizedText) else key_fields(key)


def _records(chunk: Chunk, key: Key) -> Sequence[Any]:
    return samples_only(chunk.records()) if key is None else chunk.records()
