"""Counting and removing duplicates outside training, with the same readers, digests and set."""

from torch_dedup.offline.copying import CopyReport, copy
from torch_dedup.offline.plotting import plot
from torch_dedup.offline.report import FileCount, Hint, Repeat, ScanReport, Stretch
from torch_dedup.offline.scanning import scan

__all__ = ["CopyReport", "FileCount", "Hint", "Repeat", "ScanReport", "Stretch", "copy", "plot", "scan"]
