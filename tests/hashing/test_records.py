import random
import sys
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch

from tests.hashing.helpers import random_record
from torch_dedup.errors import DigestError
from torch_dedup.hashing import digest, digest_records
from torch_dedup.hashing import records as records_module


@pytest.fixture(autouse=True, params=["interpreted", "compiled"])
def path(request, monkeypatch):
    monkeypatch.setattr(records_module, "_kernels_pay", lambda: request.param == "compiled")
    monkeypatch.setattr(records_module, "_MIN_KERNEL_ROWS", 1)


def assert_agrees(records, key=None):
    digests = digest_records(records, key)
    assert digests.dtype == np.uint64
    assert digests.tolist() == [digest(record, key) for record in records]


@pytest.mark.parametrize("first", ["text", {"a": 1}])
def test_a_list_has_the_digests_of_its_records_whatever_comes_first(first):
    rng = random.Random(0)
    values = [first] + [random_record(rng) for _ in range(4000)]
    assert_agrees(values)
    pairs = list(zip(values, values[::-1], strict=True))
    for key in (0, -2, [1, 0], lambda pair: pair[0]):
        assert_agrees(pairs, key)
    for key in (None, "a", ["b", "a"]):
        assert_agrees([{"a": a, "b": b} for a, b in pairs], key)


def test_any_sequence_of_any_kind_of_record_serves():
    Pair = namedtuple("Pair", "a b")
    records = (Pair("x", 1), OrderedDict(a="y", b=2), {"a": "z", "b": None})
    for key in (None, "a", ["a", "b"]):
        assert_agrees(records, key)
        assert_agrees(records[::-1], key)
        assert_agrees([], key)


def test_arrays_and_tensors_have_the_digests_of_their_values():
    numbers = np.array([[0, 1, 255, 7], [5, 256, 70_000, 2], [-1, 2**31, 0, 3]])
    arrays = [numbers.astype(dtype) for dtype in ("i8", "i4", "u1", "i2", "u8", "f4", "f8", "?", ">i8")]
    arrays += [np.array([[-0.0, np.nan, -np.nan]], dtype) for dtype in ("f4", "f8")]
    values = [part for array in arrays for part in (*array, array, array.T, array[0, ::2], array[0, :0])]
    tensors = [torch.tensor(numbers), *torch.tensor(numbers), torch.ones(2, requires_grad=True)]
    values += [*tensors, torch.tensor(3), torch.ones(2, dtype=torch.bfloat16), np.array(2.5), np.int64(3)]
    assert_agrees(values)
    assert_agrees([{"x": value, "y": [value, value]} for value in values])
    assert_agrees([{"x": value, "y": 1} for value in values], ["x", "y"])
    for value in values:
        assert_agrees([value] * 3)
        assert_agrees([{"x": value, "id": 1}, {"id": None, "x": value}])
        assert_agrees([(value, "a"), (value, 2)], [1, 0])


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_arrays_do_not_take_their_neighbours_type_or_shape(make):
    assert_agrees([make([2**53 + 1]), make([1.0]), make([True])])
    assert_agrees([make([1, 2]), make([300] * 3), make([2**40]), make([1])[:0]] * 100)
    assert_agrees([make([[1, 2]]), make([[1, 2], [3, 400]]), make([[1, 2]])[:0]])
    assert_agrees([make([[1, 2]]), make([[1], [2]]), make([1, 2])])
    assert_agrees([{"a": make([1])}, {"a": make([1]), "b": 2}, {"b": make([1])}, "a"])


def test_records_beyond_the_kernels_room_are_hashed_all_the_same():
    deep = "a"
    for _ in range(99):
        deep = [deep]
    wide = {str(number): number for number in range(1000)}
    large = ["x" * 2**20, list(range(200_000)), ["a"] * 9000, np.arange(200_000), ["é" * 300_000] * 2]
    near_the_edge = [["x" * (2**20 - slack), 1, {"a": [1]}] for slack in range(10, 80, 7)]
    assert_agrees([[], deep, wide, *large, *near_the_edge])


def test_records_are_left_as_they_were():
    text = "".join(["é日本語"] * 100)
    records = [{"text": text, "ids": [10**6, 2], "array": np.arange(3), "tensor": torch.arange(3)}]
    watched = [text, records[0], *records[0].values()]
    before = [(sys.getsizeof(value), sys.getrefcount(value)) for value in watched]
    for key in (None, "text", ["text", "ids"]):
        assert len(digest_records(records, key)) == 1
    assert [(sys.getsizeof(value), sys.getrefcount(value)) for value in watched] == before
    assert records[0]["tensor"].untyped_storage().resizable()


@pytest.mark.parametrize("bad", [{"other": "a"}, defaultdict(str), "text", None, ["a"]])
@pytest.mark.parametrize("key", ["text", ["text", "text"]])
def test_one_record_without_the_field_fails_the_list(bad, key):
    with pytest.raises(DigestError, match="asks for 'text'"):
        digest_records([{"text": "a"}, bad], key)
    assert bad != {"text": ""}


def test_a_record_that_contains_itself_is_refused():
    record = {"items": []}
    record["items"] += [record, record]
    with pytest.raises(DigestError, match="contains itself"):
        digest_records([record])


@pytest.mark.parametrize("dtype", ["u1", "?", "<i2", ">i4", "i8", "u8", "f4", "c8"])
@pytest.mark.parametrize("shape", [(70_000,), (3, 160, 150)])
def test_a_large_array_has_the_digest_of_its_nested_lists(dtype, shape):
    array = np.random.default_rng(0).integers(200, size=shape).astype(dtype)
    for view in array, array.T:
        tensor = torch.from_numpy(view.astype(view.dtype.newbyteorder("=")))
        assert digest(view) == digest(tensor) == digest({"x": tensor}, "x") == digest(view.tolist())


@pytest.mark.parametrize("seed", range(30))
def test_tuples_of_arrays_have_the_digests_of_their_records(seed, monkeypatch):
    monkeypatch.setattr("torch_dedup.hashing.records._kernels_pay", lambda: True)
    rng = random.Random(seed)
    makers = [
        lambda: torch.randint(rng.choice([9, 2**20, 2**40]), (3,)),
        lambda: torch.randint(9, (rng.randrange(3),)),
        lambda: torch.rand(2, 3),
        lambda: torch.rand(3).bfloat16(),
        lambda: torch.rand(3) > 0.5,
        lambda: torch.tensor(rng.choice([1, -(2**40)])),
        lambda: torch.tensor(rng.choice([0.1, -0.0, float("nan")]), dtype=rng.choice([torch.half, torch.float])),
        lambda: torch.tensor(rng.random() < 0.5),
        lambda: np.arange(3),
        lambda: rng.choice([None, "text", 1, 2.5, [1, 2, 3]]),
    ]
    chosen = [rng.choice(makers[:9]), *rng.choices(makers, k=rng.randrange(3))]
    records = [tuple(make() for make in chosen) for _ in range(40)]
    assert digest_records(records).tolist() == [digest(record) for record in records]
