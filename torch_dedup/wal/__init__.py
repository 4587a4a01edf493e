"""The write-ahead log: which digests were committed, in which pass and at which step."""

from torch_dedup.wal.audit import info, verify
from torch_dedup.wal.history import is_history, open_history
from torch_dedup.wal.log import Log
from torch_dedup.wal.lookup import find, find_text
from torch_dedup.wal.pruning import prune
from torch_dedup.wal.reader import Block

__all__ = ["Block", "Log", "find", "find_text", "info", "is_history", "open_history", "prune", "verify"]
