"""The Lightning callback: a thin layer on the loader's session."""

from torch_dedup.lightning.callback import DedupCallback

__all__ = ["DedupCallback"]
