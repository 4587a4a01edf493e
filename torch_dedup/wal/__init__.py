"""Looks into the logs of checkpoints and run folders, as `torch-dedup log` does."""

from torch_dedup.log import Block, Log, is_history, open_history
from torch_dedup.wal.audit import info, verify
from torch_dedup.wal.lookup import find, find_text
from torch_dedup.wal.pruning import prune
from torch_dedup.wal.showing import show

__all__ = ["Block", "Log", "find", "find_text", "info", "is_history", "open_history", "prune", "show", "verify"]
