"""Turns a record, or a batch of Arrow rows, into 64-bit digests. See docs/internals/digest-format.md."""

from torch_dedup.hashing.batches import digest_batch, needs_records
from torch_dedup.hashing.format import ENCODING_VERSION
from torch_dedup.hashing.keys import Key, check_key
from torch_dedup.hashing.naming import describe_key, key_columns, key_form
from torch_dedup.hashing.normalize import normalized_text
from torch_dedup.hashing.records import digest, digest_records

__all__ = [
    "ENCODING_VERSION",
    "Key",
    "check_key",
    "describe_key",
    "digest",
    "digest_batch",
    "digest_records",
    "key_columns",
    "key_form",
    "needs_records",
    "normalized_text",
]
