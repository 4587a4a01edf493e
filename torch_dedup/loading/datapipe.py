"""The wrapper as a DataPipe."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torch_dedup import torch_private


@functional_datapipe("dedup")
class DedupIterDataPipe(IterDataPipe[Any]):
    """`DedupIterableDataset`, with the same options, as the last stage of a pipe: `pipe.dedup(key="text")`."""

    def __init__(self, source_datapipe: IterDataPipe[Any], **options: Any) -> None:
        from torch_dedup.loading.dataset import DedupIterableDataset  # Importing torch should not pay for it.

        if isinstance(source_datapipe, IterDataPipe) and not options.get("fast_forward"):
            source_datapipe = torch_private.wrap_pipe(source_datapipe)
        self.source_datapipe = source_datapipe
        self.dataset = DedupIterableDataset(source_datapipe, **options)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)

    def count(self) -> int:
        return self.dataset.count()

    def state_dict(self, *_: Any) -> Any:
        return self.dataset.state_dict()

    load_state_dict = state_dict
