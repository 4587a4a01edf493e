"""Parquet and Arrow: damage, memory, encryption, and the images that `datasets` writes."""

import base64
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.offline.helpers import shrink
from tests.sources.reading import digests_of, read_chunks
from torch_dedup import FileSource, digest
from torch_dedup.errors import SourceError
from torch_dedup.sources.formats import parquet


def read_table(path, **options):
    return pa.Table.from_batches([chunk.arrow() for chunk in read_chunks(FileSource(path, **options))])


def test_columns_are_those_that_arrow_reads_however_they_were_written(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr, chunk=5000)
    monkeypatch.setattr(parquet, "_FEW_ROWS", 100)
    generator = random.Random(0)
    for _ in range(40):
        pool = [None, *("é" * generator.randrange(900) for _ in range(generator.choice([1, 3, 500])))]
        values = generator.choices(pool, k=generator.choice([1, 9, 700]))
        type = generator.choice([pa.string(), pa.large_string(), pa.binary(), pa.string_view()])
        columns = {
            "text": pa.array(values, type),
            "list": pa.array([[value] for value in values], pa.list_(pa.string())),
            "struct": pa.array([{"a": value} for value in values], pa.struct({"a": pa.string()})),
            "map": pa.array([[("k", value)] for value in values], pa.map_(pa.string(), pa.string())),
            "json": pa.array(['"x"'] * len(values), pa.json_()),
        }
        options = {"use_dictionary": [True, False], "version": ["1.0", "2.6"], "data_page_size": [2000, 1 << 20]}
        chosen = {name: generator.choice(choices) for name, choices in options.items()}
        pq.write_table(pa.table(columns, metadata={"a": "b"}), tmp_path / "a.parquet", **chosen)
        assert read_table(tmp_path).equals(pq.read_table(tmp_path / "a.parquet"), check_metadata=True), chosen


@pytest.mark.parametrize("checksums", [False, True])
def test_a_damaged_column_gives_what_arrow_gives_or_an_error(tmp_path, checksums):
    generator, path = random.Random(0), tmp_path / "a.parquet"
    table = pa.table({"text": [None if n % 7 == 0 else f"row {generator.random()}".encode() for n in range(300)]})
    options = {"data_page_size": 500, "dictionary_pagesize_limit": 500, "write_batch_size": 20}
    pq.write_table(table, path, write_page_checksum=checksums, write_statistics=False, **options)
    whole, size = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    errors = 0
    for _ in range(200):
        at = generator.randrange(4, size)
        path.write_bytes(whole[:at] + generator.randbytes(1) + whole[at + 1 :])
        try:
            ours = read_table(path)
        except SourceError:
            errors += 1
        else:
            assert ours.equals(table if checksums else pq.ParquetFile(path).read()), at
    assert errors > 20


@pytest.mark.parametrize("small_rows", [5000, 30_000])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("dictionary", [False, True])
def test_chunks_stay_small_when_large_rows_follow_small_ones(tmp_path, monkeypatch, small_rows, nested, dictionary):
    shrink(monkeypatch.setattr, chunk=50_000)
    monkeypatch.setattr(parquet, "MAX_CHUNK_BYTES", 640_000)
    values = ["x"] * small_rows + ["y" * 10_000] * 1000 + ["x"] * small_rows
    table = pa.table({"id": range(len(values)), "v": [{"in": [value]} for value in values] if nested else values})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=dictionary)
    chunks = read_chunks(FileSource(tmp_path, columns="v"))
    assert pa.Table.from_batches(chunk.arrow() for chunk in chunks).equals(table.select(["v"]))
    assert max(chunk.arrow().nbytes for chunk in chunks) < 700_000


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_chunks_are_short_where_a_dictionary_column_repeats_a_large_value(tmp_path, name):
    indices = pa.array([0] * 20_000 + [1] * 2000, pa.int32())
    table = pa.table({"v": pa.DictionaryArray.from_arrays(indices, ["x", "y" * 1_000_000])})
    if name == "a.parquet":
        pq.write_table(table, tmp_path / name)
    else:
        with pa.ipc.new_file(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    source = FileSource(tmp_path)
    sizes = [len(chunk) for piece in source.pieces() for chunk in source.read_piece(*piece)]
    assert sum(sizes) == 22_000 and max(sizes) < 70


def test_the_size_of_a_piece_is_that_of_the_columns_read(tmp_path):
    generator = random.Random(0)
    table = pa.table({"text": [generator.randbytes(200) for _ in range(3000)], "ids": [[7] * 100] * 3000})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2000)
    for columns in ["text"], ["ids"], None:
        source = FileSource(tmp_path, columns=columns)
        for file, piece in source.pieces():
            decoded = sum(chunk.arrow().nbytes for chunk in source.read_piece(file, piece))
            assert source.piece_bytes(file, piece) == pytest.approx(decoded, rel=0.1)


def test_an_encrypted_column_is_an_error_only_if_it_is_read(tmp_path):
    from pyarrow.parquet import encryption

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    chosen = encryption.EncryptionConfiguration(footer_key="f", column_keys={"k": ["secret"]}, plaintext_footer=True)
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), chosen)
    table = pa.table({"text": ["a", "b"], "secret": ["x", "y"]})
    pq.write_table(table, tmp_path / "a.parquet", encryption_properties=properties)
    assert list(FileSource(tmp_path, columns="text")) == [{"text": "a"}, {"text": "b"}]
    with pytest.raises(SourceError, match=r"a\.parquet.*decrypt"):
        list(FileSource(tmp_path))


@pytest.fixture
def pictures(tmp_path):
    import datasets
    from PIL import Image

    def picture(number):
        Image.new("L", (1, 1), number % 3).save(data := io.BytesIO(), "png")
        return {"bytes": data.getvalue(), "path": f"{number}.png"}

    (tmp_path / "outside.png").write_bytes(picture(0)["bytes"])
    outside = {"bytes": None, "path": str(tmp_path / "outside.png")}
    rows = [
        {"image": picture(n), "more": [{"view": picture(n + 1), "n": 1}], "linked": outside if n % 2 else None}
        for n in range(12)
    ]
    image = datasets.Image()
    features = {"image": image, "more": [{"view": image, "n": datasets.Value("int8")}], "linked": image}
    return datasets.Dataset.from_list(rows, datasets.Features(features))


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_images_have_the_digests_that_they_have_through_datasets(tmp_path, pictures, name):
    from datasets.formatting import PythonFormatter

    from torch_dedup import DedupIterableDataset
    from torch_dedup.sources.huggingface_rows import StoredChunk, View

    (pictures.to_parquet if name == "a.parquet" else pictures.save_to_disk)(tmp_path / name)
    source = FileSource(tmp_path / name)
    theirs = StoredChunk(pictures.data.to_batches()[0], View(pictures.features, PythonFormatter(pictures.features)))
    for key, distinct in (None, 6), ("image", 3), ("more", 3), (["linked", "image"], 6):
        assert digests_of(source, key) == theirs.digests(key).tolist()
        assert len(list(DedupIterableDataset(pictures, key=key))) == len(set(digests_of(source, key))) == distinct
    assert read_chunks(source)[0].take(np.array([4])).digests("image")[0] == digests_of(source, "image")[1]
    assert [row["image"]["path"] for row in source] == [f"{n}.png" for n in range(12)]
    assert len(set(digests_of(source, lambda row: row["image"]["path"]))) == 12
    for key in None, "image":
        assert digests_of(source.as_of_version_1(), key) == [digest(row, key) for row in source]


def test_an_image_that_is_only_named_must_be_there(tmp_path, pictures):
    pictures.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "outside.png").unlink()
    assert len(set(digests_of(FileSource(tmp_path), "image"))) == 3
    with pytest.raises(SourceError, match=r"a\.parquet: a row names .*outside\.png.*key="):
        digests_of(FileSource(tmp_path))


@pytest.mark.parametrize("decode", [True, False])
def test_a_json_feature_is_compared_by_its_value_as_through_datasets(tmp_path, decode):
    datasets = pytest.importorskip("datasets")
    if not hasattr(datasets, "Json"):
        pytest.skip("this release has no JSON feature")
    from torch_dedup import DedupIterableDataset

    values = [{"x": 1, "y": ["é", 0.5]}, {"y": ["é", 0.5], "x": 1}, [1], None]
    rows = [{"notes": value, "turns": [{"call": value}]} for value in values]
    feature = datasets.Json(decode=decode)
    stored = datasets.Dataset.from_list(rows, datasets.Features(notes=feature, turns=[{"call": feature}]))
    stored.to_parquet(tmp_path / "a.parquet")
    source = FileSource(tmp_path)
    for key in None, "notes", "turns":
        assert digests_of(source, key) == [digest(row, key) for row in (rows if decode else source)]
        assert len(set(digests_of(source, key))) == len(list(DedupIterableDataset(stored, key=key))) == 4 - decode


def test_a_json_feature_that_is_not_json_is_named(tmp_path):
    metadata = {"huggingface": '{"info": {"features": {"notes": {"_type": "Json"}}}}'}
    pq.write_table(pa.table({"notes": ["{}", "{oops"]}, metadata=metadata), tmp_path / "a.parquet")
    with pytest.raises(SourceError, match=r"a\.parquet: a Json feature holds '{oops'.*key="):
        digests_of(FileSource(tmp_path))
