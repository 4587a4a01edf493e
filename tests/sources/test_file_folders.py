"""Folders with splits, documents, tars, and the less usual compressions."""

import io
import json
import lzma
import tarfile

import pytest

from tests.offline.helpers import shrink, write
from tests.sources.reading import digests_of, read_chunks
from torch_dedup import FileSource, digest
from torch_dedup.errors import SourceError
from torch_dedup.sources.formats.base import zstd

ROWS = [{"text": f"row {number}"} for number in range(30)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def long_window(data):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(data) + packer.flush()


@pytest.mark.parametrize(("name", "pack"), [("a.jsonl.xz", lzma.compress), ("a.json.zst", long_window)])
def test_xz_and_zstd_with_a_long_window_are_read_whole_or_refused(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(LINES) * 2)
    assert list(FileSource(tmp_path)) == ROWS * 2
    for damaged in pack(LINES)[:-9], b"junk" + pack(LINES), pack(LINES) + b"junk" + pack(LINES) * 1000:
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(SourceError, match=f"{name} cannot be read as"):
            list(FileSource(tmp_path))


def test_a_set_of_paths_is_read_in_the_order_of_their_names(tmp_path):
    paths = [write(tmp_path / f"{number:02}.txt", [row]) for number, row in enumerate(ROWS)]
    assert list(FileSource(set(paths))) == list(FileSource(frozenset([*map(str, paths[:9]), *paths[9:]]))) == ROWS
    assert list(FileSource(paths[::-1])) == ROWS[::-1]


def test_a_saved_dataset_gives_neither_its_caches_nor_an_earlier_save(tmp_path):
    import datasets

    datasets.Dataset.from_list([{"text": "old"}] * 4).save_to_disk(tmp_path, num_shards=2)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "changed"}).shuffle(0)
    assert len(list(tmp_path.glob("cache-*"))) == 2
    assert list(FileSource(tmp_path)) == list(FileSource(f"{tmp_path}/*")) == ROWS
    assert {"text": "changed"} not in FileSource(f"{tmp_path}/*.arrow")


def test_a_saved_dataset_with_splits_needs_one_named(tmp_path):
    import datasets

    splits = datasets.DatasetDict(a=datasets.Dataset.from_list(ROWS[:20]), b=datasets.Dataset.from_list(ROWS[20:]))
    splits.save_to_disk(tmp_path / "both")
    datasets.DatasetDict(a=splits["a"]).save_to_disk(tmp_path / "one")
    with pytest.raises(SourceError, match=r"both holds several splits, such as a and b.*both/\*\*"):
        FileSource(tmp_path / "both")
    assert list(FileSource(tmp_path / "both/a")) == list(FileSource(tmp_path / "one")) == ROWS[:20]
    assert list(FileSource(f"{tmp_path}/both/**")) == ROWS


@pytest.mark.parametrize(
    ("first", "second", "refused"),
    [
        ("train.csv", "test.csv", True),
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet", True),
        ("Train/0.jsonl", "dev/0.jsonl", True),
        ("wiki.train.txt", "wiki.valid.txt", True),
        ("train/0.jsonl", "train/test_scores.jsonl", False),
        ("train.csv", "latest.csv", False),
        ("test.csv", "valid.csv", False),
    ],
)
def test_a_folder_with_training_and_held_out_files_is_refused(tmp_path, first, second, refused):
    write(tmp_path / first, ROWS)
    write(tmp_path / second, ROWS)
    assert list(FileSource(f"{tmp_path}/**")) == ROWS * 2
    if refused:
        with pytest.raises(SourceError, match="holds several splits"):
            FileSource(tmp_path)
    else:
        assert list(FileSource(tmp_path)) == ROWS * 2


def test_each_document_is_a_record_that_is_compared_by_its_text(tmp_path):
    texts = {"a.md": "é\r\n\nb", "deep/train.py": "é\r\n\nb", "empty": "", "test.json": "{}"}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode("utf-8-sig" if name == "a.md" else "utf-8"))
    source = FileSource(tmp_path, format="documents")
    assert list(source) == [{"text": text, "path": str(tmp_path / name)} for name, text in texts.items()]
    assert digests_of(source) == [digest({"text": text}) for text in texts.values()]
    assert len(set(digests_of(source, "path"))) == 4
    assert next(iter(FileSource(tmp_path, format="documents", columns="text"))) == {"text": texts["a.md"]}
    (tmp_path / "z.png").write_bytes(b"\x89PNG")
    with pytest.raises(SourceError, match=r"z\.png, line 1: this is not utf-8.*on_bad_lines="):
        list(FileSource(tmp_path, format="documents"))
    with pytest.warns(UserWarning, match=r"z\.png"):
        chunks = read_chunks(FileSource(tmp_path, format="documents", on_bad_lines="skip"))
    assert [(len(chunk), chunk.bad_lines) for chunk in chunks] == [(1, 0)] * 4 + [(0, 1)]


def pack_tar(path, names):
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for number, name in enumerate(names):
            header = tarfile.TarInfo(name)
            header.type = {"folder.d": tarfile.DIRTYPE, "link.txt": tarfile.LNKTYPE}.get(name, tarfile.REGTYPE)
            header.size = int(header.isfile())
            archive.addfile(header, io.BytesIO(b"%d" % (number % 9)))
    return path


PARTS = [f"v1.0/{number:03}.{part}" for number in range(20) for part in ("JPG", "seg.png", "json")]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz"])
def test_a_tar_gives_the_samples_and_digests_that_webdataset_does(tmp_path, monkeypatch, name):
    import webdataset

    shrink(monkeypatch.setattr, chunk=5000)
    path = pack_tar(tmp_path / name, ["folder.d", "LICENSE", "__meta__/a.json", *PARTS])
    samples = list(webdataset.WebDataset(str(path), shardshuffle=False))
    parts = [{name: value for name, value in sample.items() if not name.startswith("__")} for sample in samples]
    source = FileSource(path)
    assert list(source) == [{name: each[name] for name in each if name != "__local_path__"} for each in samples]
    assert digests_of(source) == list(map(digest, parts)) and len(set(digests_of(source))) == 3
    assert list(FileSource(path, columns="jpg")) == [{"jpg": each["jpg"]} for each in parts]
    with pytest.raises(SourceError, match=f"{name}: key= asks for 'txt'"):
        digests_of(source, "txt")


def test_what_macos_adds_to_a_tar_is_left_out(tmp_path):
    path = pack_tar(tmp_path / "a.tar", ["x/._0.jpg", "x/0.jpg", "x/._0.txt", "x/0.txt", "x/.DS_Store"])
    assert list(FileSource(path)) == [{"__key__": "x/0", "__url__": str(path), "jpg": b"1", "txt": b"3"}]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["0.jpg", "1.jpg", "0.txt"], "not next to each other"),
        (["0.jpg", "0.jpg"], "twice"),
        (["0.jpg", "link.txt"], "is a link"),
        (["data/train.csv"], "holds tables"),
    ],
)
def test_a_tar_that_is_not_laid_out_as_samples_is_refused(tmp_path, names, message):
    with pytest.raises(SourceError, match=rf"a\.tar.*{message}"):
        list(FileSource(pack_tar(tmp_path / "a.tar", names)))


def test_tables_in_a_tar_are_read_as_the_error_advises(tmp_path):
    with tarfile.open(path := tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(write(tmp_path / "a.csv", ROWS), "inner/a.csv")
    with pytest.raises(SourceError) as refusal:
        list(FileSource(path))
    assert list(FileSource(str(refusal.value).split("'")[1])) == ROWS


def test_a_damaged_tar_never_ends_early_in_silence(tmp_path):
    whole = pack_tar(path := tmp_path / "a.tar", PARTS).read_bytes()
    for damaged in whole[:3072], whole[:3100], whole[:3584], whole[:3072] + b"?" + whole[3073:], whole + whole:
        path.write_bytes(damaged)
        with pytest.raises(SourceError, match=r"a\.tar cannot be read as tar"):
            list(FileSource(path))
