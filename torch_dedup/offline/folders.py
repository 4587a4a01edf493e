"""A folder on a disk or in an object store, for a job's work and for its output."""

import fcntl
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_64

from torch_dedup.errors import SetupError
from torch_dedup.sources.formats.storage import locate


class ByteRange(NamedTuple):
    name: str
    start: int
    stop: int


class Folder(ABC):
    """Names are relative to the folder, and may have slashes. The folder is made with its first file."""

    def __init__(self, location: str, storage_options: Mapping[str, Any]) -> None:
        self.location, self._options = location, storage_options

    @staticmethod
    def at(location: str, storage_options: Mapping[str, Any]) -> "Folder":
        location = location.removeprefix("file://")
        if "://" not in location:
            return LocalFolder(os.path.abspath(os.path.expanduser(location)), {})
        if "::" in location or set(location) & set("*?["):  # fsspec would take these for a pattern when it deletes.
            raise SetupError(f"A URL that is written to must be plain, without *, ?, [ or ::, and is {location}.")
        return RemoteFolder(location.rstrip("/"), storage_options)

    def path(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    def child(self, name: str) -> "Folder":
        return type(self)(self.path(name), self._options)

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self.open(name) as file:
            return file.read()
        return None

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[BinaryIO]: ...

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Readers see the file only once it is closed."""

    @abstractmethod
    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]: ...

    @abstractmethod
    def checksum(self, name: str) -> int | None:
        """A number that shows whether a file survived a crash whole. None if there is no such file."""

    @abstractmethod
    def kind(self, name: str) -> str | None:
        """One of "file", "directory" and None."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of all files, at any depth."""

    @abstractmethod
    def publish(self, name: str, folder: "Folder", new_name: str) -> None:
        """Makes a file appear, whole and durable, in another folder of the same store."""

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @abstractmethod
    def remove_all(self) -> None: ...

    def lock(self) -> AbstractContextManager[object]:
        """Raises `BlockingIOError` if another process has the lock. Object stores have none."""
        return nullcontext()


class LocalFolder(Folder):
    def open(self, name: str) -> BinaryIO:
        return open(self.path(name), "rb")

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        os.makedirs(self.location, exist_ok=True)
        unfinished = self.path(f".{uuid.uuid4().hex}")  # A task that is retried may still be running elsewhere.
        try:
            with open(unfinished, "wb") as file:
                yield file
            os.replace(unfinished, self.path(name))
        finally:
            with suppress(FileNotFoundError):
                os.remove(unfinished)

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        parts = []
        for name, start, stop in ranges:
            with open(self.path(name), "rb", buffering=0) as file:
                parts.append(os.pread(file.fileno(), stop - start, start))
        return parts

    def checksum(self, name: str) -> int | None:
        # Reading a file back from the page cache costs far less than waiting for the disk.
        state = xxh3_64()
        with suppress(FileNotFoundError), self.open(name) as file:
            while block := file.read(1 << 18):
                state.update(block)
            return state.intdigest()
        return None

    def kind(self, name: str) -> str | None:
        return "directory" if os.path.isdir(self.path(name)) else "file" if os.path.exists(self.path(name)) else None

    def names(self) -> list[str]:
        tree = os.walk(self.location, followlinks=True)  # A file behind a link can be overwritten too.
        paths = (os.path.join(folder, name) for folder, _, names in tree for name in names)
        return [os.path.relpath(path, self.location) for path in paths]

    def publish(self, name: str, folder: Folder, new_name: str) -> None:
        with open(self.path(name), "rb") as file:
            os.fsync(file.fileno())  # Or a power cut could leave a short file under the final name.
        os.makedirs(os.path.dirname(folder.path(new_name)), exist_ok=True)
        os.replace(self.path(name), folder.path(new_name))

    def remove(self, name: str) -> None:
        os.remove(self.path(name))

    def remove_all(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.location)

    @contextmanager
    def lock(self) -> Iterator[None]:
        os.makedirs(self.location, exist_ok=True)
        with open(self.path("lock"), "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield


class RemoteFolder(Folder):
    def open(self, name: str) -> AbstractContextManager[BinaryIO]:
        filesystem, path = self._locate(name)
        file: AbstractContextManager[BinaryIO] = filesystem.open(path, "rb")
        return file

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        filesystem, path = self._locate(name)
        file: AbstractContextManager[BinaryIO] = filesystem.open(path, "wb")
        return file

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        filesystem, folder = self._locate("")
        paths = [f"{folder.rstrip('/')}/{each.name}" for each in ranges]
        parts = filesystem.cat_ranges(paths, [each.start for each in ranges], [each.stop for each in ranges])
        for part in parts:
            if isinstance(part, Exception):  # Some file systems return errors even when asked to raise them.
                raise part
        return list(parts)

    def checksum(self, name: str) -> int | None:
        info = self._info(name)
        return None if info is None else int(info["size"])  # A store checks an object's content itself.

    def kind(self, name: str) -> str | None:
        info = self._info(name)
        return None if info is None else str(info["type"])

    def names(self) -> list[str]:
        filesystem, folder = self._locate("")
        return [path[len(folder.rstrip("/")) + 1 :] for path in filesystem.find(folder) if not path.endswith("/")]

    def publish(self, name: str, folder: Folder, new_name: str) -> None:
        filesystem, path = self._locate(name)
        filesystem.cp_file(path, locate(folder.path(new_name), self._options)[1])

    def remove(self, name: str) -> None:
        filesystem, path = self._locate(name)
        filesystem.rm_file(path)

    def remove_all(self) -> None:
        filesystem, folder = self._locate("")
        if paths := filesystem.find(folder):
            filesystem.rm(paths)

    def _info(self, name: str) -> Any:
        filesystem, path = self._locate(name)
        with suppress(FileNotFoundError):
            return filesystem.info(path)
        return None

    def _locate(self, name: str) -> tuple[Any, str]:
        # A file system cannot be kept, because it does not survive a fork. Nor can its listings: others write too.
        filesystem, path = locate(self.path(name), self._options)
        filesystem.invalidate_cache()
        return filesystem, path
