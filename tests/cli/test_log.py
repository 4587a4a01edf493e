import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.near.model import sketch_values
from tests.wal.helpers import KEY, flip, resume, save, segments
from torch_dedup import DedupDataLoader, DedupIterableDataset
from torch_dedup.cli import main
from torch_dedup.hashing import digest_records
from torch_dedup.wal import Log

TEXTS = ["apple", "pear", "\x1b[2Jwiped\n\u202e", "plum", "fig", "lime"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A checkpoint after four texts, and a fork from it that no checkpoint needs."""
    monkeypatch.chdir(tmp_path)
    with Log("run/dedup", KEY) as log:
        log.append(0, 0, digest_records(TEXTS[:2], None))
        log.append(0, 1, digest_records(TEXTS[2:4], None))
        save("run/last.ckpt", log, pass_index=0, step=2, global_step=1, stats={"records": 5, "duplicates": 1})
        with resume(log.snapshot(), "run/dedup") as fork:
            log.append(0, 2, digest_records(TEXTS[4:5], None))
            fork.append(1, 2, digest_records(TEXTS[5:], None))
    return tmp_path / "run"


@pytest.fixture
def cli(run, capsys):
    def call(*arguments, status=0):
        assert main(["log", *arguments]) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert (out, err.count("\n")) == ("", 1)
            return err
        assert err == ""
        return json.loads(out) if "--json" in arguments else out

    return call


def test_info_of_a_checkpoint(cli):
    out = cli("info", "run/last.ckpt")
    for line in ("pass 0, step 1, batch 2", "records 5, duplicates 1", "4 digests, steps 0 to 1", KEY):
        assert line in out
    [loader] = cli("info", "run/last.ckpt", "--json")["loaders"]
    assert loader["passes"] == [
        {"pass_index": 0, "digests": 4, "first_step": 0, "last_step": 1, "counts_batches": False}
    ]


def test_info_of_a_folder_shows_the_fork(cli):
    first, second = cli("info", "run", "--json")["runs"]
    assert (first["digests"], second["digests"], second["resumed"]) == (5, 1, first["name"])
    assert f"{first['name']} after 4 digests; a fork, without its last 1" in cli("info", "run/dedup")


def test_verify_exits_with_1_and_names_the_damaged_file(cli, run):
    assert "intact; 3 good frames, 6 digests" in cli("verify", "run")
    for path in segments(run / "dedup"):
        flip(path, -20)
    out = cli("verify", "run", status=1)
    assert all(path.name in out for path in segments(run / "dedup"))
    assert cli("verify", "run", "--json", status=1)["ok"] is False


def test_a_moved_log_is_named_with_wal_dir(cli, run):
    (run / "dedup").rename("moved")
    assert "missing" in cli("info", "run/last.ckpt", status=2)
    assert "intact" in cli("verify", "run/last.ckpt", "--wal-dir", "moved")


def test_find_exits_with_1_if_nothing_was_trained_on(cli):
    lines = cli("find", "run/last.ckpt", "--text", "plum", "--text", "fig").splitlines()
    assert [line.split() for line in lines[1:3]] == [
        ["0", "yes", "0", "1", "plum"],
        ["1", "no", "-", "-", "fig"],
    ]
    assert "0 of 1 record trained on" in cli("find", "run/last.ckpt", "--text", "fig", status=1)
    assert "--record" in cli("find", "run/last.ckpt", "--text", "12", status=1)
    assert cli("find", "run", "--record", '{"text": "lime"}', "--json")["matches"][0]["pass_index"] == 1


def test_find_reads_a_file(cli, tmp_path):
    (tmp_path / "asked.jsonl").write_text("".join(json.dumps({"q": text}) + "\n" for text in TEXTS[::-1]))
    asking = ("find", "run/last.ckpt", "--file", "asked.jsonl")
    assert "'text'" in cli(*asking, status=2)
    found = cli(*asking, "--key", "q", "--json")
    assert (found["records"], found["trained"]) == (6, 4)
    assert [(match["row"], match["step"]) for match in found["matches"]] == [(2, 1), (3, 1), (4, 0), (5, 0)]
    out = cli(*asking, "--key", "q", "--limit", "3")
    assert "pear" in out and "apple" not in out
    assert "4 of 6 records trained on; the first 3 are listed" in out


def test_find_takes_the_reading_options_that_its_errors_name(cli, tmp_path):
    (tmp_path / "asked.csv").write_text("Fruit\ntext;price\npear;1\npêche;2\n", encoding="cp1252")
    asking = ("find", "run/last.ckpt", "--file", "asked.csv", "--skip-lines", "1")
    assert "--encoding" in cli(*asking, status=2)
    assert "1 of 2 records trained on" in cli(*asking, "--encoding", "cp1252")


def test_find_takes_several_files_and_says_which_holds_a_match(cli, tmp_path):
    (tmp_path / "a.txt").write_text("fig\npear\n")
    (tmp_path / "b.txt").write_text("kiwi\nlime\nplum\n")
    asking = ("find", "run/last.ckpt", "--file", "a.txt", "--file", "b.txt")
    matches = [(m["row"], Path(m["file"]).name, m["file_row"], m["step"]) for m in cli(*asking, "--json")["matches"]]
    assert matches == [(1, "a.txt", 1, 0), (4, "b.txt", 2, 1)]
    assert "b.txt    2      yes" in cli(*asking)


def test_find_near_shows_the_similarity(cli):
    text = " ".join(f"word{number}" for number in range(100))
    with Log("near/dedup", KEY) as log:
        log.append(0, 7, digest_records([text]), sketch_values([text]))
    asking = ("--text", f"{text} footer", "--text", "fig")
    assert "0 of 2" in cli("find", "near", *asking, status=1)
    header, hit, miss, total = cli("find", "near", *asking, "--near").splitlines()
    assert (header.split()[4], hit.split()[:4], miss.split()[4]) == ("similarity", ["0", "yes", "0", "7"], "-")
    assert 0.95 < float(hit.split()[4]) <= 1
    assert total == "1 of 2 records trained on, or near one that was"
    assert "without" in cli("find", "run", *asking, "--near", "0.7", status=2)


def test_steps_of_version_1_are_called_batches(cli):
    assert "3 digests, batches 0 to 1" in cli("info", str(Path(__file__).parents[1] / "wal/samples/v1/sealed"))


def test_show_prints_the_records_of_some_steps(cli, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS[:3]))
    (tmp_path / "b.csv").write_text("text,price\nlime,1\nplum,2\nlime,3\n")
    asking = ("show", "run", "--steps", "1:3", "--file", "a.jsonl")
    header, *lines, total = cli(*asking, "--file", "b.csv").splitlines()
    assert (header.split(), total) == (["step", "file", "row", "record"], "3 records in steps 1:3")
    assert [line.split()[::2][:2] for line in lines] == [["1", "2"], ["1", "1"], ["2", "0"]]
    assert all(line.isprintable() for line in lines)
    whole = [json.loads(line) for line in cli(*asking, "--file", "b.csv", "--jsonl").splitlines()]
    assert whole[2] == {
        "steps": [2],
        "file": str(tmp_path / "b.csv"),
        "row": 0,
        "record": {"text": "lime", "price": "1"},
    }
    assert cli(*asking, "--json", status=1) == {"records": whole[:1], "missing": 2}
    assert main(["log", *asking]) == 1
    assert "lack 2 records" in capsys.readouterr().err
    assert "it has 0:2" in cli("show", "run/last.ckpt", "--steps", "2", "--file", "b.csv", status=2)


def test_control_characters_are_escaped(cli):
    assert r"\x1b[2Jwiped\n\u202e" in cli("find", "run/last.ckpt", "--text", TEXTS[2])
    save("odd.pt", Log(None, "\x1b[2J"), stats={"\x07": 1})
    assert cli("info", "odd.pt").replace("\n", "").isprintable()
    assert cli("find", "odd.pt", "--text", "a", status=2).strip().isprintable()


def test_a_real_loaders_checkpoint_answers_for_each_record(cli, tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"line {n % 30}\n" for n in range(40)))
    loader = DedupDataLoader(DedupIterableDataset("lines.txt", key="text"), batch_size=4, wal_dir="real/dedup")
    steps = {}
    for step, batch in zip(range(3), loader, strict=False):
        steps |= dict.fromkeys(batch["text"], step)
        loader.commit()
    torch.save({"data": loader.state_dict()}, "real/last.pt")
    matches = cli("find", "real/last.pt", "--file", "lines.txt", "--json")["matches"]
    assert {f"line {match['row'] % 30}": match["step"] for match in matches} == steps
    assert "pass 0, step 3, batch 3" in cli("info", "real/last.pt")
    assert "intact; 1 good frame, 12 digests" in cli("verify", "real/last.pt")


def test_prune_needs_a_flag(cli, run):
    assert "would remove 1 segment" in cli("prune", "run")
    assert len(segments(run / "dedup")) == 2
    assert "removed 1 segment" in cli("prune", "run", "--delete")
    assert len(segments(run / "dedup")) == 1
    assert cli("prune", "run/last.ckpt", "--json")["unneeded"] == []


@pytest.mark.parametrize("action", ["info", "verify", "prune"])
@pytest.mark.parametrize("path", [".", "absent.ckpt", "unknown://place"])
def test_a_wrong_path_is_a_one_line_error(cli, action, path):
    assert cli(action, path, status=2).startswith("torch-dedup: ")


def test_a_log_folder_is_read_without_torch(run):
    script = (
        "import sys; from torch_dedup.cli import main; assert 'numpy' not in sys.modules;"
        "assert main(['log', 'info', 'run']) == 0; assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
