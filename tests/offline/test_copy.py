import gzip
import json
import os
import signal
import subprocess
import sys
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.offline.helpers import contents, numbered, shrink, write
from torch_dedup import FileSource, digest
from torch_dedup.errors import DedupError, PeerError, SetupError, SourceError
from torch_dedup.offline import copy, copying, scan
from torch_dedup.offline.folders import LocalFolder
from torch_dedup.offline.resolve_stage import resolve

ROWS = numbered(900, 600)
KEPT = list({row["text"]: row for row in reversed(ROWS)}.values())
KEPT.sort(key=lambda row: row["id"])

KILLED = """
import os, signal, sys
from tests.offline.helpers import shrink
from torch_dedup.cli import main
from torch_dedup.offline.folders import LocalFolder

shrink(setattr)
driver, method, name = os.getpid(), *sys.argv[1].split(":")
original = getattr(LocalFolder, method)

def die_at(folder, *arguments):
    if name in arguments:
        os.kill(driver, signal.SIGKILL)
        signal.pause()
    return original(folder, *arguments)

setattr(LocalFolder, method, die_at)
main(sys.argv[2:])
"""


@pytest.fixture
def data(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr)
    for number, name in enumerate(["a.parquet", "b.jsonl.gz", "c.jsonl"]):
        write(tmp_path / "data" / name, ROWS[300 * number :][:300])
    return tmp_path / "data"


def interrupt(monkeypatch, *arguments, **options):
    """Leaves a copy with all of its tasks done, unpublished."""

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalFolder, "publish", stop)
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


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("o.parquet", ["write:hash-3", "write:write-2"]),
        ("o.jsonl.gz", ["write:resolve-1", "publish:output"]),
        ("o", ["write:write-1", "publish:c.jsonl"]),
    ],
)
def test_a_killed_copy_resumes_and_ends_with_the_same_bytes(data, tmp_path, name, steps):
    whole = copy(data, tmp_path / "whole" / name, "text", threads=1)
    output = tmp_path / "out" / name
    for step in steps:
        command = [sys.executable, "-c", KILLED, step, "copy", data, "-o", output, "--key", "text", "--threads", "2"]
        # The pipe closes only when the workers have gone too.
        killed = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
        assert killed.returncode == -signal.SIGKILL
        with pytest.raises(SourceError, match=r"No data file|is an unfinished copy"):
            FileSource(output, on_bad_lines="skip")
    report = copy(data, output, "text", threads=3)
    assert (report.resumed, report.unique, report.duplicates) == (900, whole.unique, whole.duplicates)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_resume_does_only_the_unfinished_tasks(data, tmp_path):
    calls, stopped = [], tmp_path / "stopped"

    def key(row):
        if row["id"] == 600 and not stopped.exists():
            stopped.touch()
            raise KeyboardInterrupt
        calls.append(row["id"])
        return row["text"]

    with pytest.raises(KeyboardInterrupt):
        copy(data, tmp_path / "o.jsonl", key, threads=1)
    calls.clear()
    report = copy(data, tmp_path / "o.jsonl", key, threads=1)
    assert 0 < report.resumed <= 600 and list(FileSource(report.output)) == KEPT
    assert [row for row in calls if row >= 40] == list(range(report.resumed, 900))  # The first identify the key.


def test_a_worker_that_dies_changes_nothing(data, tmp_path):
    def key(row):
        if row["id"] in (450, 800) and not (flag := tmp_path / str(row["id"])).exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row["text"]

    report = copy(data, tmp_path / "o", key, threads=2)
    assert list(FileSource(tmp_path / "o")) == KEPT and report.resumed == 0 and (tmp_path / "800").exists()
    with pytest.raises(PeerError, match="died 3 times"):
        copy(data, tmp_path / "p", lambda row: os._exit(1) if row["id"] == 450 else 0, threads=2)


@pytest.mark.parametrize("names", ["hash-2", "hash-2-0", "resolve-*", "write-1-0", "*"])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[: len(b) // 2].ljust(len(b), b"\0")])
def test_a_resume_redoes_what_a_crash_of_the_machine_lost(data, tmp_path, monkeypatch, names, damage):
    interrupt(monkeypatch, data, tmp_path / "o.parquet", "text", threads=1)
    damaged = list((tmp_path / ".o.parquet.partial").glob(f"*/{names}"))
    for path in damaged:
        path.write_bytes(damage(path.read_bytes()))
    resumed = copy(data, tmp_path / "o.parquet", "text", threads=1).resumed
    assert damaged and (0 < resumed < 900 if names.startswith("hash") else resumed == 900 * (names != "*"))
    assert pq.read_table(tmp_path / "o.parquet").to_pylist() == KEPT


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("row", [0, 500])
def test_stop_iteration_in_a_key_is_an_error(data, tmp_path, row, threads):
    def key(record):
        return next(text for text in [record["text"]] if record["id"] != row)

    for run in partial(copy, data, tmp_path / "o.jsonl"), partial(scan, data):
        with pytest.raises((DedupError, RuntimeError)):
            run(key, threads=threads)
    assert not (tmp_path / "o.jsonl").exists()


def test_an_error_in_a_key_names_its_record(data, tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        copy(data, tmp_path / "o.jsonl", lambda row: 1 / (row["id"] - 500), threads=2)
    assert f"b.jsonl.gz: {{id: 500, text: {json.dumps(ROWS[500]['text'])}}}" in caught.value.__notes__[0]


@pytest.mark.parametrize("key", ["data", lambda row: row["data"]])
def test_rows_whose_digests_collide_are_all_kept(tmp_path, monkeypatch, key):
    shrink(monkeypatch.setattr)
    # XXH3 multiplies a word, less its secret's first, with the next word. So after that one, the next does not count.
    values = [bytes.fromhex("b8fe6c3923a44bbe") + bytes([n]) * 8 + b"the same ending." for n in range(3)]
    assert len(set(map(digest, values))) == 1
    rows = [{"id": n, "data": values[n // 2 % 3]} for n in range(400)]
    report = copy(write(tmp_path / "a.parquet", rows), tmp_path / "o.parquet", key)
    assert list(FileSource(report.output)) == rows[:6:2]
    references = pq.read_table(report.references).to_pylist()
    assert len(references) == 397 and all(each["output_row"] == each["row"] // 2 % 3 for each in references)


def test_a_file_that_changes_between_the_two_readings_is_refused(data, tmp_path, monkeypatch):
    def resolve_and_change(*arguments, **options):
        write(data / "c.jsonl", ROWS[600:][::-1])
        return resolve(*arguments, **options)

    monkeypatch.setattr(copying, "resolve", resolve_and_change)
    with pytest.raises(SourceError, match=r"c\.jsonl was changed"):
        copy(data, tmp_path / "o.jsonl", "text")
    assert not (tmp_path / "o.jsonl").exists()


def test_a_resume_keeps_nothing_that_another_job_decided(data, tmp_path, monkeypatch):
    out = tmp_path / "o.jsonl"
    interrupt(monkeypatch, data, out, lambda row: row["id"])
    assert copy(data, out, lambda row: row["text"]).resumed == 0

    interrupt(monkeypatch, data, out, "text", overwrite=True)
    report = copy(data, out, "text", exclude=[KEPT[200]], overwrite=True)
    assert report.resumed == 0 and report.excluded == sum(r["text"] == KEPT[200]["text"] for r in ROWS)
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
    with LocalFolder(f"{tmp_path}/.o.jsonl.partial", {}).lock(), pytest.raises(SetupError, match="Another copy"):
        copy(data, tmp_path / "o.jsonl")


def test_json_lines_are_copied_as_they_stand(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"n": 1.50,  "t": "\\u00e9"}\r\n\r\n{"t":"\xc3\xa9","n":1.5}\n{"n": NaN}')
    copy(tmp_path / "a.jsonl", tmp_path / "o.jsonl")
    assert (tmp_path / "o.jsonl").read_bytes() == b'{"n": 1.50,  "t": "\\u00e9"}\n{"n": NaN}\n'


def test_parquet_keeps_its_types_and_metadata(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr)
    monkeypatch.setattr("torch_dedup.offline.outputs._GROUP_BYTES", 1000)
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
