"""From held records to the batch that the user sees, in two stages.

A `Preparer` turns records into items, in the worker that holds them. `collate` makes a batch of items. That happens
in the same worker, or in the training process if the batch's records lay in several workers.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from torch_dedup.errors import stray_stop_iteration
from torch_dedup.planning.orders import Integers, Pick
from torch_dedup.worker import seeding
from torch_dedup.worker.columnar import stored_tokens, to_columns
from torch_dedup.worker.held_records import HeldRecords
from torch_dedup.worker.options import Input, Options
from torch_dedup.worker.packing import Blocks, Columns, Piece, join, token_columns
from torch_dedup.worker.user_code import apply, own_copy


class Batching(NamedTuple):
    """The loader's part in making a batch."""

    batch_size: int | None
    collate_fn: Callable[[Any], Any]
    is_custom: bool  # Whether `collate_fn` is the user's own.


def editable_records(records: Iterable[Any], are_shared: bool) -> Iterable[Any]:
    # Even a chunk's own records may be used twice, by a last step that repeats one.
    return map(own_copy, records) if are_shared else (each.copy() if type(each) is dict else each for each in records)


class Preparer:
    """Items are transformed records."""

    def __init__(self, options: Options, input: Input, batching: Batching, shares_objects: bool) -> None:
        self._options, self._input, self._batching, self._are_shared = options, input, batching, shares_objects
        self.held = HeldRecords()

    def items(self, pick: Pick) -> list[Any]:
        chunk = self.held.chunk(np.frombuffer(pick.positions, np.int64))
        if self._input.transform is not None:
            records = editable_records(chunk.records(), self._are_shared)
            return apply(self._input.transform, "transform", chunk, records, self._input.key)
        is_edited = self._are_shared and self._batching.is_custom
        return list(editable_records(chunk.records(), True)) if is_edited else chunk.records()

    def release(self, position: int) -> None:
        self.held.release(position)


class ArrowPreparer(Preparer):
    """Items are record batches."""

    def items(self, pick: Pick) -> list[Any]:
        return [self.held.chunk(np.frombuffer(pick.positions, np.int64)).arrow()]


class TokenPreparer(Preparer):
    """Items are `Piece`s of documents, or whole transformed documents for a `collate_fn` that pads them."""

    def __init__(self, options: Options, input: Input, batching: Batching, shares_objects: bool) -> None:
        super().__init__(options, input, batching, shares_objects)
        self._documents: OrderedDict[int, tuple[Any, Columns]] = OrderedDict()

    def tokenize(self, positions: Integers, seed: Sequence[int]) -> Integers:
        """Keep these documents' tokens, and return their `Lengths`."""
        chunk, digests, transform = (
            self.held.chunk(positions),
            iter(self.held.digests(positions)),
            self._input.transform,
        )

        def tokenize_one(document: Any) -> tuple[Any, Columns]:
            if transform is not None:
                # By content, so that any worker continues a half-trained document with the same tokens.
                seeding.seed_from(*seed, next(digests))
                document = transform(document)
            return document, token_columns(document)

        is_edited = transform is not None or self._batching.is_custom
        records = editable_records(chunk.records(), self._are_shared) if is_edited else stored_tokens(chunk)
        documents = apply(tokenize_one, "transform", chunk, records, self._input.key)
        self._documents.update(zip(positions.tolist(), documents, strict=True))
        tokens = (columns["input_ids"] for _, columns in documents)
        return np.array([(len(ids), xxh3_64_intdigest(ids.tobytes()) >> 2) for ids in tokens], np.int64)

    def items(self, pick: Pick) -> list[Any]:
        documents = [self._documents[position] for position in np.frombuffer(pick.positions, np.int64).tolist()]
        if not isinstance(self._options.pack, Blocks) and self._batching.is_custom:
            return [document for document, _ in documents]
        spans = np.frombuffer(pick.spans, np.int64).reshape(-1, 2).tolist()
        return [Piece(columns, *span) for (_, columns), span in zip(documents, spans, strict=True)]

    def release(self, position: int) -> None:
        super().release(position)
        while self._documents and next(iter(self._documents)) < position:
            self._documents.popitem(last=False)


def make_preparer(options: Options, input: Input, batching: Batching, shares_objects: bool) -> Preparer:
    kind = TokenPreparer if options.pack else Preparer if options.output == "records" else ArrowPreparer
    return kind(options, input, batching, shares_objects)


def collate(items: list[Any], options: Options, batching: Batching) -> Any:
    try:
        if options.output != "records":
            batch = to_columns(items, options.output)
            batch = options.transform(batch) if callable(options.transform) else batch
            return batching.collate_fn(batch) if batching.is_custom else batch
        if isinstance(options.pack, Blocks):
            batch = join(items, options.pack.seq_len, batching.batch_size or 1, options.pack.pad_id)
            if batching.batch_size is not None and not batching.is_custom:
                return batch
            items = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        elif options.pack is not None:
            return batching.collate_fn(items) if batching.is_custom else join(items)
        return batching.collate_fn(items if batching.batch_size is not None else items[0])
    except StopIteration as error:
        raise stray_stop_iteration("collate_fn, or the transform= of whole batches,") from error
