"""The bulk path of `normalized_text`: rebuilds Arrow data with all its text normalized."""

from typing import Any

import numpy as np
import pyarrow as pa

from torch_dedup.hashing import arrow_layout as layout
from torch_dedup.hashing.arrow_values import BINARY_TYPES, TEXT_TYPES, encode_array
from torch_dedup.hashing.format import MAX_DEPTH, too_deep
from torch_dedup.hashing.frames import running_total
from torch_dedup.hashing.text_form import TextForm, not_text
from torch_dedup.hashing.text_kernels import normalize_texts


def normalize_rows(rows: Any, key: TextForm) -> Any:
    if isinstance(rows, pa.Table | pa.ChunkedArray):
        chunks = rows.to_batches() if isinstance(rows, pa.Table) else rows.chunks
        return pa.chunked_array([normalize_rows(chunk, key) for chunk in chunks] or [pa.nulls(0)])
    if key.fields is None:
        array = rows.to_struct_array() if isinstance(rows, pa.RecordBatch) else rows
    elif len(key.fields) == 1:
        array = layout.pick_column(rows, key.fields[0])
    else:
        columns = [layout.pick_column(rows, field) for field in key.fields]
        array = pa.StructArray.from_arrays(columns, [str(place) for place in range(len(columns))])
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if (kind in BINARY_TYPES or pa.types.is_fixed_size_binary(kind)) and array.null_count < len(array):
        raise not_text()
    return _normalize(array, key, 0)


def _normalize(array: Any, key: TextForm, depth: int) -> Any:
    kind = array.type
    if depth > MAX_DEPTH:
        raise too_deep()
    if not _holds_text(kind):
        return array
    if isinstance(array, pa.ExtensionArray):
        return _normalize(layout.unwrap(array), key, depth)
    if kind in TEXT_TYPES:
        return _normalize_text(array, key)
    if pa.types.is_union(kind):
        children = [_normalize(array.field(index), key, depth) for index in range(kind.num_fields)]
        buffers = [None, pa.py_buffer(layout.slots(array, np.int8))]
        buffers += [pa.py_buffer(layout.slots(array, np.int32, 2))] if kind.mode == "dense" else []
        kind = pa.union(_fields(kind, children), kind.mode, kind.type_codes)
        return pa.Array.from_buffers(kind, len(array), buffers, children=children)
    valid = layout.validity(array)
    if pa.types.is_struct(kind):
        children = [_normalize(array.field(index), key, depth + 1) for index in range(kind.num_fields)]
        return pa.Array.from_buffers(pa.struct(_fields(kind, children)), len(array), [valid], children=children)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        values, rows = layout.used_values(*layout.coded_rows(array))
        indices = pa.Array.from_buffers(pa.int64(), len(rows), [valid, pa.py_buffer(rows)])
        return pa.DictionaryArray.from_arrays(indices, _normalize(values, key, depth))
    items, offsets = layout.list_items(array)
    if not pa.types.is_map(kind):
        return layout.list_array(_normalize(items, key, depth + 1), offsets, valid)
    children = [items.field(0), _normalize(items.field(1), key, depth + 1)]
    kind = pa.map_(kind.key_type, children[1].type)
    entries = pa.StructArray.from_arrays(children, fields=[kind.key_field, kind.item_field])
    return pa.Array.from_buffers(kind, len(array), [valid, pa.py_buffer(offsets.astype(np.int32))], children=[entries])


def _fields(kind: Any, children: list[Any]) -> list[Any]:
    return [pa.field(field.name, child.type) for field, child in zip(kind, children, strict=True)]


def _holds_text(kind: Any) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _holds_text(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _holds_text(kind.value_type)
    return kind in TEXT_TYPES or any(_holds_text(kind.field(index).type) for index in range(kind.num_fields))


def _normalize_text(array: Any, key: TextForm) -> Any:
    texts = normalize_texts(encode_array(array), key)
    offsets = running_total(texts.sizes)
    buffers = [layout.validity(array), pa.py_buffer(offsets), pa.py_buffer(texts.owners[0][: offsets[-1]])]
    return pa.Array.from_buffers(pa.large_string(), len(array), buffers)
