import array
import enum
import io
import pickle
import re
import struct
import uuid
from collections import OrderedDict, UserString, deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from types import MappingProxyType

import numpy as np
import pytest
import torch
from PIL import Image
from xxhash import xxh3_64_intdigest

from torch_dedup.errors import DigestError
from torch_dedup.hashing import digest

NAN = float("nan")
GRID = np.array([[1, 2, 3], [4, 5, 300]])
NOON = datetime(2024, 5, 6, 12)


@dataclass
class Sample:
    a: int
    b: str | None = None


class Level(enum.IntEnum):
    ONE = 1


class Letter(enum.Enum):
    A = "a"


# The members of a group are one value. No two groups are.
GROUPS = [
    [None, np.datetime64("NaT", "s"), np.ma.masked],
    [""],
    ["a", Letter.A, np.str_("a"), UserString("a"), PurePosixPath("a")],
    [b"a", bytearray(b"a"), memoryview(b"abc")[::3], np.bytes_(b"a")],
    ["1"],
    ["\ud800"],
    ["\udc00"],
    ["\ud83d\ude00"],
    ["😀"],
    [1, np.uint8(1), np.array(1), torch.tensor(1), Level.ONE],
    [1.0, np.float16(1), np.longdouble(1), torch.tensor(1, dtype=torch.bfloat16)],
    [True, np.True_, torch.tensor(True)],
    [Decimal(1), Decimal("1.000"), Decimal("0.1e1")],
    [Decimal(0), Decimal("-0.00")],
    [Decimal(-1)],
    [Decimal(10), Decimal("1e1")],
    [Decimal(10**40 + 1)],
    [Decimal(10**40 + 2)],
    [1 + 0j, np.complex64(1), complex(1, -0.0)],
    [[1 - 2j], torch.tensor([1 + 2j]).conj()],
    [[-2.0], torch.tensor([1 + 2j]).conj().imag],
    [0],
    [0.0, -0.0],
    [NAN, -NAN, np.array(0x7F800001, np.uint32).view(np.float32), Decimal("sNaN")],
    [2**53],
    [2**53 + 1],
    [-(2**63)],
    [2**63, np.uint64(2**63)],
    [-(2**64)],
    [10**5000],
    [[], (), np.zeros(0), torch.zeros(0, 3)],
    [[[], []], np.zeros((2, 0))],
    [{}, {"a": None}],
    [set()],
    [[None]],
    [[97], np.array([97], np.uint8)],
    [[1, 2], (1, 2), range(1, 3), deque([1, 2]), array.array("h", [1, 2]), namedtuple("P", "x y")(1, 2)],
    [[2, 1], np.array([1, 2], ">i4")[::-1], [np.int8(2), Level.ONE], np.array([2, 1], object)],
    [{1, 2}, frozenset([2, 1])],
    [[1, 0], torch.tensor([1, 0]).to_sparse()],
    [[1, None], np.ma.array([1, 5], mask=[0, 1])],
    [[1, False]],
    [[1, 0.0]],
    [[True, False], np.array([2, 0], np.uint8).view(bool)],
    [[1.0, 0.0], np.array([1, -0.0], "f2"), torch.tensor([1.0, 0]).to(torch.float8_e4m3fn)],
    [[0.5] * 20, torch.full([20], 0.5, dtype=torch.bfloat16, requires_grad=True)],
    [[2**63, 1], np.array([2**63, 1], np.uint64)],
    [[-(2**63), 1]],
    [GRID, GRID.tolist(), list(GRID), np.asfortranarray(GRID, np.int16), torch.tensor(GRID.T.copy()).T],
    [GRID.reshape(3, 2)],
    [GRID.ravel()],
    [GRID[None], [GRID], [GRID.tolist()]],
    [[[1, 2], [3, 4, 5, 300]]],
    [[[1], [1.0]]],
    [["ab", "c"], np.array(["ab", "c"])],
    [["a", "bc"]],
    [{"a": 1}, Sample(1), MappingProxyType({"a": 1}), np.array((1,), dtype=[("a", "i2")])],
    [{"a": 1, "b": "x"}, OrderedDict(b="x", a=1), Sample(1, "x")],
    [{"b": 1}],
    [[("a", 1)]],
    [{1: 1}],
    [{"1": 1}],
    [date(2024, 5, 6), np.datetime64("2024-05-06")],
    [datetime(2024, 5, 6)],
    [NOON, np.datetime64(NOON, "h"), np.datetime64(NOON, "ns"), np.datetime64(NOON, "10ms")],
    [np.datetime64(NOON, "ns") + np.timedelta64(1, "ns")],
    [NOON.replace(tzinfo=UTC), NOON.replace(hour=14, tzinfo=timezone(timedelta(hours=2)))],
    [time(12)],
    [timedelta(hours=12), np.timedelta64(720, "m")],
    [uuid.UUID(int=1)],
    [uuid.UUID(int=1).bytes],
]


def test_storage_never_matters_and_different_values_differ():
    # Inside a list, since text and bytes that stand alone are one value.
    digests = [{digest([value, "end"]) for value in group} for group in GROUPS]
    assert [place for place, found in enumerate(digests) if len(found) != 1] == []
    assert len(set.union(*digests)) == len(GROUPS)


def test_one_text_or_bytes_value_is_hashed_as_it_stands():
    digests = {digest("é"), digest("é".encode()), digest({"t": "é"}, "t"), digest({"t": "é"}, ["t"])}
    assert digests == {xxh3_64_intdigest("é".encode())}


def test_frames_are_a_tag_a_length_and_a_payload():
    one, text = struct.pack("<BQq", 4, 8, 1), struct.pack("<BQ", 1, 2) + b"ab"
    assert digest(1) == xxh3_64_intdigest(one, seed=1) != digest(one)
    long = np.zeros(100_000, np.uint8)
    assert digest(long) == xxh3_64_intdigest(struct.pack("<BQ", 8, 100_000) + long.tobytes(), seed=1)
    assert digest((1, "ab"), [1, 0]) == xxh3_64_intdigest(text + one)


def test_the_published_vectors_hold():
    page = (Path(__file__).parents[2] / "docs/internals/digest-format.md").read_text(encoding="utf-8")
    vectors = re.findall(r"^\| `(digest\(.*\))` \| `([0-9a-f]{16})` \|$", page, re.MULTILINE)
    assert len(vectors) > 25
    names = globals() | {"UUID": uuid.UUID, "MonthDayNano": pytest.importorskip("pyarrow").MonthDayNano}
    assert [(call, f"{eval(call, names):016x}") for call, _ in vectors] == vectors


def test_pandas_values_are_their_plain_counterparts():
    pd = pytest.importorskip("pandas")
    assert digest(pd.NA) == digest(pd.NaT) == digest(None)
    assert digest(pd.Timestamp(NOON, tz="UTC").tz_convert("Asia/Tokyo")) == digest(NOON.replace(tzinfo=UTC))
    assert digest(pd.Timestamp(1)) == digest(np.datetime64(1, "ns"))
    assert digest(pd.Timedelta(1)) == digest(np.timedelta64(1, "ns"))


@pytest.mark.parametrize(
    "value",
    [object(), len, iter([]), Fraction(1, 3), Sample, time(1, tzinfo=UTC), torch.ones(1, device="meta")],
    ids=lambda value: type(value).__name__,
)
def test_a_value_with_no_stable_encoding_is_refused(value):
    with pytest.raises(DigestError, match=r"no stable encoding.*key="):
        digest({"a": [value]})


def test_nesting_has_a_limit():
    value = "a"
    for _ in range(100):
        value = Sample(value)
    assert digest(value) != digest(value.a)
    with pytest.raises(DigestError, match="100 levels"):
        digest([value])


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return io.BytesIO(file.getvalue())


def indexed(palette, pixels):
    image = Image.frombytes("P", (2, 1), bytes(pixels))
    image.putpalette(palette)
    return image


def test_an_image_is_its_pixels_in_any_lossless_format():
    image = Image.frombytes("RGB", (4, 2), bytes(range(24)))
    assert {digest(Image.open(saved(image, kind))) for kind in ("PNG", "BMP", "TIFF")} == {digest(image)}
    others = [
        Image.frombytes("RGB", (2, 4), image.tobytes()),
        Image.frombytes("HSV", (4, 2), image.tobytes()),
    ]
    assert len({digest(value) for value in (image, *others, np.asarray(image), image.tobytes())}) == 5


def test_a_palette_counts_by_its_colours_and_transparency():
    image = indexed([255, 0, 0, 0, 0, 255], [0, 1])
    assert digest(image) == digest(indexed([0, 0, 255, 255, 0, 0], [1, 0])) == digest(image.convert("RGB"))
    assert digest(image) != digest(indexed([0, 255, 0, 0, 0, 255], [0, 1]))
    see_through = Image.open(saved(image, "PNG", transparency=0))
    assert digest(see_through) != digest(image)
    assert see_through.palette.mode == "RGB"


@pytest.mark.parametrize("kind", ["GIF", "PNG", "TIFF", "WEBP"])
def test_animations_that_open_alike_differ_and_stay_on_their_frame(kind):
    red, green, blue = (Image.new("RGB", (2, 2), colour) for colour in ("red", "lime", "blue"))
    one, other = (
        Image.open(saved(red, kind, save_all=True, append_images=[last], lossless=True)) for last in (green, blue)
    )
    assert digest(one) == digest(one) != digest(other)
    assert one.tell() == 0
    assert one.convert("RGB").getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "TIFF", "WEBP", "JPEG"])
def test_an_image_outlives_its_file(kind, tmp_path):
    Image.new("RGB", (2, 2), "red").save(tmp_path / "image", kind)
    with Image.open(tmp_path / "image") as image:
        image.load()
    assert digest(image) == digest(pickle.loads(pickle.dumps(image))) == digest(image.convert("RGB"))


def test_a_truncated_image_is_an_error_with_a_remedy():
    data = saved(Image.effect_noise((64, 64), 50), "PNG").getvalue()
    with pytest.raises(DigestError, match="transform="):
        digest(Image.open(io.BytesIO(data[:500])))
