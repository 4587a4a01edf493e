"""The examples, as a user runs them: to the end, and killed on the way and started again."""

import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.probe import Fuse
from tests.processes import Job, free_port

EXAMPLES = Path(__file__).parents[2] / "examples"


def as_main(name, folder, arguments, kill_at):
    os.chdir(folder)
    sys.argv = [str(EXAMPLES / f"{name}.py"), *arguments]
    sys.stdout.reconfigure(line_buffering=True)
    fuse = Fuse(kill_at)
    register_optimizer_step_post_hook(fuse)
    runpy.run_path(sys.argv[0], run_name="__main__")
    print(f"\nSteps taken: {kill_at - fuse.calls}")


def start(name, folder, *arguments, kill_at=0, ranks=1, **environment):
    folder.mkdir(exist_ok=True)
    return Job(as_main, name, folder, arguments, kill_at, ranks=ranks, CUDA_VISIBLE_DEVICES="", **environment)


def run(name, folder, *arguments, **options):
    """What rank 0 printed, and how many optimizer steps it took."""
    output = start(name, folder, *arguments, **options).succeed().output(0)
    return output, int(re.search(r"Steps taken: (\d+)", output)[1])


def kill(name, folder, *arguments, **options):
    job = start(name, folder, *arguments, **options)
    assert -signal.SIGKILL in job.wait(), job.output()


def launch(folder, *command):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, *command], cwd=folder, env=environment, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_demo_loses_and_repeats_nothing_and_leaves_nothing_behind(tmp_path):
    job = start("demo", tmp_path, TMPDIR=str(tmp_path))
    assert job.wait(280) == [0], job.output()
    output = job.output()
    counts = {name: int(count.replace(",", "")) for count, name in re.findall(r"([\d,]+) ([a-z ]+?) +\(from", output)}
    assert counts["lost"] == counts["trained twice"] == 0
    assert counts["records read"] - counts["duplicates dropped"] == counts["trained once"] > 50_000
    assert "SIGKILL at step 270" in output and "Resumed from the checkpoint of step 200" in output
    assert "Warning" not in output
    assert not [path for path in tmp_path.rglob("*") if not path.name.startswith("torchinductor_")]  # Made by torch.


RESULTS = {
    "lightning_resume": r"The last epoch trained on 1000 of 2500 records\.\nSlope after 126 steps: 2\.5\d+",
    "plain_loop": r"Epoch 2 trained on 1000 of 2500 records\.\nSlope after 126 steps: 2\.5\d+",
    "finetune_with_exclusion": (
        r"Each epoch: 575 pairs trained on, 575 duplicates, 150 excluded\.\n"
        r"Took 18[0-5] of 185 scheduled steps\. Mean error on the eval set: 0\.\d+"
    ),
    "image_captions": r"The last epoch trained on 160 of 480 images\.",
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_killed_example_resumes_and_ends_as_an_uninterrupted_one(name, tmp_path):
    whole, all_steps = run(name, tmp_path / "whole")
    result = re.search(RESULTS[name], whole)
    assert result, whole
    kill(name, tmp_path / "killed", kill_at=27)
    resumed, steps = run(name, tmp_path / "killed")
    assert result[0] in resumed
    assert steps == all_steps - 20


def test_lightning_launches_the_multi_gpu_example_on_two_ranks_and_it_resumes(tmp_path):
    kill("multi_gpu", tmp_path, kill_at=27, ranks=2)
    output = launch(tmp_path, EXAMPLES / "multi_gpu.py")
    whole, _ = run("multi_gpu", tmp_path / "whole", ranks=2)
    result = re.search(r"2 ranks trained on 1000 of 2500 records\.\nSlope after 64 steps: 1\.9\d+", whole)
    assert result and result[0] in output, whole + output
    assert "Restored all states from the checkpoint" in output


def test_torchrun_resumes_on_two_ranks_what_three_began(tmp_path):
    kill("torchrun_loop", tmp_path, kill_at=21, ranks=3)
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    output = launch(
        tmp_path, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, EXAMPLES / "torchrun_loop.py"
    )
    epochs = [f"In epoch {epoch}, 2 ranks trained on 1000 of 2500 records." for epoch in (1, 2)]
    assert output.splitlines()[:3] == ["Resuming at step 20.", *epochs]


@pytest.fixture
def gpt():
    return runpy.run_path(str(EXAMPLES / "pretrain_gpt.py"))


def test_the_gpt_attends_only_backwards_and_within_a_document(gpt):
    model = gpt["GPT"]()
    positions, documents = torch.tensor([[0, 1, 2, 0, 1, 0]] * 2), torch.tensor([[0, 0, 0, 1, 1, -1], [0] * 6])
    before = model(torch.tensor([[1, 2, 3, 4, 5, 0]] * 2), positions, documents)
    after = model(torch.tensor([[1, 9, 3, 4, 5, 0]] * 2), positions, documents)
    assert (before != after).any(dim=-1).int().tolist() == [[0, 1, 1, 0, 0, 0], [0, 1, 1, 1, 1, 1]]


def test_a_killed_pretraining_run_trains_on_every_token_of_every_distinct_document(tmp_path):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download("openai-community/gpt2", "tokenizer.json")
    except LocalEntryNotFoundError:
        pytest.skip("The Hugging Face Hub cannot be reached.")
    # Each " word" is one token, and one more ends the document.
    lengths = range(30, 70)
    texts = [" word" * length for length in [*lengths, *lengths[::2]]]
    pq.write_table(pa.table({"text": texts[:30]}), tmp_path / "prose.parquet", row_group_size=8)
    pq.write_table(pa.table({"content": texts[30:]}), tmp_path / "code.parquet", row_group_size=8)
    files = "prose.parquet", "code.parquet"

    kill("pretrain_gpt", tmp_path, *files, kill_at=6)
    output, steps = run("pretrain_gpt", tmp_path, *files)
    assert "Resuming at step 5." in output
    assert f"Trained on {sum(lengths) + len(lengths)} tokens, from 40 of 60 documents." in output
    assert steps == 3
    assert "Nothing is left" in run("pretrain_gpt", tmp_path, *files)[0]
