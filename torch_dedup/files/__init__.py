"""Whole files: find equal ones, copy each content once, and train on each once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_dedup.files.lookup import duplicates, signature
    from torch_dedup.files.migration import migrate
    from torch_dedup.files.restoration import restore
    from torch_dedup.files.scanning import scan
    from torch_dedup.files.source import DistinctFiles
    from torch_dedup.files.verification import verify

__all__ = ["DistinctFiles", "duplicates", "migrate", "restore", "scan", "signature", "verify"]

# Names load on first use: imports are a large share of a scan that finds nothing changed.
_HOMES = {
    "DistinctFiles": "source",
    "duplicates": "lookup",
    "migrate": "migration",
    "restore": "restoration",
    "scan": "scanning",
    "signature": "lookup",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
