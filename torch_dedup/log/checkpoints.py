"""A loader's saved state, and how to find those in a checkpoint."""

import base64
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from torch_dedup.errors import LogError
from torch_dedup.log.recovery import reaching
from torch_dedup.log.storage import Folder

STATE_VERSION = 2
SUFFIXES = (".ckpt", ".pt", ".pth")
SHARDED_META = "meta.pt"
LOG_FOLDER = "dedup"


class SavedState(NamedTuple):
    where: str  # The keys that lead to it in the checkpoint.
    cursor: dict[str, Any]
    snapshot: bytes


def pack_state(cursor: str, snapshot: bytes) -> dict[str, Any]:
    """Only ints and strs: Lightning walks `bytes` one at a time, and Hugging Face's Trainer stores JSON."""
    return {
        "torch_dedup": STATE_VERSION,
        "cursor": cursor,
        "log": base64.b64encode(snapshot).decode(),
        "checksum": state_checksum(cursor, snapshot),
    }


def unpack_state(state: Any) -> tuple[int, str, bytes]:
    """The version, the cursor and the snapshot."""
    if not isinstance(state, Mapping) or not isinstance(version := state.get("torch_dedup"), int):
        raise LogError(
            "This is not the state of a dedup loader. Pass what `state_dict()` returned on rank 0; the other "
            "ranks return an empty one."
        )
    if version not in (1, STATE_VERSION):
        raise LogError(
            f"The saved state has format version {version}, and this release reads versions 1 to "
            f"{STATE_VERSION}. Upgrade torch_dedup."
        )
    cursor, snapshot = state.get("cursor"), state.get("log")
    with suppress(ValueError):
        if version > 1:
            snapshot = base64.b64decode(snapshot, validate=True) if isinstance(snapshot, str) else None
        if isinstance(cursor, str) and isinstance(snapshot, bytes):
            checksum = state_checksum(cursor, snapshot)
            if state.get("checksum", checksum if version == 1 else None) == checksum:
                return version, cursor, snapshot
    raise LogError("The saved state is damaged: its checksum does not match. Resume from another checkpoint.")


def log_folders_near(checkpoint: Folder) -> list[str]:
    """Where the log of a checkpoint is likely to be after its run folder was moved."""
    beside = checkpoint.parent
    folders = [beside / LOG_FOLDER, beside, *([beside.parent / LOG_FOLDER] if beside.has_parent else [])]
    return [folder.url for folder in folders]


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
    try:
        _, text, snapshot = unpack_state(state)
    except LogError as error:
        raise LogError(f"Cannot use the loader state in {checkpoint.location}. {error}") from None
    with suppress(ValueError, RecursionError):
        if isinstance(cursor := json.loads(text), dict):
            return SavedState(where, cursor, snapshot)
    raise LogError(f"{checkpoint.location} holds a damaged loader state. Use another checkpoint.")


def state_checksum(cursor: str, snapshot: bytes) -> str:
    return xxh3_64_hexdigest(snapshot, seed=xxh3_64_intdigest(cursor.encode(errors="replace")))


class _Inert(list[Any]):
    """Stands in for every class and function that torch does not trust, and only keeps their arguments."""

    def __new__(cls, *arguments: Any) -> "_Inert":
        made = super().__new__(cls)
        made.extend(arguments)
        return made

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.append(state)


def _load(checkpoint: Folder) -> Any:
    import torch

    with reaching(checkpoint.location):
        file = checkpoint / SHARDED_META if checkpoint.is_folder() else checkpoint
        opened = file.parent.open(file.name)
    try:
        with opened, warnings.catch_warnings(action="ignore"):
            is_zip = opened.read(2) == b"PK"
            opened.seek(0)
            # Hyperparameters often hold a Namespace, a Path or a NumPy number, none of which matters here.
            untrusted = torch.serialization.get_unsafe_globals_in_checkpoint(opened) if is_zip else []
            opened.seek(0)
            mmap = is_zip and not file.remote
            with torch.serialization.safe_globals([(_Inert, name) for name in untrusted]):
                return torch.load(file.path if mmap else opened, weights_only=True, map_location="cpu", mmap=mmap)
    except Exception as error:  # The unpickler raises whatever a damaged file happens to provoke.
        raise LogError(
            f"Cannot read {file.location} as a checkpoint: it is damaged, or still being written, or "
            "`torch.load(weights_only=True)` refuses it. If you trust it, load it yourself and save the "
            "loader's state to a file of its own."
        ) from error
