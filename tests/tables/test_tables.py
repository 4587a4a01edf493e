import copy
import gc
import os
import pickle
import sys
from collections import Counter

import numpy as np
import psutil
import pytest

from torch_dedup.errors import DigestError
from torch_dedup.tables import DigestCounter, DigestMap, DigestSet, pieces, probing
from torch_dedup.tables import digest_tables as tables


def u64(*values):
    return np.array(values, np.uint64)


def random_digests(count, seed=0):
    return np.random.default_rng(seed).integers(0, 2**64, count, np.uint64)


def counting(count):
    return np.arange(count, dtype=np.uint64)


def is_identity_hashed(table):
    return table._pieces.salt == 0


PATTERNS = {
    "sequential": counting,
    "from the top": lambda n: ~counting(n),
    **{f"shifted by {by}": lambda n, by=by: counting(n) << np.uint64(by) for by in (8, 10, 24, 32, 44)},
    "floats": lambda n: np.arange(n, dtype=np.float64).view(np.uint64),
    "32 bits": lambda n: counting(n) * np.uint64(2654435761) & np.uint64(2**32 - 1),
    "few homes": lambda n: random_digests(n) & ~np.uint64(2**16 - 1),
    "one piece": lambda n: random_digests(n) & ~np.uint64(0xFF << 40),
}
POOLS = {"random": random_digests, "sequential": counting, "few homes": PATTERNS["few homes"]}


def draws(pool, size, seed, rounds=150):
    rng = np.random.default_rng(seed)
    values = np.r_[POOLS[pool](size), u64(0, 2**63, 2**64 - 1)]
    for _ in range(rounds):
        yield rng, rng.choice(values, rng.integers(0, size // 4))


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("size", [40, 1400, 6000])
def test_the_set_matches_a_python_set(pool, size):
    table, model = DigestSet(), set()

    def new(value):
        return value not in model and not model.add(value)

    for rng, digests in draws(pool, size, seed=size):
        values, action = digests.tolist(), rng.random()
        if action < 0.4:
            assert table.insert(digests).tolist() == [new(value) for value in values]
        elif action < 0.6:
            wanted, expected = int(rng.integers(0, size // 8)), []
            for index, value in enumerate(values):
                if len(expected) < wanted and new(value):
                    expected.append(index)
            assert table.insert_until(digests, wanted).tolist() == expected
        elif action < 0.8:
            table.remove(digests)
            model.difference_update(values)
        elif action < 0.97:
            assert table.contains(digests).tolist() == [value in model for value in values]
        elif action < 0.99:
            table.reserve(int(rng.integers(0, 500_000)))
        else:
            table.clear()
            model.clear()
        assert len(table) == len(model)
    assert table.contains(u64(*model)).all()


@pytest.mark.parametrize("pool", POOLS)
def test_the_counter_matches_a_python_counter(pool):
    table, model = DigestCounter(), Counter()
    for rng, digests in draws(pool, 2000, seed=1):
        change, before = int(rng.integers(-1, 2)), []
        for value in digests.tolist():
            before.append(model[value])
            model[value] = max(model[value] + change, 0)
        assert {1: table.add, 0: table.get, -1: table.subtract}[change](digests).tolist() == before
        assert len(table) == len(+model)
    assert dict(zip(*(column.tolist() for column in table.items()), strict=True)) == +model


@pytest.mark.parametrize("pool", POOLS)
def test_the_map_matches_a_python_dict(pool):
    table, model = DigestMap(), {}
    for rng, digests in draws(pool, 5000, seed=2, rounds=20):
        values = rng.integers(-(2**63), 2**63, len(digests))
        assert table.get(digests, -7).tolist() == [model.get(digest, -7) for digest in digests.tolist()]
        expected = list(map(model.setdefault, digests.tolist(), values.tolist()))
        assert table.setdefault(digests, values).tolist() == expected
        assert len(table) == len(model)


def test_digests_survive_splits_and_removals_between_them():
    digests, table = random_digests(1_500_000), DigestSet()
    for block in np.split(digests, 10):
        assert table.insert(block).all()
        table.remove(block[::3])
    assert np.array_equal(table.contains(digests), np.arange(len(digests)) % 3 != 0)
    assert len(table) == 1_000_000
    assert is_identity_hashed(table)


def test_values_follow_their_digests_through_splits():
    digests, table = random_digests(700_000), DigestMap()
    table.setdefault(digests, np.arange(len(digests)))
    assert np.array_equal(table.get(digests), np.arange(len(digests)))


def test_insert_until_carries_on_across_growth():
    digests, table = np.repeat(random_digests(500_000), 2), DigestSet()
    assert np.array_equal(table.insert_until(digests, 450_000), np.arange(0, 900_000, 2))
    assert np.array_equal(table.insert_until(digests, 10**18), np.arange(900_000, 1_000_000, 2))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_values_with_little_entropy_are_scrambled_and_take_the_usual_memory(pattern):
    digests, table, usual = PATTERNS[pattern](500_000), DigestSet(), DigestSet(500_000)
    for block in np.split(digests, 100):
        assert table.insert(block).all()
    assert table.contains(digests).all()
    assert table._pieces.salt == 1
    assert table.nbytes == usual.nbytes


def test_a_large_set_of_digests_survives_a_run_of_small_integers():
    digests, table = np.r_[random_digests(600_000), counting(50_000)], DigestSet()
    assert table.insert(digests).all()
    assert table.contains(digests).all()


def test_sorted_and_much_repeated_digests_need_no_scrambling():
    digests, table = np.sort(random_digests(1_000_000)), DigestSet()
    table.insert(digests)
    assert not table.insert(np.repeat(digests[-5000:], 200)).any()
    assert is_identity_hashed(table)


def test_churn_leaves_the_table_as_if_it_were_freshly_filled():
    digests, window = random_digests(1_200_000), 200_000
    churned, fresh = DigestSet(window), DigestSet(window)
    churned.insert(digests[:window])
    for start in range(0, 1_000_000, 1000):
        churned.remove(digests[start : start + 1000])
        churned.insert(digests[start + window : start + window + 1000])
    fresh.insert(digests[-window:])
    # How full each group is decides how far a probe goes.
    ours, theirs = (table._pieces._used[0][0, :, probing.COUNT_AT] for table in (churned, fresh))
    assert np.array_equal(ours, theirs)
    assert churned.nbytes == fresh.nbytes
    assert churned.contains(digests[-window:]).all()


def test_room_costs_under_16_bytes_a_digest_and_comes_a_little_at_a_time():
    table = DigestSet(20_000_000)
    for total in range(20_000_000, 200_000_000, 250_000):
        before = table.nbytes
        table.reserve(total)
        assert table.nbytes < 15.3 * total
        assert table.nbytes - before <= 2 * 2**21 + 2**19


def test_an_empty_table_holds_no_memory_and_answers():
    assert DigestSet().nbytes == 0
    assert DigestSet().contains(u64(0)).tolist() == [False]
    assert DigestSet().insert_until(u64(), 3).tolist() == []
    assert DigestMap().get(u64(0)).tolist() == [-1]
    assert [column.tolist() for column in DigestCounter().items()] == [[], []]


def test_read_only_strided_and_unaligned_arrays_are_read_rightly():
    digests, table = random_digests(100), DigestSet()
    assert table.insert(digests[::-2]).all()
    unaligned = np.frombuffer(b"x" + digests.tobytes(), np.uint64, offset=1)
    assert table.contains(unaligned).tolist() == [False, True] * 50


@pytest.mark.parametrize(
    "bad", [[1, 2**63], None, np.zeros(2), np.zeros(2, np.int64), np.zeros(2, ">u8"), u64([1], [2])]
)
def test_anything_but_a_uint64_vector_is_refused(bad):
    table = DigestSet()
    for call in table.insert, table.contains, table.remove, lambda digests: table.insert_until(digests, 1):
        with pytest.raises(DigestError, match="1-D uint64"):
            call(bad)


def test_the_map_refuses_values_that_do_not_fit_and_stores_none():
    table = DigestMap()
    with pytest.raises(ValueError, match="broadcast"):
        table.setdefault(u64(1, 2, 3), [1, 2])
    with pytest.raises(TypeError, match="float64"):
        table.setdefault(u64(1), [0.5])
    assert len(table) == 0


def test_an_impossible_size_is_refused_at_once():
    with pytest.raises(MemoryError, match="at most"):
        DigestSet(10**15)


def test_an_insert_that_runs_out_of_memory_adds_nothing(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("Cannot allocate memory")

    digests, table = random_digests(5000), DigestSet()
    table.insert(digests[:10])
    with monkeypatch.context() as patch:
        patch.setattr(pieces.mmap, "mmap", refuse)
        with pytest.raises(MemoryError, match="16 bytes"):
            table.insert(digests)
    assert table.insert(digests).tolist() == [False] * 10 + [True] * 4990


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_copy_is_equal_and_independent(clone):
    digests, table, counter = random_digests(450_000), DigestSet(), DigestCounter()
    table.insert(digests)
    counter.add(u64(5, 5, 6))
    table_copy, counter_copy = clone(table), clone(counter)
    table.remove(digests)
    counter.clear()
    assert table_copy.contains(digests).all()
    assert counter_copy.get(u64(5, 6, 7)).tolist() == [2, 1, 0]
    assert len(clone(DigestSet())) == 0


def holds_in_a_forked_child(check):
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


def test_a_forked_child_gets_its_own_copy():
    table = DigestSet()
    table.insert(u64(1))
    assert holds_in_a_forked_child(lambda: table.insert(u64(1, 2)).tolist() == [False, True])
    assert table.contains(u64(1, 2)).tolist() == [True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux withholds pages from a child")
def test_a_child_gets_no_pages_of_an_uninherited_set_and_can_collect_it():
    def anonymous_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    digests, tables = random_digests(50_000), [DigestSet(4_000_000, inherit=False)]
    tables[0].insert(digests)
    without_the_set = anonymous_bytes() - 0.8 * tables[0].nbytes

    def check():
        small = anonymous_bytes() < without_the_set
        later = np.ones(1 << 20)
        tables.clear()
        gc.collect(0)
        return small and later.all()

    assert holds_in_a_forked_child(check)
    assert tables[0].contains(digests).all()


@pytest.mark.parametrize("pattern", ["random", "sequential", "few homes", "one piece"])
@pytest.mark.parametrize(("cores", "reserved"), [(1, 1), (3, 1), (8, 1), (3, 0.3), (3, 0)])
def test_loading_on_many_cores_gives_the_set_of_all_blocks(pattern, cores, reserved, monkeypatch):
    monkeypatch.setattr(tables, "count_cores", lambda: cores)
    values = np.random.default_rng(0).permutation(PATTERNS.get(pattern, random_digests)(900_000))
    wanted, others = values[:800_000], values[800_000:]
    blocks = [*np.split(wanted, [0, 10, 200_000, 300_000, 600_000]), wanted[::5]]
    table = DigestSet(int(1_000_000 * reserved))
    table.load(iter(blocks))
    assert len(table) == len(np.unique(wanted)) and table.contains(wanted).all()
    assert np.array_equal(table.contains(others), np.isin(others, wanted))
