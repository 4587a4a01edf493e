import itertools
import os
import random
import re
import resource
import signal
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset

from tests.probe import QUIET, Fuse, Probe, Scenario, ValidatingProbe, check, pl, train, with_duplicates, worker_share
from tests.processes import Job, free_port
from torch_dedup import DedupCallback, DedupDataLoader, DedupIterableDataset, FileSource
from torch_dedup.errors import PeerError, SetupError


def launch(scenario, **changes):
    scenario = replace(scenario, **changes)
    return Job(train, scenario, ranks=scenario.ranks)


def finish(scenario, **changes):
    launch(scenario, **changes).succeed()
    assert check(scenario) == (0, 0)


def everyone(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def flat(ranks):
    return sorted(record for batches in ranks for batch in batches for record in batch)


@pytest.mark.parametrize(("source", "pack"), [("unseeded", None), ("parquet", None), ("stream", "blocks")])
def test_kills_and_resumes_on_other_ranks_and_workers_lose_and_repeat_nothing(tmp_path, source, pack):
    scenario = Scenario(tmp_path, distinct=200, source=source, pack=pack, accumulate=2, save_every=1, embed=False)
    scenario.write_files()
    for ranks, workers, victim in ((2, 2, 1), (3, 0, 0), (1, 1, 0)):
        job = launch(scenario, ranks=ranks, workers=workers, kill=("step", 6, victim))
        assert all(job.wait()), job.output()
        for rank in set(range(ranks)) - {victim}:
            assert f"Rank {victim} died" in job.output(rank)
    finish(scenario, ranks=3, workers=1)


def test_a_resume_on_the_same_ranks_gives_the_uninterrupted_batches(tmp_path):
    whole, broken = (Scenario(tmp_path / name, source="shuffled", ranks=2, workers=2, epochs=2) for name in "ab")
    finish(whole)
    launch(broken, kill=("batch_end", 8, 1)).wait()
    finish(broken)
    for rank in range(2):
        expected, rest = (torch.load(run.folder / f"batches-{rank}.pt") for run in (whole, broken))
        assert len(rest) < len(expected) and rest == expected[-len(rest) :]


def test_a_killed_worker_is_named_on_the_other_rank(tmp_path):
    scenario = Scenario(tmp_path, distinct=400, ranks=2, workers=1)
    job = launch(scenario, kill=("transform", 40, 1))
    assert all(job.wait())
    assert re.search(r"worker 0 .* of rank 1 was killed|Rank 1 failed.*worker .* is killed", job.output(0))
    finish(scenario)


def uneven_layouts():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    records = with_duplicates(101)
    layouts = {
        "one rank is mostly duplicates": ([index % 10 for index in range(101)] if rank == 1 else records, 0),
        "one rank is empty": ([] if rank == 0 else records[rank - 1 :: 2], 0),
        "one shard for all workers": (records if rank == 2 else [], 0),
        "not sharded": (records, 1),
    }
    for (name, (share, workers)), drop_last in itertools.product(layouts.items(), (False, True)):
        loader = DedupDataLoader(
            DedupIterableDataset(partial(list, share)), 4, num_workers=workers, drop_last=drop_last
        )
        for _ in range(2):
            next(iter(loader))
            ranks = everyone([batch.tolist() for batch in loader])
            assert len({len(batches) for batches in ranks}) == 1, name
            assert len(set(everyone(loader.stats))) == 1, name
            assert len(set(flat(ranks))) == 101 - loader.stats.dropped_last, name
            assert len(flat(ranks)) == len(set(flat(ranks))) + loader.stats.repeated, name
            assert not drop_last or {len(batch) for batches in ranks for batch in batches} == {4}, name

    loader = DedupDataLoader(DedupIterableDataset(records, shuffle=True), batch_size=1, num_workers=rank)
    assert set(flat(everyone([batch.tolist() for batch in loader]))) == set(range(101))
    assert loader.stats.records == len(records) and loader.stats.repeated == 1

    loader = DedupDataLoader(DedupIterableDataset(partial(list, range(12 * (rank == 0))), transform=large), 2)
    assert flat(everyone([batch[:, -1].tolist() for batch in loader])) == list(range(12))

    loader = DedupDataLoader(DedupIterableDataset(records), batch_size=5, replica=rank // 2)
    ranks = everyone([batch.tolist() for batch in loader])
    assert ranks[0] == ranks[1] and sorted(set(flat(ranks[1:]))) == list(range(101))
    assert len(flat(ranks[1:])) == 102 and loader.stats.repeated == 1

    loader = DedupDataLoader(DedupIterableDataset(records, exclude=partial(worker_share, range(20))), batch_size=9)
    assert set(flat(everyone([batch.tolist() for batch in loader]))) == set(range(20, 101))

    endless = partial(itertools.cycle, [0, 1]) if rank == 0 else partial(itertools.count, 10**6 * rank)
    batches = itertools.islice(DedupDataLoader(DedupIterableDataset(endless), batch_size=4), 30)
    trained = flat(everyone([batch.tolist() for batch in batches]))
    assert trained[:2] == [0, 1] and len(set(trained)) == len(trained) == 3 * 30 * 4


def large(record):
    return torch.full((100_000,), record)


def test_ranks_end_on_the_same_step_with_every_record_however_uneven_they_are():
    Job(uneven_layouts, ranks=3).succeed()


def broken_source(rank):
    yield from range(100 * rank, 100 * rank + 20)
    if rank == 1:
        raise KeyError("the shard is gone")
    yield from range(1000, 2000)


def refusals():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    dataset = DedupIterableDataset(range(100))
    for workers in (0, 1):
        with pytest.raises(SetupError, match="Use DedupDataLoader"):
            list(DataLoader(dataset, num_workers=workers))
    with pytest.raises(SetupError, match="Rank 1 has batch size 3 where rank 0 has 2"):
        iter(DedupDataLoader(dataset, batch_size=2 + rank))
    with pytest.raises(KeyError if rank == 1 else PeerError, match="the shard is gone"):
        list(DedupDataLoader(DedupIterableDataset(partial(broken_source, rank)), batch_size=2))
    with pytest.raises(KeyError if rank == 1 else PeerError, match="the shard is gone"):
        iter(DedupDataLoader(DedupIterableDataset([1], exclude=partial(broken_source, rank))))
    slow = DedupIterableDataset(range(100), exclude=lambda: time.sleep(4 * rank) or [])
    loader = DedupDataLoader(slow, batch_size=2, rank_timeout=3)
    dist.barrier()
    assert len(list(loader)) == 25
    loader.commit()
    assert bool(loader.state_dict()) == (rank == 0)
    if rank == 0:
        with pytest.raises(PeerError, match=r"Rank 1 did not call iter\(\)"):
            iter(loader)
        with pytest.raises(PeerError, match=r"Rank 1 did not call iter\(\)"):
            iter(DedupDataLoader(dataset, rank_timeout=0.2))
    dist.barrier()


def test_what_cannot_be_exact_on_several_ranks_is_refused_and_names_the_rank():
    Job(refusals, ranks=2).succeed()


def freeze_one_rank():
    dist.init_process_group("gloo")
    loader = DedupDataLoader(DedupIterableDataset(range(10**9)), batch_size=64, rank_timeout=4)
    dist.barrier()
    with pytest.raises(PeerError, match="Rank 1 has been silent"):
        for _ in loader:
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGSTOP)


def test_a_rank_that_freezes_is_named():
    job = Job(freeze_one_rank, ranks=2)
    job.processes[0].join(120)
    job.kill()
    assert job.wait()[0] == 0, job.output()


class TwoRanksAReplica(pl.strategies.DDPStrategy):
    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 2, "rank": self.global_rank // 2}


def fit_and_validate_in_replicas():
    model, options = ValidatingProbe(64), {"enable_checkpointing": False, "num_sanity_val_steps": 0, **QUIET}
    trainer = pl.Trainer(callbacks=[DedupCallback()], max_epochs=1, devices=3, strategy=TwoRanksAReplica(), **options)
    trainer.fit(model, *(DataLoader(DedupIterableDataset([*range(64)] * 2), batch_size=4) for _ in range(2)))
    for first, twin, other in (everyone(flat([model.batches])), everyone(model.validated)):
        assert first == twin and sorted(first + other) == list(range(64))


def test_ranks_of_one_replica_get_the_same_training_and_validation_batches_under_lightning():
    Job(fit_and_validate_in_replicas, ranks=3).succeed()


def fit_with_launcher(folder, strategy, resume):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    model = Probe(96, {} if resume else {"step": Fuse(7)})
    saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)
    trainer = pl.Trainer(callbacks=[DedupCallback(), saver], max_epochs=1, devices=2, strategy=strategy, **QUIET)
    loader = DataLoader(DedupIterableDataset([*range(96)] * 2, shuffle=True), batch_size=4)
    trainer.fit(model, loader, ckpt_path="last")
    assert min(model.trained()) == 1 and sum(model.trained()) <= 96 + 1  # The last step may repeat one.


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_ranks_that_lightning_spawns_or_forks_resume_exactly(tmp_path, strategy):
    assert Job(fit_with_launcher, tmp_path, strategy, False).wait() != [0]
    assert (tmp_path / "last.ckpt").exists()
    Job(fit_with_launcher, tmp_path, strategy, True).succeed()


def with_fabric_and_fsdp(folder, resume):
    import torch.distributed.checkpoint as dcp
    from lightning.fabric import Fabric
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    fabric = Fabric(accelerator="cpu", devices=dist_size(), strategy="ddp")
    fabric.launch()
    model = torch.nn.Embedding(96, 1, _weight=torch.zeros(96, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=dist_size())
    dataset = DedupIterableDataset(partial(worker_share, with_duplicates(96)))
    loader = fabric.setup_dataloaders(DedupDataLoader(dataset, batch_size=4, wal_dir=folder / "dedup"))
    if resume:
        dcp.load({"model": model, "data": loader}, checkpoint_id=folder / "sharded")
    for step, batch in enumerate(loader):
        (-model(batch).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        loader.commit()
        if not resume and step == 2:
            dcp.save({"model": model, "data": loader}, checkpoint_id=folder / "sharded")
        if not resume and step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
    assert model.weight.full_tensor().round().flatten().tolist() == [1] * 96


def dist_size():
    return int(os.environ["WORLD_SIZE"])


def test_fabric_with_fsdp_resumes_from_a_sharded_checkpoint_at_another_size(tmp_path):
    job = Job(with_fabric_and_fsdp, tmp_path, False, ranks=3)
    assert -signal.SIGKILL in job.wait(), job.output()
    Job(with_fabric_and_fsdp, tmp_path, True, ranks=2).succeed()


def train_with_s3_log(url, folder, ranks, resume):
    model = Probe(96, {} if resume else {"step": Fuse(7)})
    saver = pl.callbacks.ModelCheckpoint(url, every_n_train_steps=2, save_top_k=-1, filename="{step}")
    options = {"devices": ranks, "strategy": "ddp", "default_root_dir": folder, **QUIET}
    trainer = pl.Trainer(callbacks=[DedupCallback(embed=False), saver], max_epochs=1, **options)
    loader = DataLoader(DedupIterableDataset([*range(96)] * 2), batch_size=4, num_workers=1)
    trainer.fit(model, loader, ckpt_path=f"{url}/step=6.ckpt" if resume else None)
    assert model.trained() == [1] * 96


def test_checkpoints_and_the_log_can_live_on_s3(tmp_path, aws_endpoint):
    import boto3

    client = boto3.client("s3", endpoint_url=aws_endpoint)
    client.create_bucket(Bucket="ranks")
    job = Job(train_with_s3_log, "s3://ranks/run", tmp_path, 2, False, ranks=2)
    assert -signal.SIGKILL in job.wait(), job.output()
    keys = [item["Key"] for item in client.list_objects_v2(Bucket="ranks", Prefix="run/dedup/")["Contents"]]
    assert any(key.endswith(".meta.dedup") for key in keys)
    Job(train_with_s3_log, "s3://ranks/run", tmp_path, 3, True, ranks=3).succeed()


def write_shard(path, numbers):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{number:04}\n" for number in numbers))


def ranks_with_other_data(folder):
    dist.init_process_group("gloo")
    rank, records = dist.get_rank(), list(range(400))
    for index in range(4):
        write_shard(folder / f"copy{rank}/{index}.txt", records[index::4])
        write_shard(folder / f"own{rank // 2}-{rank}/{index}.txt", records[rank // 2 :: 2][index::4])
    swapped = [*records[:201], 202, 201, *records[203:]]
    files = sorted((folder / f"copy{rank}").iterdir())
    # Each with the number of records that all ranks read together.
    set_ups = {
        "shuffled without a seed": (random.Random(rank).sample(records, 400), 1200),
        "split by rank already": (records[rank::3], 400),
        "two records swapped on one rank": (swapped if rank == 1 else records, 800),
        "a map-style dataset in another order": (Subset(records, records[:: 1 - 2 * (rank == 2)]), 800),
        "a table that is longer on one rank": (pa.table({"text": records[: 400 if rank else 399]}), 799),
        "a copy of the files on each node": (folder / f"copy{rank}", 400),
        "a set of paths": (FileSource(set(files)), 400),
        "files in another order": (files[:: 1 - 2 * (rank == 0)], 800),
        "a file that one rank did not list": (files[: 3 if rank else 4], 700),
        "nodes with their own files of the same names and sizes": (folder / f"own{rank // 2}-{rank}", 400),
    }
    for name, (source, read) in set_ups.items():
        dataset = DedupIterableDataset(source, transform=lambda each: int(each["text"] if type(each) is dict else each))
        first, again = (DedupDataLoader(dataset, 7, num_workers=rank % 2) for _ in range(2))
        batches = [(batch.tolist(), first.commit())[0] for batch in itertools.islice(first, 9)]
        again.load_state_dict(first.state_dict())
        batches += [batch.tolist() for batch in again]
        assert len(flat(everyone(batches))) == 400 + again.stats.repeated, name
        assert set(flat(everyone(batches))) == set(records), name
        assert (len(batches), again.stats.records, again.stats.unique) == (20, read, 400), name

    options = {"filter": lambda record: record % 3 == (rank + 1) % 3, "key": lambda record: record + 0 * rank}
    assert set(
        flat(everyone([batch.tolist() for batch in DedupDataLoader(DedupIterableDataset(records, **options), 7)]))
    ) == set(records)


def test_ranks_that_hold_other_data_or_another_order_lose_nothing(tmp_path):
    Job(ranks_with_other_data, tmp_path, ranks=3).succeed()


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def handing_over():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)  # Each node counts its own restarts,
    dist.distributed_c10d._get_default_store().set(f"torch_dedup/asks/{rank}", "stale")  # and the Store outlives them.
    for dtype in (torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.bfloat16):
        dataset = DedupIterableDataset(partial(list, range(12 * (rank == 1))))
        loader = DedupDataLoader(dataset, 2, collate_fn=lambda batch: torch.tensor(batch).to(dtype))  # noqa: B023
        batches = list(loader)
        assert {batch.dtype for batch in batches} == {dtype}
        assert flat(everyone([batch.long().tolist() for batch in batches])) == list(range(12))
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1024
    for sender in (0, 1):
        dataset = DedupIterableDataset(partial(list, range(1000 * (rank == sender))))
        with pytest.raises(PeerError, match="cannot be unpickled"):
            list(DedupDataLoader(dataset, collate_fn=lambda batch: Unloadable()))
    dist.barrier()
    dataset = DedupIterableDataset(partial(list, range(1000 * (rank == 1))))
    with pytest.raises(PeerError, match="stopped iterating") if rank else nullcontext():
        list(itertools.islice(DedupDataLoader(dataset), None if rank else 3))


def test_any_tensor_reaches_another_rank_and_no_rank_waits_for_one_that_has_failed():
    Job(handing_over, ranks=3).succeed()
