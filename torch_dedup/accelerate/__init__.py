"""Makes `accelerator.prepare(loader)` keep a `DedupDataLoader` exact: a thin layer on the loader's session.

Importing this package loads neither Accelerate nor the loader.
"""

import functools
from importlib import import_module
from typing import Any


def take_over_prepare() -> None:
    """Route our loaders past the rebuilding in `accelerate.accelerator`, which offers no hook for that."""
    module = import_module("accelerate.accelerator")
    original = getattr(module.Accelerator, "prepare_data_loader", None)
    if original is None:
        return  # The loader will be rebuilt, which the dataset notices and refuses.

    @functools.wraps(original)
    def prepare_data_loader(
        accelerator: Any, data_loader: Any, device_placement: Any = None, *more: Any, **named: Any
    ) -> Any:
        from torch_dedup.accelerate.loader import prepare
        from torch_dedup.loading.loader import DedupDataLoader

        if isinstance(data_loader, DedupDataLoader):
            return prepare(accelerator, data_loader, device_placement)
        return original(accelerator, data_loader, device_placement, *more, **named)

    module.Accelerator.prepare_data_loader = prepare_data_loader
