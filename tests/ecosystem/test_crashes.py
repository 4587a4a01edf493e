"""Each library through a SIGKILL and a resume on another topology, judged by the weights."""

import os

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.ecosystem import sources
from tests.probe import QUIET, Fuse, Probe
from tests.processes import Job
from torch_dedup import DedupCallback, DedupDataLoader
from torch_dedup.errors import SetupError


def fit(make, folder, workers, kill_at, epochs, start_method):
    """One launch. `workers` has a count for each rank."""
    rank, ranks = int(os.environ.pop("RANK", 0)), len(workers)  # Lightning's own launcher sets no RANK.
    torch.manual_seed(rank)
    model, dedup = Probe(sources.DISTINCT, {"stepped": Fuse(kill_at)}), DedupCallback()
    saver = ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
    strategy = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    trainer = pl.Trainer(callbacks=[dedup, saver], max_epochs=epochs, **QUIET, **strategy)
    context = start_method if workers[rank] else None
    loader = DataLoader(make(folder, rank, ranks), 2, num_workers=workers[rank], multiprocessing_context=context)
    saved = max(folder.glob("*.ckpt"), key=lambda path: int(path.stem.split("=")[-1]), default=None)
    trainer.fit(model, loader, ckpt_path=saved)
    if rank == 0:
        torch.save((model.trained(), dedup.stats._asdict()), folder / "result.pt")


def kill_and_resume(make, folder, before, after, kill_at=7, epochs=1, start_method=None):
    """The last pass's statistics, once it is sure that each record was trained on once in each epoch."""
    job = Job(fit, make, folder, before, kill_at, epochs, None, ranks=len(before))
    assert -9 in job.wait(), job.output()
    assert list(folder.glob("*.ckpt"))
    (folder / "read").unlink(missing_ok=True)
    Job(fit, make, folder, after, 0, epochs, start_method, ranks=len(after)).succeed()
    trained, stats = torch.load(folder / "result.pt")
    assert min(trained) == epochs
    assert sum(trained) == epochs * sources.DISTINCT + stats["repeated"]
    return stats


def test_a_dataset_of_images_resumes_on_two_ranks(tmp_path):
    stats = kill_and_resume(sources.table, tmp_path, [0], [2, 0])
    assert stats["records"] == len(sources.NUMBERS)


def test_a_shuffled_stream_resumes_split_by_node_under_spawn(tmp_path):
    stats = kill_and_resume(sources.stream, tmp_path, [2], [1, 1], start_method="spawn")
    assert stats["records"] == len(sources.NUMBERS)


def test_a_fast_forwarded_stream_resumes_in_its_second_epoch_without_reading_it_all(tmp_path):
    kill_and_resume(sources.forwarded_stream, tmp_path, [2], [2], kill_at=55, epochs=2)
    assert len((tmp_path / "read").read_text()) < len(sources.NUMBERS) * 2 // 3


@pytest.mark.parametrize(("before", "after", "start_method"), [([2, 2], [0], None), ([2], [0, 1], "spawn")])
def test_webdataset_resumes_with_fewer_shards_than_workers_and_reads_each_once(tmp_path, before, after, start_method):
    sources.write_shards(tmp_path, 3)
    stats = kill_and_resume(sources.web, tmp_path, before, after, start_method=start_method)
    assert stats["records"] == len(sources.NUMBERS)


@pytest.mark.parametrize(("before", "after", "start_method"), [([2], [3, 1], None), ([0, 2], [0, 1], "spawn")])
def test_a_shuffled_pipe_resumes_on_ranks_that_differ_in_workers(tmp_path, before, after, start_method):
    stats = kill_and_resume(sources.pipe, tmp_path, before, after, start_method=start_method)
    assert stats["records"] == len(sources.NUMBERS)


def loops_on_uneven_ranks():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    loader = DedupDataLoader(sources.pipe(), None, num_workers=3 * rank)
    for _ in range(2):
        dist.all_gather_object(shares := [None, None], list(loader))
        assert sorted(shares[0] + shares[1]) == list(range(sources.DISTINCT))
        assert loader.stats.records == len(sources.NUMBERS)
        loader.commit()
    with pytest.raises(SetupError, match="Use DedupDataLoader"):
        list(DataLoader(sources.pipe()))
    with pytest.raises(Exception, match="ranks differ in num_workers"):
        list(DedupDataLoader(sources.stream(None, rank, 2), None, num_workers=rank))


def test_ranks_that_differ_in_workers_share_a_pipe_and_refuse_a_stream_split_by_row():
    Job(loops_on_uneven_ranks, ranks=2).succeed()
