"""The rule that also drops records which are similar to a kept one."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_dedup.errors import DigestError, SetupError
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.hashing.sketches import BINS, SKETCH_BYTES, band_layout, bins_needed, similarity_of
from torch_dedup.index.base import Rule, Verdict
from torch_dedup.tables import bands
from torch_dedup.tables.bands import COUNT, ENTERED, LINE_BYTES, RECORDS_PER_LINE
from torch_dedup.tables.digest_tables import Integers, as_digests
from torch_dedup.tables.pieces import zeroed

MOST_RECORDS = 2**32 - 2
_FIRST_CAPACITY = 1 << 12
_SMALL = 1 << 20  # A table of fewer records grows in larger steps.
_STEP = 1 << 18  # Records entered between two chances to be interrupted.
_TEMPLATE_MARGIN = 0.05


class Partners(NamedTuple):
    """For each record, the kept record in whose favour it is dropped."""

    numbers: Integers  # In the order of keeping, from 0. It is -1 for a record that is not dropped.
    similarities: NDArray[np.float64]  # Estimated. It is 1 for an equal record, and 0 where there is no partner.


def check_threshold(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0.5 <= float(value) <= 1:
        raise SetupError(
            f"near must be a similarity from 0.5 to 1, not {value!r}. 0.8 is usual, and a lower one drops more."
        )
    return float(value)


class Near(Rule):
    """Keeps a record unless it equals a kept one, or their sketches are at least `threshold` similar.

    A forked child gets none of its memory, and must not use it.
    """

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold = check_threshold(threshold)
        band_bytes, self._orders = band_layout(threshold)
        self._keys = np.zeros(bands.AHEAD * (len(self._orders) + 1), np.int64)
        self._header = header = np.zeros(bands.HEADER_FIELDS, np.int64)
        header[bands.BANDS], header[bands.BAND_BYTES] = len(self._orders), band_bytes
        header[bands.ORDERS], header[bands.KEYS] = self._orders.ctypes.data, self._keys.ctypes.data
        header[bands.NEEDED] = bins_needed(threshold)
        header[bands.MOST_NEEDED] = bins_needed(threshold + min(_TEMPLATE_MARGIN, (1 - threshold) / 3))
        header[bands.RELATED] = bins_needed(threshold - 0.3)
        self._capacity = 0
        self._sketches, self._digests = np.empty((0, SKETCH_BYTES), np.uint8), np.empty(0, np.uint64)

    def __len__(self) -> int:
        return self._header.item(COUNT)

    def __reduce__(self) -> Any:
        raise TypeError("A Near rule holds addresses, so it cannot be copied. Make another and `load` it.")

    def load(self, blocks: Iterable[Fingerprints], expected: int) -> None:
        # With some room to spare, so that the first new record does not build the table again.
        self._make_room(len(self) + expected + expected // 4)
        for block in filter(len, blocks):
            digests, sketches = _columns(block)
            start, stop = len(self), len(self) + len(block)
            self._make_room(stop)
            self._digests[start:stop], self._sketches[start:stop] = digests, sketches
            self._header[COUNT] = stop
        self._make_room(len(self))

    def admit(self, records: Fingerprints, wanted: int) -> Verdict:
        return self._judge(records, max(0, min(wanted, len(records))), True)[0]

    def preview(self, records: Fingerprints) -> Verdict:
        return self._judge(records, len(records), False)[0]

    def partners(self, records: Fingerprints) -> Partners:
        """Judges as `preview` does. After `admit`, a record that was kept is its own partner."""
        return _partners(self._judge(records, len(records), False)[1])

    def admit_with_partners(self, records: Fingerprints) -> tuple[Verdict, Partners]:
        """`admit` for all the records. Each partner was kept before the record that it displaces."""
        verdict, found = self._judge(records, len(records), True)
        return verdict, _partners(found)

    def release(self, records: Fingerprints) -> None:
        """The records must be the ones that were kept last, in any order."""
        count = len(self)
        newest = self._digests[max(0, count - len(records)) : count]
        if not np.array_equal(np.sort(newest), np.sort(records.digests)):
            raise SetupError(
                "With near=, batches are rolled back newest first, because a later record may have been judged "
                "against an earlier one. Roll back the later batches first."
            )
        self._make_room(count)
        bands.remove_newest(self._header, len(records))

    def _judge(self, records: Fingerprints, wanted: int, add: bool) -> tuple[Verdict, Integers]:
        digests, sketches = _columns(records)
        self._make_room(len(self) + wanted * add)
        found = np.empty((4, len(digests)), np.int64)
        kept, near = bands.judge(self._header, digests, sketches, wanted, add, found)
        return Verdict(found[0, :kept], found[1, :near]), found

    def _make_room(self, total: int) -> None:
        """Afterwards `total` records fit, and all that are stored have their entries."""
        if total >= self._capacity:
            self._grow(total)
        header = self._header
        while header.item(ENTERED) < header.item(COUNT):
            bands.enter_stored(header, min(header.item(ENTERED) + _STEP, len(self)))

    def _grow(self, total: int) -> None:
        if total >= MOST_RECORDS:
            raise MemoryError(f"With near=, at most {MOST_RECORDS - 1:,} records can be kept, not {total:,}.")
        factor = 4 if self._capacity < _SMALL else 2
        capacity = min(max(total + 1, factor * self._capacity, _FIRST_CAPACITY), MOST_RECORDS)
        lines, count, header = -(-capacity // RECORDS_PER_LINE), len(self), self._header.copy()
        sizes = (len(self._orders) + 1) * lines * LINE_BYTES, capacity * SKETCH_BYTES, capacity * 8, capacity
        try:
            memory = [zeroed(size, huge=size >= 4 << 20, inherit=False) for size in sizes]
        except MemoryError as error:
            raise MemoryError(
                f"No memory to compare {capacity:,} records. With near={self.threshold}, allow "
                f"{(2 * sizes[0] + sum(sizes[1:])) // capacity} bytes a kept record."
            ) from error
        header[bands.ENTRIES :] = [array.ctypes.data for array in memory]
        header[bands.LINES], header[bands.NUMBER_MASK], header[ENTERED] = lines, 2 ** capacity.bit_length() - 1, 0
        # New pages cost nothing until they are touched. The old entries go first, so the copy makes no peak.
        self._capacity, self._memory = 0, memory
        sketches, digests = memory[1].reshape(-1, SKETCH_BYTES), memory[2].view(np.uint64)
        sketches[:count], digests[:count] = self._sketches[:count], self._digests[:count]
        self._sketches, self._digests, self._header, self._capacity = sketches, digests, header, capacity


def _columns(records: Fingerprints) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
    digests, sketches = as_digests(records.digests), records.sketches
    if sketches is None and not len(digests):
        sketches = np.empty((0, SKETCH_BYTES), np.uint8)
    if sketches is None or sketches.shape != (len(digests), SKETCH_BYTES) or sketches.dtype != np.uint8:
        raise DigestError(f"With near=, each record needs a sketch: a row of {SKETCH_BYTES} uint8 values.")
    return digests, np.ascontiguousarray(sketches)


def _partners(found: Integers) -> Partners:
    return Partners(found[2], similarity_of(np.minimum(found[3], BINS)))
