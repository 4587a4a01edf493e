import gzip
import json
import signal
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.offline.helpers import numbered, shrink, write
from torch_dedup import FileSource
from torch_dedup.errors import SetupError, SourceError
from torch_dedup.offline import copy
from torch_dedup.offline.journal import Journal

ROWS = numbered(900, 600)
KEPT = list({row["text"]: row for row in reversed(ROWS)}.values())
KEPT.sort(key=lambda row: row["id"])

KILLED = """
import os, signal, sys
from tests.offline.helpers import shrink
from torch_dedup.cli import main
from torch_dedup.offline.journal import Journal

shrink(setattr)
append = Journal.append

def append_or_die(journal, *segment):
    append(journal, *segment)
    if len(journal.segments) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

Journal.append = append_or_die
main(sys.argv[2:])
"""


@pytest.fixture
def data(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr)
    for number, name in enumerate(["a.parquet", "b.jsonl.gz", "c.jsonl"]):
        write(tmp_path / "data" / name, ROWS[300 * number :][:300])
    return tmp_path / "data"


def interrupt(monkeypatch, *arguments, **options):
    """Leaves a copy with all of its segments, unpublished."""

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "publish", stop)
        copy(*arguments, **options)


@pytest.mark.parametrize("name", ["o.parquet", "o.jsonl", "o.jsonl.gz", "o.jsonl.zst"])
def test_first_copies_are_written_in_order_and_each_duplicate_points_to_its_own(data, tmp_path, name):
    report = copy(data, tmp_path / "out" / name, "text", threads=3)
    assert list(FileSource(tmp_path / "out")) == KEPT
    assert (report.records, report.unique, report.duplicates) == (900, len(KEPT), 900 - len(KEPT))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [name, f"{name}.dedup-refs.parquet"]
    inputs = {str(path): list(FileSource(path)) for path in data.iterdir()}
    references = pq.read_table(report.references).to_pylist()
    assert [inputs[each["file"]][each["row"]] for each in references] == [r for r in ROWS if r not in KEPT]
    for each in references:
        kept = inputs[each["kept_file"]][each["kept_row"]]
        assert kept == KEPT[each["output_row"]]
        assert kept["text"] == inputs[each["file"]][each["row"]]["text"]


@pytest.mark.parametrize("name", ["o.parquet", "o.jsonl.gz"])
def test_a_killed_copy_resumes_and_ends_with_the_same_bytes(data, tmp_path, name):
    whole = copy(data, tmp_path / "whole" / name, "text", threads=1)
    for segments in 2, 5:
        command = [sys.executable, "-c", KILLED, str(segments), "copy", data, "-o", tmp_path / name, "--key", "text"]
        assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
        assert not (tmp_path / name).exists()
    report = copy(data, tmp_path / name, "text", threads=3)
    assert 300 < report.resumed < report.records
    assert (report.unique, report.duplicates) == (whole.unique, whole.duplicates)
    for ours, theirs in (report.output, whole.output), (report.references, whole.references):
        assert Path(ours).read_bytes() == Path(theirs).read_bytes()


@pytest.mark.parametrize("name", ["output", "ledger", "journal"])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[: len(b) // 2].ljust(len(b), b"\0")])
def test_a_resume_redoes_what_a_crash_of_the_machine_lost(data, tmp_path, monkeypatch, name, damage):
    interrupt(monkeypatch, data, tmp_path / "o.parquet", "text")
    damaged = tmp_path / ".o.parquet.partial" / name
    damaged.write_bytes(damage(damaged.read_bytes()))
    shrink(monkeypatch.setattr, chunk=333)
    assert 0 < copy(data, tmp_path / "o.parquet", "text").resumed < 900
    assert pq.read_table(tmp_path / "o.parquet").to_pylist() == KEPT


def test_a_resume_keeps_nothing_that_another_job_decided(data, tmp_path, monkeypatch):
    out = tmp_path / "o.jsonl"
    interrupt(monkeypatch, data, out, lambda row: row["id"])
    assert copy(data, out, lambda row: row["text"]).resumed == 0

    interrupt(monkeypatch, data, out, "text", overwrite=True)
    report = copy(data, out, "text", exclude=[KEPT[200]], overwrite=True)
    assert 0 < report.resumed < 900 and report.excluded == sum(r["text"] == KEPT[200]["text"] for r in ROWS)
    assert list(FileSource(out)) == KEPT[:200] + KEPT[201:]

    interrupt(monkeypatch, data, out, "text", overwrite=True)
    write(data / "a.parquet", [{"id": -1, "text": "new"}])
    assert copy(data, out, "text", overwrite=True).resumed == 0


def test_an_input_is_never_overwritten(data, tmp_path):
    before = (data / "c.jsonl").read_bytes()
    (tmp_path / "link.jsonl").symlink_to(data / "c.jsonl")
    for out in data / "c.jsonl", data / "../data/c.jsonl", tmp_path / "link.jsonl":
        with pytest.raises(SetupError, match="one of the inputs"):
            copy(data, out, overwrite=True)
    with pytest.raises(SetupError, match="one of the inputs"):
        copy(data / "a.parquet", data / "c.jsonl", exclude=data / "*.jsonl", overwrite=True)
    with pytest.raises(SetupError, match=r"exists.*overwrite=True"):
        copy(data / "a.parquet", data / "c.jsonl")
    assert (data / "c.jsonl").read_bytes() == before


def test_two_copies_cannot_write_one_output(data, tmp_path):
    with Journal(tmp_path / "o.jsonl"), pytest.raises(SetupError, match="Another copy is writing"):
        copy(data, tmp_path / "o.jsonl")


def test_json_lines_are_copied_as_they_stand(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"n": 1.50,  "t": "\\u00e9"}\r\n\r\n{"t":"\xc3\xa9","n":1.5}\n{"n": NaN}')
    copy(tmp_path / "a.jsonl", tmp_path / "o.jsonl")
    assert (tmp_path / "o.jsonl").read_bytes() == b'{"n": 1.50,  "t": "\\u00e9"}\n{"n": NaN}\n'


def test_parquet_keeps_its_types_and_metadata(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr, segment=1000)
    columns = {f"c{n}": pa.array(range(200), pa.int16()) for n in range(20)}
    columns["image"] = [{"bytes": bytes([n]), "sizes": [n, None]} for n in range(200)]
    columns["label"] = pa.array(["a", "b"] * 100).dictionary_encode()
    columns["view"] = pa.array(["some text that is not inline"] * 200, pa.string_view())
    table = pa.table(columns, metadata={"huggingface": "{}"})
    pq.write_table(pa.concat_tables([table[:7], table]), tmp_path / "a.parquet", row_group_size=9)
    copy(tmp_path / "a.parquet", tmp_path / "o.parquet")
    written = pq.ParquetFile(tmp_path / "o.parquet")
    assert written.num_row_groups > 15 and written.metadata.num_rows == 200
    assert written.schema_arrow.equals(pq.read_schema(tmp_path / "a.parquet"), check_metadata=True)
    assert written.read().to_pylist() == table.to_pylist()


def test_the_schema_widens_for_fields_and_types_that_come_late(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr)
    rows = [{"n": n, "meta": {"a": None}} for n in range(300)]
    late = [{"n": 0.5, "meta": {"b": [1], "a": "x"}, "extra": True}]
    copy(write(tmp_path / "a.jsonl", rows + late), tmp_path / "o.parquet")
    filled = [{"n": n, "meta": {"a": None, "b": None}, "extra": None} for n in range(300)]
    assert pq.read_table(tmp_path / "o.parquet").to_pylist() == filled + late


@pytest.mark.parametrize("values", [[1, "x"], [2**53 + 1, 0.5], [0.5, True], [True, 2], [{}], [2**70]])
@pytest.mark.parametrize("apart", [False, True])
def test_values_that_parquet_would_change_are_refused(tmp_path, values, apart):
    for number, rows in enumerate([[value] for value in values] if apart else [values]):
        write(tmp_path / f"data/{number}.jsonl", [{"v": value} for value in rows])
    with pytest.raises(SourceError, match=r"\.jsonl file instead"):
        copy(tmp_path / "data", tmp_path / "o.parquet")
    assert not (tmp_path / "o.parquet").exists()


def test_rows_become_the_json_that_python_would_write(tmp_path):
    texts = ['"\\\n\t\x00\x1f\x7f é😀' * 9, "", None]
    rows = [{'a"': text, "n": n, "ok": ok} for text in texts for n, ok in ((-(2**63), True), (0, None), (None, False))]
    copy(write(tmp_path / "a.parquet", rows), tmp_path / "a.jsonl")
    expected = "".join(json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows)
    assert (tmp_path / "a.jsonl").read_text(encoding="utf-8") == expected
    copy(write(tmp_path / "b.parquet", [{"day": date(2024, 1, 2), "x": [1.0]}]), tmp_path / "b.jsonl")
    assert (tmp_path / "b.jsonl").read_text() == '{"day":"2024-01-02","x":[1.0]}\n'
    with pytest.raises(SourceError, match=r"cannot hold bytes.*\.parquet"):
        copy(write(tmp_path / "c.parquet", [{"image": b"x"}]), tmp_path / "c.jsonl")
    assert not list(tmp_path.glob("*c.jsonl*"))


@pytest.mark.parametrize("nest", [lambda value: value, lambda value: [{"b": value}]])
def test_true_does_not_become_a_float_beside_nan(tmp_path, nest):
    path = write(tmp_path / "a.jsonl", [{"a": nest(float("nan"))}, {"a": None}, {"a": nest(True)}])
    with pytest.raises(SourceError, match="both booleans and numbers"):
        copy(path, tmp_path / "o.parquet")


@pytest.mark.parametrize("nest", [lambda value: value, lambda value: [{"b": value}]])
@pytest.mark.parametrize("values", [(Decimal("12345678901234567890.12"), 1.5), (b"bytes", "text")])
def test_files_of_different_types_are_not_joined_by_changing_values(tmp_path, values, nest):
    paths = [write(tmp_path / f"{number}.parquet", [{"a": nest(value)}]) for number, value in enumerate(values)]
    with pytest.raises(SourceError, match="column 'a' would change"):
        copy(paths, tmp_path / "o.parquet")


def test_records_without_fields_are_not_lost_in_parquet(tmp_path):
    empty, other = write(tmp_path / "a.jsonl", [{}]), write(tmp_path / "b.jsonl", [{"a": 1}])
    with pytest.raises(SourceError, match="without a field"):
        copy(empty, tmp_path / "o.parquet")
    copy([empty, other], tmp_path / "o.parquet")
    assert pq.read_table(tmp_path / "o.parquet").to_pylist() == [{"a": None}, {"a": 1}]


def test_nanoseconds_of_a_time_reach_json(tmp_path):
    pq.write_table(pa.table({"a": pa.array([1, 2, None], pa.time64("ns"))}), tmp_path / "a.parquet")
    copy(tmp_path / "a.parquet", tmp_path / "o.jsonl")
    assert [row["a"] for row in FileSource(tmp_path / "o.jsonl")] == ["00:00:00.000000001", "00:00:00.000000002", None]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[(date(2020, 1, 1), 1)]], pa.map_(pa.date32(), pa.int8())),
        pa.array([b"\xff"]).view(pa.string()),
        pa.array([[1]], pa.list_(pa.time64("ns"))),
    ],
    ids=["dates as names", "not UTF-8", "nested nanoseconds"],
)
def test_what_json_cannot_spell_is_refused(tmp_path, column):
    pq.write_table(pa.table({"a": column}), tmp_path / "a.parquet")
    with pytest.raises(SourceError, match="JSON cannot hold"):
        copy(tmp_path / "a.parquet", tmp_path / "o.jsonl")


def test_no_records_make_a_valid_empty_file(tmp_path):
    (tmp_path / "a.txt").touch()
    assert copy(tmp_path / "a.txt", tmp_path / "o.parquet").records == 0
    assert pq.read_table(tmp_path / "o.parquet").num_rows == 0
    report = copy(tmp_path / "a.txt", tmp_path / "o.jsonl.gz")
    assert gzip.decompress(Path(report.output).read_bytes()) == b""
    assert pq.read_table(report.references).num_rows == 0
