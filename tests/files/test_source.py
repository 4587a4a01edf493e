import os
import pickle
import runpy
import sys
from pathlib import Path

import pytest

from tests.files.helpers import noise, sample_tree
from torch_dedup.errors import SourceError
from torch_dedup.files import DistinctFiles
from torch_dedup.sources.base import Shard


def paths(source, **shard):
    return [record["path"] for record in source.read(Shard(**shard))]


def test_each_content_comes_once_and_no_duplicate_is_fetched(place, wire):
    files = sample_tree()
    bucket = place("s3").put(files, ChecksumAlgorithm="CRC64NVME")
    records = list(pickle.loads(pickle.dumps(DistinctFiles(bucket.url, trust_crc64=True))))
    assert sorted(record["data"] for record in records) == sorted(set(files.values()))
    assert all((r["location"], r["data"]) == (f"{bucket.url}/{r['path']}", files[r["path"]]) for r in records)
    assert wire.paths("GET", bucket) == sorted(record["path"] for record in records if record["data"])


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_share_the_files_out_whatever_their_number_of_workers(place, shuffle):
    source = DistinctFiles(place().put({f"{i:02}": noise(9, i % 20) for i in range(30)}).url)
    shares = [
        paths(source, rank=rank, ranks=2, worker=worker, workers=workers, shuffle=shuffle, seed=3)
        for rank, workers in enumerate((2, 5))
        for worker in range(workers)
    ]
    assert sorted(path for share in shares for path in share) == [f"{i:02}" for i in range(20)]
    assert [len(share) for share in shares] == [5, 5, 2, 2, 2, 2, 2]
    orders = [paths(source, shuffle=shuffle, seed=s, pass_index=p) for s, p in ((0, 0), (0, 0), (0, 1), (1, 0))]
    assert len(set(map(tuple, orders))) == (3 if shuffle else 1)


def test_other_scans_files_cause_no_download(place, wire):
    buckets = [place("s3").put({"a": b"same"}) for _ in range(2)]
    assert [len(DistinctFiles(bucket.url)) for bucket in buckets] == [1, 1]
    assert [wire.paths("GET", bucket) for bucket in buckets] == [[], []]


def test_a_path_is_relative_to_its_own_source(place):
    folder = place().put({"a/x/1": b"1", "a-b/2": b"2", "a0": b"3"})
    assert paths(DistinctFiles([folder.path / name for name in ("a", "a-b", "a0")])) == ["2", "x/1", "a0"]


def test_links_to_files_are_read_and_what_would_be_left_out_raises(place):
    blobs, folder = place().put({"blob": b"linked"}), place().put({"a": b"plain"})
    for name in ("b", "c"):
        os.symlink(blobs.path / "blob", folder.path / name)
    assert [record["data"] for record in DistinctFiles(folder.url)] == [b"plain", b"linked"]
    os.symlink(blobs.path, folder.path / "more")
    with pytest.raises(SourceError, match=r"more is a symbolic link.*skip_unreadable"):
        DistinctFiles(folder.url)
    assert len(DistinctFiles(folder.url, skip_unreadable=True).skipped) == 1
    (blobs.path / "void").mkdir()
    with pytest.raises(SourceError, match="no files"):
        DistinctFiles(blobs.path / "void")


def test_a_change_after_the_scan_raises_only_if_a_content_would_be_lost(place):
    folder = place().put({"a": b"same", "b": b"same", "c": b"lonely"})
    source = DistinctFiles(folder.url)
    folder.put({"a": b"same", "c": b"edited later"})
    assert [record["data"] for record in source] == [b"same", b"edited later"]
    folder.put({"a": b"else"})
    with pytest.raises(SourceError, match="duplicates would be left out"):
        list(source)
    folder.delete("a")
    with pytest.raises(SourceError, match="vanished"):
        list(source)


def test_forked_workers_train_on_each_content_once_across_a_resume(place, store):
    from torch_dedup import DedupDataLoader, DedupIterableDataset

    files = {f"{i:02}": noise(9, i % 10) for i in range(14)}
    url = place(store).put(files).url

    def loader():
        dataset = DedupIterableDataset(DistinctFiles(url), key="data", transform=lambda r: r["data"], shuffle=True)
        return DedupDataLoader(dataset, batch_size=2, num_workers=2, collate_fn=list)

    first, second = loader(), loader()
    seen = next(iter(first))
    first.commit()
    second.load_state_dict(first.state_dict())
    for batch in second:
        seen += batch
        second.commit()
    assert sorted(seen) == sorted(set(files.values()))


def test_the_example_prints_each_content_once(place, monkeypatch, capsys):
    files = sample_tree()
    monkeypatch.setattr(sys, "argv", ["", place().put(files).url])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/distinct_files.py"), run_name="__main__")
    assert sorted(files[path] for path in capsys.readouterr().out.splitlines()) == sorted(set(files.values()))
