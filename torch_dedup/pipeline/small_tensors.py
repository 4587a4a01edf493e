"""Sharing a tensor's memory with the trainer takes a connection of its own; copying a small one is far quicker."""

from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import reduce_tensor

_SMALL_BYTES = 1 << 15


def send_small_tensors_by_value() -> None:
    """Call in a DataLoader worker."""
    ForkingPickler.register(torch.Tensor, _reduce)


def _reduce(tensor: torch.Tensor) -> Any:
    # NumPy refuses what it could not give back: gradients, other devices and layouts, bfloat16.
    with suppress(RuntimeError, TypeError):
        if not tensor.is_nested and tensor.nbytes <= _SMALL_BYTES:
            return _rebuild, (tensor.numpy(),)
    return reduce_tensor(tensor)


def _rebuild(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array).clone()
