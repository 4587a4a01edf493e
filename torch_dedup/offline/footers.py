"""Joins Parquet files by their footers.

Arrow's writer encodes one row group at a time, and cannot take up a file that it did not close. So each row
group is encoded as a file of its own, its pages are appended to the output, and the offsets in its footer
are moved. A footer is a Thrift struct in the compact protocol; field numbers are those of parquet.thrift.
"""

import struct
from typing import Any

MAGIC = b"PAR1"

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_NUM_ROWS, _ROW_GROUPS = 3, 4  # Of FileMetaData.
_COLUMNS, _GROUP_ROWS, _GROUP_OFFSET, _ORDINAL = 1, 3, 5, 7  # Of RowGroup.
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3  # Of ColumnChunk.
_PAGE_OFFSETS = 9, 10, 11  # Of ColumnMetaData.

_Struct = dict[int, list[Any]]  # A field's type and value, by its number.


def split(file: memoryview) -> tuple[memoryview, bytes]:
    """A file's pages, and its footer."""
    (size,) = struct.unpack("<I", file[-8:-4])
    return file[len(MAGIC) : -8 - size], bytes(file[-8 - size : -8])


def join(empty_footer: bytes, footers: list[tuple[int, bytes]]) -> bytes:
    """The end of a file that holds the pages of each footer from the offset given with it."""
    groups, rows = [], 0
    for offset, footer in footers:
        for group in _Reader(footer).value(_STRUCT)[_ROW_GROUPS][1][1]:
            _move(group, offset - len(MAGIC))
            rows += group[_GROUP_ROWS][1]
            groups.append(_encode(_STRUCT, group))
    whole = _Reader(empty_footer).value(_STRUCT)
    whole[_NUM_ROWS], whole[_ROW_GROUPS] = [_I64, rows], [_LIST, (_STRUCT, groups)]
    joined = _encode(_STRUCT, whole)
    return joined + struct.pack("<I", len(joined)) + MAGIC


def _move(group: _Struct, distance: int) -> None:
    group.pop(_ORDINAL, None)  # Optional, and only 16 bits wide.
    offsets = [group.get(_GROUP_OFFSET)]
    for chunk in group[_COLUMNS][1][1]:
        offsets += [chunk.get(_CHUNK_OFFSET), *map(chunk[_CHUNK_METADATA][1].get, _PAGE_OFFSETS)]
    for field in offsets:
        if field and field[1]:  # 0 stands for none.
            field[1] += distance


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def value(self, kind: int) -> Any:
        if kind in (_I16, _I32, _I64):
            zigzag = self._varint()
            return zigzag >> 1 ^ -(zigzag & 1)
        if kind == _BINARY:
            return self._take(self._varint())
        if kind in (_LIST, _SET):
            size, item = divmod(self._take(1)[0], 16)
            return item, [self.value(item) for _ in range(self._varint() if size == 15 else size)]
        if kind != _STRUCT:
            return self._take(8 if kind == _DOUBLE else 1)
        fields: _Struct = {}
        number = 0
        while head := self._take(1)[0]:
            step, kind = divmod(head, 16)
            number = number + step if step else self.value(_I16)
            fields[number] = [kind, b"" if kind in (_TRUE, _FALSE) else self.value(kind)]
        return fields

    def _take(self, size: int) -> bytes:
        self._at += size
        return self._data[self._at - size : self._at]

    def _varint(self) -> int:
        number = shift = 0
        while (byte := self._take(1)[0]) & 0x80:
            number |= (byte & 0x7F) << shift
            shift += 7
        return number | byte << shift


def _encode(kind: int, value: Any) -> bytes:
    if kind == _BINARY:
        return _varint(len(value)) + bytes(value)
    if isinstance(value, bytes):  # Encoded already.
        return value
    if kind in (_I16, _I32, _I64):
        return _varint(value << 1 ^ value >> 63)
    if kind in (_LIST, _SET):
        item, items = value
        head = bytes([len(items) << 4 | item]) if len(items) < 15 else bytes([0xF0 | item]) + _varint(len(items))
        return head + b"".join(_encode(item, each) for each in items)
    encoded, previous = [], 0
    for number, (kind, field) in sorted(value.items()):
        step, previous = number - previous, number
        encoded += [bytes([step << 4 | kind]) if step < 16 else bytes([kind]) + _encode(_I16, number)]
        encoded += [_encode(kind, field)]
    return b"".join(encoded) + b"\0"


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
