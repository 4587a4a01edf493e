"""A set, a counter and a map of digests, on one SwissTable. One thread at a time may use each."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torch_dedup.errors import DigestError
from torch_dedup.tables.pieces import PIECE_DIGESTS, Pieces
from torch_dedup.tables.probing import CAPACITY, DONE, FULL, SIZE, Op, select, walker
from torch_dedup.threads import Pool, count_cores

Digests = NDArray[np.uint64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

MOST_DIGESTS = 1 << 35
_FIRST_CAPACITY = 1024
_SHARED_BLOCK = 1 << 16
_MOST_THREADS = 8  # Each looks through every block for its share.
_UINT64 = np.dtype(np.uint64)
_NO_OUTPUT = np.empty(0, np.int64)


def as_digests(digests: Digests) -> Digests:
    """`digests` as the kernels read them. Nothing is cast: NumPy turns lists of large ints into floats."""
    if isinstance(digests, np.ndarray) and digests.dtype == _UINT64 and digests.ndim == 1:
        return np.ascontiguousarray(digests)
    seen = type(digests).__name__
    if isinstance(digests, np.ndarray):
        seen = f"a {digests.ndim}-D {digests.dtype} array"
    raise DigestError(
        f"Digests must be a 1-D uint64 NumPy array, not {seen}. "
        "Use digest_batch(records), or np.array(digests, dtype=np.uint64)."
    )


class _Table:
    _has_values: ClassVar[bool] = True

    def __init__(self, *, inherit: bool = True) -> None:
        self._inherit = inherit
        self._pieces: Pieces | None = None

    def __len__(self) -> int:
        return self._pieces.header.item(SIZE) if self._pieces else 0

    @property
    def nbytes(self) -> int:
        return self._pieces.nbytes if self._pieces else 0

    def clear(self) -> None:
        """Forget everything and give the memory back."""
        self._pieces = None

    def reserve(self, total: int) -> None:
        """Make room for `total` digests in all, counting those already here."""
        total = operator.index(total)
        if total > MOST_DIGESTS:
            raise MemoryError(f"A table holds at most {MOST_DIGESTS:,} digests, not {total:,}.")
        pieces = self._pieces
        if total <= (pieces.header[CAPACITY] if pieces else 0):
            return
        if pieces and pieces.can_split:
            pieces.split_for(total)
        else:
            self._rebuild(max(total, 4 * len(self), _FIRST_CAPACITY), pieces.salt if pieces else 0)

    # The directory holds addresses, which mean nothing to a copy.
    def __getstate__(self) -> tuple[bool, Digests]:
        return self._inherit, self._rows()

    def __setstate__(self, state: tuple[bool, Digests]) -> None:
        self._inherit, rows = state
        self._pieces = None
        self.reserve(rows.shape[1])
        self._put(rows)

    def _walk(self, op: Op, digests: Digests, out: NDArray[Any]) -> int:
        walk = walker(op)
        position = listed = 0
        while True:
            pieces = self._pieces or self._rebuild(_FIRST_CAPACITY, 0)
            status, position, listed = walk(pieces.header, digests, out, position, listed)
            if status == DONE:
                return listed
            if status == FULL:
                # Until it fills a piece, a table grows by rebuilding, so a long call makes room for all its rest.
                self.reserve(max(len(self) + 1, min(len(self) + len(digests) - position, PIECE_DIGESTS)))
            else:  # These values are not spread like digests, so scramble them from now on.
                self._rebuild(pieces.header.item(CAPACITY), pieces.salt + 1)

    def _answers(self, op: Op, digests: Digests, dtype: type[np.generic]) -> NDArray[Any]:
        digests = as_digests(digests)
        out = np.zeros(len(digests), dtype)
        self._walk(op, digests, out)
        return out

    def _rebuild(self, total: int, salt: int) -> Pieces:
        fresh = type(self)(inherit=self._inherit)
        fresh._pieces = Pieces(total, has_values=self._has_values, inherit=self._inherit, salt=salt)
        for rows in self._pieces.items() if self._pieces else ():
            fresh._put(rows)
        self._pieces = fresh._pieces
        return self._pieces

    def _rows(self) -> Digests:
        none = np.empty((1 + self._has_values, 0), np.uint64)
        return np.concatenate([none, *(self._pieces.items() if self._pieces else ())], axis=1)

    def _put(self, rows: Digests) -> None:
        if self._has_values:
            self._walk(Op.SETDEFAULT, as_digests(rows[0]), rows[1].astype(np.int64))
        else:
            self._answers(Op.INSERT, rows[0], np.bool_)


class DigestSet(_Table):
    """A set of digests, with room for `expected` of them from the start.

    With `inherit=False` a forked child gets none of its pages, and must not use it.
    """

    _has_values = False

    def __init__(self, expected: int = 0, *, inherit: bool = True) -> None:
        super().__init__(inherit=inherit)
        self.reserve(expected)

    def insert(self, digests: Digests) -> Mask:
        """True where the digest was new. A repeat within the call is not. If it raises, it adds none."""
        digests = as_digests(digests)
        new = np.zeros(len(digests), np.bool_)
        try:
            self._walk(Op.INSERT, digests, new)
        except BaseException:  # Out of memory, or interrupted: the caller never learns which were new.
            self.remove(digests[new])
            raise
        return new

    def load(self, blocks: Iterable[Digests]) -> None:
        """Insert all these, on several cores, while the next block is fetched. If it raises, drop the set."""
        blocks, threads = map(as_digests, blocks), min(count_cores(), _MOST_THREADS)
        with Pool(threads, thread_name_prefix="torch-dedup-load") as pool:
            block = next(blocks, None)
            while block is not None:
                pieces, jobs = self._pieces, []
                if pieces and len(block) >= _SHARED_BLOCK and len(self) + len(block) <= pieces.header[CAPACITY]:
                    jobs = [pool.submit(_insert_share, pieces.header, block, *each) for each in pieces.shares(threads)]
                following = next(blocks, None)
                outcomes = [job.result() for job in jobs]
                if pieces:
                    pieces.header[SIZE] += sum(added for _, added in outcomes)
                if not outcomes or not all(done for done, _ in outcomes):
                    self.insert(block)  # Only one thread may grow or rebuild the table.
                block = following

    def insert_until(self, digests: Digests, wanted: int) -> Integers:
        """Insert in order, stop right after the `wanted`-th new digest, and return the new ones' indices."""
        digests = as_digests(digests)
        if wanted <= 0:
            return _NO_OUTPUT
        indices = np.empty(wanted if wanted < len(digests) else len(digests), np.int64)
        listed = self._walk(Op.INSERT_UNTIL, digests, indices)
        return indices if listed == wanted else indices[:listed]

    def blocks(self) -> Iterator[Digests]:
        """All the digests, in no particular order."""
        return (rows[0] for rows in (self._pieces.items() if self._pieces else ()))

    def contains(self, digests: Digests) -> Mask:
        return self._answers(Op.CONTAINS, digests, np.bool_)

    def remove(self, digests: Digests) -> None:
        """Remove those of `digests` that are here."""
        self._walk(Op.REMOVE, as_digests(digests), _NO_OUTPUT)


def _insert_share(header: Integers, digests: Digests, first: int, end: int) -> tuple[bool, int]:
    """Whether it got through, and how many it added. A probe never leaves its piece, so shares need no lock."""
    own, share = header.copy(), np.empty(len(digests), np.uint64)
    share = share[: select(own, digests, first, end, share)]
    status, _, _ = walker(Op.INSERT)(own, share, np.empty(len(share), np.bool_), 0, 0)
    return status == DONE, own.item(SIZE) - header.item(SIZE)


class DigestCounter(_Table):
    """How often each digest was added. A digest whose count is 0 is not stored."""

    def add(self, digests: Digests) -> Integers:
        """Add one for each digest in turn, and return the count before each."""
        return self._answers(Op.ADD, digests, np.int64)

    def subtract(self, digests: Digests) -> Integers:
        """Take one off for each digest in turn, never below 0, and return the count before each."""
        return self._answers(Op.SUBTRACT, digests, np.int64)

    def get(self, digests: Digests) -> Integers:
        return self._answers(Op.GET, digests, np.int64)

    def items(self) -> tuple[Digests, Integers]:
        """The digests and their counts, in no particular order."""
        digests, counts = self._rows()
        return digests, counts.view(np.int64)


class DigestMap(_Table):
    """An int64 for each digest."""

    def setdefault(self, digests: Digests, values: ArrayLike) -> Integers:
        """Store each value whose digest is new, and return the stored value of every digest."""
        return self._lookup(Op.SETDEFAULT, digests, values)

    def get(self, digests: Digests, default: int = -1) -> Integers:
        return self._lookup(Op.GET, digests, default)

    def _lookup(self, op: Op, digests: Digests, otherwise: ArrayLike) -> Integers:
        digests = as_digests(digests)
        out = np.empty(len(digests), np.int64)
        np.copyto(out, otherwise)
        self._walk(op, digests, out)
        return out
