"""The two-stage set, its rules, and its public face. The tables under it are public here too."""

from torch_dedup.index.deduplicator import TwoStageDeduplicator
from torch_dedup.tables import DigestCounter, DigestMap, DigestSet

__all__ = ["DigestCounter", "DigestMap", "DigestSet", "TwoStageDeduplicator"]
