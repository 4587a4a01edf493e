"""A file's stored bytes, on a disk or in a store: those of the version that was listed, or an error."""

import io
import os
import stat
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch_dedup.errors import SourceError
from torch_dedup.outages import through_outage

T = TypeVar("T")

# Each file system has its own name for what changes with the content.
_STAMPS = "ETag", "etag", "blob_id", "CRC", "generation", "mtime", "last_modified", "Last-Modified", "created"


def _forget_event_loop() -> None:
    """A forked worker would wait for ever on its parent's loop. fsspec does this by itself only from 2025.5."""
    if module := sys.modules.get("fsspec.asyn"):
        module.reset_lock()


os.register_at_fork(after_in_child=_forget_event_loop)


class Version(NamedTuple):
    size: int
    stamp: str


def locate(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    from fsspec.core import url_to_fs

    try:
        filesystem, path = url_to_fs(url, **storage_options)
    except (ImportError, ValueError) as error:
        raise SourceError(f"{url}: {error}") from error
    return filesystem, path


def local_version(path: str) -> Version:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise SourceError(f"{path} is a pipe or a device, which cannot be read again. Save it to a file.")
    # Tools such as rsync and tar set the mtime back. Nothing can set the ctime back.
    return Version(status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def version_of_entry(entry: Mapping[str, Any]) -> Version:
    """The same, whether the entry comes from a folder's listing or from a request about one file."""
    stamp = next((entry[name] for name in _STAMPS if entry.get(name)), "")
    stamp = stamp.timestamp() if isinstance(stamp, datetime) else stamp
    return Version(entry.get("size") or 0, str(stamp).strip('"'))


def remote_version(url: str, storage_options: Mapping[str, Any]) -> Version:
    filesystem, path = locate(url, storage_options)
    return with_retries(url, partial(_ask_version, filesystem, path))


def _ask_version(filesystem: Any, path: str) -> Version:
    filesystem.invalidate_cache(path)
    return version_of_entry(filesystem.info(path))


def check_local(path: str, listed: Version) -> None:
    try:
        unchanged = local_version(path) == listed
    except FileNotFoundError:
        unchanged = False
    if not unchanged:
        raise _changed(path)


def _changed(path: str) -> SourceError:
    return SourceError(
        f"{path} was changed, replaced or removed in the middle of a pass, so its rows could be lost or mixed. Leave "
        "files and their permissions alone while they are read. A resume from the last checkpoint reads it afresh."
    )


def with_retries(url: str, request: Callable[[], T]) -> T:
    try:
        return through_outage(url, request)
    except ConnectionError as error:
        raise SourceError(
            f"{url} is out of reach: {error}. The data is not at fault: check the network and the store, then resume."
        ) from error


class RemoteFile(io.RawIOBase):
    """After an outage it opens the file again, and goes on where it was."""

    def __init__(self, url: str, listed: Version, storage_options: Mapping[str, Any]) -> None:
        self._handle: Any = None
        self._url, self._listed, self._position = url, listed, 0
        self._filesystem, self._path = locate(url, storage_options)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._listed.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if 0 < self._listed.size <= self._position:  # A web server may give no size.
            return 0
        try:
            data = with_retries(self._url, partial(self._fetch, len(buffer)))
        except SourceError:
            raise
        except Exception as error:  # Each store has its own way to refuse a file that has changed or gone.
            if self._has_changed():
                raise _changed(self._url) from error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._handle is not None:
            with suppress(OSError):
                self._handle.close()
        super().close()

    def _has_changed(self) -> bool:
        try:
            return with_retries(self._url, partial(_ask_version, self._filesystem, self._path)) != self._listed
        except FileNotFoundError:
            return True

    def _fetch(self, count: int) -> bytes:
        handle, self._handle = self._handle, None  # A handle that fails is not used again.
        if handle is None:
            self._filesystem.invalidate_cache(self._path)
            handle = self._filesystem.open(self._path, "rb", cache_type="none")
        if handle.tell() != self._position:
            handle.seek(self._position)
        data: bytes = handle.read(count)
        # s3fs asks for each range on condition that the object is still the one that it opened.
        pinned = type(handle).__name__ == "S3File"
        version = version_of_entry(handle.details) if pinned else _ask_version(self._filesystem, self._path)
        if version != self._listed:
            raise _changed(self._url)
        self._handle = handle
        return data
