"""Which files of a dataset's folder are the data to train on."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from torch_dedup.errors import SourceError
from torch_dedup.sources.formats.storage import locate

_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")  # What `map`, `filter` and `shuffle` of `datasets` leave.
_SPLIT_LIST = "dataset_dict.json"
_SPLIT_NAME = re.compile(r"(?<![a-z])(?:(train|training)|test|testing|val|valid|validation|dev|eval)(?![a-z])", re.I)


def without_leftovers(paths: list[str], storage_options: Mapping[str, Any]) -> list[str]:
    """Leaves out what `datasets` keeps beside its Arrow files: descriptions, caches, and shards of an earlier save."""
    named = [(path, *os.path.split(path)) for path in paths]
    arrow_folders = {folder for _, folder, name in named if name.endswith(".arrow") and not _CACHE.fullmatch(name)}
    # Anywhere else, a state.json may be data.
    states = {folder: path for path, folder, name in named if name == "state.json" and folder in arrow_folders}
    shards = {folder: _saved_shards(path, storage_options) for folder, path in states.items()}

    def is_data(folder: str, name: str) -> bool:
        if shards.get(folder):
            return name in shards[folder]
        return name != _SPLIT_LIST and not (
            folder in arrow_folders and (name == "state.json" or _CACHE.fullmatch(name))
        )

    return [path for path, folder, name in named if is_data(folder, name)]


def _saved_shards(state: str, storage_options: Mapping[str, Any]) -> set[str]:
    filesystem, path = locate(state, {} if os.path.isabs(state) else storage_options)
    try:
        return {shard["filename"] for shard in json.loads(filesystem.cat_file(path))["_data_files"]}
    except (LookupError, TypeError, ValueError):  # Not one of `datasets`.
        return set()


def check_one_split(folder: str, names: list[str]) -> None:
    """Refuses a folder whose test set would be trained on. `names` are the paths within it."""
    names = [name.lstrip("/") for name in names]
    splits = []
    for saved in (name.removesuffix(_SPLIT_LIST) for name in names if os.path.basename(name) == _SPLIT_LIST):
        inside = (name.removeprefix(saved) for name in names if name.startswith(saved))
        splits += sorted({saved + name.partition("/")[0] for name in inside if "/" in name})
    if len(splits) < 2:
        # A training file and a held-out one, if there are both.
        kinds = {bool(found[1]): name for name in reversed(names) if (found := _SPLIT_NAME.search(name))}
        splits = sorted(kinds.values())
    if len(splits) > 1:
        raise SourceError(
            f"{folder} holds several splits, such as {splits[0]} and {splits[1]}. Name the folder or the files of one, "
            f"with a glob such as '*train*' if need be. To read them all, pass {folder.rstrip('/') + '/**'!r}."
        )
