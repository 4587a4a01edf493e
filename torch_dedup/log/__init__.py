"""The write-ahead log: which digests were committed, in which pass and at which step."""

from torch_dedup.log.history import is_history, open_history
from torch_dedup.log.log import Log
from torch_dedup.log.reader import Block
from torch_dedup.log.steps import Steps

__all__ = ["Block", "Log", "Steps", "is_history", "open_history"]
