import gc
import io
import itertools
import multiprocessing
import random
import threading
import time
import weakref
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from tests.probe import with_duplicates, worker_share
from torch_dedup import DedupDataLoader, DedupIterableDataset, Stats, forking
from torch_dedup.errors import LogError, SetupError

RECORDS = with_duplicates(100)
ALL = list(range(100))


def make(source=RECORDS, batch_size=8, dataset=None, **options):
    return DedupDataLoader(DedupIterableDataset(source, **dataset or {}), batch_size=batch_size, **options)


def train(loader, steps=None):
    batches = []
    for batch in itertools.islice(loader, steps):
        batches.append(batch.tolist())
        loader.commit()
    return batches


def flat(batches):
    return sorted(value for batch in batches for value in batch)


def saved(loader):
    buffer = io.BytesIO()
    torch.save(loader.state_dict(), buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def resumed(state, *arguments, **options):
    loader = make(*arguments, **options)
    loader.load_state_dict(state)
    return loader


def shuffled_by_the_global_generator():
    share = worker_share(RECORDS)
    random.shuffle(share)
    return share


def augment(record):
    return torch.tensor([record, random.random(), np.random.rand(), torch.rand(())])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 3, "drop_last": True},
        {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1, "in_order": False},
    ],
)
def test_a_resume_from_every_step_gives_the_remaining_batches_with_the_same_augmentation(options, tmp_path):
    arguments = shuffled_by_the_global_generator, 16, {"transform": augment}
    loader, batches, states = make(*arguments, wal_dir=tmp_path, **options), [], []
    next(iter(loader))
    for epoch in range(2):
        states.append((saved(loader), len(batches), epoch))
        for batch in loader:
            batches.append(batch.tolist())
            loader.commit()
            states.append((saved(loader), len(batches), epoch))
    assert batches[0] != batches[len(batches) // 2]
    for state, done, epoch in states:
        again = resumed(state, *arguments, wal_dir=tmp_path, **options)
        assert [batch for _ in range(epoch, 2) for batch in train(again)] == batches[done:]
        assert again.stats._replace(replayed=0) == loader.stats


@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_every_start_method_gives_the_batches_of_fork(context):
    options = {"num_workers": 2, "persistent_workers": True, "pin_memory": True, "dataset": {"shuffle": True}}
    forked, other = make(**options), make(multiprocessing_context=context, **options)
    for _ in range(2):
        batches = train(other)
        assert batches == train(forked) and flat(batches) == ALL
    assert other.stats == Stats(records=150, unique=100, duplicates=50)


def test_batch_size_none_and_any_collate_fn_work():
    assert list(make(batch_size=None)) == list(dict.fromkeys(RECORDS))
    assert sorted(make(batch_size=None, collate_fn=str, num_workers=2)) == sorted(map(str, ALL))
    assert sum(make(collate_fn=len, num_workers=2)) == 100
    assert list(make(batch_size=50, collate_fn=lambda batch: None)) == [None, None]


def test_drop_last_gives_full_batches_and_counts_the_rest():
    loader = make(num_workers=3, drop_last=True)
    batches = train(loader)
    assert {len(batch) for batch in batches} == {8}
    assert len(set(flat(batches))) == 8 * len(batches) == 100 - loader.stats.dropped_last


def test_rolled_back_steps_are_not_committed_in_place_of_the_next_iterators():
    orders = itertools.chain([ALL[::-1]], itertools.repeat(ALL))
    loader = make(lambda: next(orders), 10)
    assert flat(batch.tolist() for batch in itertools.islice(loader, 5)) == ALL[50:]
    done = train(loader, 3)
    assert flat(done + train(resumed(saved(loader), ALL, 10))) == ALL


def test_commit_takes_the_oldest_batches_and_the_others_come_back():
    loader = make(num_workers=2)
    iterator = iter(loader)
    seen = [next(iterator).tolist() for _ in range(5)]
    loader.commit(2)
    with pytest.raises(SetupError, match="3 are delivered"):
        loader.commit(4)
    rest = train(resumed(saved(loader), num_workers=2))
    assert rest[:3] == seen[2:] and flat(seen[:2] + rest) == ALL
    assert train(loader) == rest
    with pytest.raises(SetupError, match="superseded"):
        next(iterator)


@pytest.mark.parametrize("scope", ["epoch", "run"])
def test_a_state_ends_a_pass_only_when_all_of_it_is_committed(scope):
    loader = make(dataset={"scope": scope})
    batches = [batch.tolist() for batch in loader]
    loader.commit(len(batches) - 1)
    assert train(resumed(saved(loader), dataset={"scope": scope})) == batches[-1:]
    second = batches if scope == "epoch" else []
    assert [batch.tolist() for batch in loader] == second
    loader.commit(1)
    assert train(resumed(saved(loader), dataset={"scope": scope})) == second


def test_scope_run_remembers_earlier_passes_across_a_resume(tmp_path):
    loader = make(dataset={"scope": "run"}, wal_dir=tmp_path)
    train(loader)
    again = resumed(saved(loader), [*RECORDS, -1], dataset={"scope": "run"}, wal_dir=tmp_path)
    assert (train(again), train(again)) == ([[-1]], [])


def test_a_state_without_a_folder_does_not_grow_with_the_epochs():
    loader, sizes = make(range(2000), 500), []
    for _ in range(6):
        train(loader)
        sizes.append(len(loader.state_dict()["log"]))
    assert sizes[-1] < 1.5 * sizes[0]


def test_a_state_of_another_key_or_kind_is_refused():
    loader = make([{"a": 1, "b": 2}], dataset={"key": "a"})
    with pytest.raises(LogError, match='"a"'):
        resumed(saved(loader), dataset={"key": "b"})
    with pytest.raises(LogError, match="rank 0"):
        loader.load_state_dict({})
    with pytest.raises(LogError, match="Upgrade"):
        loader.load_state_dict({**saved(loader), "torch_dedup": 3})


def test_saving_without_ever_committing_is_refused():
    loader = make()
    next(iter(loader))
    assert flat(train(resumed(saved(loader)))) == ALL
    for batches in (1, 5):
        iterator = iter(loader)
        list(itertools.islice(iterator, batches))
        with pytest.raises(SetupError, match=r"commit\(\) was never called"):
            loader.state_dict()
    loader.commit(0)
    assert flat(train(resumed(saved(loader)))) == ALL


def test_a_resume_that_meets_no_committed_record_says_what_that_means():
    loader = make(lambda: (record + random.SystemRandom().random() for record in ALL))
    train(loader, 3)
    with pytest.warns(match="none is among those"):
        train(resumed(saved(loader), loader.dataset.source))


def test_a_source_that_does_not_shard_itself_is_named():
    with pytest.warns(match="67% of the reading is wasted"):
        assert flat(train(make(partial(list, RECORDS), num_workers=3))) == ALL


def one_endless_worker_with_nothing_new():
    return itertools.cycle([-1, -2, -3]) if get_worker_info().id == 0 else itertools.count()


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_endless_worker_with_nothing_new_does_not_stall_the_rest(drop_last):
    loader = make(one_endless_worker_with_nothing_new, 4, num_workers=2, drop_last=drop_last)
    assert flat(train(loader, 50)) == [*range(-3, 197)]


@pytest.mark.filterwarnings("error:Nothing new")
@pytest.mark.parametrize("iterate", [train, lambda loader: list(loader.dataset)])
def test_an_endless_source_that_has_run_out_of_new_records_is_reported(iterate):
    with pytest.raises(Exception, match="Nothing new in the last"):
        iterate(make(partial(itertools.cycle, ALL)))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_first_batch_needs_no_record_beyond_its_own(workers):
    delivered = multiprocessing.Event()

    def waits_after_one_batch():
        if workers == 0 or get_worker_info().id == 0:
            yield from (0, 1, 1, 2, 3)
        assert delivered.wait(60)

    iterator = iter(make(waits_after_one_batch, 4, num_workers=workers))
    assert next(iterator).tolist() == [0, 1, 2, 3]
    delivered.set()
    assert list(iterator) == []


@pytest.mark.parametrize("repeats", [1, 40])
def test_large_records_do_not_pile_up(repeats):
    alive, most = weakref.WeakValueDictionary(), 0

    def images():
        nonlocal most
        for index in range(1200):
            alive[index] = pixels = np.zeros(1 << 20, np.uint8)
            most = max(most, len(alive))
            yield {"id": index // repeats, "pixels": pixels}

    assert sum(make(images, 8, {"key": "id"}, collate_fn=len)) == 1200 // repeats
    assert most <= 48


def test_a_long_run_of_duplicates_does_not_trip_the_loaders_timeout():
    def slow_duplicates():
        for index in range(150):
            time.sleep(0.02)
            yield index // 149

    assert train(make(slow_duplicates, 2, num_workers=1, timeout=1.5)) == [[0, 1]]


def fail_on_77(record):
    if record == 77:
        raise ZeroDivisionError("record 77")
    return record


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("where", ["source", "key", "transform", "collate_fn"])
def test_an_exception_reaches_the_user_with_its_traceback(where, workers):
    loader = make(
        (lambda: map(fail_on_77, worker_share(ALL))) if where == "source" else ALL,
        dataset={where: fail_on_77} if where in ("key", "transform") else {},
        num_workers=workers,
        collate_fn=(lambda batch: torch.tensor([*map(fail_on_77, batch)])) if where == "collate_fn" else None,
    )
    with pytest.raises(ZeroDivisionError, match="record 77") as caught:
        train(loader)
    assert "fail_on_77" in str(caught.getrepr())
    assert saved(loader)["log"]


def test_an_exception_in_one_workers_init_does_not_hang_the_others():
    with pytest.raises(ZeroDivisionError):
        train(make([], num_workers=2, worker_init_fn=lambda worker: 1 / (1 - worker)))


class ShuffledThenStrided(IterableDataset):
    def __iter__(self):
        records = list(ALL)
        random.shuffle(records)
        return iter(records[self.worker :: 2])


def seed_all_workers_alike(worker):
    random.seed(0)
    get_worker_info().dataset.source.worker = worker


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_worker_init_fn_seeds_alike_stay_alike(persistent):
    loader = make(
        ShuffledThenStrided(), num_workers=2, worker_init_fn=seed_all_workers_alike, persistent_workers=persistent
    )
    assert flat(train(loader)) == flat(train(loader)) == ALL


def test_a_worker_in_the_trainer_leaves_its_generators_alone():
    iterator = iter(make(shuffled_by_the_global_generator, dataset={"transform": augment}))
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert len(list(iterator)) == 13
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_a_stage_after_the_wrapper_is_refused():
    with pytest.raises(SetupError, match="ChainDataset comes after the dedup wrapper"):
        DedupDataLoader(ChainDataset([DedupIterableDataset(ALL)]))
    with pytest.raises(SetupError, match="Wrap it"):
        DedupDataLoader(ALL)


def test_a_dropped_loader_leaves_no_thread_worker_or_descriptor():
    def held():
        gc.collect()
        process = psutil.Process()
        return (
            sum("dedup" in thread.name for thread in threading.enumerate()),
            len(process.children()),
            process.num_fds(),
        )

    train(make(num_workers=2), 1)
    before = held()
    for persistent in (False, True) * 3:
        train(make(num_workers=2, persistent_workers=persistent), 2)
    after = held()
    assert after[:2] <= before[:2] and after[2] <= before[2] + 4


def test_an_iterator_that_has_failed_does_not_pretend_that_the_pass_ended():
    iterator = iter(make(ALL, dataset={"transform": fail_on_77}))
    with pytest.raises(ZeroDivisionError):
        list(iterator)
    with pytest.raises(SetupError, match="has failed"):
        next(iterator)


def test_stats_after_a_load_are_those_of_the_state():
    loader = make()
    train(loader, 3)
    assert resumed(saved(loader)).stats == loader.stats
    train(loader)
    assert resumed(saved(loader)).stats[:3] == (150, 100, 50)


def test_a_loader_that_never_commits_does_not_hold_every_pass():
    loader = make(range(1200), None)
    for _ in range(5):
        assert len(list(loader)) == 1200
    assert loader._controls.session._router.with_ledger(lambda ledger: len(set(map(id, ledger._ahead)))) < 2 * 1200 + 10
    loader.commit()
    assert len(list(resumed(saved(loader), range(1200), None))) == 1200


def test_a_state_can_be_saved_from_a_signal_handler_during_a_fork():
    loader = make()
    train(loader, 2)
    forking._acquire()
    try:
        state = saved(loader)
    finally:
        forking._release()
    assert len(flat(train(resumed(state)))) == 100 - 16


def test_tensors_of_any_kind_and_size_arrive_unchanged():
    def tensors(_):
        grid = torch.arange(6).reshape(2, 3)
        return [grid.T, grid.bfloat16(), grid > 2, grid.to_sparse(), grid[:0], grid[1, 1], torch.ones(100_000)]

    (batch,) = make([0], None, num_workers=1, collate_fn=tensors)
    for got, sent in zip(batch, tensors(0), strict=True):
        torch.testing.assert_close(got, sent)
