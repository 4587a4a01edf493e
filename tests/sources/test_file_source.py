import multiprocessing
import os
import pickle
import zipfile
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.offline.helpers import chunks_of, digests_of, shrink, write
from torch_dedup import FileSource, digest
from torch_dedup.errors import SourceError

NAMES = "a.parquet a.arrow a.arrows a.arrow.gz a.jsonl a.jsonl.gz a.jsonl.zst a.csv a.csv.gz a.tsv a.txt a.txt.zst"
ROWS = [{"text": f'é "row", {number}'} for number in range(400)]


@pytest.fixture
def small(monkeypatch):
    shrink(monkeypatch.setattr)


def run_forked(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    process.join(60)
    return process.exitcode


def texts(source, shard):
    return [record["text"] for chunk in chunks_of(source, shard) for record in chunk.records()]


@pytest.mark.parametrize("name", NAMES.split())
def test_every_format_gives_the_same_records_and_digests(tmp_path, small, name):
    source = pickle.loads(pickle.dumps(FileSource(write(tmp_path / name, ROWS))))
    assert list(source) == ROWS
    for key in None, "text", lambda row: row["text"][-1]:
        assert digests_of(source, key) == [digest(row, key) for row in ROWS]
    assert [row for chunk in chunks_of(source) for row in chunk.arrow().to_pylist()] == ROWS


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_chunks_stay_small_when_rows_are_large_and_repeat(tmp_path, name):
    images = [os.urandom(100_000) for _ in range(2)]
    source = FileSource(write(tmp_path / name, [{"image": images[n % 2]} for n in range(300)], group=300))
    sizes = list(map(len, chunks_of(source)))
    assert sum(sizes) == 300 and max(sizes) <= 50


def test_multimodal_rows_have_the_digests_of_their_records(tmp_path):
    table = pa.table(
        {
            "image": [{"bytes": b"\x89PNG", "path": None}, None],
            "tokens": [[1, 2], []],
            "when": [datetime(2024, 1, 2), None],
            "price": [Decimal("1.50"), Decimal("2.00")],
            "tags": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int32())),
            "label": pa.array(["x", "x"]).dictionary_encode(),
            "view": pa.array(["short", "long enough to be out of line"], pa.string_view()),
            "views": pa.array([["a"], None], pa.list_(pa.string_view())),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    source = FileSource(tmp_path)
    assert list(source) == table.to_pylist(maps_as_pydicts="strict")
    assert digests_of(source) == list(map(digest, source))
    assert chunks_of(source)[0].take(np.array([1, 0])).records() == list(source)[::-1]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.arrows", "a.jsonl", "a.csv"])
def test_columns_are_projected_typed_and_checked(tmp_path, name):
    path = write(tmp_path / name, [{"a.b": "x", "n": 1, "c": "y"}])
    source = FileSource(path, columns=["c", "a.b"])
    assert [list(row.items()) for row in source] == [[("c", "y"), ("a.b", "x")]]
    assert digests_of(source) == [digest({"a.b": "x", "c": "y"})]
    assert digests_of(FileSource(path, columns="n", schema={"n": "float32"})) == [digest({"n": 1.0})]
    with pytest.raises(SourceError, match=rf"{name} has no column 'C'. Its columns are 'a.b', 'n', 'c'"):
        list(FileSource(path, columns=["C"]))
    with pytest.raises(SourceError, match=rf"{name}.*key= asks for 'n'"):
        digests_of(source, "n")


def test_a_folder_gives_its_data_and_skips_what_tools_leave_there(tmp_path):
    for number, name in enumerate(["_first.jsonl", "deep/er/b.PARQUET", "readme_texts.txt"]):
        write(tmp_path / "data" / name.lower(), [{"text": str(number)}]).rename(tmp_path / "data" / name)
    (tmp_path / "data/z").symlink_to(write(tmp_path / "elsewhere/c.csv", [{"text": "3"}]).parent)
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    for name in "_SUCCESS .a.crc a.crc README.md LICENSE .git/x.jsonl _temporary/0/x.jsonl".split():  # noqa: SIM905
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text("junk")
    assert [row["text"] for row in FileSource(tmp_path / "data")] == ["0", "1", "2", "3"]
    (tmp_path / "data/part-0001").write_text("4\n")
    with pytest.raises(SourceError, match=r"part-0001 does not tell its format. Pass format="):
        FileSource(tmp_path / "data")
    assert list(FileSource(tmp_path / "data/part-*", format="text")) == [{"text": "4"}]


def test_a_file_is_read_once_however_often_it_is_named(tmp_path):
    path = write(tmp_path / "sub/a[1].txt", ROWS)
    assert list(FileSource([path, tmp_path, f"{tmp_path}/**", f"file://{tmp_path}/**/*.txt"])) == ROWS


def test_a_dataset_that_datasets_saved_is_read(tmp_path):
    write(tmp_path / "data-00000-of-00001.arrows", ROWS).rename(tmp_path / "data-00000-of-00001.arrow")
    for name in "state.json", "dataset_info.json":
        (tmp_path / name).write_text("{\n}")
    assert list(FileSource(tmp_path)) == ROWS


def test_columns_in_the_names_of_folders_come_back(tmp_path):
    rows = [{"text": "same", "lang": lang} for lang in (None, "de/ch", "en")]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path / "run=1", ["lang"])
    assert list(FileSource(tmp_path / "run=1")) == list(FileSource(f"{tmp_path}/run=1/*/*.parquet")) == rows
    assert list(FileSource(tmp_path / "run=1", columns="lang")) == [{"lang": row["lang"]} for row in rows]
    write(tmp_path / "run=1/_delta_log/0.jsonl", ROWS)
    with pytest.raises(SourceError, match="Delta table"):
        FileSource(tmp_path)


def test_urls_are_listed_read_and_versioned(aws_endpoint, tmp_path, small):
    import boto3

    s3 = boto3.client("s3", endpoint_url=aws_endpoint)
    s3.create_bucket(Bucket="file-source")
    for name in "a.parquet", "b.jsonl", "c.csv.gz", "d.arrow":
        s3.upload_file(write(tmp_path / name, ROWS[:120]), "file-source", f"data/{name}")
    s3.put_object(Bucket="file-source", Key="data/_SUCCESS")
    options = {"storage_options": {"endpoint_url": aws_endpoint}}
    assert list(FileSource("s3://file-source/data", **options)) == ROWS[:120] * 4
    source = FileSource("s3://file-source/*/*.jsonl", **options)
    stamp = source.pieces()[0][0].stamp
    s3.upload_file(write(tmp_path / "b.jsonl", ROWS[119::-1]), "file-source", "data/b.jsonl")
    assert source.pieces()[0][0].stamp != stamp
    assert list(source) == ROWS[119::-1]
    with pytest.raises(SourceError, match="No data file is at s3://file-source/nothing"):
        FileSource("s3://file-source/nothing", **options)


def test_a_worker_lists_a_large_remote_folder_without_a_request_for_each_file(aws_endpoint, monkeypatch):
    import boto3

    s3 = boto3.client("s3", endpoint_url=aws_endpoint)
    s3.create_bucket(Bucket="many-files")
    for number in range(20):
        s3.put_object(Bucket="many-files", Key=f"{number:02}.txt", Body=b"old")
    source = FileSource("s3://many-files", storage_options={"endpoint_url": aws_endpoint})
    before = source.pieces()
    s3.put_object(Bucket="many-files", Key="07.txt", Body=b"new")
    monkeypatch.setattr("torch_dedup.sources.file_source.look_again", None)

    def child():
        pieces = source.pieces()
        (changed,) = set(pieces) - set(before)
        assert len(pieces) == 20 and [chunk.records() for chunk in source.read_piece(*changed)] == [[{"text": "new"}]]

    assert run_forked(child) == 0


def test_files_inside_an_archive_are_read_through_a_chained_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write(tmp_path / "a.csv", ROWS), "inner/a.csv")
    assert list(FileSource(f"zip://inner/*.csv::{tmp_path}/a.zip")) == ROWS


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.arrows", "a.jsonl.gz", "a.txt.zst"])
def test_a_file_that_was_cut_short_is_an_error_that_names_it(tmp_path, name):
    path = write(tmp_path / name, ROWS)
    path.write_bytes(path.read_bytes()[:-51])
    with pytest.raises(SourceError, match=f"{name} cannot be read as"):
        list(FileSource(path))


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("*.parquet", {}, "No data file is at"),
        ("a.txt", {"format": "xml"}, "no format 'xml'"),
        ("a.txt", {"encoding": "klingon"}, "no encoding 'klingon'"),
        ("a.txt", {"delimiter": "::"}, "one ASCII character"),
        ("a.txt", {"columns": []}, "columns= must list"),
        ("a.txt", {"header": 0}, "header= must list"),
        ("a.txt", {"quoting": 3}, "quoting= must be"),
        ("a.txt", {"schema": {"text": "words"}}, "schema= must give"),
    ],
)
def test_a_wrong_option_is_refused_at_once(tmp_path, path, options, message):
    write(tmp_path / "a.txt", ROWS)
    with pytest.raises(SourceError, match=message):
        FileSource(tmp_path / path, **options)


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "a.txt")
    with pytest.raises(SourceError, match="cannot be read again"):
        FileSource(tmp_path / "a.txt")
