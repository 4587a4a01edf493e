"""Our own reader of text columns, against Arrow's."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.offline.helpers import chunks_of, shrink
from torch_dedup import FileSource
from torch_dedup.errors import SourceError
from torch_dedup.sources.formats import parquet_text, snappy


@pytest.fixture
def rows_read(monkeypatch):
    """Lets small columns take the fast way, and lists the sizes of the arrays that it gave."""
    shrink(monkeypatch.setattr, chunk=5000)
    monkeypatch.setattr(parquet_text, "MIN_COLUMN_BYTES", 0)
    monkeypatch.setattr(parquet_text, "MIN_PAGE_BYTES", 0)
    sizes, read = [], parquet_text.TextColumn.read

    def counted(column, rows):
        array = read(column, rows)
        array.validate(full=True)
        sizes.append(len(array))
        return array

    monkeypatch.setattr(parquet_text.TextColumn, "read", counted)
    return sizes


def prose(generator, words):
    vocabulary = ["the ", "é", "a" * 70, "ab" * 9, "quick brown fox jumps over the lazy dog, twice over "]
    return "".join(generator.choice([*vocabulary, str(generator.random())]) for _ in range(words))


def read_table(path, **options):
    return pa.Table.from_batches([chunk.arrow() for chunk in chunks_of(FileSource(path, **options))])


def test_snappy_gives_what_arrow_does_and_stays_in_bounds_on_damage():
    generator, codec = random.Random(0), pa.Codec("snappy")
    for _ in range(1500):
        text = prose(generator, generator.choice([0, 3, 30, 300])).encode() + generator.randbytes(
            generator.randrange(300)
        )
        packed = bytearray(codec.compress(text, asbytes=True))
        if generator.random() < 0.6:
            at = generator.randrange(len(packed))
            packed[at : at + generator.choice([1, 1, 999])] = generator.randbytes(1)
        fenced = np.zeros(len(text) + 200, np.uint8)
        if snappy.decompress(np.frombuffer(packed, np.uint8), fenced[100:-100]):
            assert fenced[100:-100].tobytes() == codec.decompress(packed, len(text), asbytes=True)
        else:
            assert packed != codec.compress(text, asbytes=True)
        assert not fenced[:100].any() and not fenced[-100:].any()


def test_text_columns_are_those_that_arrow_reads_however_they_were_written(tmp_path, rows_read):
    generator = random.Random(0)
    for _ in range(60):
        nulls, count = generator.choice([0, 0.1, 0.9]), generator.choice([1, 9, 700])
        pool = [prose(generator, generator.randrange(9)) + "." for _ in range(generator.choice([1, 3, 500]))]
        values = [pool[0]] + [None if generator.random() < nulls else generator.choice(pool) for _ in range(count)]
        type = generator.choice([pa.string(), pa.large_string(), pa.binary(), pa.large_binary()])
        schema = pa.schema([("ids", pa.list_(pa.string())), pa.field("text", type, nullable=bool(nulls))])
        table = pa.table([[["x"]] * len(values), values], schema=schema.with_metadata({"a": "b"}))
        options = {
            "use_dictionary": [True, False],
            "data_page_version": ["1.0", "2.0"],
            "version": ["1.0", "2.6"],
            "data_page_size": [2000, 1 << 20],
            "dictionary_pagesize_limit": [2000, 1 << 20],
            "write_page_checksum": [True, False],
        }
        chosen = {name: generator.choice(choices) for name, choices in options.items()}
        pq.write_table(table, tmp_path / "a.parquet", write_batch_size=100, **chosen)
        rows_read.clear()
        assert read_table(tmp_path).equals(pq.read_table(tmp_path / "a.parquet"), check_metadata=True), chosen
        assert read_table(tmp_path, columns="text").equals(table.select(["text"])), chosen
        assert sum(rows_read) == 2 * len(values) and len(rows_read) < 100, chosen


def test_arrow_takes_over_in_the_middle_of_a_row_group(tmp_path, rows_read, monkeypatch):
    monkeypatch.setattr(parquet_text, "MIN_PAGE_BYTES", 1 << 16)
    table = pa.table({"n": range(5000), "text": [f"row number {n}" for n in range(5000)]})
    pq.write_table(table, tmp_path / "a.parquet", data_page_size=1, write_batch_size=100)
    assert read_table(tmp_path).equals(table)
    assert 0 < sum(rows_read) < 5000


@pytest.mark.parametrize("checksums", [False, True])
def test_a_damaged_column_gives_what_arrow_gives_or_an_error(tmp_path, rows_read, monkeypatch, checksums):
    generator, path = random.Random(0), tmp_path / "a.parquet"
    table = pa.table({"text": [None if n % 7 == 0 else prose(generator, 2).encode() for n in range(300)]})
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
