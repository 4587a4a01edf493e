"""The file in a checkpoint folder that holds the loaders' states."""

import json
from pathlib import Path
from typing import Any

from torch_dedup.errors import LogError
from torch_dedup.log.checkpoints import STATE_FILE, log_folders_near
from torch_dedup.log.storage import Folder

PARTIAL_FILE = f"{STATE_FILE}.partial"


def write_states(checkpoint: Path, states: list[dict[str, Any]]) -> None:
    """The file appears whole or not at all. It holds one loader's state, or a list of several."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / PARTIAL_FILE).write_text(json.dumps(states[0] if len(states) == 1 else states))
    (checkpoint / PARTIAL_FILE).replace(checkpoint / STATE_FILE)


def read_states(checkpoint: Path) -> list[dict[str, Any]] | None:
    """None if the checkpoint has no such file."""
    try:
        saved = json.loads((checkpoint / STATE_FILE).read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise LogError(f"{checkpoint / STATE_FILE} is damaged. Resume from another checkpoint.") from error
    return saved if isinstance(saved, list) else [saved]


def log_folders(checkpoint: Path) -> list[str]:
    """Where to look for the checkpoint's log, if the run's folder has moved."""
    return log_folders_near(Folder(checkpoint))
