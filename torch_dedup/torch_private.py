"""Every private name of torch that this package uses. One that has gone is an error that says so."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from torch_dedup.required import missing_name


def _get(owner: Any, name: str) -> Any:
    try:
        return getattr(import_module(owner) if isinstance(owner, str) else owner, name)
    except (ImportError, AttributeError) as error:
        raise missing_name(torch, name) from error


def prefixed_store(prefix: str) -> Any:
    """The job's Store, with `prefix` before every key."""
    store = _get("torch.distributed.distributed_c10d", "_get_default_store")()
    return _get("torch.distributed", "PrefixStore")(prefix, store)


def pin_memory(batch: Any) -> Any:
    return _get("torch.utils.data._utils.pin_memory", "pin_memory")(batch)


def shut_down_workers(iterator: Iterator[Any]) -> None:
    """Of a DataLoader that has workers. Left to the garbage collector, this takes five seconds a worker."""
    _get(iterator, "_shutdown_workers")()


def is_timeout(error: RuntimeError) -> bool:
    return str(error).startswith("DataLoader timed out")


def set_worker_info(info: Any, **values: Any) -> None:
    """`get_worker_info()`'s result is frozen."""
    for name, value in values.items():
        _get(info, name)
        object.__setattr__(info, name, value)


def _pipe_wrapper() -> Any:
    return _get("torch.utils.data.datapipes.datapipe", "_IterDataPipeSerializationWrapper")


def wrap_pipe(pipe: Any) -> Any:
    """As a DataLoader does, so that a pipe with lambdas reaches spawned workers where dill is installed."""
    return _pipe_wrapper()(pipe)


def unwrap_pipe(dataset: Any) -> Any:
    return _get(dataset, "_datapipe") if isinstance(dataset, _pipe_wrapper()) else dataset
