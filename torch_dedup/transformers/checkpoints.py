"""Keeps a Trainer's checkpoint folders resumable, wherever a kill lands.

Our state is written before the Trainer's files. `trainer_state.json` is the last of those, and older checkpoints
are deleted only after it, so a folder is whole if that file is.
"""

import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from torch_dedup.accelerate.state_file import PARTIAL_FILE, write_states
from torch_dedup.log.checkpoints import LOG_FOLDER, STATE_FILE

_TRAINER_STATE = "trainer_state.json"
_ASIDE = "_"  # The Trainer neither resumes from, rotates nor uploads a name that begins so.


def trainer_state(checkpoint: Path) -> dict[str, Any] | None:
    """None if the checkpoint is not whole."""
    try:
        state: dict[str, Any] = json.loads((checkpoint / _TRAINER_STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return state


def begin_save(checkpoint: Path, state: dict[str, Any] | None) -> None:
    """`state` is None on the nodes that keep a copy of the checkpoint, but not rank 0."""
    (checkpoint / _TRAINER_STATE).unlink(missing_ok=True)  # An abandoned run may have left this folder.
    if state is not None:
        write_states(checkpoint, [state])


def set_aside(checkpoint: Path) -> None:
    """Before a step is saved a second time. Its first save may be the only checkpoint."""
    if trainer_state(checkpoint) is not None:
        discard_set_aside(checkpoint)
        checkpoint.rename(checkpoint.with_name(_ASIDE + checkpoint.name))


def discard_set_aside(checkpoint: Path) -> None:
    shutil.rmtree(checkpoint.with_name(_ASIDE + checkpoint.name), ignore_errors=True)


def last_whole(run: Path) -> Path | None:
    return next((each for each in reversed(_numbered(run)) if trainer_state(each) is not None), None)


def repair(run: Path) -> None:
    """Clear up after a save that was cut short. Rotation would count its folder as the newest checkpoint."""
    for checkpoint in _numbered(run):
        names = {path.name for path in checkpoint.iterdir()}
        if STATE_FILE not in names and not names <= {PARTIAL_FILE}:
            continue  # We did not begin it.
        if trainer_state(checkpoint) is None:
            _remove(checkpoint)
            continue
        # Rank 0 does not wait for the other ranks' random states. The Trainer does without a missing one.
        for path in checkpoint.glob("rng_state_*.pth"):
            if not _is_whole_save(path):
                path.unlink()
    for aside in _numbered(run, _ASIDE):
        checkpoint = aside.with_name(aside.name.removeprefix(_ASIDE))
        if trainer_state(checkpoint) is not None:
            discard_set_aside(checkpoint)
        elif trainer_state(aside) is not None:
            shutil.rmtree(checkpoint, ignore_errors=True)
            aside.rename(checkpoint)


def _is_whole_save(path: Path) -> bool:
    """After an exception, such as a worker's death, `torch.save` still closes its archive."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return {"data.pkl", "data/0"} <= {name.partition("/")[2] for name in archive.namelist()}


def keep_log_off_the_hub(run: Path) -> None:
    """`push_to_hub` uploads all of the run's folder that this file does not name. The log tells who has a record
    whether it was trained on."""
    run.mkdir(parents=True, exist_ok=True)
    line, path = f"/{LOG_FOLDER}/", run / ".gitignore"
    text = path.read_text(errors="replace") if path.exists() else ""
    if line not in text.splitlines():
        with path.open("a") as file:
            file.write(f"\n{line}\n" if text else f"{line}\n")


def _remove(checkpoint: Path) -> None:
    """Our file goes last, so that the folder is still known as ours if this is cut short too."""
    for path in sorted(checkpoint.iterdir(), key=lambda path: path.name == STATE_FILE):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    checkpoint.rmdir()


def _numbered(run: Path, prefix: str = "") -> list[Path]:
    pattern = re.compile(rf"{prefix}checkpoint-\d+")
    found = [path for path in run.glob(f"{prefix}checkpoint-*") if pattern.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))
