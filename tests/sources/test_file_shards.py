"""How a pass splits files among workers, shuffles them, and skips what a checkpoint has finished."""

import gc
import io
import json
import os
import random
import shutil
import tarfile
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.offline.helpers import chunks_of, shrink, write
from torch_dedup import FileSource, digest
from torch_dedup.errors import SourceError
from torch_dedup.sources import file_plan, file_shards
from torch_dedup.sources.adapt import as_source
from torch_dedup.sources.base import Shard
from torch_dedup.sources.chunks import ArrowChunk
from torch_dedup.sources.formats.base import DataFile, zstd
from torch_dedup.sources.keys import fingerprints
from torch_dedup.sources.marks import Bookmark, Skip, hash_name

ROWS = [{"text": f'é "row", {number}'} for number in range(400)]


@pytest.fixture
def small(monkeypatch):
    shrink(monkeypatch.setattr)


def texts(source, shard):
    return [record["text"] for chunk in chunks_of(source, shard) for record in chunk.records()]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl", "a.txt", "a.csv", "a.jsonl.gz"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_workers_split_one_file_whatever_their_numbers_of_workers(tmp_path, monkeypatch, name, shuffle):
    shrink(monkeypatch.setattr, piece=1000)
    source = FileSource(write(tmp_path / name, ROWS))
    workers = [Shard(0, 2, 0, 1, shuffle=shuffle), *(Shard(1, 2, worker, 2, shuffle=shuffle) for worker in (0, 1))]
    shares = [texts(source, each) for each in workers]
    assert list(map(len, shares)) == pytest.approx([200, 100, 100], rel=0.25)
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


def job(layout, **options):
    return [Shard(rank, len(layout), worker, n, **options) for rank, n in enumerate(layout) for worker in range(n)]


def labelled(folder, files, count=4000, suffix=".parquet", group=10_000):
    """Rows of about 100 bytes, sorted by their ten labels."""
    rows = [{"id": n, "label": 10 * n // count, "text": f"{n:080}"} for n in range(count)]
    for number in range(files):
        write(folder / f"{number:03}{suffix}", rows[count * number // files : count * (number + 1) // files], group)
    return FileSource(folder)


def column(source, shard, name="id"):
    return [record[name] for chunk in chunks_of(source, shard) for record in chunk.records()]


def labels_a_batch(source, shard):
    labels = column(source, shard, "label")
    return np.mean([len(set(labels[start : start + 64])) for start in range(0, len(labels) - 63, 64)])


@pytest.fixture
def reads(monkeypatch):
    """Every piece that is decoded."""
    pieces, read_piece = [], FileSource.read_piece
    monkeypatch.setattr(FileSource, "read_piece", lambda self, *piece: pieces.append(piece) or read_piece(self, *piece))
    return pieces


@pytest.mark.parametrize(("files", "suffix"), [(1, ".parquet"), (4, ".csv"), (1, ".jsonl.gz"), (40, ".jsonl")])
def test_data_that_fits_the_buffer_is_fully_shuffled_in_every_worker(tmp_path, files, suffix):
    source = labelled(tmp_path, files, suffix=suffix)
    for shard in job([1], shuffle=True) + job([1, 3], shuffle=True):
        ids = list(map(int, column(source, shard)))
        assert labels_a_batch(source, shard) > 9.8
        assert abs(np.corrcoef(ids, range(len(ids)))[0, 1]) < 0.15
        assert abs(np.corrcoef(ids[1:], ids[:-1])[0, 1]) < 0.15


def test_rows_meet_other_rows_in_each_pass(tmp_path):
    source = labelled(tmp_path, 1)
    first, second = (set(column(source, Shard(workers=2, shuffle=True, pass_index=index))) for index in (0, 1))
    assert len(first & second) == pytest.approx(1000, rel=0.15)


@pytest.mark.parametrize(("files", "group", "least"), [(1, 4000, 8), (4, 1000, 8), (1, 100, 9), (200, 20, 9)])
def test_ten_buffers_of_sorted_data_are_well_mixed(tmp_path, monkeypatch, files, group, least):
    shrink(monkeypatch.setattr, chunk=16_000)
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", 200_000)
    source = labelled(tmp_path, files, 20_000, group=5 * group)
    assert np.mean([labels_a_batch(source, shard) for shard in job([2], shuffle=True)]) > least


@pytest.mark.parametrize("sources", [1, 4])
def test_the_buffer_is_bounded_whatever_the_estimate_and_shared_in_a_mixture(tmp_path, monkeypatch, sources):
    shrink(monkeypatch.setattr, chunk=20_000)
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", 400_000)
    path = write(tmp_path / "a.txt.gz", [{"text": "a" * 1000}] * 3000)  # A thousandth of its decoded size.
    counts, hold = Counter(), file_shards.hold
    monkeypatch.setattr(file_shards, "hold", lambda chunk, file: counts.update(read=len(chunk)) or hold(chunk, file))
    for chunk in as_source(path).chunks(Shard(shuffle=True, sources=sources)):
        assert counts["read"] - counts["given"] < 1.25 * 400 / sources + 120  # The last is read ahead.
        counts.update(given=len(chunk))
    assert counts["given"] == 3000


@pytest.mark.parametrize("shuffle", [False, True])
def test_many_pieces_are_hardly_decoded_twice(tmp_path, monkeypatch, reads, shuffle):
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", 20_000)
    source = labelled(tmp_path, 5, group=10)
    shares = [column(source, shard) for shard in job([2, 1], shuffle=shuffle)]
    assert list(map(len, shares)) == pytest.approx([1000, 1000, 2000], rel=0.07)
    assert len(reads) <= 1.15 * 400


def test_uneven_pieces_are_divided_evenly_and_each_worker_keeps_the_files_order(tmp_path, monkeypatch):
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", 20_000)
    for name, ids in ("a", range(100)), ("b", range(100, 3500)), ("c", range(3500, 4000)):
        write(tmp_path / f"{name}.jsonl", [{"id": f"{n:04}"} for n in ids])
    shares = [column(tmp_path, shard) for shard in job([4])]
    assert list(map(len, shares)) == pytest.approx([1000] * 4, rel=0.05)
    assert shares == list(map(sorted, shares))
    assert column(tmp_path, Shard()) == [f"{n:04}" for n in range(4000)]


def launch(source, shard, saved):
    """A worker's stream, as pairs of a mark and what it stands for: IDs, and a None for each bad line."""
    stream, since = [], []
    for item in as_source(source).read(replace(shard, tokens={name: token for name, (token, _) in saved.items()})):
        if isinstance(item, Bookmark | Skip):
            assert isinstance(item, Bookmark) or not since
            stream.append((item, saved[hash_name(item.name)][1] if isinstance(item, Skip) else since))
            since = []
        else:
            since += [int(record["id"]) for record in item.records()] + [None] * item.bad_lines
    assert not since
    return stream


@pytest.mark.filterwarnings("ignore:.*skipped, since")
@pytest.mark.parametrize("seed", range(12))
def test_any_series_of_resumes_covers_each_row_once_and_repeats_on_the_same_topology(tmp_path, monkeypatch, seed):
    generator, count, bad = random.Random(seed), 0, 0
    shrink(monkeypatch.setattr, chunk=300, piece=600)
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", generator.choice([400, 1500, 10**6]))
    for number in range(generator.choice([1, 3, 12])):
        rows = [{"id": count + n} for n in range(generator.choice([1, 30, 150]))]
        path = write(tmp_path / f"{number}{generator.choice(['.parquet', '.jsonl', '.csv', '.arrow'])}", rows)
        count += len(rows)
        if path.suffix == ".jsonl":
            path.write_text("{\n" + path.read_text() + "]\n")
            bad += 2
    source, saved = FileSource(tmp_path, on_bad_lines="skip"), {}
    for _ in range(4):
        layout = [generator.randint(1, 3) for _ in range(generator.randint(1, 2))]
        shards = job(layout, shuffle=generator.random() < 0.7, seed=generator.random() < 0.2)
        streams = [launch(source, shard, saved) for shard in shards]
        orders = [[each for _, ids in stream for each in ids] for stream in streams]
        assert Counter(each for order in orders for each in order) == Counter([*range(count), *[None] * bad])
        for stream in streams:
            finished = stream[: generator.randint(0, len(stream))]
            saved |= {hash_name(mark.name): (mark.token, ids) for mark, ids in finished if isinstance(mark, Bookmark)}
        for shard, stream in zip(shards, streams, strict=True):
            again = launch(source, shard, saved)
            assert positions(again) == positions(stream, saved) or has_second_bookmarks(saved)


def positions(stream, finished=()):
    """Where each row that is read stands."""
    rows = [(each, type(mark) is Skip or hash_name(mark.name) in finished) for mark, ids in stream for each in ids]
    return {each: position for position, (each, is_skipped) in enumerate(rows) if not is_skipped and each is not None}


def has_second_bookmarks(saved):
    ids = [each for _, covered in saved.values() for each in covered if each is not None]
    return len(set(ids)) < len(ids)


@pytest.mark.parametrize("layout", [[1], [2], [3], [2, 1]])
def test_a_shuffled_resume_reads_no_finished_row_on_any_topology(tmp_path, monkeypatch, reads, layout):
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", 20_000)
    source, saved = labelled(tmp_path, 4, group=20), {}
    for shard in job([2], shuffle=True):
        saved |= {hash_name(mark.name): (mark.token, ids) for mark, ids in launch(source, shard, {})[:-1]}
    reads.clear()
    streams = [launch(source, shard, saved) for shard in job(layout, shuffle=True)]
    read = [each for stream in streams for each in positions(stream)]
    assert len(read) == 4000 - sum(len(ids) for _, ids in saved.values()) < 1000
    assert len(reads) < 100


def tar_of(path, samples):
    with tarfile.open(path, "w") as archive:
        for name, data in samples.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize("format", [None, "documents"])
def test_the_order_is_the_same_in_any_folder(tmp_path, monkeypatch, format):
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", 10_000)
    for number in range(40):
        write(tmp_path / "a" / f"{number}.txt", ROWS[number::40])
    if format is None:
        tar_of(tmp_path / "a" / "samples.tar", {f"{n}.text": b"%d" % n for n in range(50)})
    folders = tmp_path / "a", shutil.copytree(tmp_path / "a", tmp_path / ("b" * 200))
    first, second = (texts(FileSource(each, format=format), Shard(workers=2, shuffle=True)) for each in folders)
    assert first == second


@pytest.mark.parametrize("buffer", [3000, 10**6])
def test_files_of_differing_kinds_are_mixed_and_keep_their_records_and_digests(tmp_path, monkeypatch, buffer):
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", buffer)
    words = [f"these are the words of row {n}" for n in range(500)]
    write(tmp_path / "a.jsonl", [{"text": text, "more": [1]} for text in words[:100]])
    write(tmp_path / "b.csv", [{"text": text} for text in words[100:200]])
    write(tmp_path / "c.parquet", [{"text": text, "n": 1.5} for text in words[200:300]])
    for name, some in ("d", words[300:400]), ("e", words[400:]):  # Together they overflow their type of index.
        coded = pa.array(some).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string()))
        with pa.ipc.new_file(tmp_path / f"{name}.arrow", pa.schema({"text": coded.type})) as writer:
            writer.write(pa.record_batch({"text": coded}))

    def described(shard):
        for chunk in chunks_of(tmp_path, shard):
            chunk = chunk.take(np.arange(len(chunk))[::-1])
            near = fingerprints(chunk, "text", True)
            places = map(chunk.locate, range(len(chunk)))
            yield from zip(places, chunk.records(), chunk.digests(None), map(bytes, near.sketches), strict=True)

    shuffled = list(described(Shard(shuffle=True)))
    assert sorted(shuffled) == sorted(described(Shard()))
    assert len({place.split(",")[0] for place, *_ in shuffled[:60]}) >= 4


def test_shuffled_rows_of_differing_types_make_common_columns(tmp_path):
    pq.write_table(pa.table({"id": pa.array(range(50), pa.int32())}), tmp_path / "a.parquet")
    write(tmp_path / "b.jsonl", [{"id": n} for n in range(50, 100)])
    chunk = max(chunks_of(tmp_path, Shard(shuffle=True)), key=len)
    assert chunk.arrow().to_pylist() == chunk.records()
    assert {record["id"] // 50 for record in chunk.records()} == {0, 1}


def test_shuffled_files_make_one_arrow_batch_and_images_are_still_compared_by_their_bytes(tmp_path):
    features = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}
    for name in "ab":
        table = pa.table({"image": [{"bytes": b"%d" % n, "path": name} for n in range(100)]})
        pq.write_table(table.replace_schema_metadata({**features, "writer": name}), tmp_path / f"{name}.parquet")
    chunk = max(chunks_of(tmp_path, Shard(shuffle=True)), key=len)
    assert {record["image"]["path"] for record in chunk.records()} == {"a", "b"}
    assert isinstance(chunk.keyed(None), ArrowChunk)
    assert chunk.digests("image").tolist() == [digest(record["image"]["bytes"]) for record in chunk.records()]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl", "a.csv", "a.txt.gz"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_record_knows_its_file_and_row(tmp_path, small, name, shuffle):
    paths = [write(tmp_path / folder / name, [{"text": f"{folder} {n}"} for n in range(400)]) for folder in "xy"]
    for chunk in chunks_of(paths, Shard(worker=1, workers=3, shuffle=shuffle)):
        some = chunk.take(np.arange(len(chunk))[::-7])
        for row, record in enumerate(some.records()):
            folder, number = record["text"].split()
            assert some.locate(row) == f"{tmp_path / folder / name}, row {number}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.jsonl", '{"text": "a"}\n\n{"text": \n', r"b\.jsonl, line 3: this is not JSON"),
        ("b.jsonl", '{"text": "a"}\n{"other": "b"}\n', r"b\.jsonl, line 2: .*text"),
        ("b.csv", "other,more\na,b\n", r"b\.csv: .*text"),
    ],
)
def test_an_error_in_shuffled_rows_names_their_own_file(tmp_path, name, content, message):
    write(tmp_path / "a.jsonl", ROWS)
    (tmp_path / name).write_text(content)
    with pytest.raises(SourceError, match=message):
        [chunk.digests("text") for chunk in chunks_of(tmp_path, Shard(shuffle=True))]


@pytest.mark.parametrize(("window_log", "at_once"), [(10, 4), (17, 1)])
def test_files_with_a_long_zstd_window_are_not_open_together(tmp_path, monkeypatch, window_log, at_once):
    shrink(monkeypatch.setattr, chunk=2000, piece=10**6)
    monkeypatch.setattr(file_shards, "_ZSTD_WINDOWS_BYTES", 20_000)
    for name in "abcd":
        with zstd.open(
            tmp_path / f"{name}.txt.zst", "wt", options={zstd.CompressionParameter.window_log: window_log}
        ) as f:
            f.writelines(random.Random(n).randbytes(20).hex() + "\n" for n in range(400))
    files, hold = [], file_shards.hold
    monkeypatch.setattr(file_shards, "hold", lambda chunk, file: files.append(file) or hold(chunk, file))
    assert len(texts(tmp_path, Shard(shuffle=True))) == 1600
    assert len(set(files[:4])) == at_once


def test_tickets_are_those_that_checkpoints_were_saved_with():
    piece = file_plan.Piece(DataFile("/data/a.csv", 100, "", "csv", None), 0, 100)
    drawn = [file_plan.tickets(piece, np.arange(3), Shard(shuffle=shuffle)).tolist() for shuffle in (False, True)]
    assert drawn == [[1559843824, 739578061, 2066795946], [1208126226, 298036002, 260050122]]
