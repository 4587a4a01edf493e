"""Thrift's compact protocol, in which Parquet writes its footers and page headers."""

from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, I64, _DOUBLE, _BINARY, LIST, _SET, _MAP, STRUCT = range(1, 13)

Struct = dict[int, list[Any]]  # A field's type and value, by its number.


def values(struct: Struct) -> dict[int, Any]:
    return {number: kind == _TRUE if kind in (_TRUE, _FALSE) else value for number, (kind, value) in struct.items()}


class Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = 0

    def value(self, kind: int) -> Any:
        if kind in (_I16, _I32, I64):
            zigzag = self._varint()
            return zigzag >> 1 ^ -(zigzag & 1)
        if kind == _BINARY:
            return self._take(self._varint())
        if kind in (LIST, _SET):
            size, item = divmod(self._take(1)[0], 16)
            return item, [self.value(item) for _ in range(self._varint() if size == 15 else size)]
        if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
            return self._take(8 if kind == _DOUBLE else 1)
        if kind != STRUCT:
            raise ValueError(f"Parquet uses no Thrift type {kind}.")
        fields: Struct = {}
        number = 0
        while head := self._take(1)[0]:
            step, kind = divmod(head, 16)
            number = number + step if step else self.value(_I16)
            fields[number] = [kind, b"" if kind in (_TRUE, _FALSE) else self.value(kind)]
        return fields

    def _take(self, size: int) -> bytes:
        self.position += size
        if self.position > len(self._data):
            raise ValueError("The Thrift data ends early.")
        return self._data[self.position - size : self.position]

    def _varint(self) -> int:
        number = shift = 0
        while (byte := self._take(1)[0]) & 0x80:
            number |= (byte & 0x7F) << shift
            shift += 7
        return number | byte << shift


def encode(kind: int, value: Any) -> bytes:
    if kind == _BINARY:
        return _varint(len(value)) + bytes(value)
    if isinstance(value, bytes):  # Encoded already.
        return value
    if kind in (_I16, _I32, I64):
        return _varint(value << 1 ^ value >> 63)
    if kind in (LIST, _SET):
        item, items = value
        head = bytes([len(items) << 4 | item]) if len(items) < 15 else bytes([0xF0 | item]) + _varint(len(items))
        return head + b"".join(encode(item, each) for each in items)
    encoded, previous = [], 0
    for number, (kind, field) in sorted(value.items()):
        step, previous = number - previous, number
        encoded += [bytes([step << 4 | kind]) if step < 16 else bytes([kind]) + encode(_I16, number)]
        encoded += [encode(kind, field)]
    return b"".join(encoded) + b"\0"


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
