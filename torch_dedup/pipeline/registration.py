"""Adds `pipe.dedup(...)` to torch's DataPipes whenever torch is loaded, without being the one to load it."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_DATAPIPES = "torch.utils.data"


def register_datapipe() -> None:
    if _DATAPIPES in sys.modules:
        import_module("torch_dedup.pipeline.datapipe")
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport:
    """Takes part in one import, and then leaves."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != _DATAPIPES:
            return None
        sys.meta_path.remove(self)
        spec = find_spec(name)
        if spec is not None:
            self._loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        register_datapipe()
