"""All that we use of Accelerate's private parts. Each name is checked before the first batch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import accelerate
from accelerate.utils import DistributedType

from torch_dedup.errors import SetupError
from torch_dedup.required import require_names, require_version

_OLDEST, _TOO_NEW = "1.10", "2"
_NAMES = (
    "_dataloaders",
    "_prepare_device_mesh",
    "gradient_state._add_dataloader",
    "gradient_state._remove_dataloader",
    "step",
)


def check(accelerator: Any) -> None:
    require_version(accelerate, _OLDEST, _TOO_NEW)
    require_names(accelerate, accelerator, _NAMES)
    if accelerator.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        raise SetupError(
            f"Under {accelerator.distributed_type.value}, Accelerate fetches batches in a way that torch_dedup "
            "cannot follow. Remove the duplicates beforehand, with `torch-dedup copy` or dataset.indices()."
        )
    if accelerator.split_batches:
        raise SetupError(
            "A dedup loader makes each rank's batch by itself, so it cannot split one. Remove split_batches=True, "
            "and divide the batch size by the number of ranks."
        )


def ranks_per_replica(accelerator: Any) -> int:
    """How many neighbouring ranks need the same batch, for tensor or context parallelism."""
    mesh = accelerator._prepare_device_mesh()
    names = () if mesh is None else mesh.mesh_dim_names
    return math.prod(mesh[name].size() for name in ("tp", "cp") if name in names)


def list_as_prepared(accelerator: Any, loader: Any) -> None:
    """`free_memory()` forgets the loaders of this list."""
    if loader not in accelerator._dataloaders:
        accelerator._dataloaders.append(loader)


def prepared_loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def restart_accumulation(accelerator: Any) -> None:
    accelerator.step = 0


@contextmanager
def as_active_loader(accelerator: Any, loader: Any) -> Iterator[None]:
    """`accumulate` steps early when the active loader's `end_of_dataloader` is true."""
    state = accelerator.gradient_state
    state._add_dataloader(loader)
    try:
        yield
    finally:
        if state.initialized:  # The Trainer clears this state, perhaps before an abandoned iterator is collected.
            state._remove_dataloader(loader)
