"""Ctrl-C, forks, and a main thread that ends first."""

import subprocess
import sys

import pytest

from tests.loading.test_loader import ALL, flat, make, train
from torch_dedup.loading.router import Router


def interrupting_once(function):
    def wrapper(*arguments):
        if not calls:
            calls.append(1)
            raise KeyboardInterrupt
        return function(*arguments)

    calls = []
    return wrapper


def test_iter_works_again_after_an_interrupt_while_the_excluded_set_is_read():
    loader = make(dataset={"exclude": interrupting_once(lambda: [5])})
    with pytest.raises(KeyboardInterrupt):
        iter(loader)
    assert flat(train(loader)) == [record for record in ALL if record != 5]


def test_iter_works_again_after_an_interrupt_that_the_coordinator_was_not_told_of(monkeypatch):
    monkeypatch.setattr(Router, "greet", interrupting_once(Router.greet))
    loader = make()
    with pytest.raises(KeyboardInterrupt):
        iter(loader)
    assert flat(train(loader)) == ALL


def test_what_a_dismissed_worker_still_sends_is_ignored(monkeypatch):
    failures = []
    monkeypatch.setattr(Router, "_fail", lambda router, error: failures.append(error))
    loader = make()
    for _ in range(3):
        next(iter(loader))
    assert flat(train(loader)) == ALL and not failures


def run(code, folder):
    prologue = "import os, sys, threading\nfrom torch_dedup import DedupDataLoader, DedupIterableDataset\n"
    done = subprocess.run([sys.executable, "-c", prologue + code, folder], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.split()


OUTLIVING = """
def train():
    threading.main_thread().join()
    loader = make()
    for _ in zip(range(100), loader):
        loader.commit()
    again = make()
    again.load_state_dict(loader.state_dict())
    print(sum(len(batch["text"]) for batch in again))

path = sys.argv[1] + "/lines.txt"
with open(path, "w") as file:
    file.writelines(f"{number}\\n" for number in range(150_000))
make = lambda: DedupDataLoader(DedupIterableDataset(path), batch_size=1000)
make()
threading.Thread(target=train).start()
"""


def test_a_thread_can_train_and_resume_after_the_main_thread_has_returned(tmp_path):
    assert run(OUTLIVING, tmp_path) == ["50000"]


FORKING = """
batches = iter(DedupDataLoader(DedupIterableDataset(list(range(1000))), batch_size=10))
next(batches)
if os.fork() == 0:
    sys.exit()
os.wait()
print(sum(map(len, batches)))
"""


def test_a_forked_child_that_exits_leaves_its_parents_pass_alone(tmp_path):
    assert run(FORKING, tmp_path) == ["990"]
