import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.planning.simulation import Job, model
from torch_dedup.planning import schedule
from torch_dedup.planning.screening import Screen
from torch_dedup.planning.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:Since the resume", "ignore:Nothing new")


@pytest.fixture(autouse=True)
def taking_shortcuts_at_random(monkeypatch):
    """A real job takes these only when it is large, and the result must not depend on them."""
    rng = random.Random(0)
    monkeypatch.setattr(Screen, "is_worth_a_preview", lambda screen, records: rng.random() < 0.6)


def random_streams(rng, ranks=None):
    ranks = ranks or rng.choice([1, 1, 1, 2, 2, 3, 3, 4, 5, 8] * 4 + [17, 64])
    universe = rng.choice([3, 20, 200, 10**6])
    shared = [rng.randrange(universe) for _ in range(rng.randrange(40))]

    def worker():
        kind = rng.random()
        if kind < 0.3:
            return [] if kind < 0.15 else shared
        return [rng.randrange(universe if kind < 0.8 else 4) for _ in range(rng.randrange(400 // (ranks + 7)))]

    return [[worker() for _ in range(rng.choice([1, 1, 2, 3]))] for _ in range(ranks)]


def dealt_anew(streams, rng):
    records = [record for workers in streams for worker in workers for record in worker]
    rng.shuffle(records)
    other = [[[] for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 4))]
    for record in records:
        rng.choice(rng.choice(other)).append(record)
    return other


def occurrences(streams, limit):
    counts = Counter(record for workers in streams for worker in workers for record in worker)
    return Counter({record: min(count, limit) for record, count in counts.items()})


def flat(steps):
    return [record for step in steps for batch in step for record in batch]


@pytest.mark.parametrize("block", range(6))
def test_the_schedule_matches_its_model_whatever_the_timing(block):
    for seed in range(500 * block, 500 * (block + 1)):
        rng = random.Random(seed)
        streams = random_streams(rng)
        settings = Settings(
            capacity=rng.choice([1, 2, 3, 8]), drop_last=rng.random() < 0.3, max_repeats=rng.choice([1, 1, 3])
        )
        job = Job(streams, settings, rng)
        steps = job.run()
        expected, left_over = model(streams, settings.capacity, settings.max_repeats)
        assert steps[: len(expected)] == expected, seed
        last = flat(steps[len(expected) :])
        assert len(steps) == settings.steps_for(occurrences(streams, settings.max_repeats).total(), len(streams)), seed
        stats = job.totals
        if settings.drop_last:
            assert not last, seed
        else:
            assert set(last) == set(left_over), seed
            assert len(last) == ((left_over and max(len(left_over), len(streams))) or 0), seed
            assert stats.repeated == len(last) - len(left_over), seed
        assert stats.records == sum(len(worker) for workers in streams for worker in workers), seed
        assert stats.unique == len(flat(steps)) - stats.repeated, seed
        assert stats.unique + stats.dropped_last == occurrences(streams, settings.max_repeats).total(), seed


def random_settings(rng):
    settings = Settings(
        capacity=rng.choice([1, 2, 3, 8]), drop_last=rng.random() < 0.3, max_repeats=rng.choice([1, 1, 2])
    )
    if rng.random() < 0.4:
        settings = replace(settings, packing=rng.choice(["blocks", "budget"]), capacity=rng.choice([1, 7, 30]))
    return replace(settings, audit=rng.random() < 0.15)


def length(record):
    return record * 7 % 23


def units(steps, settings):
    """What was trained on: records, or with packing each token of each record."""
    if settings.packing:
        return Counter((record, token) for record, start, stop in flat(steps) for token in range(start, stop))
    return Counter(flat(steps))


def all_units(streams, settings):
    counts = occurrences(streams, 10**9 if settings.audit else settings.max_repeats)
    if settings.packing:
        return Counter({(record, token): count for record, count in counts.items() for token in range(length(record))})
    return counts


@pytest.mark.parametrize("patience", [2, 5, 4096])
def test_a_resume_on_the_same_workers_continues_with_the_same_batches_and_counts(patience, monkeypatch):
    monkeypatch.setattr(schedule, "PATIENCE", patience)
    for seed in range(250):
        rng = random.Random(f"{seed} {patience}")
        streams, settings = random_streams(rng, rng.randint(1, 4)), random_settings(rng)
        if settings.packing:
            settings = replace(settings, max_repeats=1, audit=False)  # Together they are exact, but not repeatable.
        first = job = Job(streams, settings, rng, length=length)
        remaining = job.run()
        for _ in range(2):
            if len(remaining) < 2:
                break
            done = rng.randrange(len(remaining))
            job = Job(streams, settings, rng, job.state_after(done), length)
            remaining = remaining[done:]
            assert job.run() == remaining, (seed, settings)
            assert settings.drop_last or job.stats.items() <= first.stats.items(), (seed, settings)
            assert job.totals._replace(replayed=0) == first.totals, (seed, settings)


@pytest.mark.parametrize("patience", [3, 4096])
def test_a_resume_on_other_workers_in_another_order_loses_and_repeats_nothing(patience, monkeypatch):
    monkeypatch.setattr(schedule, "PATIENCE", patience)
    for seed in range(300):
        rng = random.Random(f"{seed} {patience}")
        streams, settings = random_streams(rng, rng.randint(1, 4)), replace(random_settings(rng), drop_last=False)
        expected, trained, state = all_units(streams, settings), Counter(), None
        for launch in range(3):
            job = Job(streams, settings, rng, state, length)
            steps = job.run()
            done = len(steps) if launch == 2 else rng.randrange(len(steps) or 1)
            trained += units(steps[:done], settings)
            state, streams = job.state_after(done), dealt_anew(streams, rng)
        assert not expected - trained, (seed, settings)
        if not job.totals.repeated:
            assert trained == expected, (seed, settings)
        elif settings.packing != "budget":
            assert (trained - expected).total() == job.totals.repeated, (seed, settings)


def test_packed_batches_are_full_until_the_last_step_and_budgets_hold():
    rng = random.Random(0)
    streams = [[[rng.randrange(3000) for _ in range(1000)] for _ in range(2)] for _ in range(2)]
    for packing in ("blocks", "budget"):
        steps = Job(streams, Settings(capacity=64, packing=packing), rng, length=length).run()
        sizes = [sum(stop - start for _, start, stop in batch) for step in steps for batch in step]
        assert max(sizes) == 64
        if packing == "blocks":
            assert set(sizes[:-2]) == {64}
        else:
            assert all((start, stop) == (0, length(record)) for record, start, stop in flat(steps))


@pytest.mark.parametrize("limit", [1, 2])
def test_a_document_is_never_continued_by_another_with_the_same_key(limit):
    for seed in range(200):
        rng = random.Random(seed)
        streams = random_streams(rng, rng.randint(1, 3))
        settings = Settings(capacity=rng.choice([3, 7, 30]), packing="blocks", max_repeats=limit)
        job = Job(streams, settings, rng, length=lambda record: 1 + length(record), key=lambda record: record // 5)
        steps = job.run()
        done = rng.randrange(len(steps) or 1)
        job = Job(streams, settings, rng, job.state_after(done), job.length, job.key)
        rest = job.run()
        assert rest == steps[done:] or limit > 1, seed
        steps = steps[:done] + rest
        if not job.totals.repeated:
            trained = units(steps, settings)
            times = Counter({record: count for (record, token), count in trained.items() if token == 0})
            whole = {(record, token): count for record, count in times.items() for token in range(job.length(record))}
            assert trained == whole, seed
            keys = [[[record // 5 for record in worker] for worker in workers] for workers in streams]
            assert Counter(record // 5 for record in times.elements()) == occurrences(keys, limit), seed


def test_workers_that_must_replay_more_after_a_change_of_topology_keep_their_turns():
    rng, settings = random.Random(0), Settings(capacity=10)
    first = Job([[list(range(40_000))]], settings, rng)
    first.run()
    workers = [list(range(30_000)), list(range(30_000, 40_000))]
    steps = Job([workers], settings, rng, first.state_after(2000)).run()
    assert [step[0][0] for step in steps[:4]] == [20_000, 30_000, 20_010, 30_010]
