"""A folder on a disk or an object store, and the locks that show which of its files are in use."""

import errno
import fcntl
import os
import re
import secrets
import socket
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_64_hexdigest

from torch_dedup.errors import LogError
from torch_dedup.outages import through_outage

StrPath = str | os.PathLike[str]
_PROBE = ".writable"


class Folder:
    """Raises `OSError` for whatever the store refuses. `location` is absolute, and holds no password."""

    def __init__(self, location: StrPath) -> None:
        self.url = os.fspath(location)
        self.fs: Any = None
        path = self.url
        if "://" in path:
            from fsspec.core import url_to_fs
            from fsspec.implementations.local import LocalFileSystem

            with _as_os_error():
                fs, path = url_to_fs(path)
            self.fs = None if isinstance(fs, LocalFileSystem) else fs
        self.remote = self.fs is not None
        if self.remote:
            self.path = path.rstrip("/")
            self.location = re.sub(r"(://[^/:@]*):[^/@]*@", r"\1@", self.url).rstrip("/")
        else:
            self.path = self.location = self.url = os.path.abspath(os.path.expanduser(path))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url.rstrip('/')}/{name}")

    @property
    def parent(self) -> "Folder":
        return Folder(os.path.dirname(self.url.rstrip("/")))

    @property
    def has_parent(self) -> bool:
        return "/" in self.path.strip("/") if self.remote else self.path != "/"

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def label(self, name: str) -> str:
        return f"{self.location}/{name}"

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        with _as_os_error():
            return through_outage(self.location, lambda: getattr(self.fs, method)(*arguments, **options))

    def _describe(self, path: str) -> dict[str, Any]:
        """Empty if nothing is there. fsspec's `isdir` and `exists` would say the same of an outage."""
        self.fs.invalidate_cache(path)
        with suppress(FileNotFoundError):
            return dict(self._ask("info", path))
        return {}

    def is_folder(self) -> bool:
        return self._describe(self.path).get("type") == "directory" if self.remote else os.path.isdir(self.path)

    def size(self, name: str) -> int | None:
        """That of an object, or None if there is none, without a listing of the store."""
        found = self._describe(f"{self.path}/{name}")
        return int(found["size"]) if found.get("type") == "file" else None

    def check_writable(self) -> None:
        """Writes a file and removes it. Makes no folder on a disk."""
        if self.remote:
            self.put(_PROBE, b"")
            with suppress(OSError):  # A log itself needs no permission to delete.
                self.remove(_PROBE)
            return
        nearest = self.path
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise OSError(error.errno, error.strerror, nearest) from None

    def list(self) -> dict[str, int | None]:
        """The size of each file, and None for each subfolder. A folder that does not exist is empty."""
        with suppress(FileNotFoundError, NotADirectoryError), _as_os_error():
            if self.remote:
                self.fs.invalidate_cache(self.path)
                return {
                    entry["name"].rstrip("/").rpartition("/")[2]: (
                        None if entry["type"] == "directory" else entry["size"]
                    )
                    for entry in self._ask("ls", self.path, detail=True)
                    if entry["name"].strip("/") != self.path.strip("/")
                }
            sizes: dict[str, int | None] = {}
            with os.scandir(self.path) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        # Pipes and devices count as empty, so that nobody waits on one.
                        size = entry.stat().st_size
                        sizes[entry.name] = None if entry.is_dir() else size * entry.is_file()
            return sizes
        return {}

    def open(self, name: str, start: int = 0, end: int | None = None) -> BinaryIO:
        """A file that stands at `start`, and reaches at least to `end`."""
        if self.remote:
            return BytesIO(self._ask("cat_file", f"{self.path}/{name}", start=start, end=end))
        file = open(f"{self.path}/{name}", "rb")  # noqa: SIM115
        file.seek(start)
        return file

    def read(self, name: str, size: int) -> bytes:
        with self.open(name, 0, size) as file:
            return file.read(size)

    def put(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all, and is durable."""
        if not self.remote:
            partial = f"{self.path}/.{secrets.token_hex(8)}.partial"
            try:
                with open(partial, "xb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(partial, f"{self.path}/{name}")
            finally:
                with suppress(OSError):
                    os.unlink(partial)
            sync_entries(self.path)
            return
        # The object stores need no folders, and would make a mistyped bucket.
        if not self.fs.async_impl:
            self._ask("makedirs", self.path, exist_ok=True)
        self._ask("pipe_file", f"{self.path}/{name}", data)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            if self.remote:
                self._ask("rm_file", f"{self.path}/{name}")
            else:
                os.unlink(f"{self.path}/{name}")

    def modified(self, name: str) -> float:
        path = f"{self.path}/{name}"
        return float(self._ask("modified", path).timestamp()) if self.remote else os.stat(path).st_mtime

    def in_use(self, name: str) -> bool | None:
        """Whether a `LockedFile` holds this file; None where there are no locks to ask."""
        if self.remote:
            return None
        try:
            # NFS grants an exclusive lock only on a file that is open for writing.
            with open(f"{self.path}/{name}", "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False


@contextmanager
def reaching(location: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LogError(f"Cannot use {location}: {error}. Check the path, and access to it.") from error


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # Each store's client has errors of its own.
        raise OSError(f"{type(error).__name__}: {error}") from error


class LockedFile:
    """An open file with a shared lock, which ends with this process even if its forked children live on."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False  # Another exit handler may still want to sync.
        _locked_files.add(self)
        with suppress(OSError):  # Without locks, pruning goes by age.
            fcntl.flock(descriptor, fcntl.LOCK_SH)


_locked_files: weakref.WeakSet[LockedFile] = weakref.WeakSet()


def _close_locked_files() -> None:
    for file in list(_locked_files):
        file.close()


os.register_at_fork(after_in_child=_close_locked_files)


def sync_entries(folder: str) -> None:
    """Makes a new file's name durable, and those of the folders above it, which may be as new."""
    path = Path(folder).resolve()
    for each in (path, *path.parents):
        try:
            descriptor = os.open(each, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            # Some folders cannot be opened, and some file systems cannot sync one.
            if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                raise


def host_id() -> str:
    return xxh3_64_hexdigest(socket.gethostname().encode())
