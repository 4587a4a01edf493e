"""The wrapper that users put around their data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torch.utils.data import IterableDataset

from torch_dedup.loading import callers, plain
from torch_dedup.loading.plain_passes import PlainPasses
from torch_dedup.sources.adapt import is_path
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.sources.file_source import FileSource
from torch_dedup.worker.options import Options


@dataclass(eq=False, repr=False)
class DedupIterableDataset(Options, IterableDataset[Any]):
    """Gives each distinct record of `source` once in a pass, across workers and ranks.

    Args:
        source: A list, a dataset, a path or glob, a function that returns an iterable, or a `Mix` of those. Lists,
            map-style datasets and files are split among ranks and workers; other iterables must split themselves.
        key: What makes records equal: a field's name or index, a list of them, or a function of the record.
            By default, the whole record. For a `Mix`, this and the next two may be dicts by source name.
        filter: Records for which it is false are left out, before they can displace another.
        transform: Applied to the records that are kept. Tokenize, decode and augment here.
        near: Also drop records whose key is at least this similar to a kept one's, from 0.5 to 1.
        scope: "epoch" starts each pass afresh; "run" never gives a record again.
        shuffle: Shuffle a list, a map-style dataset or files, differently in each pass.
        seed: Of that shuffle.
        exclude: Records that are never given: any source, an earlier run's log folder or checkpoint,
            `Containing(...)`, `Steps(...)`, or a list of these.
        exclude_key: What `exclude` is compared on, if not on `key`.
        max_repeats: How many equal records a pass may give.
        audit: Drop nothing, and only count what would be dropped.
        on_duplicate: Called in the worker with each duplicate and its digest.
        pack: Make batches by tokens, with `Blocks` or `TokenBudget`.
        output: "arrow" gives each batch as a `pyarrow.RecordBatch`, and "tensors" as a dict of columns.
            `transform` then gets whole batches.
        sized: Count the data once, so that `len(loader)` is the number of steps in a pass.
        fast_forward: Resume through the source's own `state_dict`, instead of reading it again.
    """

    def __post_init__(self) -> None:
        if is_path(self.source):
            self.source = FileSource(self.source)
        self.check()
        self._passes = PlainPasses(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._passes = self._passes.of(self)

    def __iter__(self) -> Iterator[Any]:
        return plain.iterate(self, self._passes)

    def count(self) -> int:
        """Read the whole source, and return how many records a first pass gives."""
        return plain.count(self, self._passes)

    def indices(self) -> list[int]:
        """For a source that can be indexed: the indices that an unshuffled first pass keeps, in order."""
        return plain.indices(self, self._passes)

    def exclusion(self, only_a_share: bool = False, version_1: bool = False) -> Exclusion | None:
        return self._passes.exclusion(only_a_share, version_1)

    def state_dict(self, *_: Any) -> NoReturn:
        """Only here to stop loaders that would resume by skipping a count of batches."""
        raise callers.stateful_loader_error()

    load_state_dict = state_dict
