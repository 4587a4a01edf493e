import json
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.files.helpers import PREFIX, assert_migrated, copies, noise, references, start
from torch_dedup.errors import SetupError
from torch_dedup.files import duplicates, election, heartbeat, migrate, scan, verify
from torch_dedup.files.inventory import Inventory
from torch_dedup.files.stores import Stores
from torch_dedup.threads import map_ahead

# Sends SIGKILL to its own process, before or after the n-th write to the catalog or the destination.
KILLER = """
import itertools, os
from torch_dedup.files.catalogs.sqlite import SqliteCatalog
count = itertools.count()
def mortal(function):
    def call(*arguments):
        if next(count) == {n}: os.kill(os.getpid(), 9)
        result = function(*arguments)
        if next(count) == {n}: os.kill(os.getpid(), 9)
        return result
    return call
os.link, SqliteCatalog.swap, SqliteCatalog.save = map(mortal, (os.link, SqliteCatalog.swap, SqliteCatalog.save))
"""


def contents(seed, count):
    """Files that compete for the same seats and the same names."""
    rng = random.Random(seed)
    return {str(name): noise(rng.choice([7, PREFIX + 7]))[:-1] + bytes([rng.randrange(4)]) for name in range(count)}


def finish(process):
    output = process.communicate()[0]
    return process.returncode, output


@pytest.mark.parametrize(("store", "kind"), [("local", "sqlite"), ("s3", "dynamodb")])
def test_four_racing_processes_make_one_copy_of_each_content(place, tmp_path, store, kind):
    trees = [contents(0, 10), contents(1, 10)]
    sources, destination = [place(store).put(tree) for tree in trees], place(store)
    catalog = tmp_path / "new.sqlite" if kind == "sqlite" else f"dynamodb://{destination.name}"
    options = ("--catalog", catalog, "--create-table", "--json")
    workers = [start("migrate", source.url, destination.url, *options) for source in sources * 2]
    results = [finish(worker) for worker in workers]
    assert [status for status, _ in results] == [0] * 4
    expected = {f"{s.url}/{name}": data for s, tree in zip(sources, trees, strict=True) for name, data in tree.items()}
    assert references(destination) == expected
    assert sorted(copies(destination).values()) == sorted(set(expected.values()))
    assert sum(json.loads(output)["copied"] for _, output in results) == len(set(expected.values()))
    for location in list(expected)[::5]:
        group = {member.location for member in duplicates(location, catalog=catalog)}
        assert group == {other for other in expected if expected[other] == expected[location]}


def test_after_a_kill_at_each_write_a_rerun_finishes_the_job(place, tmp_path):
    files = {"a": b"same", "b": b"same", "c": b"else"}
    source = place().put(files)
    for n in range(100):
        destination, catalog = place(), tmp_path / f"{n}.sqlite"
        status, _ = finish(
            start("migrate", source.url, destination.url, "--catalog", catalog, before=KILLER.format(n=n))
        )
        references(destination)  # Raises if one points at a missing copy.
        assert not migrate(source.url, destination.url, catalog=catalog).skipped
        assert_migrated(files, source, destination)
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert 20 < n < 99


@pytest.mark.parametrize("fatal", [("BatchWriteItem", 1), ("PutItem", 3), ("COPY", 1), ("COPY", 3), ("PUT", 2)])
def test_a_worker_killed_among_others_on_s3_is_made_up_for(place, wire, new_catalog, fatal):
    files, catalog = contents(2, 6), new_catalog("dynamodb")
    source, destination = place("s3").put(files), place("s3")
    operation, left = fatal[0], iter(range(fatal[1] - 1))
    worker = start("migrate", source.url, destination.url, "--catalog", catalog)

    def interfere(request, forward):
        if request.operation == operation and next(left, None) is None:
            worker.kill()
            return forward()  # The write lands, and the worker never hears of it.

    wire.interfere = interfere
    assert finish(worker)[0] == -signal.SIGKILL
    wire.interfere = None
    references(destination)
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda _: migrate(source.url, destination.url, catalog=catalog), range(2)))
    assert [list(report.skipped) for report in reports] == [[], []]
    assert_migrated(files, source, destination)


def test_a_dead_workers_copy_serves_another_source_after_its_own_is_gone(place, tmp_path):
    lost, other, destination = place().put({"a": b"same"}), place().put({"b": b"same", "c": b"else"}), place()
    killer = (
        "import os\nlink = os.link\nos.link = lambda a, b: (link(a, b), b.endswith('/a') and os.kill(os.getpid(), 9))"
    )
    assert finish(start("migrate", lost.url, destination.url, before=killer))[0] == -signal.SIGKILL
    with pytest.raises(SetupError, match="no manifest"):
        verify(destination.url)
    lost.delete("a")
    assert migrate(other.url, destination.url).copied == 1
    assert_migrated(other.everything(), other, destination)


@pytest.mark.parametrize("content", [b"slow", b"fast"])
def test_a_stalled_worker_that_wakes_after_its_seat_was_taken_loses_nothing(place, monkeypatch, content):
    monkeypatch.setattr(heartbeat, "SILENT_SECONDS", 0)
    slow, fast, destination = place().put({"x": b"slow"}), place().put({"x": content}), place()
    transfer = election.transfer

    def stall(stores, entry, *arguments, **options):
        if entry.location.startswith(slow.url):
            migrate(fast.url, destination.url)
        return transfer(stores, entry, *arguments, **options)

    monkeypatch.setattr(election, "transfer", stall)
    migrate(slow.url, destination.url)
    assert references(destination) == {f"{slow.url}/x": b"slow", f"{fast.url}/x": content}


def test_a_silent_worker_on_another_machine_is_outwaited(place, monkeypatch):
    monkeypatch.setattr(heartbeat, "SILENT_SECONDS", 1)
    source, destination = place().put({"a": b"data"}), place()
    elsewhere = (
        "import os, types\nos.uname = lambda: types.SimpleNamespace(nodename='elsewhere')\n"
        "os.fchmod = lambda *_: os.kill(os.getpid(), 9)"
    )
    assert finish(start("migrate", source.url, destination.url, before=elsewhere))[0] == -signal.SIGKILL
    assert os.listdir(destination.path / ".torch-dedup-partial")
    assert migrate(source.url, destination.url).copied == 1
    assert copies(destination) == {"a": b"data"}


def test_two_scans_that_each_start_before_the_other_has_written_meet(place, catalog, monkeypatch):
    sources = [place().put({"x": b"same"}) for _ in range(2)]
    barrier, waited, load = threading.Barrier(2), set(), Inventory.load

    def load_in_step(self, **options):
        load(self, **options)
        if self not in waited:
            waited.add(self)
            barrier.wait(60)

    monkeypatch.setattr(Inventory, "load", load_in_step)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source: scan(source.url, catalog=catalog), sources))
    assert len(list(duplicates(sources[0].path / "x", catalog=catalog))) == 2


def test_a_killed_scan_keeps_what_it_had_read(place, tmp_path):
    source = place().put({f"{size}{twin}": noise(size) for size in range(1, 11) for twin in "ab"})
    killer = (
        "from torch_dedup.files import comparison\ncomparison._SAVE_SECONDS, comparison._TASK_ROWS = -1, 2\n"
        + KILLER.format(n=9)
    )
    assert finish(start("scan", source.url, "--catalog", tmp_path / "c", before=killer))[0] == -signal.SIGKILL
    report = scan(source.url, catalog=tmp_path / "c")
    assert (report.duplicates, report.bytes_read) == (10, 2 * sum(range(6, 11)))


def test_a_scan_takes_over_what_another_has_read_meanwhile(place, catalog, monkeypatch):
    source, load = place().put({"a": b"same", "b": b"same"}), Inventory.load

    def overtaken(self, **options):
        load(self, **options)
        monkeypatch.setattr(Inventory, "load", load)
        scan(source.url, catalog=catalog)

    monkeypatch.setattr(Inventory, "load", overtaken)
    report = scan(source.url, catalog=catalog)
    assert (report.duplicates, report.bytes_read) == (1, 0)


def test_a_failure_reaches_the_caller_though_an_earlier_call_waits_for_it():
    stop = threading.Event()

    def call(item):
        if item == "waiter":
            assert stop.wait(60)
        raise OSError(item)

    with pytest.raises(OSError, match="cause"):
        list(map_ahead(call, ["waiter", "cause"], 2, stop=stop))


def test_records_that_are_read_as_they_appear_are_read_again(place, monkeypatch):
    source, destination = place().put({"a": b"x"}), place()
    migrate(source.url, destination.url)
    stat, touched = Stores.stat, set()

    def stat_too_early(self, location):
        entry = stat(self, location)
        if ".torch-dedup" in location and location not in touched:
            touched.add(location)
            os.utime(location, ns=(0, 0))
        return entry

    monkeypatch.setattr(Stores, "stat", stat_too_early)
    assert migrate(source.url, destination.url).copied == 0
    assert len(touched) == 2
