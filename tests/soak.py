"""Kills random training jobs at random moments, and asks the weights. `python -m tests.soak --kills 1000`."""

import argparse
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from tests.probe import MISTAKES, Scenario, check, train
from tests.probe_hugging_face import train_with_accelerate, train_with_trainer
from tests.probe_plain_loop import train_in_a_plain_loop
from tests.processes import Job

INSIDE = ["batch_start", "step", "stepped", "batch_end", "saving", "log", "writing", "transform"]
OUTSIDE = ["worker", "rank", "job"]
TRAINERS = {
    "Lightning": train,
    "Trainer": train_with_trainer,
    "Accelerate": train_with_accelerate,
    "loop": train_in_a_plain_loop,
}
SOURCES = ["rows", "shuffled", "stream", "unseeded", "unsharded", "by rank", "parquet", "files", "mix", "near"]


def random_scenario(seed, rng, folder):
    return Scenario(
        folder,
        distinct=rng.randint(300, 900),
        source=SOURCES[seed % len(SOURCES)],
        pack=rng.choice([None, None, "blocks", "budget"]),
        accumulate=rng.choice([1, 1, 2, 3]),
        epochs=rng.choice([1, 2]),
        save_every=rng.choice([1, 2, 3]),
        embed=rng.choice(["auto", False]),
    )


def checkpoints(scenario):
    return {*scenario.folder.glob("*.ckpt"), *scenario.folder.glob("checkpoint-*")}


def try_a_mistake(trainer, scenario, mistake):
    """On a copy of the run, since a mistake that is harmless at this checkpoint would spoil later launches."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(scenario.folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("pymp-*"))
        copy = replace(scenario, folder=Path(folder), kill=None, mistake=mistake)
        job = Job(trainer, copy, ranks=copy.ranks, TMPDIR=folder)
        if any(job.wait()):
            assert re.search(r"torch_dedup\.errors\.(Setup|Source|Log)Error", job.output()), job.output()
            return "refused"
        assert check(copy) == (0, 0), copy
        return "exact"


def kill_from_outside(job, victim, scenario, rng):
    """Waits for the launch's first checkpoint, so that kills land in training and not in start-up."""
    saved, deadline = checkpoints(scenario), time.monotonic() + 60
    while saved == checkpoints(scenario) and time.monotonic() < deadline:
        if not any(process.is_alive() for process in job.processes):
            return
        time.sleep(0.005)
    time.sleep(rng.random() * 0.05)
    members, ranks = job.members(), {process.pid for process in job.processes}
    chosen = [member for member in members if (member.pid in ranks) == (victim == "rank")]
    for member in members if victim == "job" else rng.sample(chosen, min(1, len(chosen))):
        with suppress(psutil.Error):
            member.send_signal(signal.SIGKILL)


def soak_one(seed, most_kills, trainer=None):
    """Trains one scenario to its end, with a new topology and a disturbed source after each kill."""
    rng, counts = random.Random(seed), Counter(scenarios=1)
    trainer = trainer or rng.choice(list(TRAINERS))
    with tempfile.TemporaryDirectory() as folder:
        scenario = random_scenario(seed, rng, Path(folder))
        scenario.write_files()
        while True:
            ranks, workers = rng.choice([1, 1, 2, 2, 3]), rng.choice([0, 1, 2, 3])
            launch = replace(scenario, ranks=ranks, workers=min(workers, 4 - ranks), batch_size=rng.randint(2, 9))
            launch.variant = rng.randrange(10, 10**6)
            if scenario.source == "files":
                launch.deal_into_files()
            if scenario.source == "rows" and counts["kills"]:
                counts[f"mistakes: {try_a_mistake(TRAINERS[trainer], launch, rng.choice(MISTAKES))}"] += 1
            where = (
                rng.choice(INSIDE + OUTSIDE * 2 if counts["kills"] else INSIDE)
                if counts["kills"] < most_kills
                else None
            )
            if where in INSIDE:
                rank = 0 if where in ("log", "writing") else rng.randrange(ranks)
                launch.kill = where, rng.randint(1, 60 if where == "transform" else 8), rank
            job = Job(TRAINERS[trainer], launch, ranks=ranks, TMPDIR=folder)
            if where in OUTSIDE:
                kill_from_outside(job, where, launch, rng)
            codes = job.wait()
            if not any(codes):
                break
            killed = -signal.SIGKILL in codes or any(word in job.output() for word in ("killed", "exited unexpectedly"))
            assert where is not None and killed, f"seed {seed}, {trainer}, {launch}\n{job.output()}"
            counts.update(
                {"kills": 1, f"kills: {where}": 1, f"kills under {trainer}": 1, f"kills on {scenario.source}": 1}
            )
        lost, repeated = check(scenario)
        assert not lost and not repeated, f"seed {seed}: {lost} lost, {repeated} repeated, {trainer}, {scenario}"
        counts.update(lost=lost, repeated=repeated, counted_repeats=scenario.result()["repeated"])
        counts["trained"] = sum(scenario.expected())
    return counts


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    total, seed = Counter(), arguments.seed
    while total["kills"] < arguments.kills:
        total.update(soak_one(seed, most_kills=20))
        print(f"seed {seed}: {total['kills']} kills so far", flush=True)
        seed += 1
    print(*(f"{name}: {count:,}" for name, count in sorted(total.items())), sep="\n")


if __name__ == "__main__":
    main()
