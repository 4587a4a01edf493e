"""Joins Parquet files by their footers.

Arrow's writer encodes one row group at a time, and cannot take up a file that it did not close. So each row
group is encoded as a file of its own, its pages are appended to the output, and the offsets in its footer
are moved. Field numbers are those of parquet.thrift.
"""

import struct

from torch_dedup.sources.formats.thrift import I64, LIST, STRUCT, Reader, Struct, encode

MAGIC = b"PAR1"

_NUM_ROWS, _ROW_GROUPS = 3, 4  # Of FileMetaData.
_COLUMNS, _GROUP_ROWS, _GROUP_OFFSET, _ORDINAL = 1, 3, 5, 7  # Of RowGroup.
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3  # Of ColumnChunk.
_PAGE_OFFSETS = 9, 10, 11  # Of ColumnMetaData.


def split(file: memoryview) -> tuple[memoryview, bytes]:
    """A file's pages, and its footer."""
    (size,) = struct.unpack("<I", file[-8:-4])
    return file[len(MAGIC) : -8 - size], bytes(file[-8 - size : -8])


def join(empty_footer: bytes, footers: list[tuple[int, bytes]]) -> bytes:
    """The end of a file that holds the pages of each footer from the offset given with it."""
    groups, rows = [], 0
    for offset, footer in footers:
        for group in Reader(footer).value(STRUCT)[_ROW_GROUPS][1][1]:
            _move(group, offset - len(MAGIC))
            rows += group[_GROUP_ROWS][1]
            groups.append(encode(STRUCT, group))
    whole = Reader(empty_footer).value(STRUCT)
    whole[_NUM_ROWS], whole[_ROW_GROUPS] = [I64, rows], [LIST, (STRUCT, groups)]
    joined = encode(STRUCT, whole)
    return joined + struct.pack("<I", len(joined)) + MAGIC


def _move(group: Struct, distance: int) -> None:
    group.pop(_ORDINAL, None)  # Optional, and only 16 bits wide.
    offsets = [group.get(_GROUP_OFFSET)]
    for chunk in group[_COLUMNS][1][1]:
        offsets += [chunk.get(_CHUNK_OFFSET), *map(chunk[_CHUNK_METADATA][1].get, _PAGE_OFFSETS)]
    for field in offsets:
        if field and field[1]:  # 0 stands for none.
            field[1] += distance
