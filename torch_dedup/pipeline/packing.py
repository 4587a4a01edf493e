"""Batches measured in tokens: fixed-length blocks of joined documents, or whole documents within a budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_dedup.errors import SetupError

IGNORED_LABEL = -100
_MADE_HERE = ("attention_mask", "position_ids", "document_ids")

Columns = dict[str, NDArray[Any]]


def _check_positive(name: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise SetupError(f"{name} must be a whole number of at least 1, not {value!r}.")


@dataclass(frozen=True)
class Blocks:
    """Join documents, and cut them into batches of `batch_size` rows of `seq_len` tokens."""

    seq_len: int
    pad_id: int = 0

    def __post_init__(self) -> None:
        _check_positive("seq_len", self.seq_len)


@dataclass(frozen=True)
class TokenBudget:
    """Batches of as many whole documents as fit in `max_tokens`. A longer document gets a batch to itself."""

    max_tokens: int

    def __post_init__(self) -> None:
        _check_positive("max_tokens", self.max_tokens)


def token_columns(document: Any) -> Columns:
    """The document's `input_ids`, and the other per-token fields that are packed along with them."""
    fields = document if isinstance(document, Mapping) else {"input_ids": document}
    tokens = fields.get("input_ids")
    ids = np.asarray(None if isinstance(tokens, str | bytes) else tokens)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise SetupError(
            "pack= needs each document as a flat sequence of token IDs, or as a mapping with those under "
            f"'input_ids', but got {document!r:.80}. Tokenize one record in transform=, without "
            "return_tensors=."
        )
    columns = {"input_ids": ids.astype(np.int64)}
    for name, value in fields.items():
        if (
            name != "input_ids"
            and name not in _MADE_HERE
            and isinstance(value, list | tuple | np.ndarray | torch.Tensor)
        ):
            column = np.asarray(value)
            if column.shape == ids.shape and column.dtype.kind in "iufb":
                columns[name] = column
            elif name == "labels":
                raise SetupError(f"A document has {len(ids)} input_ids but labels of shape {column.shape}.")
    return columns


def join(pieces: Sequence[Columns], width: int | None, pad_id: int) -> dict[str, torch.Tensor]:
    """Lay pieces of documents end to end, in rows of `width` tokens, or in one row."""
    lengths = np.array([len(piece["input_ids"]) for piece in pieces])
    total = int(lengths.sum())
    width = width or total
    size = -(-total // width) * width

    def padded(values: NDArray[Any], filler: int) -> NDArray[Any]:
        return np.concatenate([values, np.full(size - total, filler, values.dtype)]).reshape(-1, width)

    columns = {
        name: np.concatenate([piece[name] for piece in pieces])
        for name in pieces[0]
        if all(name in piece for piece in pieces)
    }
    # A row cannot attend to the one before it, so a document that runs over starts anew there.
    begins = np.zeros(total, np.bool_)
    begins[lengths.cumsum() - lengths] = begins[::width] = True
    places = np.arange(total)
    labels = np.concatenate([piece.get("labels", piece["input_ids"]) for piece in pieces]).astype(np.int64)
    labels[begins] = IGNORED_LABEL
    batch = {name: padded(column, pad_id if name == "input_ids" else 0) for name, column in columns.items()}
    batch["labels"] = padded(labels, IGNORED_LABEL)
    batch["position_ids"] = padded(places - np.maximum.accumulate(places * begins), 0)
    batch["document_ids"] = padded(begins, 0).cumsum(axis=1) - 1
    batch["document_ids"].reshape(-1)[total:] = -1
    return {name: torch.from_numpy(column) for name, column in batch.items()}
