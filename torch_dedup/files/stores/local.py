"""Files in local or mounted folders."""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from threading import Event

import xxhash

from torch_dedup.errors import SourceError
from torch_dedup.files.entry import Changed, Entry, FileError, encode
from torch_dedup.files.locations import inside, is_plain
from torch_dedup.files.signatures import PREFIX_BYTES
from torch_dedup.files.stores.base import Attributes, Missing, OnOther, Store, Taken

READ_BYTES = 120 << 10  # Small enough to stay in the CPU's cache, and for malloc to reuse.
STAGING = ".torch-dedup-partial"
# The file system refuses this name, though it would take another.
_BAD_NAME = (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.EXDEV)


def _version(status: os.stat_result) -> str:
    # Tools preserve and forge the modification time, but not the change time.
    return f"{status.st_ctime_ns}:{status.st_mtime_ns}:{status.st_ino}:{status.st_mode}"


def _unreadable(error: OSError) -> FileError:
    return Changed() if isinstance(error, FileNotFoundError) else FileError(f"cannot be read: {error.strerror}")


class LocalStore(Store):
    def __init__(self, stop: Event, *, read_links: bool) -> None:
        super().__init__(stop)
        self._read_links = read_links

    def walk(self, root: str, on_other: OnOther) -> Iterator[tuple[bytes, int, str]]:
        if not os.path.exists(root):
            raise Missing(f"There is no file or folder at {root}. Check the path.")
        if not os.path.isdir(root):
            entry = self.stat(root)
            if entry is None:
                raise SourceError(f"{root} is not a regular file or a folder.")
            yield encode(root), entry.size, entry.version
            return
        folders = [root]
        while folders:
            folder = folders.pop()
            try:
                yield from self._list(folder, folders, on_other)
            except OSError as error:
                if folder == root:
                    raise SourceError(f"{root} cannot be listed: {error.strerror}.") from error
                on_other(folder, "skipped", str(_unreadable(error)))

    def _list(self, folder: str, folders: list[str], on_other: OnOther) -> Iterator[tuple[bytes, int, str]]:
        start, follow = inside(folder), self._read_links
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            on_other(folder, "folder", stat.S_IMODE(os.fstat(descriptor).st_mode))
            with os.scandir(descriptor) as children:
                for child in children:
                    location = start + child.name
                    try:
                        if child.is_file(follow_symlinks=follow):
                            status = child.stat(follow_symlinks=follow)
                            yield encode(location), status.st_size, _version(status)
                        elif child.is_symlink():
                            on_other(location, "link", os.readlink(location))
                        elif child.is_dir():
                            folders.append(location)
                        else:
                            on_other(location, "skipped", "is a pipe, socket or device")
                    except OSError as error:
                        on_other(location, "skipped", str(_unreadable(error)))
        finally:
            os.close(descriptor)

    def stat(self, location: str) -> Entry | None:
        try:
            status = os.stat(location, follow_symlinks=self._read_links)
        except OSError as error:
            if error.errno == errno.ENOENT or error.errno in _BAD_NAME:
                return None
            raise _unreadable(error) from error
        return Entry(location, status.st_size, _version(status), {}) if stat.S_ISREG(status.st_mode) else None

    def read(self, entry: Entry, limit: int | None = None) -> Generator[bytes, bool | None, None]:
        """The prefix is a chunk of its own. Sending True ends the reading early, with the usual check."""
        _wait_for_clock_tick(int(entry.version.partition(":")[0]))
        done, end = 0, min(entry.size, limit or entry.size)
        try:
            # O_NONBLOCK: a pipe that has taken the file's place must not hang the job.
            descriptor = os.open(entry.location, os.O_RDONLY | os.O_NONBLOCK)
            try:
                while done < end:
                    chunk = os.read(descriptor, min(end - done, READ_BYTES if done else PREFIX_BYTES))
                    if not chunk:
                        raise Changed
                    done += len(chunk)
                    if (yield chunk):
                        break
                    self.check_stop()
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
                self.count(done)
        except OSError as error:
            raise _unreadable(error) from error
        if status.st_size != entry.size or _version(status) != entry.version:
            raise Changed

    def attributes(self, version: str) -> Attributes:
        _, mtime_ns, _, mode = map(int, version.split(":"))
        return Attributes(mode & 0o777, mtime_ns)

    def can_hold(self, root: str, path: str) -> bool:
        location = inside(root) + path
        # A link on the way may lead anywhere, the source included.
        folder = os.path.dirname(location)
        return is_plain(path) and not path.startswith(f"{STAGING}/") and os.path.realpath(folder) == folder

    def create(
        self, root: str, path: str, chunks: Iterable[bytes], size: int, algorithm: str, attributes: Attributes
    ) -> Entry:
        location = inside(root) + path
        if os.path.lexists(location):
            raise Taken("something else is there")
        with _staged(root, 0o666 if attributes.mode is None else 0o600) as (staged, descriptor):
            written, found = xxhash.xxh3_128(), xxhash.xxh3_128()
            with open(descriptor, "r+b", closefd=False) as file:
                for chunk in chunks:
                    file.write(chunk)
                    written.update(chunk)
                file.flush()
                os.fsync(descriptor)
                file.seek(0)
                while chunk := file.read(READ_BYTES):
                    found.update(chunk)
            if found.digest() != written.digest():
                raise FileError(f"its copy in {root} reads back wrong; check that disk")
            with suppress(PermissionError):  # FAT and some network mounts keep neither.
                if attributes.mtime_ns is not None:
                    os.utime(descriptor, ns=(attributes.mtime_ns, attributes.mtime_ns))
                if attributes.mode is not None:
                    # The copy is ours, and we may have read the source through its group's rights.
                    os.fchmod(descriptor, attributes.mode & 0o777 | 0o400)
            with _naming():
                _make_folder(os.path.dirname(location))
                _publish(staged, location)
            _sync_folder(os.path.dirname(location))
            return Entry(location, size, _version(os.fstat(descriptor)), {})

    def create_folder(self, root: str, path: str, mode: int | None) -> None:
        folder = inside(root) + path if path else root
        if os.path.isdir(folder):
            return
        with _naming():
            _make_folder(folder, 0o777 if mode is None else mode & 0o777 | 0o700)
        if mode is not None:
            # The umask has had its say in mkdir. A group that the parent hands down stays handed down.
            with suppress(PermissionError):
                os.chmod(folder, mode & 0o3777 | 0o700 | os.stat(folder).st_mode & stat.S_ISGID)

    def create_link(self, root: str, path: str, target: str) -> None:
        location = inside(root) + path
        if not os.path.islink(location) or os.readlink(location) != target:
            with _naming():
                _make_folder(os.path.dirname(location))
                os.symlink(target, location)

    def tidy(self, root: str) -> None:
        staging = inside(root) + STAGING
        with suppress(OSError):
            for name in os.listdir(staging) if not os.path.islink(staging) else ():
                if name.endswith(".partial"):
                    # A live writer holds the lock.
                    with suppress(OSError), open(f"{staging}/{name}", "rb") as file:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        os.unlink(file.name)
            os.rmdir(staging)


def limited_by_folders(attributes: Attributes, location: str, levels: int) -> Attributes:
    """Takes away the rights of users who cannot enter the `levels` folders above the file."""
    if (mode := attributes.mode) is None:
        return attributes
    for _ in range(levels):  # The copy may not lie in such folders.
        location = os.path.dirname(location)
        with suppress(OSError):  # Reading the file will tell.
            mode &= 0o700 | (os.stat(location).st_mode & 0o011) * 7
    return attributes._replace(mode=mode)


def _wait_for_clock_tick(changed_ns: int) -> None:
    """A write in the same tick of the file system's clock as the last one would leave the version as it is."""
    tick_ns = 20_000_000 if changed_ns % 1_000_000_000 else 2_000_000_000
    age_ns = time.time_ns() - changed_ns
    if 0 <= age_ns < tick_ns:
        time.sleep((tick_ns - age_ns) / 1e9)


@contextmanager
def _naming() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _BAD_NAME:
            raise Taken(f"cannot be written under that name: {error.strerror}") from error
        raise


@contextmanager
def _staged(root: str, mode: int) -> Iterator[tuple[str, int]]:
    staging = inside(root) + STAGING
    while True:  # Another worker's `tidy` may remove the folder, or the file before we lock it.
        _make_folder(staging)
        staged = f"{staging}/{os.urandom(12).hex()}.partial"
        with suppress(FileNotFoundError):
            descriptor = os.open(staged, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            with suppress(OSError):  # Without locks, `tidy` removes nothing.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.path.exists(staged):
                break
            os.close(descriptor)
    try:
        yield staged, descriptor
    finally:
        with suppress(FileNotFoundError):
            os.unlink(staged)
        os.close(descriptor)


def _publish(staged: str, location: str) -> None:
    try:
        os.link(staged, location)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # No hard links here. A rename would overwrite, so win the name first.
        os.close(os.open(location, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        os.rename(staged, location)
    else:
        os.unlink(staged)


def _make_folder(folder: str, mode: int = 0o777) -> None:
    missing = []
    while not os.path.isdir(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        try:
            os.mkdir(folder, mode if folder == missing[0] else 0o777)
        except FileExistsError:
            if os.path.lexists(folder) and not os.path.isdir(folder):
                raise
        _sync_folder(os.path.dirname(folder))


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
