"""The README's snippets and the walk-through, run as they are printed."""

import os
import platform
import re
import runpy
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.examples.test_training import as_main
from tests.processes import Job

ROOT = Path(__file__).parents[2]
PRINTED_WITH = "3.11.7"  # The walk-through reads Python's own files, so other releases give other numbers.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def as_typed(folder, command):
    os.chdir(folder)
    sys.stdout.reconfigure(line_buffering=True)
    program, *arguments = shlex.split(command)
    if program == "torch-dedup":
        sys.argv = [program, *arguments]
        runpy.run_module("torch_dedup", run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def run(folder, command):
    job = Job(as_typed, folder, command, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    assert job.wait() == [-signal.SIGKILL if "--die-at" in command else 0], job.output()
    return job.output()


@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_a_snippet_of_the_readme_prints_what_it_says_after_a_kill(library, tmp_path):
    (snippet,) = [code for code in blocks("README.md", "python") if f"from {library}" in code]
    (tmp_path / "snippet.py").write_text(snippet)
    killed = Job(as_main, tmp_path / "snippet", tmp_path, [], 8, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    assert killed.wait() == [-signal.SIGKILL], killed.output()
    resumed = Job(as_main, tmp_path / "snippet", tmp_path, [], 0, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    output = resumed.succeed().output()
    assert re.search(r"print\(.*\)  # (.+)", snippet)[1] in output
    assert "Steps taken: 8" in output  # Of 13, after the checkpoint of step 5.


def test_the_walk_through_runs_and_gives_what_it_shows(tmp_path):
    for code in blocks("docs/walk-through.md", "python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code)
    outputs = []
    for session in blocks("docs/walk-through.md", "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE):
            outputs.append(run(tmp_path, command))
            # What follows the shuffle's order may change with the library, and is checked below.
            if platform.python_version() == PRINTED_WITH and re.search("scan|check", command):
                assert not set(shown.splitlines()) - {"...", *outputs[-1].splitlines()}, outputs[-1]

    _, scan, _, leaks, killed, resumed, find, show, check = outputs
    assert "Starting at step 0" in killed and "Starting at step 100" in resumed
    assert "'prose' has run dry" in resumed
    records, excluded = (re.search(rf"{name} +([\d,]+)", leaks)[1].replace(",", "") for name in ("records", "excluded"))
    assert f"records={records}," in resumed and f"excluded={excluded}," in resumed
    assert "See also:" in scan and "1 of 2 records trained on" in find
    assert re.search(r"^[1-9]\d* records in steps 120:121", show, re.MULTILINE)
    assert "False" in check and "True" not in check
