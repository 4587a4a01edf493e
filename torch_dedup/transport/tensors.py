"""Pickles tensors by value."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import reduce_tensor

_SMALL_BYTES = 1 << 15


def dumps(message: Any) -> bytes:
    """`pickle.dumps`. With torch's own way, uint16, uint32 and float8 tensors could not be loaded again."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


def send_small_tensors_by_value() -> None:
    """Call in a DataLoader worker. Sharing a tensor's memory takes a connection of its own; a small copy does not."""
    ForkingPickler.register(torch.Tensor, _reduce_if_small)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce(value) if isinstance(value, torch.Tensor) and _is_plain(value) else NotImplemented


def _reduce_if_small(tensor: torch.Tensor) -> Any:
    return _reduce(tensor) if _is_plain(tensor) and tensor.nbytes <= _SMALL_BYTES else reduce_tensor(tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    return type(tensor) is torch.Tensor and is_dense and tensor.is_cpu and not tensor.requires_grad


def _reduce(tensor: torch.Tensor) -> Any:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return _rebuild, (flat.view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape))


def _rebuild(data: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor
