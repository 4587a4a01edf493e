import warnings

import lightning.pytorch as pl
import pytest
import webdataset as wds
from torch.utils.data import DataLoader

from tests.ecosystem.sources import DISTINCT, NUMBERS, decoded_pixel, shards, write_shards
from tests.probe import QUIET, Probe
from torch_dedup import DedupCallback, DedupDataLoader, DedupIterableDataset
from torch_dedup.errors import SetupError
from torch_dedup.sources.adapt import as_source
from torch_dedup.sources.base import Shard


@pytest.fixture
def folder(tmp_path):
    write_shards(tmp_path, 2)
    return tmp_path


def test_equal_samples_under_other_keys_and_urls_are_duplicates_and_keep_them(folder):
    mapped = shards(folder).map(lambda sample: {"cls": sample["cls"]})
    for source in (shards(folder), shards(folder).decode("pil"), lambda: shards(folder), mapped):
        samples = list(DedupIterableDataset(source))
        assert sorted(int(sample["cls"]) for sample in samples) == list(range(DISTINCT))
        assert len({sample["__key__"] for sample in samples}) == DISTINCT
    assert DedupIterableDataset(shards(folder), key="__key__").count() == len(NUMBERS)


@pytest.mark.parametrize("loader", [DataLoader, DedupDataLoader])
def test_workers_without_a_shard_run_dry(folder, loader):
    dataset = DedupIterableDataset(shards(folder), transform=decoded_pixel)
    assert sorted(loader(dataset, None, num_workers=3)) == list(range(DISTINCT))


def test_shards_without_any_sample_are_still_an_error(folder):
    with pytest.raises(ValueError, match="No samples"):
        list(DedupDataLoader(DedupIterableDataset(shards(folder, select_files=lambda name: False)), None))


@pytest.mark.parametrize("make_loader", [DataLoader, DedupDataLoader])
def test_resampled_shards_with_nothing_new_are_reported(folder, make_loader):
    loader, seen = make_loader(DedupIterableDataset(shards(folder, resampled=True)), None), []
    with warnings.catch_warnings(), pytest.raises(Exception, match="Nothing new"):
        warnings.filterwarnings("error", "Nothing new")
        seen.extend(int(sample["cls"]) for sample in loader)
    assert sorted(seen) == list(range(DISTINCT))


@pytest.mark.filterwarnings("ignore:Several workers")
def test_resampled_shards_with_an_epoch_length_end(folder):
    dataset = DedupIterableDataset(shards(folder, resampled=True).with_epoch(300), transform=decoded_pixel)
    numbers = list(DedupDataLoader(dataset, None, num_workers=2))
    assert len(numbers) == len(set(numbers)) > DISTINCT // 2


@pytest.mark.parametrize("splitter", [wds.split_by_node, wds.single_node_only])
def test_all_shards_are_excluded_whatever_the_rank(folder, monkeypatch, splitter):
    from torch_dedup.sources.exclusion import Exclusion

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(Exclusion(wds.RoundRobin([shards(folder, nodesplitter=splitter)]), "__key__").digests) == len(NUMBERS)


def test_detshuffle_depends_on_the_pass_alone(folder):
    source = as_source(shards(folder).compose(wds.detshuffle(50)))
    orders = [[sample["__key__"] for sample in source.read(Shard(pass_index=n))] for n in (0, 1, 1)]
    assert orders[0] != orders[1] == orders[2]


def test_a_webloader_or_a_stage_after_the_wrapper_is_refused(folder):
    dataset = DedupIterableDataset(shards(folder), transform=decoded_pixel)
    for loader in (wds.WebLoader(dataset, batch_size=4), DataLoader(wds.DataPipeline(dataset, wds.shuffle(9)))):
        trainer = pl.Trainer(callbacks=[DedupCallback()], max_epochs=1, default_root_dir=folder, **QUIET)
        with pytest.raises(SetupError, match="comes after the dedup wrapper"):
            trainer.fit(Probe(DISTINCT), loader)


def test_a_release_outside_the_range_is_refused(monkeypatch):
    monkeypatch.setattr(wds, "__version__", "2.0.0")
    with pytest.raises(SetupError, match=r"webdataset 2\.0\.0.*pip install"):
        list(DedupIterableDataset(wds.DataPipeline(wds.SimpleShardList(["a.tar"]))))
