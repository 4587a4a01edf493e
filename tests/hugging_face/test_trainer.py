"""A real `Trainer.train`, in this process. The weights say what was trained on."""

import json
import math
import shutil
import subprocess
import sys

import datasets
import pytest
import torch
import transformers
from torch.utils.data import WeightedRandomSampler
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from tests.probe import Fuse, with_duplicates
from tests.probe_hugging_face import Counter, CountingTrainer, counting_trainer
from torch_dedup import DedupIterableDataset
from torch_dedup.errors import LogError, SetupError
from torch_dedup.transformers import deduplicate

SIZE = 26  # Seven batches of four.
RECORDS = with_duplicates(SIZE)
ROWS = [{"input_ids": record} for record in RECORDS]

pytestmark = pytest.mark.filterwarnings("ignore:.*holds no checkpoint yet")


def make(folder, source=ROWS, dedup=None, hooks=None, **options):
    options = {"num_train_epochs": 2, "save_strategy": "no", **options}
    return deduplicate(counting_trainer(folder, Counter(SIZE, hooks), source, **options), **(dedup or {}))


def train(folder, resume=None, **options):
    trainer = make(folder, **options)
    trainer.train(resume)
    return trainer


def saved(folder):
    return sorted(folder.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))


def stream():
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset()


class On(TrainerCallback):
    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(self, name, lambda args, state, control, hook=hook, **more: hook(state, control, **more) and None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {"gradient_accumulation_steps": 4, "dataloader_num_workers": 2},
        {"gradient_accumulation_steps": 3, "max_steps": 6},
        {"gradient_accumulation_steps": 4, "max_steps": 4, "source": stream()},
        {"gradient_accumulation_steps": 16},
    ],
)
def test_a_resume_from_every_checkpoint_gives_the_remaining_batches(tmp_path, options):
    whole = train(tmp_path / "whole", save_strategy="steps", save_steps=1, **options)
    assert whole.model.trained() == [2] * SIZE
    assert whole.state.global_step == 2 * math.ceil(7 / options.get("gradient_accumulation_steps", 1))
    for path in saved(tmp_path / "whole"):
        again = train(tmp_path / "again", resume=path, **options)
        assert again.model.trained() == [2] * SIZE, path
        assert again.model.batches == whole.model.batches[14 - len(again.model.batches) :], path
        assert (again.state.global_step, again.state.epoch) == (whole.state.global_step, 2), path


@pytest.mark.parametrize("batch_size", [1, 3, 9])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_with_another_batch_size_the_schedule_lasts_until_the_last_record(tmp_path, batch_size, accumulate):
    train(tmp_path / "first", save_strategy="steps", save_steps=3)
    for path in saved(tmp_path / "first")[:-1]:
        planned = []
        callbacks = [On(on_train_begin=lambda state, _, planned=planned, **__: planned.append(state.max_steps))]
        options = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulate}
        again = train(tmp_path / "again", resume=path, callbacks=callbacks, **options)
        assert again.model.trained() == [2] * SIZE
        assert 0 <= planned[0] - again.state.global_step <= 1


def test_part_of_an_epoch_takes_as_many_steps_as_without_duplicates(tmp_path):
    options = {"num_train_epochs": 1.5, "gradient_accumulation_steps": 2, "lr_scheduler_type": "linear"}
    plain = counting_trainer(tmp_path, Counter(SIZE), list(range(SIZE)), save_strategy="no", **options)
    plain.train()
    ours = train(tmp_path, save_strategy="steps", save_steps=1, **options)
    assert ours.state.global_step == plain.state.global_step == 6
    assert sum(ours.model.counts.tolist()) == pytest.approx(sum(plain.model.counts.tolist()))
    assert train(tmp_path, resume=saved(tmp_path)[4], **options).model.counts.equal(ours.model.counts)


def test_logging_evaluating_and_saving_by_epoch_happen_once_at_each_end(tmp_path):
    strategies = dict.fromkeys(["logging_strategy", "eval_strategy", "save_strategy"], "epoch")
    options = {"eval_dataset": ROWS[:4], "gradient_accumulation_steps": 3, "max_steps": 9, **strategies}
    history = train(tmp_path, **options).state.log_history
    assert [path.name for path in saved(tmp_path)] == ["checkpoint-3", "checkpoint-6", "checkpoint-9"]
    assert [row["epoch"] for row in history if "eval_runtime" in row] == [1, 2, 3]
    counts = [(row["dedup/kept"], row["dedup/dropped"]) for row in history if "loss" in row]
    assert counts == [(SIZE, len(ROWS) - SIZE)] * 3
    again = train(tmp_path, resume=saved(tmp_path)[0], **options)
    assert again.model.trained() == [3] * SIZE
    assert [row["epoch"] for row in again.state.log_history if "eval_runtime" in row] == [1, 2, 3]


def test_rotation_keeps_the_best_checkpoint_and_early_stopping_works(tmp_path):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    options |= {"save_total_limit": 1, "load_best_model_at_end": True, "greater_is_better": False}
    options |= {"metric_for_best_model": "step", "callbacks": [EarlyStoppingCallback(2)]}
    trainer = make(tmp_path, eval_dataset=ROWS[:4], **options)
    trainer.add_callback(On(on_evaluate=lambda state, _, metrics, **__: metrics.update(eval_step=state.global_step)))
    trainer.callback_handler.callbacks.reverse()
    trainer.train()
    assert (trainer.state.global_step, [path.name for path in saved(tmp_path)]) == (6, ["checkpoint-2"])
    assert train(tmp_path, resume=True).model.trained() == [2] * SIZE


def test_the_trainers_seed_shuffles_each_epoch_and_a_stream_keeps_its_order(tmp_path):
    first, same, other = (train(tmp_path, seed=seed).model.batches for seed in (1, 1, 2))
    assert first == same != other and first[:7] != first[7:]
    assert train(tmp_path, seed=2, data_seed=1).model.batches == first
    batches = train(tmp_path, source=stream(), max_steps=7).model.batches
    assert [record for batch in batches for record in batch] == list(dict.fromkeys(RECORDS))


def test_an_eval_dataset_may_be_deduplicated_too(tmp_path):
    trainer = train(tmp_path, eval_dataset=DedupIterableDataset(ROWS), eval_strategy="epoch", num_train_epochs=1)
    assert trainer.model.trained() == [1] * SIZE
    assert {record for batch in trainer.model.batches[7:] for record in batch} == set(range(SIZE))
    assert len(trainer.model.batches[7:]) == math.ceil(SIZE / trainer.args.eval_batch_size)


def test_a_trainer_that_was_not_deduplicated_is_refused(tmp_path):
    with pytest.raises(SetupError, match="deduplicate"):
        counting_trainer(tmp_path, Counter(SIZE), DedupIterableDataset(ROWS), max_steps=3).train()


def test_the_count_is_kept_in_checkpoints(tmp_path):
    read = []

    def key(row):
        read.append(row)
        return row["input_ids"]

    train(tmp_path, dedup={"key": key}, save_strategy="steps", save_steps=10)
    reads = []
    for options in ({}, {"max_steps": 14}):  # The second never counts.
        read.clear()
        again = train(tmp_path, resume=tmp_path / "checkpoint-10", dedup={"key": key}, **options)
        assert again.model.trained() == [2] * SIZE
        reads.append(len(read))
    assert reads[0] < reads[1] + len(ROWS)


def test_drop_last_is_the_trainers(tmp_path):
    trainer = train(tmp_path, dataloader_drop_last=True)
    assert [len(batch) for batch in trainer.model.batches] == [4] * 12


def test_the_key_may_be_a_column_that_the_model_does_not_take(tmp_path):
    rows = [{"input_ids": record, "url": f"page/{record // 2}"} for record in RECORDS]
    trainer = make(tmp_path, datasets.Dataset.from_list(rows), {"key": "url"}, num_train_epochs=1)
    trainer.data_collator = transformers.default_data_collator
    trainer.train()
    counts = trainer.model.trained()
    assert [counts[record] + counts[record + 1] for record in range(0, SIZE, 2)] == [1] * (SIZE // 2)


def test_scope_run_ends_with_the_data(tmp_path):
    trainer = train(tmp_path, dedup={"scope": "run"}, max_steps=1000, save_strategy="epoch", save_total_limit=1)
    assert trainer.model.trained() == [1] * SIZE
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-7"]


def test_a_look_at_the_loader_disturbs_nothing(tmp_path):
    looks = []
    callbacks = [On(on_substep_end=lambda *_, train_dataloader, **__: looks.append(next(iter(train_dataloader))))]
    trainer = make(tmp_path, callbacks=callbacks, gradient_accumulation_steps=2)
    loader = trainer.get_train_dataloader()
    assert len(loader) == len(list(loader)) == 7
    trainer.train()
    assert trainer.model.trained() == [2] * SIZE and len(looks) == 6


def test_a_second_train_starts_afresh_as_the_trainer_does(tmp_path):
    trainer = train(tmp_path)
    deduplicate(trainer, key="input_ids").train()
    assert trainer.model.trained() == [4] * SIZE
    assert isinstance(trainer, CountingTrainer) and not trainer.args.ignore_data_skip


def test_a_callback_that_cuts_an_epoch_short_inside_a_window_leaves_no_gradients(tmp_path):
    fuse = Fuse(2, lambda: True)
    cut = On(on_substep_end=lambda _, control, **__: setattr(control, "should_epoch_stop", bool(fuse())))
    trainer = train(tmp_path, callbacks=[cut], gradient_accumulation_steps=2)
    assert sorted(trainer.model.trained()) == [1] * (SIZE - 8) + [2] * 8


@pytest.mark.parametrize("hook", ["on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_step_end"])
def test_a_callback_may_save_at_any_point_of_a_step(tmp_path, hook):
    """As the Trainer's just-in-time checkpoints do."""
    trainer = make(tmp_path, gradient_accumulation_steps=3)
    trainer.add_callback(On(**{hook: lambda *_, **__: trainer._save_checkpoint(trainer.model, None)}))
    trainer.train()
    for path in saved(tmp_path):
        assert train(tmp_path, resume=path, gradient_accumulation_steps=3).model.trained() == [2] * SIZE, path


def test_a_run_resumes_after_its_folder_has_moved_and_not_without_its_log(tmp_path):
    train(tmp_path / "old", dedup={"embed": False}, save_strategy="steps", save_steps=3, max_steps=3)
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert (tmp_path / "new/.gitignore").read_text() == "/dedup/\n"
    assert train(tmp_path / "elsewhere", resume=tmp_path / "new/checkpoint-3").model.trained() == [2] * SIZE
    shutil.rmtree(tmp_path / "new/dedup")
    with pytest.raises(LogError, match="dedup"):
        train(tmp_path / "new", resume=True)


def test_a_checkpoint_is_a_source_for_exclude(tmp_path):
    first = train(tmp_path, save_strategy="steps", max_steps=3)
    assert json.loads((tmp_path / "checkpoint-3/torch_dedup.json").read_text())["torch_dedup"] == 2
    second = train(tmp_path / "next", dedup={"exclude": tmp_path / "checkpoint-3"}, num_train_epochs=1)
    assert (first.model.counts + second.model.counts).tolist() == [1] * SIZE


def test_a_checkpoint_of_the_plain_trainer_resumes_with_an_empty_set_and_says_so(tmp_path):
    counting_trainer(tmp_path, Counter(SIZE), list(range(SIZE)), num_train_epochs=1).train()
    with pytest.warns(match="empty set"):
        assert train(tmp_path, resume=True).model.trained() == [2] * SIZE


def test_a_damaged_state_is_an_error_and_a_folder_of_the_users_is_left_alone(tmp_path):
    train(tmp_path, save_strategy="steps", max_steps=3)
    (tmp_path / "checkpoint-99").mkdir()
    (tmp_path / "checkpoint-99/notes.txt").write_text("mine")
    assert train(tmp_path, resume=True).model.trained() == [2] * SIZE
    assert (tmp_path / "checkpoint-99/notes.txt").exists()
    (tmp_path / "checkpoint-3/torch_dedup.json").write_text("{")
    with pytest.raises(LogError, match="damaged"):
        train(tmp_path, resume=True)


def out_of_memory():
    raise RuntimeError("CUDA out of memory.")


def test_auto_find_batch_size_may_retry_only_before_the_first_step(tmp_path):
    trainer = train(tmp_path, hooks={"step": Fuse(1, out_of_memory)}, auto_find_batch_size=True)
    assert trainer.model.trained() == [2] * SIZE and len(trainer.model.batches[1]) < 4
    with pytest.raises(SetupError, match="auto_find_batch_size"):
        train(tmp_path, hooks={"step": Fuse(3, out_of_memory)}, auto_find_batch_size=True)


class OwnLoader(CountingTrainer):
    def get_train_dataloader(self):
        return super().get_train_dataloader()


class OwnSampler(CountingTrainer):
    def _get_train_sampler(self, *_):
        return WeightedRandomSampler([1.0] * len(ROWS), len(ROWS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": OwnLoader}, "own train loader.*indices"),
        ({"kind": OwnSampler}, "WeightedRandomSampler.*indices"),
        ({"source": None}, "no train_dataset"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"source": DedupIterableDataset(ROWS), "max_steps": 1, "dedup": {"key": "input_ids"}}, "Pass key= to it"),
        ({"dedup": {"scope": "run"}}, "Set max_steps"),
        ({"dedup": {"embed": "yes"}}, "embed="),
    ],
)
def test_a_set_up_that_cannot_be_exact_is_refused_at_once(tmp_path, options, message):
    with pytest.raises(SetupError, match=message):
        make(tmp_path, **options)


class ResumesByItself(CountingTrainer):
    def train(self):
        return super().train(transformers.trainer_utils.get_last_checkpoint(self.args.output_dir))


def test_a_subclass_may_choose_the_checkpoint(tmp_path):
    train(tmp_path, kind=ResumesByItself, save_strategy="steps", max_steps=3)
    assert train(tmp_path, kind=ResumesByItself).model.trained() == [2] * SIZE


def test_a_dataset_with_nothing_left_is_named(tmp_path):
    with pytest.raises(SetupError, match="no batch to give"):
        train(tmp_path, dedup={"exclude": ROWS})


class OwnLoop(CountingTrainer):
    def _inner_training_loop(self, *_, **__):
        for batch in self.get_train_dataloader():
            self.training_step(self.model, batch)


def test_a_loop_or_a_loader_that_goes_round_ours_is_refused_before_any_step(tmp_path):
    patched = make(tmp_path)
    patched.get_train_dataloader = lambda: torch.utils.data.DataLoader(ROWS)
    for trainer in (make(tmp_path, kind=OwnLoop), patched):
        with pytest.raises(SetupError, match="of its own"):
            trainer.train()
        assert not trainer.model.batches


class OneAtATime(CountingTrainer):
    def get_batch_samples(self, epoch_iterator, num_batches, device):
        return super().get_batch_samples(epoch_iterator, 1, device)


def test_a_subclass_that_leaves_batches_unread_is_refused(tmp_path):
    with pytest.raises(SetupError, match="left batches unread"):
        train(tmp_path, kind=OneAtATime, gradient_accumulation_steps=2)


def test_other_versions_and_missing_names_are_refused(tmp_path, monkeypatch):
    trainer = counting_trainer(tmp_path, Counter(SIZE), ROWS)
    with monkeypatch.context() as patch, pytest.raises(SetupError, match=r"transformers 4\.50"):
        patch.setattr("torch_dedup.transformers.internals.transformers.__version__", "4.50.0")
        deduplicate(trainer)
    monkeypatch.delattr(Trainer, "_save_checkpoint")
    with pytest.raises(SetupError, match="_save_checkpoint"):
        deduplicate(trainer)
    with pytest.raises(SetupError, match="DedupCallback"):
        deduplicate(torch.nn.Linear(1, 1))


def test_the_package_loads_neither_library_and_hooks_accelerate_when_it_is_loaded():
    script = """if True:
        import sys, torch_dedup
        loader = torch_dedup.DedupDataLoader(torch_dedup.DedupIterableDataset([1, 1, 2]))
        assert not {"transformers", "accelerate", "trl"} & set(sys.modules)
        import accelerate
        assert len(list(accelerate.Accelerator(cpu=True).prepare(loader))) == 2
        """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
