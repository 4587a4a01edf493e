"""The folder in which a copy grows, and from which it resumes.

It holds three files that are only appended to: `output`; `ledger`, with each input record's digest and fate;
and `journal`, a line of JSON for the job and then one for each segment. Nothing is synced. Instead a resume
trusts only the segments whose checksum still holds, which covers a crash of the machine too.
"""

import base64
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from torch_dedup.errors import SetupError
from torch_dedup.offline.outputs import Encoded

KEPT, DUPLICATE, EXCLUDED = range(3)


class Ledger(NamedTuple):
    """Some input records. A segment's are stored as all the digests, then all the fates."""

    digests: NDArray[np.uint64]
    fates: NDArray[np.uint8]

    def count_fates(self) -> list[int]:
        return [int(np.count_nonzero(self.fates == fate)) for fate in (KEPT, DUPLICATE, EXCLUDED)]


class Segment(NamedTuple):
    piece: int  # Reading goes on in this piece,
    row: int  # at this row.
    records: list[tuple[int, int]]  # File numbers, and how many records each gave.
    size: int = 0
    footer: str = ""
    checksum: int = 0


def seal(segment: Segment, ledger: Ledger, encoded: Encoded) -> Segment:
    segment = segment._replace(size=len(encoded.data), footer=base64.b64encode(encoded.footer).decode())
    checksum = xxh3_64(json.dumps(segment[:-1]).encode())
    for data in ledger.digests.data, ledger.fates.data, encoded.data:
        checksum.update(data)
    return segment._replace(checksum=checksum.intdigest())


class Journal(ExitStack):
    def __init__(self, target: Path) -> None:
        super().__init__()
        self.folder = self.folder_for(target)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.output_path = self.folder / "output"
        self.segments: list[Segment] = []
        self._journal = self.enter_context(open(self.folder / "journal", "a+b"))  # noqa: SIM115
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise SetupError(f"Another copy is writing {target}. Wait for it, or choose another name.") from None
        self._output = self.enter_context(open(self.output_path, "a+b"))  # noqa: SIM115
        self._ledger = self.enter_context(open(self.folder / "ledger", "a+b"))  # noqa: SIM115

    @staticmethod
    def folder_for(target: Path) -> Path:
        return target.with_name(f".{target.name}.partial")  # Hidden, so that it is never read as data.

    def job(self) -> Any:
        """What the files here were begun for, or None."""
        self._journal.seek(0)
        return _parse(self._journal.readline())

    def resume(self, job: Any, head: bytes, replay: Callable[[Ledger], bool]) -> None:
        """Keeps this job's segments up to the first that is damaged, or that `replay` refuses."""
        self.segments = []
        self._ledger.seek(0)
        self._output.seek(0)
        if self.job() != job or self._output.read(len(head)) != head:
            for file, start in (self._journal, _line(job)), (self._ledger, b""), (self._output, head):
                file.truncate(0)
                file.write(start)
                file.flush()
            return
        files = self._journal, self._ledger, self._output
        ends = [file.tell() for file in files]
        while (fields := _parse(self._journal.readline())) is not None:
            segment = Segment(*fields)
            ledger = self._next_ledger(segment)
            encoded = Encoded(memoryview(self._output.read(segment.size)), base64.b64decode(segment.footer))
            if seal(segment, ledger, encoded) != segment or not replay(ledger):
                break
            self.segments.append(segment)
            ends = [file.tell() for file in files]
        for file, end in zip(files, ends, strict=True):
            file.truncate(end)

    def append(self, segment: Segment, ledger: Ledger, encoded: Encoded) -> None:
        self._output.write(encoded.data)
        self._ledger.writelines(column.data for column in ledger)
        self._journal.write(_line(segment))
        for file in self._output, self._ledger, self._journal:
            file.flush()
        if hasattr(os, "posix_fadvise"):
            # Sends the output to the disk as it grows, so that it neither evicts the input nor delays the last sync.
            os.posix_fadvise(self._output.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.segments.append(segment)

    def footers(self, offset: int) -> list[tuple[int, bytes]]:
        """Each segment's offset and footer, if the first starts at `offset`."""
        placed = []
        for segment in self.segments:
            placed.append((offset, base64.b64decode(segment.footer)))
            offset += segment.size
        return placed

    def read_ledger(self) -> Iterator[Ledger]:
        self._ledger.seek(0)
        return map(self._next_ledger, self.segments)

    def _next_ledger(self, segment: Segment) -> Ledger:
        """Short if the file is, which the segment's checksum then shows."""
        rows = sum(count for _, count in segment.records)
        digests, fates = self._ledger.read(8 * rows), self._ledger.read(rows)
        return Ledger(np.frombuffer(digests, np.uint64, len(digests) // 8), np.frombuffer(fates, np.uint8))

    def finish_output(self, tail: bytes) -> None:
        self._output.write(tail)
        self._output.flush()
        os.fsync(self._output.fileno())  # Or a power cut could leave a short file under the final name.

    def publish(self, target: Path) -> None:
        os.replace(self.output_path, target)
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.folder)


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
