import gzip
import json
import random
import tracemalloc
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest

from tests.offline.helpers import shrink
from tests.sources.reading import digests_of, read_chunks
from torch_dedup import FileSource, digest, normalized_text
from torch_dedup.errors import SourceError

NUMBERS = "0 -0 7 -12 9007199254740993 8999999999999999999 -9223372036854775808 9223372036854775808 1" + "0" * 30
FLOATS = "1.0 -0.0 0.1 1e2 1E+2 2.5e-3 1e400 -1e400 1e-400 4.9e-324 0.30000000000000004 NaN -Infinity"
LETTERS = ["a", "é", "😀", "x" * 40, r"\n", r"\"", r"\\", r"\/", r"\u0000", r"\u00E9", r"\u20ac", r"\ud83d\ude00"]


def random_json(generator, kind, depth=0):
    """Text, so that spellings vary. `kind` seeds the shape, which most lines of a file share."""
    shape = random.Random(kind if generator.random() < 0.95 else generator.random())
    choice = shape.randrange(6 if depth < 3 else 4) if depth else 4
    space = generator.choice(["", "", " ", " \t"])
    if depth and generator.random() < 0.1:
        return "null"
    if choice < 3:
        return generator.choice([NUMBERS, FLOATS, "true false"][choice].split())
    if choice == 3:
        return '"' + "".join(generator.choices(LETTERS, k=generator.randrange(4))) + '"'
    if choice == 5:
        items = (random_json(generator, f"{kind}[]", depth + 1) for _ in range(generator.randrange(4)))
        return f"[{space}{f'{space},{space}'.join(items)}]"
    names = generator.choices(["a", "b", "é", r"\u00e9", ""], [9, 9, 3, 1, 1], k=generator.randrange(4))
    fields = (f'"{name}"{space}:{space}{random_json(generator, f"{kind}{name}", depth + 1)}' for name in names)
    return f"{{{space}{','.join(fields)}{space}}}"


@pytest.fixture
def source(tmp_path):
    def source(*lines, **options):
        (tmp_path / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
        return FileSource(tmp_path / "a.jsonl", **options)

    return source


def test_records_and_digests_are_those_of_json_loads(source):
    generator = random.Random(0)
    for kind in range(120):
        lines = [f'{{"k":{random_json(generator, kind, 1)},"v":{random_json(generator, kind)}}}' for _ in range(30)]
        records, read = list(map(json.loads, lines)), source(*lines)
        assert json.dumps(list(read)) == json.dumps(records)
        for key in None, "k", ["v", "k"]:
            assert digests_of(read, key) == [digest(record, key) for record in records], (kind, key)


def test_a_damaged_line_gives_what_json_loads_gives_or_is_bad(source):
    generator, lines, records = random.Random(1), [], []
    for number in range(10_000):
        line = list(random_json(generator, number))
        at = generator.randrange(len(line))
        line[at : at + generator.randrange(2)] = generator.choice(["", *'{}[]",:\\-+.0e1utn \t\x00\x0c'])
        lines.append("".join(line).strip() or "x")
        with suppress(ValueError):
            records.append(json.loads(lines[-1]))
    with pytest.warns(UserWarning, match="skipped"):
        chunks = read_chunks(source(*lines, on_bad_lines="skip"))
    assert json.dumps([record for chunk in chunks for record in chunk.records()]) == json.dumps(records)
    assert 1000 < len(records) == len(lines) - sum(chunk.bad_lines for chunk in chunks) < 5000


def test_numbers_and_escapes_are_those_of_json_loads(source):
    generator = random.Random(2)
    values = [r'"\ud800"', r'"\udc00\ud800"', r'"\ud83dx"', "NaN", "1e999", '1, "v": 2', "2.2250738585072011e-308"]
    for _ in range(5000):
        digits = generator.choice(["", "-"]) + str(generator.randrange(10 ** generator.randint(1, 25)))
        values += digits, f"{digits}.{generator.getrandbits(70)}e{generator.randint(-340, 310)}"
    values += [str(sign * 2**power + step) for sign in (1, -1) for power in (63, 64, 65) for step in (-1, 0, 1)]
    lines = [f'{{"v": {value}}}' for value in values]
    records = list(map(json.loads, lines))
    assert repr(list(source(*lines))) == repr(records)
    assert digests_of(source(*lines)) == list(map(digest, records))


def test_lines_come_back_as_they_stand_and_as_arrow(source):
    records = [{"text": f"É\n{n}", "score": n / 3, "ids": [n, 2], "meta": {"ok": True, "no": None}} for n in range(9)]
    (chunk,) = read_chunks(source(*(json.dumps(record) + "\r\n" for record in records)))
    assert chunk.take(np.array([7, 2])).lines() == [json.dumps(records[row]).encode() for row in (7, 2)]
    for key in None, "text", ["ids", "meta"], normalized_text("text"):
        assert chunk.digests(key).tolist() == [digest(record, key) for record in records]
    assert chunk.arrow().to_pylist() == records


def test_values_that_arrow_would_merge_stay_apart(source):
    values = [2**53, 2**53 + 1, 1, 1.0, True, "1", "2024-01-02", "2024-01-02 00:00:00", [], {}, "", None]
    assert len(set(digests_of(source(*(json.dumps({"v": value}) for value in values)), "v"))) == len(values)


def test_objects_with_ever_new_names_and_deep_ones_are_read(source):
    records = [{"counts": {f"word{n}": {f"next{n}": n}}} for n in range(3000)]
    records.append({"deep": json.loads("[" * 40 + "]" * 40)})
    assert digests_of(source(*map(json.dumps, records))) == list(map(digest, records))


def test_blank_lines_a_bom_and_crlf_change_nothing(source):
    assert list(source('\ufeff{"a": 1}\r', "", " \t\r", ' {"a": "\u2028"} ', "")) == [{"a": 1}, {"a": "\u2028"}]
    assert list(source("", " ")) == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "this is not JSON"),
        ('{"a": 1} {"a": 2}', r"this is not JSON \(Extra data"),
        ('{"a": 1, "b": tru}', "this is not JSON"),
        ('{"a": 1, "b": ' + "[" * 100_000, "this is not JSON"),
        ("[1]", "this is JSON, but not an object"),
        ('{"b": 1}', "key= asks for 'a'"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_reported_with_its_number(source, monkeypatch, line, message):
    shrink(monkeypatch.setattr)
    with pytest.raises(SourceError, match=rf"a\.jsonl, line 1001: {message}"):
        digests_of(source(*['{"a": 1}', ""] * 500, line, '{"a": 1}'), "a")


def test_a_projected_field_may_be_absent_from_some_lines(source):
    read = source('{"a": 1, "b": 2, "c": 3}', '{"a": 1}', '{"c": 1}', columns=["a", "b"])
    assert list(read) == [{"a": 1, "b": 2}, {"a": 1}, {}]
    assert digests_of(read) == list(map(digest, read))


def test_a_schema_types_every_line_and_drops_no_field_in_silence(source):
    schema = pa.schema({"n": pa.float64(), "ids": pa.list_(pa.int32())})
    assert list(source('{"n": 1, "ids": [1]}', "{}", schema=schema)) == [
        {"n": 1.0, "ids": [1]},
        {"n": None, "ids": None},
    ]
    for line in '{"n": "x"}', '{"n": 1, "other": 2}':
        with pytest.raises(SourceError, match="line 2: the line does not fit schema="):
            list(source("{}", line, schema=schema))


ROWS = [{"text": f"row é {n}", "tags": [{"n": n}]} for n in range(300)]


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.json", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(FileSource(tmp_path / name, **options))

    return read


def test_an_array_gives_what_json_loads_does_wherever_the_cuts_fall(read, tmp_path, monkeypatch):
    generator = random.Random(0)
    for kind in range(150):
        shrink(monkeypatch.setattr, chunk=generator.randint(1, 90), piece=generator.randint(50, 900))
        blank = generator.choice(["", " ", "\n", "\r\n\t"])
        items = [random_json(generator, kind) for _ in range(generator.randrange(9))]
        array = f"{blank}[{blank}{f'{blank},{blank}'.join(items)}{blank}]{blank}"
        expected = json.dumps(json.loads(array))
        assert json.dumps(read("\ufeff" + array)) == expected
        assert digests_of(FileSource(tmp_path / "a.json")) == list(map(digest, json.loads(array)))
        assert json.dumps(read(json.dumps(json.loads(array), indent=1))) == expected
        holder = f'{{"n":-12.5e10,"other":{array},"deep":{{"data":[1]}},{blank}"data"{blank}:{array},"last":true}}'
        assert json.dumps(read(gzip.compress(holder.encode()), "a.json.gz", field="data")) == expected


def test_a_json_file_may_hold_lines_or_indented_objects(read, tmp_path, monkeypatch):
    shrink(monkeypatch.setattr)
    assert read("\n".join(map(json.dumps, ROWS))) == ROWS
    assert len(FileSource(tmp_path / "a.json").pieces()) > 3
    assert read("\n".join(json.dumps(row, indent=2) for row in ROWS)) == ROWS
    lines = [line for chunk in read_chunks(FileSource(tmp_path / "a.json")) for line in chunk.lines()]
    assert list(map(json.loads, b"\n".join(lines).splitlines())) == ROWS
    assert read('{\n"text": "one", "ids": [1]\n}') == [{"text": "one", "ids": [1]}]
    assert read("") == read(" []\n") == []
    assert read(json.dumps(ROWS).encode("utf-16"), encoding="utf-16", columns="text", schema={"text": "string"}) == [
        {"text": row["text"]} for row in ROWS
    ]


def test_a_long_array_is_never_held_whole(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr, chunk=10_000)
    records = [{"text": "x" * 1000}] * 3000
    (tmp_path / "a.json").write_text(json.dumps({"other": records, "data": records}))
    source = FileSource(tmp_path, field="data")
    tracemalloc.start()
    try:
        assert sum(1 for _ in source) == 3000
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "holder", [{"v": 1, "data": ROWS}, {"v": 1, "data": {"train": ROWS}}, {"data": ["a", "b"]}, {"data": {"0": "a"}}]
)
def test_an_object_that_holds_records_is_not_taken_for_one(read, tmp_path, holder, indent):
    with pytest.raises(SourceError, match=r"a\.json is one JSON object.* in 'data'\. .*field="):
        read(json.dumps(holder, indent=indent))
    if indent is None:
        assert list(FileSource(tmp_path, format="jsonl")) == list(FileSource(tmp_path).as_of_version_1()) == [holder]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', {}, "line 2: this is not JSON"),
        ('[{"a": 1},\n{"a": "2', {}, "line 2: this is not JSON"),
        ('[{"a": 1}\n{"a": 2}]', {"on_bad_lines": "skip"}, "line 2: this is not JSON"),
        ('[{"a": 1},\n]', {}, "line 2: this is not JSON"),
        ('[{"a": 1}]\n[{"a": 2}]', {}, "line 2: .*more follows the end of the array"),
        ('[{"a": 1},\n7]', {}, "line 2: this is JSON, but not an object.*on_bad_lines='skip'"),
        ("[" * 100_000, {}, "line 1: this is not JSON"),
        ('[{"a": 1},\n{"a": "é"}]'.encode("cp1252"), {}, "line 2: this is not utf-8 text"),
        ('[{"a": 1}]'.encode("utf-16"), {}, "line 1: this is not utf-8 text"),
        ('{"a": []}', {"field": "b"}, "has no field 'b'. Name one of 'a'"),
        ('{"a": {"b": []}}', {"field": "a"}, "hold a list of records"),
        ('{"a": [], "a": []}', {"field": "a"}, "must be there once"),
        ("[]", {"field": "a"}, "Leave out field="),
        ('[{"a": 1}]', {"format": "jsonl"}, "line 1: .*format='json'"),
    ],
    ids=range(14),
)
def test_a_fault_in_a_json_file_is_reported_with_its_line_and_remedy(read, content, options, message):
    with pytest.raises(SourceError, match=rf"a\.json.*{message}"):
        read(content, **options)
