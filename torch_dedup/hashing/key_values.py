"""The value of each record's key, in the encoding of digests, which is the same for Arrow and Python data."""

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np

from torch_dedup.hashing import format as fmt
from torch_dedup.hashing.frames import Frames, join_fields
from torch_dedup.hashing.keys import Field, pick
from torch_dedup.hashing.values import encode

Fields = tuple[Field, ...] | None


def encode_records(records: Sequence[Any], fields: Fields = None) -> Frames:
    """Several fields become a sequence."""
    if fields is None:
        return _encode_values(records)
    columns = [_encode_values(_column(records, field)) for field in fields]
    return columns[0] if len(columns) == 1 else join_fields(fmt.SEQUENCE, columns)


def encode_rows(rows: Any, fields: Fields = None) -> Frames:
    """The same for a record batch or an Arrow array. One column of text stays where it lies."""
    import pyarrow as pa

    from torch_dedup.hashing.arrow_layout import pick_column
    from torch_dedup.hashing.arrow_values import encode_array

    if fields is None:
        return encode_array(rows.to_struct_array() if isinstance(rows, pa.RecordBatch) else rows)
    columns = [encode_array(pick_column(rows, field)) for field in fields]
    return columns[0] if len(columns) == 1 else join_fields(fmt.SEQUENCE, columns)


def _column(records: Sequence[Any], field: Field) -> list[Any]:
    if set(map(type, records)) == {dict}:
        with suppress(KeyError):
            return list(map(itemgetter(field), records))
    return [pick(record, field) for record in records]


def _encode_values(values: Sequence[Any]) -> Frames:
    with suppress(TypeError, UnicodeEncodeError):  # Not all plain text.
        return Frames.of_payloads(fmt.TEXT, list(map(str.encode, values)))
    encoded = [encode(value) for value in values]
    frames = Frames.of_payloads(fmt.NULL, [payload for _, payload in encoded])
    frames.tags = np.array([tag for tag, _ in encoded], np.uint8)
    return frames
