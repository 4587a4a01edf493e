import glob
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.offline.helpers import contents, numbered, shrink, write
from torch_dedup import FileSource
from torch_dedup.errors import SetupError, SourceError
from torch_dedup.offline import copy, scan
from torch_dedup.offline.folders import LocalFolder

ROWS = [{"id": str(row["id"]), "text": row["text"]} for row in numbered(900, 600)]
KEPT = sorted({row["text"]: row for row in reversed(ROWS)}.values(), key=lambda row: int(row["id"]))


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    shrink(monkeypatch.setattr)
    monkeypatch.chdir(tmp_path)


def spread(folder, names):
    size = len(ROWS) // len(names)
    return [write(folder / name, ROWS[size * number :][:size]) for number, name in enumerate(names)]


def test_each_input_gets_a_shard_of_its_name_and_format_on_any_number_of_workers(tmp_path):
    names = [
        "a.parquet",
        "b.jsonl.gz",
        "c.csv",
        "d.tsv.zst",
        "e.arrow",
        "f.arrows",
        "g.jsonl.bz2",
        "h.csv.lz4",
        "i/j.jsonl",
    ]
    spread(tmp_path / "data/en", names)
    reports = [copy("data", f"out{threads}/", "text", threads=threads) for threads in (1, 3)]
    assert contents(tmp_path / "out1") == contents(tmp_path / "out3")
    assert [name for name in sorted(contents(tmp_path / "out1")) if name[0] != "."] == [f"en/{name}" for name in names]
    assert list(FileSource("out1")) == KEPT
    assert pa.ipc.open_file("out1/en/e.arrow").read_all() and pa.ipc.open_stream("out1/en/f.arrows").read_all()
    references = pq.read_table(reports[0].references).to_pylist()
    rows = {str(tmp_path / "data/en" / name): ROWS[100 * number :] for number, name in enumerate(names)}
    shards = {str(tmp_path / "data/en" / name): list(FileSource(f"out1/en/{name}")) for name in names}
    assert [rows[each["file"]][each["row"]] for each in references] == [row for row in ROWS if row not in KEPT]
    for each in references:
        kept = rows[each["kept_file"]][each["kept_row"]]
        assert kept == shards[each["kept_file"]][each["output_row"]]
        assert kept["text"] == rows[each["file"]][each["row"]]["text"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_stays_one_and_so_do_json_lines(tmp_path, indent):
    write(tmp_path / "data/b.jsonl", ROWS[450:]).rename("data/b.json")
    (tmp_path / "data/a.json").write_text(json.dumps(ROWS[:450], indent=indent))
    copy("data", "out", "text")
    lines = (tmp_path / "out/b.json").read_text().splitlines()
    assert json.loads((tmp_path / "out/a.json").read_text()) + list(map(json.loads, lines)) == KEPT
    assert list(FileSource(copy("data", "o.jsonl", "text").output)) == KEPT


def test_text_documents_and_tars_keep_their_formats(tmp_path):
    (tmp_path / "docs").mkdir()
    for name, text in {"a.md": "one\r\n", "b.md": "two", "c.md": "one\r\n", "d.txt": "x\n\nx\ny"}.items():
        (tmp_path / "docs" / name).write_bytes(text.encode())
    copy(FileSource("docs/*.md", format="documents"), "kept")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("kept/*.md")} == {"a.md": b"one\r\n", "b.md": b"two"}
    copy("docs/d.txt", "lines")
    assert (tmp_path / "lines/d.txt").read_text() == "x\n\ny\n"
    with tarfile.open("a.tgz", "w:gz") as archive:
        for name, data in {"0.jpg": b"x", "0.cls": b"1", "1.jpg": b"x", "1.cls": b"1", "2.jpg": b"y"}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    copy("a.tgz", "samples")
    with tarfile.open("samples/a.tgz") as archive:
        assert {m.name: archive.extractfile(m).read() for m in archive} == {"0.jpg": b"x", "0.cls": b"1", "2.jpg": b"y"}


@pytest.mark.parametrize("to", ["parquet", "jsonl.gz"])
def test_datasets_loads_the_shards(tmp_path, to):
    from datasets import load_dataset

    spread(tmp_path / "data", ["a.parquet", "b.csv", "c.jsonl.zst"])
    write(tmp_path / "data/b2.jsonl", ROWS[:5])
    copy("data", "out", "text", to=to)
    assert sorted(path.name for path in tmp_path.glob("out/[!.]*")) == [f"{name}.{to}" for name in "abc"]
    assert load_dataset(str(tmp_path / "out"), split="train", cache_dir="cache").to_list() == KEPT


def test_partitioned_parquet_reads_as_it_did(tmp_path):
    table = pa.table({"text": ["a", "b", "a", "c"], "lang": ["de", "en", "en", "en"]})
    pq.write_to_dataset(table, "data", partition_cols=["lang"])
    copy("data", "out", "text")
    assert pq.read_table("out").to_pylist() == list(FileSource("out")) == table.take([0, 1, 3]).to_pylist()
    assert len(glob.glob("out/**/*.parquet", recursive=True, include_hidden=True)) == 2


def test_converted_shards_share_one_schema(tmp_path):
    write(tmp_path / "data/a.jsonl", [{"n": 1, "note": None}])
    write(tmp_path / "data/b.jsonl", [{"n": 0.5, "note": "x"}])
    copy("data", "out", to="parquet")
    assert {str(pq.read_schema(path).types) for path in tmp_path.glob("out/*.parquet")} == {
        str([pa.float64(), pa.string()])
    }


def test_other_readers_fail_on_a_folder_whose_shards_are_not_all_in(tmp_path, monkeypatch):
    spread(tmp_path / "data", ["a.parquet", "b.parquet"])
    publish = LocalFolder.publish

    def fail(work, name, folder, new_name):
        if new_name == "b.parquet":
            raise OSError("the disk is gone")
        publish(work, name, folder, new_name)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk is gone"):
        patch.setattr(LocalFolder, "publish", fail)
        copy("data", "out", "text")
    with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
        pq.read_table("out")
    copy("data", "out", "text", to="jsonl")
    assert sorted(path.name for path in tmp_path.glob("out/[!.]*")) == ["a.jsonl", "b.jsonl"]


def test_overwrite_replaces_an_earlier_copy_whole_and_nothing_else(tmp_path):
    first, second = spread(tmp_path / "data", ["a.jsonl", "b.jsonl"])
    copy("data", "out", "text")
    (tmp_path / "out/README.md").write_text("Mine.")
    before = contents(tmp_path / "out")
    with pytest.raises(SetupError, match=r"finished copy.*overwrite=True"):
        copy(first, "out")
    with pytest.raises(SetupError, match="one of the inputs"):
        copy("out", "out", overwrite=True)
    with pytest.raises(SourceError, match="asks for 'nothing'"):
        copy(first, "out", "nothing", overwrite=True)
    with pytest.raises(SetupError, match=r"holds a\.jsonl, which no copy wrote"):
        copy("out", "data", overwrite=True)
    with pytest.raises(SetupError, match="is a file"):
        copy(first, f"{second}/", overwrite=True)
    assert contents(tmp_path / "out") == before and list(FileSource("data")) == ROWS
    copy(second, "out", overwrite=True)
    assert list(FileSource("out")) == ROWS[450:] and (tmp_path / "out/README.md").exists()


def test_no_input_is_overwritten_through_a_link(tmp_path):
    spread(tmp_path / "data", ["en/a.jsonl"])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/en").symlink_to(tmp_path / "data/en")
    with pytest.raises(SetupError, match="one of the inputs"):
        copy("data", "out", "text", overwrite=True)


def test_inputs_that_would_share_a_shard_are_refused(tmp_path):
    spread(tmp_path / "data", ["a.jsonl", "a.csv"])
    with pytest.raises(SetupError, match=r"Several inputs would become a\.parquet"):
        copy("data", "out", to="parquet")


def test_an_output_that_the_same_command_would_read_is_refused(tmp_path):
    spread(tmp_path / "data", ["a.jsonl", "b.jsonl"])
    with pytest.raises(SetupError, match="lies inside"):
        copy("data", "data/clean/")
    assert copy("data/*.jsonl", "data/clean/", "text").unique == len(KEPT)


def test_fsspecs_memory_takes_a_copy(tmp_path):
    spread(tmp_path / "data", ["a.jsonl", "b.parquet"])
    copy("data", f"memory://{tmp_path}/out/", "text", threads=2)
    assert list(FileSource(f"memory://{tmp_path}/out")) == KEPT


def test_a_copy_goes_from_s3_to_s3(tmp_path, monkeypatch):
    import s3fs
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("torch_dedup.offline.inputs._LEAST_SPAN_BYTES", 15_000)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "a", "secret": "b"}
        store = s3fs.S3FileSystem(**options)
        store.mkdir("shards")
        for path in spread(tmp_path / "data", ["a.jsonl", "b.parquet"]):
            store.put_file(str(path), f"shards/raw/{path.name}")
        source = FileSource("s3://shards/raw", storage_options=options)
        for output in "s3://shards/clean/", "s3://shards/one.parquet":
            copy(source, output, "text", threads=2)
            assert list(FileSource(output, storage_options=options)) == KEPT
            with pytest.raises(SetupError, match="overwrite=True"):
                copy(source, output, "text")
        assert scan(source, "text", scratch="s3://shards/work", threads=2).unique == len(KEPT)
        with pytest.raises(SetupError, match="one of the inputs"):
            copy(source, "s3://shards/raw/b.parquet", overwrite=True)
        store.invalidate_cache()
        assert not [path for path in store.find("shards") if ".partial" in path]
    finally:
        server.stop()


def test_partitions_stay_in_folders_and_are_never_lost_to_a_shells_glob(tmp_path):
    table = pa.table({"text": ["a", "b", "a"], "lang": ["en", "en", "fr"]})
    pq.write_to_dataset(table, "data", partition_cols=["lang"])
    copy("data", "out/", to="parquet")
    assert pq.read_table("out").to_pylist() == list(FileSource("out")) == table.to_pylist()
    for output in "other/", "other.parquet":
        with pytest.raises(SetupError, match=r"column 'lang'.*quote the glob"):
            copy(glob.glob("data/*/*.parquet"), output)
    assert copy(FileSource(glob.glob("data/*/*.parquet"), columns=["text"]), "other.parquet").unique == 2


def test_every_shard_is_read_back_or_the_copy_is_refused(tmp_path):
    chat = {"messages": [{"role": "user"}]}
    (tmp_path / "a[1]").mkdir()
    (tmp_path / "a[1]/chats.json").write_text(f"{json.dumps(chat)}\n" * 2)
    copy("a[1]", "out/")
    assert list(FileSource("out")) == list(FileSource("out/chats.json")) == [chat]
    (tmp_path / "README.txt").write_text("text\n")
    with pytest.raises(SetupError, match="passed over"):
        copy("README.txt", "other/")
    (tmp_path / "link").symlink_to("out")
    with pytest.raises(SetupError, match="inside the input"):
        copy("out", "link/inner/")


def test_one_schema_keeps_what_the_columns_of_datasets_mean(tmp_path):
    import datasets

    def save(name, names, **more):
        features = {**dict.fromkeys(more, datasets.Value("string")), "y": datasets.ClassLabel(names=names)}
        datasets.Dataset.from_dict({**more, "y": [0]}, datasets.Features(features)).to_parquet(name)

    save("a.parquet", ["no", "yes"])
    save("b.parquet", ["no", "yes"], text=["b"])
    save("c.parquet", ["yes", "no"])
    pq.write_table(pa.table({"text": pa.array(["d"]).dictionary_encode()}), "d.parquet")
    copy(["a.parquet", "b.parquet", "d.parquet"], "out.parquet")
    assert datasets.Features.from_arrow_schema(pq.read_schema("out.parquet"))["y"].names == ["no", "yes"]
    assert pq.read_table("out.parquet").to_pydict() == {"y": [0, 0, None], "text": [None, "b", "d"]}
    with pytest.raises(SourceError, match="different features"):
        copy(["a.parquet", "c.parquet"], "other.parquet")
