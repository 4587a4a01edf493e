import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from tests.hashing.helpers import NUMBERS, random_column
from torch_dedup.errors import DigestError
from torch_dedup.hashing import digest, digest_batch


def assert_agrees(data, records, key=None):
    digests = digest_batch(data, key)
    assert digests.dtype == np.uint64
    assert digests.tolist() == [digest(record, key) for record in records], getattr(data, "type", None)


@pytest.mark.parametrize("seed", range(4))
def test_arrow_and_python_agree_on_random_types(seed):
    rng = random.Random(seed)
    for _ in range(250):
        assert_agrees(*random_column(rng, rng.randint(0, 12)))


def test_arrow_and_python_agree_on_nested_numbers():
    rng = random.Random(0)
    for _ in range(400):
        assert_agrees(*random_column(rng, 10, depth=4, leaves=NUMBERS))


def test_arrow_and_python_agree_for_every_kind_of_key():
    rng = random.Random(1)
    for _ in range(100):
        columns = {name: random_column(rng, 8, depth=2) for name in ("text", "b", "a.b")}
        batch = pa.record_batch({name: column[0] for name, column in columns.items()})
        records = [{name: column[1][row] for name, column in columns.items()} for row in range(8)]
        table = pa.Table.from_batches([batch.slice(0, 3), batch.slice(3, 0), batch.slice(3)])
        for key in (None, "text", ["a.b"], ["b", "text"], ("text", "b", "a.b", "b")):
            assert_agrees(rng.choice([batch, table, batch.to_struct_array()]), records, key)


def test_dictionary_and_run_end_encoding_do_not_matter():
    rng = random.Random(2)
    for _ in range(100):
        array, values = random_column(rng, 30, depth=2)
        rows = [rng.choice([None, *range(30)]) for _ in range(rng.choice([4, 40]))]
        coded = pa.DictionaryArray.from_arrays(pa.array(rows, rng.choice([pa.int8(), pa.uint64()])), array)
        assert_agrees(coded.slice(1), [None if row is None else values[row] for row in rows[1:]])
        runs = pa.RunEndEncodedArray.from_arrays(pa.array(range(2, 62, 2), pa.int16()), array)
        assert_agrees(runs.slice(5, 20), [values[row // 2] for row in range(5, 25)])


def test_unions_hash_as_the_values_they_hold():
    codes = pa.array([0, 0, 1, 0, 2, 2], pa.int8())
    children = [pa.array([1, 300, None, 4, 5, 6]), pa.array(list("abcdef")), pa.array([[1], [2]] * 3)]
    sparse = pa.UnionArray.from_sparse(codes, children)
    dense = pa.UnionArray.from_dense(codes, pa.array([0, 1, 0, 2, 0, 1], pa.int32()), children)
    for union in (sparse, dense):
        for array in (union, union.slice(2), pa.ListArray.from_arrays([0, 2, 4, 6], union)):
            assert_agrees(array, array.to_pylist())


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_a_tensor_column_hashes_as_its_arrays(order, dtype):
    tensors = (np.arange(5 * 24) * 3).astype(dtype).reshape(5, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.from_numpy_dtype(dtype), (2, 3, 4), permutation=order)
    array = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(tensors.ravel(), 24))
    assert_agrees(array.slice(1), [tensor.transpose(order) for tensor in tensors[1:]])


def test_tensors_of_varying_shape_hash_as_their_arrays():
    kind = pa.struct({"data": pa.list_(pa.int32()), "shape": pa.list_(pa.int32(), 2)})
    rows = [{"data": range(6), "shape": [2, 3]}, None, {"data": range(6), "shape": [3, 2]}]
    metadata = {"ARROW:extension:name": "arrow.variable_shape_tensor", "ARROW:extension:metadata": "{}"}
    schema = pa.ipc.read_schema(pa.schema([pa.field("t", kind, metadata=metadata)]).serialize())
    if not isinstance(schema[0].type, pa.BaseExtensionType):
        pytest.skip("this pyarrow has no such type")
    array = pa.ExtensionArray.from_storage(schema[0].type, pa.array(rows, kind))
    assert_agrees(array, [np.arange(6).reshape(2, 3), None, np.arange(6).reshape(3, 2)])


def test_extension_types_hash_as_their_python_values():
    for kind, storage, values in [
        (pa.uuid(), pa.array([bytes(15) + b"\1", None], pa.binary(16)), [uuid.UUID(int=1), None]),
        (pa.bool8(), pa.array([0, 7, None], pa.int8()), [False, True, None]),
        (pa.json_(), pa.array(["{}", None]), ["{}", None]),
        (pa.opaque(pa.int32(), "kind", "vendor"), pa.array([3], pa.int32()), [3]),
    ]:
        array = pa.ExtensionArray.from_storage(kind, storage)
        assert_agrees(array, values)
        assert_agrees(pa.ListArray.from_arrays([0, len(values)], array), [values])


def test_times_keep_their_nanoseconds_and_their_whole_range():
    for unit, ticks in [("ns", [-1, 1, 2**63 - 1, 1 - 2**63]), ("s", [-(2**62), 2**62])]:
        assert_agrees(pa.array(ticks, pa.timestamp(unit)), [np.datetime64(tick, unit) for tick in ticks])
        assert_agrees(pa.array(ticks, pa.duration(unit)), [np.timedelta64(tick, unit) for tick in ticks])


def test_a_decimal_with_a_negative_scale_is_its_value():
    assert_agrees(pa.array([Decimal("1200"), Decimal(0)], pa.decimal128(5, -2)), [Decimal(1200), Decimal(0)])


def test_what_lies_under_a_null_does_not_matter():
    masked = pa.ListArray.from_arrays([0, 2, 4], pa.array([1, 2, 3, 4]), mask=pa.array([True, False]))
    assert_agrees(masked, [None, [3, 4]])
    assert_agrees(pa.StructArray.from_arrays([masked], ["a"], mask=pa.array([False, True])), [{}, None])


def test_batches_larger_than_a_slice_keep_their_order():
    texts = [str(number) for number in range(40_000)]
    assert_agrees(pa.array(texts), texts)
    blobs = [bytes([number]) * 100_000 for number in range(100)]
    assert_agrees(pa.table({"blob": blobs}), [{"blob": blob} for blob in blobs])


def test_an_index_picks_a_column_or_a_list_item():
    assert_agrees(pa.table({"a": [1], "b": ["x"]}), [(1, "x")], [-1, 0])
    assert_agrees(pa.array([[1, 2], [3, 4, 5]]), [[1, 2], [3, 4, 5]], [0, -1])


def test_a_key_function_sees_python_rows():
    assert_agrees(pa.table({"a": ["x", "Y"]}), [{"a": "x"}, {"a": "Y"}], lambda row: row["a"].lower())


@pytest.mark.parametrize(
    ("data", "key", "message"),
    [
        (pa.table({"text": ["a"]}), "txt", "'txt'.*'text'"),
        (pa.table({"text": ["a"]}), 1, "asks for 1"),
        (pa.table([["a"], ["b"]], names=["x", "x"]), "x", "several columns"),
        (pa.array(["a"]), "text", "type string"),
        (pa.array([[1, 2], [1]]), 1, "no such field"),
        (pa.array([{"a": 1}, None]), "a", "null"),
        (["a"], None, "not this list"),
    ],
)
def test_a_key_that_does_not_fit_the_rows_is_refused(data, key, message):
    with pytest.raises(DigestError, match=message):
        digest_batch(data, key)


def test_offsets_that_point_outside_the_data_are_refused():
    offsets = pa.py_buffer(np.array([0, 2**30, 2], np.int32))
    with pytest.raises(DigestError, match="outside its data"):
        digest_batch(pa.Array.from_buffers(pa.string(), 2, [None, offsets, pa.py_buffer(b"ab")]))


def test_nesting_has_the_same_limit_as_in_python():
    array, value = pa.array(["a"]), "a"
    for _ in range(100):
        array, value = pa.StructArray.from_arrays([array], ["a"]), {"a": value}
    assert_agrees(array, [value])
    with pytest.raises(DigestError, match="100 levels"):
        digest_batch(pa.StructArray.from_arrays([array], ["a"]))
