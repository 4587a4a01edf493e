import os
import random
from types import SimpleNamespace

import pytest
import torch

from tests.wal.helpers import KEY, entries, flip, resume, save, segments, write
from torch_dedup.errors import LogError
from torch_dedup.log import segments as segments_module
from torch_dedup.wal import Log, open_history, prune, pruning, verify


@pytest.fixture
def run(tmp_path):
    """A checkpoint of a first run, and a closed second run that no checkpoint needs."""
    root = tmp_path / "run"
    folder = root / "dedup"
    with Log(folder, KEY) as log:
        write(log, range(3))
        checkpoint = save(root / "a.ckpt", log)
    [needed] = segments(folder)
    with resume(log.snapshot(), folder) as later:
        write(later, [3])
    [spare] = set(segments(folder)) - {needed}
    return SimpleNamespace(**locals())


def unneeded(*arguments, **options):
    return [fate.name for fate in prune(*arguments, **options).unneeded]


def test_nothing_is_removed_without_the_flag(run):
    for path in (run.root, run.folder, run.checkpoint):
        assert unneeded(path) == [run.spare.name]
    assert run.spare.exists()
    assert unneeded(run.root, delete=True) == [run.spare.name]
    assert len(list(run.folder.iterdir())) == 2
    assert verify(run.folder).ok
    assert verify(run.checkpoint).ok


@pytest.mark.parametrize("seed", range(3))
def test_pruning_a_random_tree_leaves_exactly_what_its_checkpoints_need(tmp_path, seed):
    rng, folder = random.Random(seed), tmp_path / "dedup"
    ends, kept, needed = [(Log(None, KEY).snapshot(), [], set())], {}, set()
    for number in range(12):
        snapshot, written, files = rng.choice(ends)
        before = set(segments(folder))
        with resume(snapshot, folder) as log:
            written = written + write(log, [number])
        ends.append((log.snapshot(False), written, files | set(segments(folder)) - before))
        if number == 3 or rng.random() < 0.2:
            kept[save(tmp_path / f"{number}.ckpt", log)] = written
            needed |= ends[-1][2]
    prune(folder, delete=True)
    assert set(segments(folder)) == needed
    assert {path: entries(open_history(path)[0]) for path in kept} == kept


@pytest.mark.parametrize("name", ["deep/er/b.pth", "B.CKPT", "step-100", ".hidden/state.bin", "s/meta.pt"])
def test_every_checkpoint_near_the_log_is_kept_whatever_its_name(run, name):
    save(run.root / "saving.pt", run.later)
    (run.root / name).parent.mkdir(parents=True, exist_ok=True)
    (run.root / "saving.pt").rename(run.root / name)
    assert unneeded(run.checkpoint) == []


def test_other_files_do_not_get_in_the_way(run):
    torch.save({"w": torch.ones(1)}, run.root / "weights.pt")
    (run.root / "metrics.csv").write_text("a,b")
    (run.root / "env").mkdir()
    (run.root / "env/pyvenv.cfg").touch()
    (run.root / "env/paths.pth").write_text("/src")
    (run.root / "loop").symlink_to(run.root)
    (run.root / "last.ckpt").symlink_to("gone.ckpt")
    os.mkfifo(run.root / "pipe")
    assert unneeded(run.root) == [run.spare.name]


def test_checkpoints_elsewhere_are_kept_when_named(run, tmp_path):
    path = save(tmp_path / "best/b.ckpt", run.later)
    assert unneeded(run.root, keep=[path]) == unneeded(run.root, keep=[path.parent]) == unneeded(path) == []
    with pytest.raises(LogError, match="does not exist"):
        prune(run.root, keep=[tmp_path / "bets"], delete=True)


def test_a_live_run_keeps_its_segments_and_those_it_resumed(run):
    with resume(run.later.snapshot(False), run.folder) as live:
        assert unneeded(run.root) == []
        write(live, [4])
        live.sync()
        assert unneeded(run.root, delete=True, idle_days=0) == []
    assert len(unneeded(run.root)) == 2


def test_a_run_that_saves_and_ends_during_the_prune_is_kept(run):
    live = resume(run.later.snapshot(False), run.folder)

    def save_and_end(_):
        write(live, [4])
        save(run.root / "late.ckpt", live)
        live.close()

    assert unneeded(run.root, delete=True, progress=save_and_end) == []
    assert verify(run.root / "late.ckpt").ok


def test_a_run_of_another_machine_is_live_until_it_has_been_idle(run, monkeypatch):
    monkeypatch.setattr(segments_module, "host_id", lambda: "another")
    assert unneeded(run.root) == []
    os.utime(run.spare, (0, 0))
    assert unneeded(run.root) == [run.spare.name]


def test_a_log_with_another_key_is_left_alone(run):
    with Log(run.folder, "a standalone set") as other:
        write(other, [0])
    assert unneeded(run.root) == [run.spare.name]


@pytest.mark.parametrize("name", ["b.ckpt", "shards/.metadata"])
def test_an_unreadable_checkpoint_stops_the_prune(run, name):
    (run.root / name).parent.mkdir(exist_ok=True)
    (run.root / name).write_bytes(run.checkpoint.read_bytes()[:500])
    culprit = name.partition("/")[0]
    with pytest.raises(LogError, match=f"Nothing was pruned.*{culprit}.*--ignore"):
        prune(run.root, delete=True)
    assert unneeded(run.root, ignore=[culprit]) == [run.spare.name]


def test_a_needed_segment_that_cannot_be_followed_stops_the_prune(run):
    save(run.root / "a.ckpt", run.later)
    flip(run.spare, 40)
    with pytest.raises(LogError, match="Nothing was pruned"):
        prune(run.root, delete=True)
    assert run.needed.exists()


def test_a_folder_without_checkpoints_is_not_emptied(run):
    run.checkpoint.unlink()
    with pytest.raises(LogError, match="--keep"):
        prune(run.folder, delete=True)


def test_too_large_a_tree_is_refused(run, monkeypatch):
    monkeypatch.setattr(pruning, "_MAX_FILES", 1)
    with pytest.raises(LogError, match="more than 1 files"):
        prune(run.root)
