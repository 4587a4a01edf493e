"""How a pass splits files among workers, shuffles them, and skips what a checkpoint has finished."""

import gc
import os
import threading

import pytest

from tests.offline.helpers import chunks_of, shrink, write
from torch_dedup import FileSource
from torch_dedup.errors import SourceError
from torch_dedup.sources.adapt import as_source
from torch_dedup.sources.base import Shard
from torch_dedup.sources.marks import Bookmark

ROWS = [{"text": f'é "row", {number}'} for number in range(400)]


@pytest.fixture
def small(monkeypatch):
    shrink(monkeypatch.setattr)


def texts(source, shard):
    return [record["text"] for chunk in chunks_of(source, shard) for record in chunk.records()]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl", "a.txt"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_workers_split_one_file_whatever_their_numbers_of_workers(tmp_path, monkeypatch, name, shuffle):
    shrink(monkeypatch.setattr, piece=1000)
    source = FileSource(write(tmp_path / name, ROWS))
    workers = [Shard(0, 2, 0, 1, shuffle=shuffle), *(Shard(1, 2, worker, 2, shuffle=shuffle) for worker in (0, 1))]
    shares = [texts(source, each) for each in workers]
    assert all(shares)
    assert sorted(text for share in shares for text in share) == sorted(row["text"] for row in ROWS)


def test_the_shuffle_changes_with_the_seed_and_the_pass_alone(tmp_path):
    source = FileSource(write(tmp_path / "a.parquet", ROWS))
    orders = [texts(source, Shard(shuffle=True, seed=s, pass_index=p)) for s, p in ((0, 0), (-1, 0), (0, 1))]
    assert len({tuple(order) for order in orders}) == 3
    assert orders[0] == texts(source, Shard(shuffle=True))
    assert orders[0][:40] != sorted(orders[0][:40], key=lambda text: int(text.split()[-1]))


def test_a_damaged_piece_is_no_error_until_it_is_read(tmp_path):
    write(tmp_path / "a.txt", ROWS)
    (tmp_path / "b.txt").write_bytes(b"\xff")
    read = []
    with pytest.raises(SourceError, match=r"b\.txt"):
        read.extend(map(len, as_source(tmp_path).chunks(Shard())))
    assert sum(read) == len(ROWS)


def test_a_bookmarks_token_changes_with_the_file_and_with_the_options(tmp_path):
    def token(**options):
        return next(
            each.token for each in as_source(FileSource(path, **options)).read(Shard()) if type(each) is Bookmark
        )

    path = write(tmp_path / "a.csv", [{"text": "a"}, {"text": "b"}])
    options = [{}, {"header": False}, {"encoding": "latin-1"}, {"quoting": False}, {"schema": {"text": "binary"}}]
    tokens = [token(**each) for each in options]
    assert token() == tokens[0]
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))
    assert len({*tokens, token()}) == len(options) + 1


def test_an_abandoned_read_leaves_no_thread(tmp_path, small):
    before = set(threading.enumerate())
    records = as_source(write(tmp_path / "a.jsonl", ROWS)).chunks(Shard())
    next(records)
    started = set(threading.enumerate()) - before
    del records
    gc.collect()
    for thread in started:
        thread.join(60)
    assert started and not any(thread.is_alive() for thread in started)
