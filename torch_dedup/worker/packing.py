"""Batches measured in tokens: fixed-length blocks of joined documents, or whole documents within a budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    columns = {"input_ids": ids.astype(np.int64, copy=ids.flags.writeable)}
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


class Piece(NamedTuple):
    """The tokens of a document from `start` to `stop`."""

    document: Columns
    start: int
    stop: int


def join(pieces: Sequence[Piece], width: int | None = None, rows: int = 1, pad_id: int = 0) -> dict[str, torch.Tensor]:
    """Lay pieces of documents end to end, in up to `rows` rows of `width` tokens, or in one row."""
    batch = _lay_out(pieces, width, pad_id)
    if width is not None and (batch["labels"] == IGNORED_LABEL).all():
        # The mean loss would be NaN. So two tokens that have a label go where padding would, if there is room.
        total = sum(stop - start for _, start, stop in pieces)
        gap = int(total % width == width - 1)  # A label cannot be the first in its row.
        if total + gap + 2 <= rows * width:
            filler = [_padding(pieces[0].document, 1, pad_id)] * gap + [_labelled_pair(pieces, pad_id)]
            batch = _lay_out([*pieces, *filler], width, pad_id)
            batch["document_ids"].reshape(-1)[total:] = -1
    return {name: torch.from_numpy(column) for name, column in batch.items()}


def _labelled_pair(pieces: Sequence[Piece], pad_id: int) -> Piece:
    """The last label of one of these documents, and the token before it. Failing that, two tokens of padding."""
    for document, _, _ in reversed(pieces):
        labelled = np.flatnonzero(document.get("labels", document["input_ids"])[1:] != IGNORED_LABEL)
        if len(labelled):
            return Piece(document, labelled.item(-1), labelled.item(-1) + 2)
    return _padding(pieces[0].document, 2, pad_id)


def _padding(like: Columns, length: int, pad_id: int) -> Piece:
    fillers = {name: pad_id if name in ("input_ids", "labels") else 0 for name in like}
    return Piece({name: np.full(length, filler, like[name].dtype) for name, filler in fillers.items()}, 0, length)


def _lay_out(pieces: Sequence[Piece], width: int | None, pad_id: int) -> Columns:
    lengths = np.array([stop - start for _, start, stop in pieces])
    total = int(lengths.sum())
    width = width or total
    size = -(-total // width) * width

    def padded(values: NDArray[Any], filler: int) -> NDArray[Any]:
        if size > total:
            values = np.concatenate([values, np.full(size - total, filler, values.dtype)])
        return values.reshape(-1, width)

    columns = {
        name: np.concatenate([document[name][start:stop] for document, start, stop in pieces])
        for name in pieces[0].document
        if all(name in piece.document for piece in pieces)
    }
    # A row cannot attend to the one before it, so a document that runs over starts anew there.
    begins = np.zeros(total, np.bool_)
    begins[lengths.cumsum() - lengths] = begins[::width] = True
    places = np.arange(total)
    labels = [document.get("labels", document["input_ids"])[start:stop] for document, start, stop in pieces]
    batch = {name: padded(column, pad_id if name == "input_ids" else 0) for name, column in columns.items()}
    batch["labels"] = padded(
        np.where(begins, IGNORED_LABEL, np.concatenate(labels, dtype=np.int64, casting="unsafe")), IGNORED_LABEL
    )
    batch["position_ids"] = padded(places - np.maximum.accumulate(places * begins), 0)
    batch["document_ids"] = padded(begins, 0).cumsum(axis=1) - 1
    batch["document_ids"].reshape(-1)[total:] = -1
    return batch
