"""The wrapper that users put around their data."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from torch.utils.data import IterableDataset

from torch_dedup.errors import SetupError
from torch_dedup.hashing import Key, check_key
from torch_dedup.pipeline.commons import Commons
from torch_dedup.pipeline.packing import Blocks, TokenBudget
from torch_dedup.pipeline.unbound import count_records, iterate
from torch_dedup.sources.adapt import as_source, is_path
from torch_dedup.sources.base import Source
from torch_dedup.sources.file_source import FileSource

if TYPE_CHECKING:
    from torch_dedup.sources.exclusion import Exclusion


class DedupIterableDataset(IterableDataset[Any]):
    """Gives each distinct record of `source` once in a pass, across workers and ranks.

    Args:
        source: A list, a dataset, a path or glob, or a function that returns an iterable. Lists, map-style
            datasets and files are split among ranks and workers; other iterables must split themselves.
        key: What makes records equal: a field's name or index, a list of them, or a function of the record.
            By default, the whole record.
        transform: Applied to the records that are kept. Tokenize, decode and augment here.
        scope: "epoch" starts each pass afresh; "run" never gives a record again.
        shuffle: Shuffle a list, a map-style dataset or files, differently in each pass.
        seed: Of that shuffle.
        exclude: Records that are never given: any source, or an earlier run's log folder or checkpoint.
        exclude_key: What `exclude` is compared on, if not on `key`.
        max_repeats: How many equal records a pass may give.
        audit: Drop nothing, and only count what would be dropped.
        on_duplicate: Called in the worker with each duplicate and its digest.
        pack: Make batches by tokens, with `Blocks` or `TokenBudget`.
        output: "arrow" gives each batch as a `pyarrow.RecordBatch`, and "tensors" as a dict of columns.
            `transform` then gets whole batches.
        fast_forward: Resume through the source's own `state_dict`, instead of reading it again.
    """

    def __init__(
        self,
        source: Any,
        *,
        key: Key = None,
        transform: Callable[[Any], Any] | None = None,
        scope: Literal["epoch", "run"] = "epoch",
        shuffle: bool = False,
        seed: int = 0,
        exclude: Any = None,
        exclude_key: Key = None,
        max_repeats: int = 1,
        audit: bool = False,
        on_duplicate: Callable[[Any, int], object] | None = None,
        pack: Blocks | TokenBudget | None = None,
        output: Literal["records", "arrow", "tensors"] = "records",
        fast_forward: bool = False,
    ) -> None:
        self.source: Any = FileSource(source) if is_path(source) else source
        self.key, self.transform, self.scope, self.shuffle, self.seed = key, transform, scope, shuffle, seed
        self.exclude, self.exclude_key = exclude, exclude_key
        self.max_repeats, self.audit, self.on_duplicate = max_repeats, audit, on_duplicate
        self.pack, self.output, self.fast_forward = pack, output, fast_forward
        self.shards_itself = self.open_source().shards_itself
        self._check_options()
        self._commons = Commons()
        self._commons.adopt(self)

    def _check_options(self) -> None:
        check_key(self.key)
        check_key(self.exclude_key)
        stateful = all(hasattr(self.source, name) for name in ("state_dict", "load_state_dict"))
        faults = {
            f"scope= is 'epoch' or 'run', not {self.scope!r}.": self.scope not in ("epoch", "run"),
            f"output= is 'records', 'arrow' or 'tensors', not {self.output!r}.": (
                self.output not in ("records", "arrow", "tensors")
            ),
            f"seed= must be an integer, not {self.seed!r}.": not isinstance(self.seed, int),
            f"max_repeats= must be a whole number of at least 1, not {self.max_repeats!r}.": (
                not isinstance(self.max_repeats, int) or self.max_repeats < 1
            ),
            "transform= and on_duplicate= take functions.": not all(
                function is None or callable(function) for function in (self.transform, self.on_duplicate)
            ),
            "pack= takes Blocks(seq_len) or TokenBudget(max_tokens).": (
                not isinstance(self.pack, Blocks | TokenBudget | None)
            ),
            "pack= makes batches of its own. Remove output=.": self.pack is not None and self.output != "records",
            "exclude_key= needs exclude=.": self.exclude_key is not None and self.exclude is None,
            "shuffle=True needs a list, a map-style dataset or files. Shuffle a stream before it is wrapped.": (
                self.shuffle and self.shards_itself
            ),
            "fast_forward=True needs an iterable source with state_dict() and load_state_dict(). Files are "
            "fast-forwarded without it.": self.fast_forward and not (stateful and self.shards_itself),
        }
        for message, found in faults.items():
            if found:
                raise SetupError(message)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._commons.adopt(self)

    def __iter__(self) -> Iterator[Any]:
        return iterate(self, self._commons)

    def count(self) -> int:
        """Read the whole source, and return how many records a first pass gives."""
        return count_records(self)

    def open_source(self) -> Source:
        return as_source(self.source)

    def exclusion(self, only_a_share: bool = False) -> "Exclusion | None":
        return self._commons.exclusion(self, only_a_share)

    def state_dict(self, *_: Any) -> NoReturn:
        """Only here to stop loaders that would resume by skipping a count of batches."""
        raise SetupError(
            "StatefulDataLoader cannot resume a DedupIterableDataset exactly: it does not know which prefetched "
            "batches were trained on. Replace `StatefulDataLoader(` with `DedupDataLoader(`, which has the same "
            "state_dict(); under Lightning, use a plain `DataLoader(` and DedupCallback."
        )

    load_state_dict = state_dict
