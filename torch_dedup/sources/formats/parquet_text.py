"""Reads Parquet's commonest and costliest column, text under Snappy, with our faster decompressor.

Like the JSON scanner it takes only the usual case. On anything else, damage included, it raises `Unusual`,
and Arrow reads the row group instead. Field numbers are those of parquet.thrift.
"""

import zlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from torch_dedup.kernels import kernel
from torch_dedup.sources.formats import snappy, thrift
from torch_dedup.sources.formats.search import Bytes, copy_bytes, little_endian, varint

Ints = NDArray[np.int32]

MIN_COLUMN_BYTES = 1 << 18
MIN_PAGE_BYTES = 1 << 16  # Below this on average, Python's cost for each page outweighs the gain.
_HEADER_BYTES = 1 << 14
_TYPES = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
_ENCODINGS = {"BIT_PACKED", "PLAIN", "PLAIN_DICTIONARY", "RLE", "RLE_DICTIONARY"}

_SIZE, _STORED_SIZE, _CRC, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 4, 5, 7, 8  # Of PageHeader.
_COUNT, _ENCODING, _LEVEL_ENCODING = 1, 2, 3  # Of DataPageHeader; the first two of DictionaryPageHeader too.
_V2_ENCODING, _V2_LEVEL_BYTES, _V2_REPETITION_BYTES, _V2_IS_COMPRESSED = 4, 5, 6, 7
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8


class Unusual(Exception):
    pass


def suits(field: pa.Field, column: pq.ColumnChunkMetaData) -> bool:
    return (
        field.type in _TYPES
        and (column.physical_type, column.compression) == ("BYTE_ARRAY", "SNAPPY")
        and column.total_uncompressed_size >= MIN_COLUMN_BYTES
        and set(column.encodings) <= _ENCODINGS
        and not column.file_path
    )


class TextColumn:
    def __init__(self, raw: pa.NativeFile, field: pa.Field, column: pq.ColumnChunkMetaData) -> None:
        self._raw, self._field = raw, field
        self._dictionary = pa.nulls(0, field.type)
        self._at = min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset)
        self._end = self._at + column.total_compressed_size
        self._rows_left = column.num_values
        self._bytes_to_spare = 16 * MIN_PAGE_BYTES
        self._page = pa.nulls(0)  # The values, or dictionary indices, that are left of the last page.

    def read(self, rows: int) -> pa.Array:
        parts = []
        try:
            while rows:
                self._page = self._page if len(self._page) else self._next_page()
                part, self._page = self._page[:rows], self._page[rows:]
                rows -= len(part)
                parts.append(self._dictionary.take(part) if part.type == pa.int32() else part)
            return pa.concat_arrays(parts)
        except (LookupError, RecursionError, TypeError, ValueError, pa.ArrowException) as error:
            raise Unusual from error

    def _next_page(self) -> pa.Array:
        header, stored = self._read_page()
        if _DICTIONARY in header:
            details, data = thrift.values(header[_DICTIONARY]), _decompress(stored, header[_SIZE])
            _expect(details[_ENCODING] in (_PLAIN, _PLAIN_DICTIONARY) and details[_COUNT] <= data.size)
            self._dictionary = self._plain(data, np.ones(details[_COUNT], np.int32))
            header, stored = self._read_page()
        page = self._data_page(header, stored)
        self._rows_left -= len(page)
        _expect(self._rows_left > 0 or self._at == self._end)
        return page

    def _read_page(self) -> tuple[dict[int, Any], Bytes]:
        self._raw.seek(self._at)
        reader = thrift.Reader(self._raw.read(_HEADER_BYTES))
        header = thrift.values(reader.value(thrift.STRUCT))
        self._raw.seek(self._at + reader.position)
        self._at += reader.position + header[_STORED_SIZE]
        self._bytes_to_spare += header[_SIZE] - MIN_PAGE_BYTES
        _expect(header[_STORED_SIZE] > 0 and self._at <= self._end and self._bytes_to_spare >= 0)
        stored = np.frombuffer(self._raw.read_buffer(header[_STORED_SIZE]), np.uint8)
        _expect(_CRC not in header or zlib.crc32(stored.data) == header[_CRC] & 0xFFFFFFFF)
        return header, stored

    def _data_page(self, header: dict[int, Any], stored: Bytes) -> pa.Array:
        details = thrift.values(header[_DATA if _DATA in header else _DATA_V2])
        if _DATA in header:
            encoding, data = details[_ENCODING], _decompress(stored, header[_SIZE])
            _expect(details[_LEVEL_ENCODING] == _RLE or not self._field.nullable)
            size = 4 + int.from_bytes(data[:4].data, "little") if self._field.nullable else 0
            levels, data = data[4:size], data[size:]
        else:
            encoding, size = details[_V2_ENCODING], details[_V2_LEVEL_BYTES]
            _expect(size >= 0 and not details[_V2_REPETITION_BYTES])
            levels, data = stored[:size], stored[size:]
            data = _decompress(data, header[_SIZE] - size) if details.get(_V2_IS_COMPRESSED, True) else data
        _expect(details[_COUNT] <= self._rows_left)
        present = np.ones(details[_COUNT], np.int32)
        _expect(not self._field.nullable or (_unpack(levels, 1, present) and present.max(initial=0) <= 1))
        if encoding == _PLAIN:
            return self._plain(data, present)
        packed, indices = np.empty(np.count_nonzero(present), np.int32), np.zeros_like(present)
        _expect(encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY) and _unpack(data[1:], int(data[0]), packed))
        indices[present != 0] = packed
        return _build(pa.int32(), present, indices)

    def _plain(self, data: Bytes, present: Ints) -> pa.Array:
        is_large = self._field.type in (pa.large_string(), pa.large_binary())
        offsets, text = np.empty(present.size + 1, np.int32), _allocate(data.size)
        _expect(_strip_lengths(data, present, offsets, text))
        return _build(self._field.type, present, offsets.astype(np.int64) if is_large else offsets, text)


def _expect(usual: bool) -> None:
    if not usual:
        raise Unusual


def _allocate(size: int) -> Bytes:
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)  # Arrow's allocator reuses its pages.


def _decompress(stored: Bytes, size: int) -> Bytes:
    _expect(0 <= size <= 32 * stored.size)  # Snappy shrinks nothing further.
    data = _allocate(size)
    _expect(snappy.decompress(stored, data))
    return data


def _build(type: pa.DataType, present: Ints, *buffers: NDArray[np.generic]) -> pa.Array:
    valid = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(type, present.size, [valid, *map(pa.py_buffer, buffers)])


@kernel
def _strip_lengths(data: Bytes, present: Ints, offsets: Ints, text: Bytes) -> bool:
    """Plain encoding has four bytes of length before each value, and nothing for a null."""
    offsets[0] = at = written = 0
    for row in range(present.size):
        if present[row]:
            size = little_endian(data, at, 4)
            at += 4 + size
            if at > data.size:
                return False
            copy_bytes(text, written, data, at - size, size)
            written += size
        offsets[row + 1] = written
    return True


@kernel
def _unpack(data: Bytes, bits: int, numbers: Ints) -> bool:
    """Parquet's hybrid of runs and groups of eight packed numbers. False if the data runs out."""
    at = done = 0
    while done < numbers.size:
        head, at = varint(data, at)
        count = min(head >> 1 << 3 if head & 1 else head >> 1, numbers.size - done)
        size = (count * bits + 7) >> 3 if head & 1 else (bits + 7) >> 3
        if not count or bits > 31 or at + size > data.size:
            return False
        if head & 1:
            for i in range(count):
                window = little_endian(data, at + (i * bits >> 3), 5)
                numbers[done + i] = window >> (i * bits & 7) & (1 << bits) - 1
        else:
            number = little_endian(data, at, size)
            for i in range(done, done + count):
                numbers[i] = number
        at, done = at + size, done + count
    return True
