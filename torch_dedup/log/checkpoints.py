"""A loader's saved state, and how to find those in a checkpoint."""

import base64
import json
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from torch_dedup.errors import LogError
from torch_dedup.log.storage import Folder, reaching

STATE_VERSION = 2
SUFFIXES = (".ckpt", ".pt", ".pth")
STATE_FILE = "torch_dedup.json"  # In the checkpoints of Hugging Face's Trainer and of Accelerate.
LOG_FOLDER = "dedup"


# The file in a checkpoint folder that holds the loaders' states, and the other parts, which hold none.
_LAYOUTS = {
    STATE_FILE: (
        "optimizer.*",
        "optimizer_[0-9]",
        "pytorch_model*",
        "random_states_*.pkl",
        "rng_state*.pth",
        "sampler*.bin",
        "scaler.pt",
        "scheduler.*",
        "training_args.bin",
    ),
    "meta.pt": ("*.distcp",),  # Lightning's FSDP and ModelParallel
    "mp_rank_00_model_states.pt": ("*_model_states.pt", "*-model_states.pt", "*_optim_states.pt"),  # DeepSpeed
    "zero_pp_rank_0_mp_rank_00_model_states.pt": ("*_model_states.pt", "*_optim_states.pt"),  # Its stage 3
}
_DEEPSPEED_TAG = "checkpoint"  # Lightning has DeepSpeed write into a subfolder of this name.
_TRAINER_STATE = "trainer_state.json"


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


def is_checkpoint_folder(listing: Collection[str]) -> bool:
    return any(name in listing for name in _LAYOUTS)


def is_part(name: str, listing: Collection[str]) -> bool:
    """Whether this entry of a checkpoint folder belongs to it. Other checkpoints may lie among them."""
    state_file = next((each for each in _LAYOUTS if each in listing), None)
    return state_file is not None and any(fnmatch(name, each) for each in (state_file, *_LAYOUTS[state_file]))


def find_state_file(folder: Folder, listing: Collection[str]) -> Folder | None:
    """The file that holds the loaders' states, if this is a checkpoint folder."""
    if not is_checkpoint_folder(listing) and _DEEPSPEED_TAG in listing:
        folder /= _DEEPSPEED_TAG
        listing = folder.list()
    # A Trainer's checkpoint without our state is still not data.
    return next((folder / name for name in (*_LAYOUTS, _TRAINER_STATE) if name in listing), None)


def read_states(checkpoint: Folder) -> list[SavedState]:
    """Every loader's state in a checkpoint file or folder."""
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
    with reaching(checkpoint.location):
        file = find_state_file(checkpoint, checkpoint.list()) if checkpoint.is_folder() else checkpoint
        if file is None:
            raise LogError(f"{checkpoint.location} is a checkpoint that lacks a file, or is still being written.")
        opened = file.parent.open(file.name)
    if not file.name.endswith(".json"):
        return _load_saved(file, opened)
    try:
        with opened:
            return json.load(opened)
    except (ValueError, RecursionError) as error:
        raise LogError(f"{file.location} is damaged, or still being written. Use another checkpoint.") from error


def _load_saved(file: Folder, opened: BinaryIO) -> Any:
    import torch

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
