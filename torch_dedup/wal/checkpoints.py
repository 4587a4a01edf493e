"""Finds the loaders' states in a file that `torch.save` wrote."""

import json
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch_dedup.errors import LogError
from torch_dedup.wal.recovery import reaching
from torch_dedup.wal.storage import Folder

SUFFIXES = (".ckpt", ".pt", ".pth")
SHARDED_META = "meta.pt"
LOG_FOLDER = "dedup"


class SavedState(NamedTuple):
    where: str  # The keys that lead to it in the checkpoint.
    cursor: dict[str, Any]
    snapshot: bytes


def log_folders_near(checkpoint: Folder) -> list[str]:
    """Where the log of a checkpoint is likely to be after its run folder was moved."""
    beside = checkpoint.parent
    folders = [beside / LOG_FOLDER, beside]
    if beside.remote and "/" not in beside.path.strip("/"):
        return [folder.url for folder in folders]
    return [folder.url for folder in (*folders, beside.parent / LOG_FOLDER)]


def read_states(checkpoint: Folder) -> list[SavedState]:
    """Every loader's state in a checkpoint file, or in the folder of a sharded one."""
    states = []
    seen = set()
    stack = [("", _load(checkpoint))]
    while stack:
        where, value = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Mapping) and "torch_dedup" in value and "log" in value:
            states.append(_state(checkpoint, where, value))
            continue
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            inner = [(name, each) for name, each in items if isinstance(each, Mapping | list | tuple)]
            stack += [(f"{where[-500:]}/{name}".lstrip("/"), each) for name, each in reversed(inner)]
    return states


def _state(checkpoint: Folder, where: str, state: Mapping[str, Any]) -> SavedState:
    version = state["torch_dedup"]
    if not isinstance(version, int) or version != 1:
        raise LogError(
            f"{checkpoint.location} holds a loader state of version {version}, and this torch_dedup reads "
            "version 1. Upgrade torch_dedup."
        )
    try:
        cursor = json.loads(state["cursor"])
    except (KeyError, TypeError, ValueError, RecursionError):
        cursor = None
    if not isinstance(cursor, dict) or not isinstance(state["log"], bytes):
        raise LogError(f"{checkpoint.location} holds a damaged loader state. Use another checkpoint.")
    return SavedState(where, cursor, state["log"])


def _load(checkpoint: Folder) -> Any:
    import torch

    with reaching(checkpoint.location):
        file = checkpoint / SHARDED_META if checkpoint.is_folder() else checkpoint
        opened = file.parent.open(file.name)
    try:
        with opened, warnings.catch_warnings(action="ignore"):
            if not file.remote and zipfile.is_zipfile(opened):
                return torch.load(file.path, weights_only=True, map_location="cpu", mmap=True)
            opened.seek(0)
            return torch.load(opened, weights_only=True, map_location="cpu")
    except Exception as error:  # The unpickler raises whatever a damaged file happens to provoke.
        raise LogError(f"Cannot read {file.location} as a checkpoint: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    text = str(error)
    if "GLOBAL " in text:
        name = text.partition("GLOBAL ")[2].split()[0]
        return (
            f"it holds a {name}, and loading such objects could run code. Load it yourself if you trust it, "
            "and save the loader's state to a file of its own."
        )
    return "it is damaged or still being written, or `torch.save` did not write it."
