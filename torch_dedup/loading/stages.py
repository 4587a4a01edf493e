"""Refuses stages that come after the dedup wrapper."""

from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe

from torch_dedup.errors import SetupError
from torch_dedup.worker.options import Options

_DEPTH = 12  # Of objects between one stage and the next.
_WIDTH = 64


def refuse_hidden_wrapper(outer: Any) -> None:
    if any(isinstance(inner, Options) for inner in _reachable(outer)):
        raise SetupError(
            f"A {type(outer).__name__} comes after the dedup wrapper, so there is no telling which records a "
            "batch holds, and a resume would lose or repeat some. Make the wrapper the dataset of a DataLoader: "
            "chain, filter and shuffle before it, map with transform=, pack with pack=, and batch in the loader."
        )


def refuse_later_sharding(dataset: Any) -> None:
    for stage in _reachable(dataset):
        shards = isinstance(stage, IterDataPipe) and hasattr(type(stage), "apply_sharding")
        if shards and any(isinstance(inner, Options) for inner in _reachable(stage)):
            raise SetupError("sharding_filter() after dedup() would throw distinct records away. Put it before.")


def _reachable(root: Any) -> Iterator[Any]:
    """The stages that feed `root`, as far as attributes, short lists and closures show them."""
    seen, queue = {id(root)}, [(root, 0)]
    for value, depth in queue:
        yield value
        for child in _children(value, value is root) if depth < _DEPTH else ():
            if id(child) not in seen:
                seen.add(id(child))
                queue.append((child, 0 if isinstance(child, IterableDataset) else depth + 1))


def _children(value: Any, is_root: bool) -> list[Any]:
    if isinstance(value, Options):
        return []
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        # A long list is records, unless it begins with a stage.
        return list(items) if len(value) <= _WIDTH or isinstance(next(iter(items)), IterableDataset) else []
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, FunctionType):
        return [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
    if is_root or isinstance(value, IterableDataset) or hasattr(type(value), "__iter__"):
        return list(getattr(value, "__dict__", {}).values())
    return []
