"""A set, a counter and a map of 64-bit digests, on one SwissTable."""

from torch_dedup.tables.digest_tables import DigestCounter, DigestMap, DigestSet

__all__ = ["DigestCounter", "DigestMap", "DigestSet"]
