"""`deduplicate(trainer)`, for Hugging Face's Trainer and its subclasses: a thin layer on the loader's session."""

from torch_dedup.transformers.trainer import deduplicate

__all__ = ["deduplicate"]
