"""Checkpoints that are folders, laid out as DeepSpeed, Hugging Face's Trainer and Accelerate write them."""

import json

import pytest
import torch

from tests.wal.helpers import KEY, entries, resume, save, segments, state, write
from torch_dedup import DedupIterableDataset
from torch_dedup.errors import LogError
from torch_dedup.hashing import digest_records
from torch_dedup.wal import Log, is_history, open_history, prune, verify

# Each maps a file to whether it holds the state. The others are not even opened.
LAYOUTS = {
    "deepspeed": {
        "checkpoint/mp_rank_00_model_states.pt": True,
        "checkpoint/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt": False,
        "latest": False,
        "zero_to_fp32.py": False,
    },
    "deepspeed stage 3": {
        "checkpoint/zero_pp_rank_0_mp_rank_00_model_states.pt": True,
        "checkpoint/zero_pp_rank_1_mp_rank_00_model_states.pt": False,
        "checkpoint/zero_pp_rank_0_mp_rank_00_optim_states.pt": False,
        "latest": False,
    },
    "trainer": {
        "torch_dedup.json": True,
        **dict.fromkeys(["optimizer.pt", "scheduler.pt", "rng_state_1.pth", "trainer_state.json"], False),
    },
    "accelerate with fsdp": {
        "torch_dedup.json": True,
        **dict.fromkeys(["pytorch_model_fsdp_0/.metadata", "optimizer_0/.metadata", "scaler.pt"], False),
    },
}


def save_folder(folder, layout, log):
    for name, has_state in LAYOUTS[layout].items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not has_state:
            path.write_text("not to be read")
        elif name.endswith(".json"):
            path.write_text(json.dumps(state(log)))
        else:
            torch.save({"module": {"w": torch.ones(1)}, "sparse": set(), "callbacks": [state(log)]}, path)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_folder_is_read_and_excluded_after_its_run_has_moved(tmp_path, layout):
    records = [{"text": text} for text in "abc"]
    with Log(tmp_path / "run/dedup", KEY) as log:
        log.append(0, 0, digest_records(records[:2], "text"))
        save_folder(tmp_path / "run/step-1", layout, log)
    checkpoint = (tmp_path / "run").rename(tmp_path / "moved") / "step-1"
    assert is_history(checkpoint)
    assert verify(checkpoint).digests == 2
    assert list(DedupIterableDataset(records, key="text", exclude=checkpoint)) == records[2:]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pruning_keeps_what_a_checkpoint_folder_needs(tmp_path, layout):
    log, written = Log(None, KEY), []
    for step in range(3):
        with resume(log.snapshot(False), tmp_path / "dedup") as log:
            written += write(log, [step])
            if step == 0:
                save(tmp_path / "first.pt", log)
            if step == 1:
                checkpoint = save_folder(tmp_path / "step=1.ckpt", layout, log)
    assert prune(checkpoint).unneeded == prune(tmp_path, delete=True).unneeded
    assert len(segments(tmp_path / "dedup")) == 2
    assert entries(open_history(checkpoint)[0]) == written[:6]


def test_a_checkpoint_inside_another_is_kept_too(tmp_path):
    with Log(tmp_path / "dedup", KEY) as log:
        write(log, [0])
        save_folder(tmp_path, "trainer", log)
    with resume(log.snapshot(), tmp_path / "dedup") as log:
        write(log, [1])
        save_folder(tmp_path / "step_1", "trainer", log)
    assert prune(tmp_path).unneeded == []


def test_the_state_file_may_list_several_loaders(tmp_path):
    logs = [Log(None, KEY), Log(None, KEY)]
    written = [write(log, [step]) for step, log in enumerate(logs)]
    (tmp_path / "torch_dedup.json").write_text(json.dumps([state(log) for log in logs]))
    for path in (tmp_path, tmp_path / "torch_dedup.json"):
        assert is_history(path)
        assert [entries(log) for log in open_history(path)] == written


@pytest.mark.parametrize(
    ("name", "cause"), [("torch_dedup.json", "damaged"), ("trainer_state.json", "no loader state")]
)
def test_a_checkpoint_folder_without_a_whole_state_is_not_taken_for_data(tmp_path, name, cause):
    (tmp_path / name).write_text("{" if cause == "damaged" else '{"global_step": 3}')
    with pytest.raises(LogError, match=cause):
        list(DedupIterableDataset(["a"], exclude=tmp_path))
