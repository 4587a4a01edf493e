"""Random Arrow types with values to match, and random Python records."""

import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa

TEXTS = [
    "",
    "a",
    "A",
    " a ",
    "ab",
    "é",
    "e\u0301",
    "Straße  Z",
    "\0",
    "日本語",
    "😀",
    "Thirteen byte",
    "x " * 150,
]
FLOATS = [0.0, -0.0, 1.0, -2.5, float("nan"), -float("nan"), float("inf")]
INTS = [
    0,
    1,
    2,
    255,
    256,
    -1,
    2**31 - 1,
    2**31,
    -(2**31),
    -(2**31) - 1,
    2**63 - 1,
    -(2**63),
    2**63,
    2**64 - 1,
]
MOMENTS = [datetime(1970, 1, 1), datetime(1969, 12, 31, 23, 59, 59), datetime(2024, 2, 29, 12, 30, 1)]


def _ints(kind):
    bits, signed = kind.bit_width, pa.types.is_signed_integer(kind)
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if signed else (0, 2**bits)
    return [value for value in [*INTS, 0, 1, 2, 3, low, high - 1] if low <= value < high]


def _decimals(kind):
    coefficients = [0, 1, -1, 10, 1500, -256, 10 ** (kind.precision - 1), 1 - 10**kind.precision]
    return [Decimal(f"{coefficient}e{-kind.scale}") for coefficient in coefficients]


_INT_TYPES = [getattr(pa, f"{sign}int{bits}")() for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DECIMAL_TYPES = [pa.decimal32(9, 2), pa.decimal64(18, 0), pa.decimal128(38, 10), pa.decimal256(76, 40)]
NUMBERS = [
    *((kind, _ints(kind)) for kind in _INT_TYPES),
    *((kind, FLOATS) for kind in (pa.float16(), pa.float32(), pa.float64())),
    (pa.bool_(), [True, False]),
]
STRINGS = [(kind, TEXTS) for kind in (pa.string(), pa.large_string(), pa.string_view())]
LEAVES = [
    *NUMBERS,
    *STRINGS,
    *((kind, [text.encode() for text in TEXTS]) for kind in (pa.binary(), pa.large_binary(), pa.binary_view())),
    *((kind, _decimals(kind)) for kind in _DECIMAL_TYPES),
    *((kind, [moment.date() for moment in MOMENTS]) for kind in (pa.date32(), pa.date64())),
    *((pa.timestamp(unit), MOMENTS) for unit in ("s", "ms", "us", "ns")),
    (pa.timestamp("us", "Asia/Tokyo"), [m.replace(microsecond=7, tzinfo=UTC) for m in MOMENTS]),
    *((kind, [time(0), time(23, 59, 59)]) for kind in (pa.time32("s"), pa.time32("ms"), pa.time64("ns"))),
    *((pa.duration(unit), [timedelta(0), timedelta(milliseconds=-1500)]) for unit in ("ms", "us", "ns")),
    (pa.month_day_nano_interval(), [pa.MonthDayNano([1, -2, 3]), pa.MonthDayNano([0, 0, 0])]),
    (pa.binary(2), [b"ab", b"\0\0"]),
    (pa.null(), [None]),
]


def random_type(rng, depth, leaves=LEAVES, null_rate=0.1):
    """An Arrow type, and a function that makes values of it."""
    shape = rng.choice(["leaf", "list", "list", "fixed", "struct", "map"]) if depth else "leaf"
    inner = [random_type(rng, depth - 1, leaves, null_rate) for _ in range(3 * (shape != "leaf"))]
    if shape == "leaf":
        kind, choices = rng.choice(leaves)
        choices = rng.sample(choices, rng.randint(1, len(choices)))
        make = lambda: rng.choice(choices)  # noqa: E731
    elif shape in ("list", "fixed"):
        item_type, item = inner[0]
        lengths = [rng.randint(1, 3)] if shape == "fixed" else rng.choice([[0, 1, 2, 3], [2], [2, 2, 2, 1]])
        maker = rng.choice([pa.list_, pa.large_list, pa.list_view, pa.large_list_view])
        kind = pa.list_(item_type, lengths[0]) if shape == "fixed" else maker(item_type)
        make = lambda: [item() for _ in range(rng.choice(lengths))]  # noqa: E731
    elif shape == "struct":
        fields = dict(zip(rng.sample(["b", "a", "aa", "é", "n" * 256], rng.randint(0, 3)), inner, strict=False))
        kind = pa.struct({name: field[0] for name, field in fields.items()})
        make = lambda: {name: field[1]() for name, field in fields.items()}  # noqa: E731
    else:
        name_type, names = rng.choice([(pa.string(), TEXTS), (pa.int32(), [0, 1, -1, 256])])
        kind = pa.map_(name_type, inner[0][0])
        make = lambda: {name: inner[0][1]() for name in rng.sample(names, rng.randint(0, 3))}  # noqa: E731
    return kind, lambda: None if rng.random() < null_rate else make()


def random_column(rng, count, depth=3, leaves=LEAVES):
    """A slice of an Arrow array, and the Python values that it was made from."""
    kind, make = random_type(rng, rng.randint(0, depth), leaves, rng.choice([0, 0.15]))
    before = rng.randint(0, 9)
    values = [make() for _ in range(before + count + 2)]
    return pa.array(values, kind).slice(before, count), values[before : before + count]


def random_record(rng, depth=3):
    shape = rng.randrange(8 if depth else 3)
    if shape < 3:
        odd = [None, True, False, b"", b"a", "\ud800", 2**64, date(2020, 1, 1), uuid.UUID(int=1)]
        return rng.choice(rng.choice([TEXTS, FLOATS, INTS, odd]))
    count = rng.randrange(5)
    if shape == 3:
        choices = rng.choice([FLOATS, INTS, INTS[:4], INTS[:7], [True, False], [1, 1.0, True]])
        return rng.choice([list, tuple])(rng.choices(choices, k=count))
    if shape < 6:
        return rng.choice([list, tuple])(random_record(rng, depth - 1) for _ in range(count))
    return {name: random_record(rng, depth - 1) for name in rng.sample([*TEXTS, 1, 2.5, None, (1,)], count)}
