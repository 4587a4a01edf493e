"""All that we use of `datasets` beyond its documented interface. Other versions and missing names are refused."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from importlib import import_module
from typing import Any, NamedTuple

import datasets
import fsspec.asyn
import pyarrow as pa
from packaging.version import Version
from torch.utils.data import get_worker_info

from torch_dedup.required import missing_name, require_names, require_version

require_version(datasets, "3.6", "6")
VERSION: str = datasets.__version__


def _since(version: str) -> bool:
    return Version(Version(VERSION).base_version) >= Version(version)


def _get(module: str, name: str) -> Any:
    try:
        return getattr(import_module(f"datasets.{module}"), name)
    except (ImportError, AttributeError):
        raise missing_name(datasets, f"{module}.{name}") from None


CustomFormatter = _get("formatting", "CustomFormatter")
PythonFormatter = _get("formatting", "PythonFormatter")
TensorFormatter = _get("formatting", "TensorFormatter")
format_table = _get("formatting", "format_table")
get_formatter = _get("formatting", "get_formatter")
require_decoding = _get("features.features", "require_decoding")
xopen = _get("utils.file_utils", "xopen")

_FormattingConfig = _get("iterable_dataset", "FormattingConfig")
_Formatted = _get("iterable_dataset", "FormattedExamplesIterable")
_Rebatched = _get("iterable_dataset", "RebatchedArrowExamplesIterable")
_Shuffled = _get("iterable_dataset", "BufferShuffledExamplesIterable")
_Stepped = _get("iterable_dataset", "StepExamplesIterable")
_CannotReorder: Any = _get("iterable_dataset", "DataSourcesShufflingDisallowed") if _since("5.0") else ()
_convert_to_arrow = _get("iterable_dataset", "_convert_to_arrow")
_shift_generators = _get("iterable_dataset", "shift_ex_examples_rngs") if _since("4.4") else lambda stages, _: stages

_DATASET_NAMES = ("_format_columns", "_format_kwargs", "_format_type", "_indices", "_output_all_columns")
_STREAM_NAMES = (
    "_distributed",
    "_epoch",
    "_ex_iterable._init_state_dict",
    "_ex_iterable.is_typed",
    "_ex_iterable.iter_arrow",
    "_ex_iterable.num_shards",
    "_ex_iterable.shard_data_sources",
    "_ex_iterable.split_shard_indices_by_worker",
    "_formatting",
    "_info",
    "_prepare_ex_iterable_for_iteration",
    "_starting_state_dict",
    "_token_per_repo_id",
)


class Stored(NamedTuple):
    """A `Dataset` taken apart."""

    table: pa.Table
    rows: Any  # Those of the table that it has, in its order, or None for all.
    formatter: Any
    columns: list[str] | None
    all_columns: bool


def stored(dataset: Any) -> Stored:
    require_names(datasets, dataset, _DATASET_NAMES)
    formatter = get_formatter(dataset._format_type, features=dataset.features, **(dataset._format_kwargs or {}))
    rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
    return Stored(dataset.data.table, rows, formatter, dataset._format_columns, dataset._output_all_columns)


def format_example(formatter: Any, example: dict[str, Any]) -> Any:
    example = formatter.python_features_decoder.decode_row(example)
    return formatter.recursive_tensorize(example) if isinstance(formatter, TensorFormatter) else example


def undecoded(value: Any) -> Any:
    """Decoded audio and video remember their file."""
    return getattr(value, "_hf_encoded", value)


class Stream:
    """A copy of an `IterableDataset` for one pass, without its last stage, which decodes and formats."""

    def __init__(self, stream: Any, epoch: int, whole: bool) -> None:
        require_names(datasets, stream, _STREAM_NAMES)
        self._stream = stream = copy(stream)
        stream.__dict__ = dict(stream.__dict__)  # Its `copy` shares them.
        stream._ex_iterable = _own_copy(stream._ex_iterable)
        # Not `set_epoch`: that adds to a number in shared memory, which workers would do at once.
        stream._epoch, stream._starting_state_dict = epoch, None
        if whole:
            stream._distributed = None
        self.features, self.shards = stream.features, int(stream._ex_iterable.num_shards)
        self.is_decoded = bool(stream._ex_iterable.is_typed)
        self._formatting = stream._formatting
        self._all = _all_stages(stream._ex_iterable)
        self._stages: Any = None

    @property
    def is_split_by_node(self) -> bool:
        return self._stream._distributed is not None and self._stream._distributed.world_size > 1

    @property
    def is_split_by_row(self) -> bool:
        if not self.is_split_by_node:
            return False
        node = self._stream._distributed
        require_names(datasets, node, ["strategy"] if _since("5.1") else [])
        strategy = getattr(node, "strategy", "auto")
        return strategy == "examples" or (strategy == "auto" and self.shards % node.world_size > 0)

    @property
    def is_shuffled(self) -> bool:
        return any(isinstance(stage, _Shuffled) for stage in self._all)

    @property
    def has_exact_state(self) -> bool:
        """A state skips what is in a shuffle buffer. Before 5.1, that of `map` or `filter` skipped records too."""
        return not self.is_shuffled and (_since("5.1") or len(self._all) == 1)

    def lacks_a_seed(self, *, mixing_too: bool) -> bool:
        """Without a seed, numpy draws 128 bits of entropy."""
        random = [s for s in self._all if isinstance(s, _Shuffled) or (mixing_too and hasattr(s, "generator"))]
        for stage in random:
            require_names(datasets, stage, ["generator"])
        entropies = (stage.generator.bit_generator.seed_seq.entropy for stage in random)
        return any(isinstance(entropy, int) and entropy >= 2**64 for entropy in entropies)

    @property
    def is_formatted(self) -> bool:
        return self._formatting is not None

    @property
    def gives_tables(self) -> bool:
        stages = self._stream._ex_iterable
        if self._formatting and self._formatting.is_table:
            return True
        if not stages.iter_arrow or (self.is_split_by_row and not _Stepped(stages, 1, 0).iter_arrow):
            return False
        does_so_itself = self._formatting or (self.features and stages.features != self.features)
        # Tables are shuffled otherwise than rows, so a later `take` or `skip` would choose other records.
        return bool(does_so_itself) or not self.is_shuffled

    def formatter(self, decodes: bool) -> Any:
        """For the last stage."""
        return get_formatter(
            self._formatting and self._formatting.format_type,
            features=self.features if decodes else None,
            token_per_repo_id=self._stream._token_per_repo_id,
        )

    def tables(self, state: dict[str, Any] | None) -> Iterator[pa.Table]:
        self._stream._formatting = _FormattingConfig("arrow")
        stages = self._prepare()
        if not isinstance(stages, _Formatted):
            raise missing_name(datasets, "FormattedExamplesIterable as a stream's last stage")
        # Iteration adds a stage that cuts tables into rows: before the split by node, or since 4.8 after it.
        above = stages.ex_iterable if isinstance(stages.ex_iterable, _Stepped) else stages
        if isinstance(above.ex_iterable, _Rebatched) and above.ex_iterable.ex_iterable.iter_arrow:
            above.ex_iterable = above.ex_iterable.ex_iterable
        if not self._open(stages if self.features else stages.ex_iterable, state):
            return iter(())
        tables = self._stages.iter_arrow() if self._stages.iter_arrow else _convert_to_arrow(self._stages, 1)
        return (table for _, table in tables)

    def examples(self, features: Any, state: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
        """`features` take the place of the stream's own."""
        stream = self._stream
        stream._formatting, stream._info = None, stream._info.copy()
        stream._info.features = features
        if not self._open(self._prepare(), state):
            return iter(())
        return (example for _, example in self._stages)

    def _prepare(self) -> Any:
        with suppress(_CannotReorder):
            return self._stream._prepare_ex_iterable_for_iteration()
        self._stream._epoch = 0  # 5.0 fails in any later epoch of a stream with `skip` or `take`.
        return self._stream._prepare_ex_iterable_for_iteration()

    def _open(self, stages: Any, state: dict[str, Any] | None) -> bool:
        """Splits by worker as the stream itself would, and goes to a position. False if this worker has no shard."""
        if (info := get_worker_info()) is not None:
            fsspec.asyn.reset_lock()
            if not stages.split_shard_indices_by_worker(info.num_workers, info.id, contiguous=False):
                return False
            stages = stages.shard_data_sources(info.num_workers, info.id, contiguous=False)
            stages = _shift_generators(stages, info.id)
        stages._init_state_dict()
        if state is not None:
            stages.load_state_dict(state)
        self._stages = stages
        return True

    def state_dict(self) -> dict[str, Any] | None:
        return None if self._stages is None else dict(self._stages.state_dict())


def _inner(stage: Any) -> list[Any]:
    return [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])


def _all_stages(stage: Any) -> list[Any]:
    return [stage, *(found for each in _inner(stage) for found in _all_stages(each))]


def _own_copy(stage: Any) -> Any:
    """Stages keep their position in themselves, and streams made from one stream share them."""
    stage = copy(stage)
    if hasattr(stage, "ex_iterable"):
        stage.ex_iterable = _own_copy(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        stage.ex_iterables = [_own_copy(inner) for inner in stage.ex_iterables]
    return stage
