"""Tables keyed by 64-bit digests, and the two-stage deduplicator on them."""

from torch_dedup.index.tables import DigestCounter, DigestMap, DigestSet
from torch_dedup.index.two_stage import TwoStageDeduplicator

__all__ = ["DigestCounter", "DigestMap", "DigestSet", "TwoStageDeduplicator"]
