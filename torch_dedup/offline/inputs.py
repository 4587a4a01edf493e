"""The files of a scan or a copy, as numbered pieces."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import SetupError
from torch_dedup.hashing import Key, check_key
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.file_source import FileSource, PathLike
from torch_dedup.tables import DigestSet
from torch_dedup.threads import count_cores

Files = FileSource | PathLike | Iterable[PathLike]


class Several(list[Any]):
    """Several things to exclude. A plain list would be read as records."""


class Inputs:
    def __init__(self, files: Files, key: Key, exclude: Any, threads: int | None) -> None:
        check_key(key)
        if threads is not None and threads < 1:
            raise SetupError(f"threads= must be at least 1, not {threads}.")
        self.threads = threads or count_cores()
        self.source = files if isinstance(files, FileSource) else FileSource(files)
        self.pieces = self.source.pieces()
        self.paths = [file.path for file in self.source.files]
        numbers = {path: number for number, path in enumerate(self.paths)}
        self.file_of_piece = [numbers[file.path] for file, _ in self.pieces]
        self.exclude = exclude if isinstance(exclude, Several) else Several([] if exclude is None else [exclude])
        self._excluded = [self._load(each, key) for each in self.exclude]

    def read(self, piece: int, needed: list[str] | None = None) -> Iterator[Chunk]:
        return self.source.read_piece(*self.pieces[piece], needed)

    def first_chunk(self) -> Chunk | None:
        return next((chunk for piece in range(len(self.pieces)) for chunk in self.read(piece)), None)

    def excluded(self, digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
        found = np.zeros(len(digests), np.bool_)
        for each in self._excluded:
            found |= each.contains(digests)
        return found

    def _load(self, exclude: Any, key: Key) -> DigestSet:
        from torch_dedup.sources.exclusion import Exclusion
        from torch_dedup.sources.kinds import check_comparable

        exclusion = Exclusion(exclude, key, renamed=True)
        if exclusion.kinds and (chunk := self.first_chunk()):
            chunk.digests(key)  # A missing column is reported with its file.
            check_comparable(chunk, key, exclusion.kinds)
        return exclusion.digests

    @contextmanager
    def progress(self, label: str, shown: bool) -> Iterator[Callable[[int, int], None]]:
        """A function to call with the piece being read and the number of records so far."""
        if not shown:
            yield lambda piece, records: None
            return
        from tqdm import tqdm

        counts = Counter(self.file_of_piece)
        sizes = (self.source.files[file].size // counts[file] for file in self.file_of_piece)
        done = list(accumulate(sizes, initial=0))
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(total=done[-1], desc=label, bar_format=layout, leave=False, miniters=0) as bar:

            def advance(piece: int, records: int) -> None:
                bar.set_postfix_str(f"{records:,} records", refresh=False)
                bar.update(done[piece] - bar.n)

            yield advance
