"""A stand-in for the `os` that the writer uses: a disk that can fill up, fail a sync, or lose power."""

import errno
import os
import shutil
import stat
from pathlib import Path


class Disk:
    def __init__(self, root):
        self.root = Path(root)
        self.free = None  # Bytes left, if there is a limit.
        self.failing_syncs = 0
        self.calls = 0
        self._synced_bytes = {}
        self._synced_names = {}
        self._paths = {}

    def __getattr__(self, name):
        return getattr(os, name)

    def open(self, path, *arguments):
        self.calls += 1
        descriptor = os.open(path, *arguments)
        self._paths[descriptor] = Path(path)
        return descriptor

    def pwrite(self, descriptor, data, offset):
        self.calls += 1
        if self.free is not None:
            data = data[: self.free + max(os.fstat(descriptor).st_size - offset, 0)]
            if not len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.free -= max(offset + len(data) - os.fstat(descriptor).st_size, 0)
        return os.pwrite(descriptor, data, offset)

    def fsync(self, descriptor):
        self.calls += 1
        path = self._paths[descriptor]
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            self._synced_names[path] = set(os.listdir(path))
        elif self.failing_syncs:
            # As Linux does: the pages are dropped, and the next sync has nothing to complain of.
            self.failing_syncs -= 1
            path.write_bytes(self._synced_bytes.get(path, b"").ljust(path.stat().st_size, b"\0"))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        else:
            self._synced_bytes[path] = os.pread(descriptor, os.fstat(descriptor).st_size, 0)

    def after_power_cut(self, target, random=None):
        """Copies what survives to `target`: only what was synced, or with `random` some of the rest too."""
        shutil.rmtree(target, ignore_errors=True)
        self._copy(self.root, target, random)

    def _copy(self, folder, target, random):
        target.mkdir()
        for path in sorted(folder.iterdir()):
            if path.name not in self._synced_names.get(folder, ()) and not (random and random.random() < 0.7):
                continue
            if path.is_dir():
                self._copy(path, target / path.name, random)
                continue
            data = self._synced_bytes.get(path, b"")
            if random:
                rest = path.read_bytes()[len(data) :]
                cut = random.randint(0, len(rest))
                data += random.choice([rest[:cut], rest[:cut].ljust(len(rest), b"\0"), bytes(cut) + rest[cut:]])
            (target / path.name).write_bytes(data)
