"""Columns of encoded values that point at their payloads, and the ways to combine and hash them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing import frame_kernels, native
from torch_dedup.hashing.format import HEADER_SIZE
from torch_dedup.hashing.native import address_of, scratch
from torch_dedup.hashing.packing import canonical_floats
from torch_dedup.hashing.values import name_frame

Ints = NDArray[np.int64]


@dataclass
class Frames:
    """A tag and a payload for each row. Payloads stay where they are, in Arrow's buffers if they can."""

    tags: NDArray[np.uint8]
    addresses: Ints
    sizes: Ints
    owners: list[Any]  # Keeps the payloads' memory alive.

    def __len__(self) -> int:
        return len(self.tags)

    @classmethod
    def nulls(cls, count: int) -> "Frames":
        return cls(np.zeros(count, np.uint8), np.zeros(count, np.int64), np.zeros(count, np.int64), [])

    @classmethod
    def between(cls, tag: int, bounds: Ints, owner: Any) -> "Frames":
        """Payloads that lie end to end, between these addresses."""
        return cls(np.full(len(bounds) - 1, tag, np.uint8), bounds[:-1], bounds[1:] - bounds[:-1], [owner])

    @classmethod
    def of_rows(cls, tag: int, array: NDArray[Any]) -> "Frames":
        """The bytes of each of an array's rows."""
        array = np.ascontiguousarray(array)
        return cls.between(tag, steps(address_of(array), array[:1].nbytes, len(array)), array)

    @classmethod
    def of_payloads(cls, tag: int, payloads: list[bytes]) -> "Frames":
        data = np.frombuffer(b"".join(payloads), np.uint8)
        sizes = np.fromiter(map(len, payloads), np.int64, len(payloads))
        return cls.between(tag, running_total(sizes, address_of(data)), data)

    def take(self, rows: NDArray[Any]) -> "Frames":
        return Frames(self.tags[rows], self.addresses[rows], self.sizes[rows], list(self.owners))

    def put(self, rows: NDArray[Any], other: "Frames") -> None:
        self.tags[rows], self.addresses[rows], self.sizes[rows] = other.tags, other.addresses, other.sizes
        self.owners += other.owners

    def blank(self, rows: NDArray[np.bool_], tag: int = fmt.NULL) -> None:
        self.tags[rows], self.sizes[rows] = tag, 0


def steps(start: int, step: int, count: int) -> Ints:
    """The bounds of `count` equal runs."""
    return np.arange(count + 1, dtype=np.int64) * step + start


def running_total(sizes: NDArray[Any], start: int = 0) -> Ints:
    """The bounds of runs of these sizes."""
    return np.cumsum(np.concatenate(([start], sizes), dtype=np.int64))


def hash_values(values: Frames, seed: int = 0) -> NDArray[np.uint64]:
    memory = scratch(HEADER_SIZE + int(values.sizes.max(initial=0)))
    digests = np.empty(len(values), np.int64)
    frame_kernels.hash_values(
        values.tags, values.addresses, values.sizes, address_of(memory), native.XXH3, seed, digests
    )
    return digests.view(np.uint64)


def hash_fields(fields: Sequence[Frames], names: Sequence[str] | None = None, seed: int = 0) -> NDArray[np.uint64]:
    """The digests of a key's columns, or with `names`, of the mappings that they form."""
    results, _ = _join(fields, names, native.XXH3, seed)
    return results.view(np.uint64)


def join_fields(tag: int, fields: Sequence[Frames], names: Sequence[str] | None = None) -> Frames:
    ends, memory = _join(fields, names, 0)
    return Frames.between(tag, np.concatenate(([address_of(memory)], ends)), memory)


def _join(
    fields: Sequence[Frames], names: Sequence[str] | None, xxh3: int, seed: int = 0
) -> tuple[Ints, NDArray[np.uint8]]:
    heads = [name_frame(name) for name in names or ()]
    if heads:
        fields = [fields[index] for index in sorted(range(len(heads)), key=heads.__getitem__)]
        heads.sort()
    joined_heads = np.frombuffer(b"".join(heads), np.uint8)
    bounds = running_total(np.array([len(head) for head in heads], np.int64), address_of(joined_heads))
    tags = np.array([field.tags for field in fields])
    addresses = np.array([field.addresses for field in fields])
    sizes = np.array([field.sizes for field in fields])
    overhead = len(joined_heads) + HEADER_SIZE * (len(fields) + 1)
    results = np.empty(tags.shape[1], np.int64)
    size = sizes.max(axis=1, initial=0).sum() + overhead if xxh3 else sizes.sum() + overhead * len(results)
    memory = scratch(int(size))
    frame_kernels.join_fields(
        tags, addresses, sizes, bounds if heads else bounds[:0], address_of(memory), xxh3, seed, results
    )
    return results, memory


def pack_grids(numbers: NDArray[Any], offsets: Ints, inner_shape: Sequence[int]) -> Frames | None:
    """Rows of numbers that share a shape past the first axis. None if an integer is too wide to pack."""
    if numbers.dtype == np.uint64 and numbers.max(initial=0) >= 2**63:
        return None
    rows = _pack_numbers(numbers, offsets)
    if inner_shape:
        lengths = np.diff(offsets) // math.prod(inner_shape)
        shapes = np.column_stack([lengths, np.tile(inner_shape, (len(lengths), 1))])
        rows = join_fields(fmt.GRID, [Frames.of_rows(fmt.INT64S, shapes), rows])
        rows.blank(lengths == 0, fmt.SEQUENCE)
    return rows


def _pack_numbers(numbers: NDArray[Any], offsets: Ints) -> Frames:
    if numbers.dtype.kind == "f":
        tag, numbers = fmt.FLOATS, canonical_floats(numbers)
    elif numbers.dtype.kind == "b":
        tag, numbers = fmt.BOOLS, numbers.view(np.uint8) != 0
    elif numbers.dtype == np.uint8:
        tag = fmt.UINT8S
    elif np.can_cast(numbers.dtype, np.int32):
        tag, numbers = fmt.INT32S, numbers.astype(np.int32, copy=False)
    else:
        tag, numbers = fmt.INT64S, numbers if numbers.itemsize == 8 else numbers.astype(np.int64)
    rows = Frames.between(tag, offsets * numbers.itemsize + address_of(numbers), numbers)
    if tag in (fmt.INT32S, fmt.INT64S):
        repack = frame_kernels.pack_int32s if tag == fmt.INT32S else frame_kernels.pack_int64s
        rows.owners.append(memory := scratch(numbers.nbytes // 2))
        repack(rows.tags, rows.addresses, rows.sizes, address_of(memory))
    rows.blank(rows.sizes == 0, fmt.SEQUENCE)
    return rows


def join_items(items: Frames, offsets: Ints) -> Frames:
    """Sequences of any items."""
    ends, memory = _join([items], None, 0)
    rows = Frames.between(fmt.SEQUENCE, np.concatenate(([address_of(memory)], ends))[offsets], memory)
    if ((items.tags >= fmt.INT) & (items.tags <= fmt.GRID) & (items.tags != fmt.SEQUENCE)).any():
        columns = items.tags, items.addresses, items.sizes, offsets
        tags, sizes = np.zeros(len(rows), np.uint8), np.zeros(len(rows), np.int64)
        frame_kernels.plan_stacks(*columns, tags, sizes)
        memory = scratch(int(sizes.sum()))
        frame_kernels.write_stacks(*columns, tags, address_of(memory))
        stacks = Frames(tags, running_total(sizes, address_of(memory))[:-1], sizes, [memory])
        rows.put(tags != 0, stacks.take(tags != 0))
    return rows
