"""Counting and removing duplicates outside training, with the same readers, digests and set."""

from torch_dedup.offline.copying import CopyReport, copy
from torch_dedup.offline.plotting import plot
from torch_dedup.offline.report import (
    FileCount,
    Hint,
    Leak,
    LeakedItem,
    NearPair,
    NearReport,
    Repeat,
    ScanReport,
    Stretch,
)
from torch_dedup.offline.scanning import scan

__all__ = [
    "CopyReport",
    "FileCount",
    "Hint",
    "Leak",
    "LeakedItem",
    "NearPair",
    "NearReport",
    "Repeat",
    "ScanReport",
    "Stretch",
    "copy",
    "plot",
    "scan",
]
