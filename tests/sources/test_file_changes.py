"""Files that change, and stores that go away, while they are read."""

import os
import pickle
import threading
import time
import uuid
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pytest

from tests.offline.helpers import shrink, write
from torch_dedup import FileSource, outages
from torch_dedup.errors import SourceError
from torch_dedup.sources.formats import base

NAMES = ["a.parquet", "a.arrow", "a.arrows", "a.jsonl", "b.jsonl.gz", "b.jsonl.zst", "a.csv", "a.txt"]
ROWS = [{"text": f"row {number:04} {number**7 % 9973:04}"} for number in range(400)]
CHANGED = "was changed, replaced or removed in the middle of a pass"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shrink(monkeypatch.setattr)
    monkeypatch.setattr(base, "_REQUEST_BYTES", 1000)


def rewrite(path, content):
    """In place, and with the old mtime, as `rsync --inplace --times` does."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock of a file system ticks every few milliseconds.
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, content):
    time.sleep(0.02)
    path.with_name(".new").write_bytes(content)
    path.with_name(".new").replace(path)


CHANGES = {
    "rewritten": rewrite,
    "replaced": replace,
    "emptied": lambda path, content: rewrite(path, b""),
    "removed": lambda path, content: path.unlink(),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_after_any_chunk_is_an_error_and_gives_no_new_row(tmp_path, name, change):
    other = write(tmp_path / "other" / name, ROWS[::-1]).read_bytes()
    for chunks_before in 0, 1, 4, 5:
        source = FileSource(path := write(tmp_path / name, ROWS))
        pieces = source.pieces()
        chunks = (chunk for each in pieces for chunk in source.read_piece(*each))
        held = [next(chunks) for _ in range(chunks_before)]
        CHANGES[change](path, other)
        with pytest.raises(SourceError, match=f"{name} {CHANGED}"):
            next(chunks)
        rows = [row for chunk in held for row in chunk.records()]
        assert rows == ROWS[: len(rows)]


@pytest.mark.parametrize("type", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
@pytest.mark.parametrize("nested", [False, True])
def test_arrow_rows_that_were_read_no_longer_depend_on_their_file(tmp_path, type, nested):
    column = pa.array([row["text"] for row in ROWS], type)
    table = pa.table({"v": pa.StructArray.from_arrays([column], ["in"]) if nested else column})
    with pa.ipc.new_file(path := tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    source = FileSource(path)
    chunks = list(source.read_piece(*source.pieces()[0]))
    with open(path, "r+b") as file:
        file.write(path.read_bytes().replace(b"row", b"new"))
    assert [row for chunk in chunks for row in chunk.records()] == table.to_pylist()


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_the_next_pass_reads_a_file_rewritten_with_the_same_size_and_time(tmp_path, name):
    first, second = ([{"text": letter * 9}] for letter in "ab")
    source = FileSource(path := write(tmp_path / name, first))
    (before,) = source.files
    assert list(source) == first
    rewrite(path, write(tmp_path / "other" / name, second).read_bytes())
    assert list(source) == second
    assert source.files[0].size == before.size and source.files[0].stamp != before.stamp


def test_a_piece_is_read_from_a_listing_that_was_made_elsewhere(tmp_path, monkeypatch):
    source = FileSource([write(tmp_path / name, ROWS[:50]) for name in NAMES])
    elsewhere = pickle.loads(pickle.dumps(source))
    time.sleep(0.02)
    for name in NAMES:
        write(tmp_path / name, ROWS)
    pieces = pickle.loads(pickle.dumps(source.pieces()))
    monkeypatch.setattr("torch_dedup.sources.file_source.look_again", None)
    assert [row for each in pieces for chunk in elsewhere.read_piece(*each) for row in chunk.records()] == ROWS * 8
    assert [elsewhere.piece_bytes(*each) for each in pieces] == [source.piece_bytes(*each) for each in pieces]


@pytest.fixture
def store(aws_endpoint, monkeypatch):
    """An S3 server that can stop listening. The clock moves only by pauses, and the server is back at `returns`."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto, store = DomainDispatcherApplication(create_backend_app), SimpleNamespace(now=0, returns=None, port=0)

    def start():
        store.server, store.returns = make_server("127.0.0.1", store.port, moto, threaded=True), None
        store.port = store.server.port
        threading.Thread(target=store.server.serve_forever, args=(0.01,), daemon=True).start()

    def leave(seconds):
        store.server.shutdown()
        store.server.server_close()
        store.returns = store.now + seconds

    def sleep(seconds):
        store.now += seconds
        if store.now >= store.returns:
            start()

    start()
    store.leave, store.url = leave, f"s3://files-{uuid.uuid4()}"
    # The client's own retries would take real time.
    store.options = {
        "endpoint_url": f"http://127.0.0.1:{store.port}",
        "config_kwargs": {"retries": {"max_attempts": 0}},
    }
    store.files = fsspec.filesystem("s3", endpoint_url=aws_endpoint)
    store.files.mkdir(store.url)
    monkeypatch.setattr(type(store.files), "retries", 1)
    monkeypatch.setattr(outages, "time", SimpleNamespace(monotonic=lambda: store.now, sleep=sleep))
    yield store
    if store.returns is None:
        leave(0)


@pytest.fixture
def web(tmp_path):
    from flask import Flask
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, Flask("web", "", tmp_path), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl", "a.jsonl.lz4", "a.jsonl.zst", "a.csv"])
@pytest.mark.parametrize("kind", ["s3", "http", "memory"])
def test_an_object_that_is_replaced_gives_its_old_rows_or_an_error(tmp_path, request, monkeypatch, name, kind):
    shrink(monkeypatch.setattr, piece=5000)
    store = request.getfixturevalue("store") if kind == "s3" else None
    folder = store.url if store else request.getfixturevalue("web") if kind == "http" else f"memory://{uuid.uuid4()}"

    def put(rows):
        path = write(tmp_path / name, rows, group=200)
        if kind != "http":
            (store.files if store else fsspec.filesystem("memory")).pipe(f"{folder}/{name}", path.read_bytes())

    put(ROWS)
    source = FileSource(f"{folder}/{name}" if kind == "http" else folder, storage_options=store and store.options)
    pieces = source.pieces()
    chunks = (chunk for each in pieces for chunk in source.read_piece(*each))
    rows = next(chunks).records()
    put(ROWS[::-1] + ROWS[:1])
    try:
        for chunk in chunks:
            rows += chunk.records()
    except SourceError as error:
        assert f"{name} {CHANGED}" in str(error) and rows == ROWS[: len(rows)]
    else:
        assert rows == ROWS and name.endswith(("lz4", "zst"))  # All of it had been fetched.
    with pytest.raises(SourceError, match=f"{name} {CHANGED}"):
        list(source.read_piece(*pieces[-1]))
    assert list(source) == ROWS[::-1] + ROWS[:1]


def test_an_object_that_is_removed_is_an_error(store):
    store.files.pipe(f"{store.url}/a.txt", b"line\n" * 500)
    rows = iter(source := FileSource(store.url, storage_options=store.options))
    next(rows)
    store.files.rm(f"{store.url}/a.txt")
    with pytest.raises(SourceError, match=f"a.txt {CHANGED}"):
        list(rows)
    with pytest.raises(SourceError, match=r"a\.txt was listed, and is no longer there"):
        list(source)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl", "a.csv"])
def test_an_outage_is_waited_out_while_listing_and_reading(tmp_path, store, name):
    store.files.pipe(f"{store.url}/{name}", write(tmp_path / name, ROWS, group=200).read_bytes())
    store.leave(2)
    rows = iter(FileSource(store.url, storage_options=store.options))
    store.leave(2)
    first = next(rows)
    store.leave(30)
    assert [first, *rows] == ROWS and store.now >= 34


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_long_outage_blames_the_store(tmp_path, store, monkeypatch, name):
    monkeypatch.setattr(outages, "RETRY_SECONDS", 3)
    store.files.pipe(f"{store.url}/{name}", write(tmp_path / name, ROWS).read_bytes())
    rows = iter(FileSource(store.url, storage_options=store.options))
    next(rows)
    store.leave(1000)
    with pytest.raises(SourceError, match=f"^{store.url}/{name} is out of reach: the store has not answered for 3 s"):
        list(rows)
