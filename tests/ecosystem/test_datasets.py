import importlib.util
import io
import random
from contextlib import nullcontext
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset, Features, Image, IterableDataset, Value, interleave_datasets
from datasets.distributed import split_dataset_by_node
from datasets.io.parquet import ParquetDatasetReader
from packaging.version import Version
from torch.utils.data import DataLoader

from tests.ecosystem.sources import DISTINCT, NUMBERS, images, pixel, png
from torch_dedup import DedupDataLoader, DedupIterableDataset, digest, normalized_text
from torch_dedup.errors import DigestError, SetupError, SourceError
from torch_dedup.sources import huggingface_internals
from torch_dedup.sources.adapt import as_source
from torch_dedup.sources.base import Shard
from torch_dedup.sources.chunker import Chunker

RELEASE = Version(datasets.__version__).release[:2]
COLUMNS = {"n": NUMBERS, "text": [f"t{n}" for n in NUMBERS], "ids": [[n] * (n % 3) for n in NUMBERS]}


def table():
    parts = [
        Dataset.from_dict({name: column[start : start + 7] for name, column in COLUMNS.items()})
        for start in range(0, len(NUMBERS), 7)
    ]
    return datasets.concatenate_datasets(parts)


def stream(shards=6):
    return table().to_iterable_dataset(num_shards=shards)


def generated(column, feature):
    def rows(values):
        yield from ({"image": value} for value in values)

    return IterableDataset.from_generator(rows, Features(image=feature), gen_kwargs={"values": tuple(column)})


def first_of_each(records):
    """What the wrapper should give, in a form that shows types too."""
    return list(dict.fromkeys(map(repr, records)))


def given(source, **options):
    return [repr(record) for record in DedupIterableDataset(source, **options)]


def digests(source, key=None):
    return [int(each) for chunk in as_source(source).chunks(Shard()) for each in chunk.digests(key)]


def with_matrix():
    features = Features(m=datasets.Array2D((1, 2), "float32"), label=datasets.ClassLabel(names=["a", "b"]))
    return Dataset.from_dict({"m": [[[n, 1]] for n in NUMBERS], "label": [n % 2 for n in NUMBERS]}, features)


TABLES = {
    "plain": table,
    "shuffled": lambda: table().shuffle(seed=0),
    "selected": lambda: table().select([5, 3, 5, 80, 4]),
    "a range": lambda: table().select(range(10, 40)),
    "filtered": lambda: table().shuffle(seed=0).filter(lambda row: row["n"] % 3),
    "empty": lambda: table().filter(lambda row: False),
    "mapped": lambda: table().map(lambda row: {"n": row["n"] % 5}, remove_columns=["text", "ids"]),
    "torch": lambda: table().with_format("torch", dtype=torch.float16),
    "numpy": lambda: table().shuffle(seed=0).with_format("numpy"),
    "pandas": lambda: table().with_format("pandas"),
    "one column": lambda: table().add_column("id", range(len(NUMBERS))).with_format(None, columns=["text"]),
    "other columns too": lambda: table().with_format("torch", columns=["ids"], output_all_columns=True),
    "transformed": lambda: table().with_transform(lambda batch: {"upper": [t.upper() for t in batch["text"]]}),
    "matrices": lambda: with_matrix().shuffle(seed=0),
    "matrices as tensors": lambda: with_matrix().with_format("torch"),
}
STREAMS = {
    "plain": stream,
    "mapped": lambda: stream().map(lambda row: {"n": row["n"] % 5}, remove_columns=["text", "ids"]),
    "mapped in batches": lambda: stream().map(lambda batch: {"k": batch["n"]}, batched=True, batch_size=9),
    "mapped as tables": lambda: (
        stream().with_format("arrow").map(lambda t: t.drop("ids"), batched=True, batch_size=9).with_format(None)
    ),
    "filtered": lambda: stream().filter(lambda row: row["n"] % 3),
    "torch": lambda: stream().with_format("torch"),
    "mapped, then torch": lambda: stream().map(lambda row: {"k": [0.5]}).with_format("torch"),
    "mapped, then pandas": lambda: stream().map(lambda row: {"k": 1}).with_format("pandas"),
    "some columns": lambda: stream().select_columns(["text"]),
    "cast": lambda: stream().cast_column("n", Value("string")),
    "a node's shards": lambda: split_dataset_by_node(stream(), 1, 2),
    "a node's rows": lambda: split_dataset_by_node(stream(), 1, 4),
    "skipped and taken": lambda: stream().skip(11).take(50),
    "interleaved": lambda: interleave_datasets([stream(), stream(2).skip(40)], stopping_strategy="all_exhausted"),
    "mixed": lambda: interleave_datasets([stream(), stream(2)], [0.7, 0.3], seed=1),
    "concatenated": lambda: datasets.concatenate_datasets([stream().take(9), stream().skip(30)]),
}
SHUFFLED = {
    "shuffled": lambda: stream().shuffle(seed=0, buffer_size=20),
    "shuffled and taken": lambda: stream().shuffle(seed=0, buffer_size=20).take(30),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_dataset_gives_what_its_own_iteration_gives(name):
    assert given(TABLES[name]()) == first_of_each(TABLES[name]())


@pytest.mark.parametrize("name", {**STREAMS, **SHUFFLED})
def test_a_stream_gives_what_its_own_iteration_gives_in_each_epoch(name):
    make = {**STREAMS, **SHUFFLED}[name]
    own, wrapped, made = make(), DedupIterableDataset(make()), DedupIterableDataset(make)
    for epoch in range(2):
        own.set_epoch(epoch)
        assert list(map(repr, wrapped)) == list(map(repr, made)) == first_of_each(own)


@pytest.mark.parametrize("name", ["plain", "mapped", "a node's rows", "interleaved", "shuffled and taken"])
def test_workers_read_what_they_would_read_of_the_bare_stream(name):
    make = {**STREAMS, **SHUFFLED}[name]
    own = list(DataLoader(make(), None, num_workers=3))
    loader = DedupDataLoader(DedupIterableDataset(make()), None, num_workers=3)
    assert sorted(map(repr, loader)) == sorted(first_of_each(own))
    assert loader.stats.records == len(own)


def test_workers_never_write_to_the_epoch_that_they_share():
    source = stream().shuffle(seed=0, buffer_size=5)
    loader = DedupDataLoader(DedupIterableDataset(source), None, num_workers=2, persistent_workers=True)
    passes = []
    for _ in range(3):
        passes.append([row["n"] for row in loader])
        loader.commit()
    assert all(sorted(numbers) == list(range(DISTINCT)) for numbers in passes)
    assert passes[0] != passes[1]
    assert source.epoch == 0


def test_a_stream_whose_workers_would_split_different_orders_is_refused():
    def read(source, **shard):
        return as_source(source).read(Shard(**shard))

    mixed = interleave_datasets([stream(), stream()], [0.5, 0.5])
    for unseeded, ranks in ((stream().shuffle(), 2), (stream().shuffle().map(dict), 4), (mixed, 4)):
        # Before 4.6, `datasets` refuses a shuffled one by itself.
        with pytest.raises(SetupError if RELEASE >= (4, 6) else (SetupError, RuntimeError), match=r"[Pp]ass .*seed="):
            read(split_dataset_by_node(unseeded, 0, ranks), ranks=ranks)
    with pytest.raises(SetupError, match="Pass seed="):
        read(lambda: stream().shuffle(), workers=2)
    assert next(read(stream().shuffle(), workers=2, ranks=2))
    assert next(read(split_dataset_by_node(mixed, 0, 2), ranks=2, same_workers=False))


def test_a_dataset_is_split_once_and_one_from_a_function_never():
    for source, reads in ((table().shuffle(seed=0), 1), (table, 2)):
        loader = DedupDataLoader(DedupIterableDataset(source, key="text"), None, num_workers=2)
        with pytest.warns(UserWarning, match="does not shard") if reads == 2 else nullcontext():
            assert sorted(row["n"] for row in loader) == list(range(DISTINCT))
        assert loader.stats.records == reads * len(NUMBERS)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_continues_exactly_from_every_state_it_gives(name, monkeypatch):
    monkeypatch.setattr("torch_dedup.sources.huggingface._GROUP_ROWS", 12)
    rng, stream, rows, state = random.Random(name), STREAMS[name](), [], None
    while True:
        source = as_source(stream)
        if state is not None:
            source.load_state_dict(torch.load(io.BytesIO(state.getvalue()), weights_only=True))
        chunker = Chunker(source.read(Shard(pass_index=1)))
        chunks = list(islice(iter(lambda: chunker.read(5), None), rng.randint(1, 3)))  # noqa: B023
        if not chunks:
            break
        rows += [repr(row) for chunk in chunks for row in chunk.records()]
        if RELEASE < (5, 1) and name not in ("plain", "torch") and source.state_dict() is None:
            pytest.skip("this release's states lose records, so the stream is read again")
        torch.save(source.state_dict(), state := io.BytesIO())
        assert len(rows) < 1000
    stream.set_epoch(1)
    assert rows == list(map(repr, stream))


def trained_with_resumes(make, batches, **options):
    trained, state = [], None
    for count in (*batches, None):
        loader = DedupDataLoader(DedupIterableDataset(make(), fast_forward=True), 10, collate_fn=list, **options)
        if state is not None:
            loader.load_state_dict(state)
        for batch in islice(loader, count):
            trained += batch
            loader.commit()
        state = loader.state_dict()
    return trained


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.shuffle(seed=1, buffer_size=1500),
        lambda rows: rows.shuffle(seed=1, buffer_size=1500).map(dict),
        lambda rows: rows.map(dict, batched=True, batch_size=70).filter(bool),
    ],
    ids=["shuffled", "shuffled, then mapped", "mapped and filtered"],
)
def test_fast_forward_loses_nothing_that_a_stream_holds_in_a_buffer(change, workers):
    rows = Dataset.from_dict({"n": range(4000)})
    trained = trained_with_resumes(lambda: change(rows.to_iterable_dataset(4)), (130, 90), num_workers=workers)
    assert sorted(row["n"] for row in trained) == list(range(4000))


def test_a_state_of_another_release_or_from_before_a_shuffle_is_not_used():
    source = as_source(stream())
    next(source.chunks(Shard(), 1))
    state = source.state_dict()
    for make, loaded, skips in [
        (stream, state, True),
        (stream, {**state, "datasets": "3.5.0"}, False),
        (SHUFFLED["shuffled"], state, False),
    ]:
        source = as_source(make())
        source.load_state_dict(loaded)
        assert (sum(map(len, source.chunks(Shard()))) < len(NUMBERS)) == skips


def load_internals():
    spec = huggingface_internals.__spec__
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.parametrize("version", ["3.5.1", "6.0.0.dev0"])
def test_a_release_outside_the_range_is_refused(monkeypatch, version):
    monkeypatch.setattr(datasets, "__version__", version)
    with pytest.raises(SetupError, match=f"datasets {version}.*pip install"):
        load_internals()


def test_a_private_name_that_has_gone_is_refused(monkeypatch):
    for source, name in ((stream(), "_epoch"), (stream(), "_distributed"), (table(), "_format_kwargs")):
        delattr(source, name)
        with pytest.raises(SetupError, match=f"Dataset.{name}"):
            given(source)
    monkeypatch.delattr(datasets.iterable_dataset, "BufferShuffledExamplesIterable")
    with pytest.raises(SetupError, match="BufferShuffledExamplesIterable"):
        load_internals()


def test_fast_forward_is_exact_inside_a_table_that_is_cut_into_chunks(tmp_path):
    numbers = [*range(250), *range(100, 400)]
    column = pa.array([{"bytes": b"%d" % n, "path": None} for n in numbers], Image().pa_type)
    for shard in range(2):
        pq.write_table(pa.table({"image": column[shard * 275 : shard * 275 + 275]}), tmp_path / f"{shard}.parquet")
    source = ParquetDatasetReader(str(tmp_path / "*.parquet"), cache_dir=str(tmp_path / "cache"), streaming=True).read()
    source = source.cast_column("image", Image(decode=False))
    trained = trained_with_resumes(lambda: source, (13, 1, 9))
    assert [int(row["image"]["bytes"]) for row in trained] == list(range(400))


def test_streams_that_share_stages_can_be_read_at_once():
    base = stream()
    train, rows = iter(DedupIterableDataset(base.skip(1), audit=True)), []
    for row in train:
        rows.append(row["n"])
        next(iter(base.take(1)))
    assert rows == NUMBERS[1:]


@pytest.fixture
def picture_sources(tmp_path):
    """The same four pictures, 1, 2, 1 and 2, held in every way."""
    for name, number in zip("abcd", (1, 2, 1, 2), strict=True):
        (tmp_path / f"{name}.png").write_bytes(png(number))
    paths = [str(tmp_path / f"{name}.png") for name in "abcd"]
    embedded = [{"bytes": png(number), "path": f"{index}.png"} for index, number in enumerate((1, 2, 1, 2))]
    mixed = [{"bytes": None, "path": paths[0]}, *embedded[1:]]
    tables = [Dataset.from_dict({"image": column}).cast_column("image", Image()) for column in (paths, embedded, mixed)]
    streams = [each.to_iterable_dataset() for each in tables]
    return [*tables, *streams, *(generated(column, Image()) for column in (paths, embedded, mixed))]


def test_an_image_is_its_bytes_however_it_is_held(picture_sources):
    for source in picture_sources:
        for form in (source, source.with_format("torch"), source.cast_column("image", Image(decode=False))):
            assert digests(form, "image") == [digest(png(n)) for n in (1, 2, 1, 2)]
            assert digests(form) == [digest({"image": png(n)}) for n in (1, 2, 1, 2)]


def test_only_surviving_images_are_decoded(picture_sources, monkeypatch):
    decode, decoded = Image.decode_example, []
    monkeypatch.setattr(Image, "decode_example", lambda *args, **kwargs: decoded.append(1) or decode(*args, **kwargs))
    for source in picture_sources:
        decoded.clear()
        assert [pixel(row) for row in DedupIterableDataset(source)] == [1, 2]
        assert len(decoded) == 2
        tensors = source.with_format("torch")
        assert given(tensors) == first_of_each(tensors)


def test_images_that_a_stream_has_decoded_itself_are_compared_by_their_pixels():
    rows = images().to_iterable_dataset()
    # Before 4.8, `filter` leaves images encoded.
    for source in (rows.map(dict), *[rows.filter(bool)] * (RELEASE >= (4, 8))):
        assert sorted(map(pixel, DedupIterableDataset(source))) == list(range(DISTINCT))


def test_images_in_each_kind_of_list_are_compared_by_content():
    pictures = [{"bytes": png(number), "path": path} for number, path in [(1, "a"), (1, "b"), (2, "a")]]
    for feature, held in [
        ([Image()], lambda picture: [picture]),
        (datasets.LargeList({"scan": Image()}), lambda picture: [{"scan": picture}]),
        (datasets.Sequence({"scan": Image()}), lambda picture: {"scan": [picture]}),
    ]:
        source = Dataset.from_list([{"pages": held(each)} for each in pictures], Features(pages=feature))
        assert digests(source, "pages") == [digest(held(png(number))) for number in (1, 1, 2)]


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this release has no JSON feature")
def test_nested_and_missing_images_and_json_are_compared_by_content():
    features = Features(pages=datasets.List({"scan": Image()}), cover=Image(), notes=datasets.Json())
    rows = [
        {"pages": [{"scan": {"bytes": png(number), "path": path}}], "cover": None, "notes": notes}
        for number, path, notes in [(1, "a", {"x": 1, "y": 2}), (1, "b", {"y": 2, "x": 1}), (2, "a", {"x": 1, "y": 2})]
    ]
    stored = Dataset.from_list(rows, features)
    for source in (stored, stored.to_iterable_dataset(), IterableDataset.from_generator(lambda: iter(rows), features)):
        assert digests(source)[0] == digest({"pages": [{"scan": png(1)}], "notes": {"x": 1, "y": 2}})
        kept = [(row["pages"][0]["scan"].getpixel((0, 0)), row["notes"]) for row in DedupIterableDataset(source)]
        assert kept == [(1, {"x": 1, "y": 2}), (2, {"x": 1, "y": 2})]


@pytest.mark.parametrize("feature", [datasets.Audio(), datasets.Video()])
def test_audio_and_video_are_hashed_without_a_decoder(feature):
    column = pa.array([{"bytes": data, "path": path} for data, path in [(b"x", "a"), (b"x", "b"), (b"y", "a")]])
    source = Dataset(pa.table({"clip": column}), datasets.DatasetInfo(features=Features(clip=feature)))
    assert digests(source, "clip") == digests(source.to_iterable_dataset(), "clip") == [digest(d) for d in "xxy"]


def test_a_lost_image_file_is_named(tmp_path):
    source = Dataset.from_dict({"image": [str(tmp_path / "gone.png")]}).cast_column("image", Image())
    with pytest.raises(SourceError, match=r"gone\.png"):
        given(source)


def test_a_random_transform_does_not_hide_duplicates():
    source = table().with_transform(lambda batch: {"noise": np.random.rand(len(batch["n"]))})
    assert len(given(source)) == len(given(source, key=normalized_text("text"))) == DISTINCT


def test_a_key_function_gets_the_record_as_the_user_would():
    assert len(given(images(), key=lambda row: pixel(row) % 7)) == 7
    assert len(given(stream().with_format("torch"), key=lambda row: row["ids"].numel())) == 3


def test_a_key_may_name_a_column_that_the_format_hides():
    source = table().with_format("torch", columns=["n"])
    kept = DedupIterableDataset(source, key="text", exclude=source.select(range(1)))
    assert sorted(int(row["n"]) for row in kept) == sorted(set(NUMBERS) - {NUMBERS[0]})


def test_all_of_a_stream_that_was_split_by_node_is_excluded_and_counted():
    share = split_dataset_by_node(stream(), 0, 2)
    assert given(table(), exclude=share) == []
    assert DedupIterableDataset(share).count() == DISTINCT


def test_images_are_excluded_by_their_bytes_and_decoded_ones_are_refused():
    kept = DedupIterableDataset(images(), key="image", exclude=[png(number) for number in range(1, DISTINCT)])
    assert [pixel(row) for row in kept] == [0]
    for key in ("image", None):
        with pytest.raises(SetupError, match="could match nothing"):
            given(images(), key=key, exclude=list(images()))


def test_columnar_output_has_the_formats_columns():
    source = table().shuffle(seed=0).with_format("torch", columns=["n"])
    batches = list(DedupDataLoader(DedupIterableDataset(source, output="tensors"), 32))
    assert [list(batch) for batch in batches] == [["n"], ["n"]]
    assert sorted(torch.cat([batch["n"] for batch in batches]).tolist()) == list(range(DISTINCT))
    with pytest.raises(SetupError, match="with_transform"):
        given(TABLES["transformed"](), output="arrow")


@pytest.mark.parametrize("make", [table, stream, STREAMS["filtered"], STREAMS["mapped, then torch"]])
def test_a_missing_key_column_is_named_with_those_there_are(make):
    with pytest.raises(DigestError, match=r"'txt'.*'n', 'text', 'ids'"):
        given(make(), key="txt")


def test_a_key_on_a_transforms_column_is_explained():
    with pytest.raises(DigestError, match="before with_transform"):
        given(TABLES["transformed"](), key="upper")


def test_a_dict_of_splits_is_refused():
    for splits in (datasets.DatasetDict(train=table()), datasets.IterableDatasetDict(train=stream())):
        for source in (splits, splits.copy):
            with pytest.raises(SetupError, match=r"source\['train'\]"):
                given(source)


def test_a_subclass_with_rows_of_its_own_is_not_bypassed():
    class Halved(Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["n"] // 2

    assert len(given(Halved(table().data))) == DISTINCT // 2
