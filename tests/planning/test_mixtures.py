"""Mixtures in the real schedule, on simulated workers. A record's source is its number modulo 4."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.planning.simulation import Job
from tests.planning.test_schedule import flat, length
from torch_dedup.planning import schedule
from torch_dedup.planning.settings import Settings, SourceSettings

pytestmark = pytest.mark.filterwarnings("ignore:Since the resume", "ignore:Nothing new", "ignore:.*half trained")


def mixture(weights, **options):
    return Settings(tuple(SourceSettings(str(source), "", weight) for source, weight in weights.items()), **options)


def deal(records, layout, rng):
    """Among some of the workers, unevenly."""
    streams = [[[] for _ in range(workers)] for workers in layout]
    everyone = [stream for workers in streams for stream in workers]
    chosen = rng.sample(everyone, rng.randint(1, len(everyone)))
    for record in records:
        rng.choice(chosen).append(record)
    return streams


def random_job(rng, records):
    layout = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    weights = {source: rng.choice([0.05, 0.3, 1, 1, 2]) for source in range(rng.randint(2, 4))}
    data = {
        source: [4 * rng.randrange(records) + source for _ in range(rng.randint(records // 2, records))]
        for source in weights
    }
    rows = rng.choice([1, 2, 8])
    packing, row = rng.choice([(None, 1), (None, 1), ("blocks", 16), ("budget", 40)])
    return (
        data,
        layout,
        mixture(weights, capacity=row * (1 if packing == "budget" else rows), row_size=row, packing=packing),
    )


def amounts(steps, settings):
    if not settings.packing:
        return Counter(record % 4 for record in flat(steps))
    counts = Counter()
    for record, start, stop in flat(steps):
        counts[record % 4] += stop - start
    return counts


def assert_shares(steps, settings, seed):
    total_weight = sum(source.weight for source in settings.sources)
    for start in range(0, len(steps) - 49, 3):
        counts = amounts(steps[start : start + 50], settings)
        for source in settings.sources:
            share = counts[int(source.name)] / counts.total()
            # With one row a step, a single row is 2 points by itself.
            slack = 0.02 if settings.capacity * len(steps[0]) > settings.row_size else 0.03
            assert abs(share - source.weight / total_weight) <= slack, (seed, start, settings)


def test_shares_hold_over_any_50_steps_and_change_at_once_at_a_resume():
    for seed in range(12):
        rng = random.Random(seed)
        data, layout, settings = random_job(rng, 1500)
        settings = replace(settings, until="first")
        job = Job([deal(records, layout, rng) for records in data.values()], settings, rng, length=length)
        steps = job.run()[:-1]
        assert_shares(steps, settings, seed)
        changed = replace(
            settings, sources=tuple(replace(each, weight=rng.random() + 0.1) for each in settings.sources)
        )
        layout = [rng.randint(1, 3) for _ in range(rng.randint(1, 2))]
        again = [deal(records, layout, rng) for records in data.values()]
        assert_shares(Job(again, changed, rng, job.state_after(len(steps) // 4), length).run()[:-1], changed, seed)


@pytest.mark.parametrize("patience", [3, 4096])
def test_a_resume_continues_with_the_same_batches_also_after_a_source_ran_dry(patience, monkeypatch):
    monkeypatch.setattr(schedule, "PATIENCE", patience)
    for seed in range(150):
        rng = random.Random(f"{seed} {patience}")
        data, layout, settings = random_job(rng, 40)
        settings = replace(settings, until=rng.choice(["all", "all", "first"]), drop_last=rng.random() < 0.2)
        streams = [deal(records, layout, rng) for records in data.values()]
        first = Job(streams, settings, rng, length=length)
        steps = first.run()
        done = rng.randrange(len(steps) + 1)
        job = Job(streams, settings, rng, first.state_after(done), length)
        assert job.run() == steps[done:], (seed, settings)
        assert job.totals._replace(replayed=0) == first.totals, (seed, settings)


def test_sources_come_and_go_and_share_records_and_each_is_trained_on_once():
    for seed in range(200):
        rng = random.Random(seed)
        data = {source: [rng.randrange(120) for _ in range(rng.randrange(60))] for source in range(4)}
        packing, trained, state = rng.choice([None, "blocks"]), Counter(), None
        for launch in range(3):
            names = sorted(rng.sample(range(4), 4 if launch == 2 else rng.randint(2, 4)))
            settings = mixture(
                {name: rng.random() + 0.01 for name in names}, capacity=rng.choice([2, 6]), packing=packing
            )
            layout = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
            job = Job([deal(data[name], layout, rng) for name in names], settings, rng, state, length)
            steps = job.run()
            assert all(len(batch) == settings.capacity for step in steps[:-1] for batch in step) or packing, seed
            done = len(steps) if launch == 2 else rng.randrange(len(steps) or 1)
            items = flat(steps[:done])
            trained += Counter(
                [(record, token) for record, *span in items for token in range(*span)] if packing else items
            )
            state = job.state_after(done)
        distinct = {record for records in data.values() for record in records}
        expected = Counter(
            [(record, token) for record in distinct for token in range(length(record))] if packing else distinct
        )
        assert not expected - trained and (trained - expected).total() == job.totals.repeated, seed
