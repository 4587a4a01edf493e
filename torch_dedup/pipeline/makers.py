"""How a lane turns the records that an order names into the batch that the user sees."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from torch_dedup.pipeline import generators
from torch_dedup.pipeline.columnar import to_columns
from torch_dedup.pipeline.holdings import Holdings
from torch_dedup.pipeline.messages import Integers, Order, Rules, Start
from torch_dedup.pipeline.packing import Blocks, Columns, join, token_columns

if TYPE_CHECKING:
    from torch_dedup.pipeline.dataset import DedupIterableDataset


class Batching(NamedTuple):
    """The loader's part in making a batch."""

    rules: Rules
    batched: bool
    collate: Callable[[Any], Any]
    custom_collate: bool


def transformed(records: Iterable[Any], transform: Callable[[Any], Any] | None) -> Iterable[Any]:
    if transform is None:
        return records
    # A transform that edits its record must not reach the source's own, whose digest would change.
    return (transform(record.copy() if type(record) in (dict, list) else record) for record in records)


class RecordMaker:
    def __init__(
        self,
        dataset: "DedupIterableDataset",
        batching: Batching,
        holdings: Holdings,
        shield: generators.Shield,
        start: Start,
    ) -> None:
        self._dataset, self._batching, self._holdings = dataset, batching, holdings
        self._shield, self._start = shield, start
        self._runs_user_code = batching.custom_collate or (dataset.transform is not None and dataset.pack is None)

    def make(self, order: Order) -> Any:
        if not self._runs_user_code:
            return self._make(order)
        with self._shield:
            _seed(*self._start.seeds, self._start.replica, order.step, order.destination)
            return self._make(order)

    def weigh(self, positions: Integers) -> Integers:
        raise NotImplementedError

    def _records(self, positions: Integers) -> list[Any]:
        first, *others = self._holdings.chunks(positions)
        records = first.records()
        for chunk in others:
            records += chunk.records()
        return records

    def _make(self, order: Order) -> Any:
        records = self._records(np.frombuffer(order.positions, np.int64))
        if self._dataset.transform is not None:
            records = list(transformed(records, self._dataset.transform))
        return self._batching.collate(records if self._batching.batched else records[0])


class ColumnMaker(RecordMaker):
    def _make(self, order: Order) -> Any:
        batch = to_columns(self._holdings.chunks(np.frombuffer(order.positions, np.int64)), self._dataset.output)
        if self._dataset.transform is not None:
            batch = self._dataset.transform(batch)
        return self._batching.collate(batch) if self._batching.custom_collate else batch


class TokenMaker(RecordMaker):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._documents: OrderedDict[int, tuple[Any, Columns]] = OrderedDict()

    def weigh(self, positions: Integers) -> Integers:
        """Tokenize these documents, keep the tokens, and return their `Weights`."""
        dataset, weights = self._dataset, []
        documents = iter(transformed(self._records(positions), dataset.transform))
        pass_index = self._start.pass_index if dataset.scope == "epoch" else 0
        with self._shield:
            for position, digest in zip(positions.tolist(), self._holdings.digests(positions), strict=True):
                if dataset.transform is not None:
                    # By content, so that any lane continues a half-trained document with the same tokens.
                    _seed(self._start.shared_seed, pass_index, digest)
                document = next(documents)
                columns = token_columns(document)
                self._documents[position] = document, columns
                weights.append((len(columns["input_ids"]), xxh3_64_intdigest(columns["input_ids"].tobytes()) >> 1))
        return np.array(weights, np.int64)

    def _make(self, order: Order) -> Any:
        documents = [self._documents[position] for position in np.frombuffer(order.positions, np.int64).tolist()]
        while self._documents and next(iter(self._documents)) < order.settled:
            self._documents.popitem(last=False)
        pack, batching = self._dataset.pack, self._batching
        if not isinstance(pack, Blocks) and batching.custom_collate:
            return batching.collate([document for document, _ in documents])
        spans = np.frombuffer(order.spans, np.int64).reshape(-1, 2).tolist()
        pieces = [
            {name: column[start:stop] for name, column in columns.items()}
            for (_, columns), (start, stop) in zip(documents, spans, strict=True)
        ]
        if not isinstance(pack, Blocks):
            return join(pieces, None, 0)
        batch = join(pieces, pack.seq_len, pack.pad_id)
        if batching.batched and not batching.custom_collate:
            return batch
        rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        return batching.collate(rows if batching.batched else rows[0])


def make_maker(dataset: "DedupIterableDataset", *arguments: Any) -> RecordMaker:
    kind = TokenMaker if dataset.pack else RecordMaker if dataset.output == "records" else ColumnMaker
    return kind(dataset, *arguments)


def _seed(*numbers: int) -> None:
    generators.seed_from(xxh3_64_intdigest(str(numbers).encode()))
