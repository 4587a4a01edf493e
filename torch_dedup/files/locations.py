"""A location is an absolute local path or `s3://bucket/key`."""

import os
from collections.abc import Iterable

from torch_dedup.errors import SetupError

Location = str | os.PathLike[str]


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def normalized(location: Location) -> str:
    """The one spelling of a file or folder. A key is literal, but for one slash at its end."""
    text = os.fspath(location)
    scheme, found, rest = text.partition("://")
    if found and scheme.lower() == "s3" and rest[:1] not in ("", "/"):
        return f"s3://{rest.removesuffix('/')}"
    if not text or (found and scheme.isalnum()):
        raise SetupError(f"{text!r} is not a location. Give a local path or s3://BUCKET/PREFIX.")
    return os.path.realpath(os.path.expanduser(text))


def inside(folder: str) -> str:
    """What the location of everything in this folder starts with."""
    return "/" if folder == "/" else f"{folder}/"


def contains(folder: str, location: str) -> bool:
    return location == folder or location.startswith(inside(folder))


def outermost(locations: Location | Iterable[Location]) -> list[str]:
    """Without repeats or nesting, so that no file is taken for its own duplicate."""
    given = [locations] if isinstance(locations, str | os.PathLike) else locations
    roots: list[str] = []
    for root in sorted({normalized(location) for location in given}, key=inside):
        if not roots or not contains(roots[-1], root):
            roots.append(root)
    if not roots:
        raise SetupError("There is no source. Give at least one folder or s3://BUCKET/PREFIX.")
    return roots


def check_writable(written: str, *, read: str) -> None:
    if not is_remote(written) and os.path.exists(written) and not os.path.isdir(written):
        raise SetupError(f"{written} is not a folder. Name a folder, which need not exist yet.")
    if contains(read, written) or contains(written, read):
        raise SetupError(f"{written} overlaps {read}, which must not change. Choose a place outside it.")


def is_plain(path: str) -> bool:
    """Whether a relative path stays in its folder, and means the same on a disk and on S3."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))
