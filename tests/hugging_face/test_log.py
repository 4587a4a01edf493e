"""`torch-dedup log` on what a real Trainer and a real Accelerator save."""

import shutil
import zipfile

import numpy as np

from tests.hugging_face.test_accelerate import Loop
from tests.hugging_face.test_trainer import ROWS, SIZE, train
from torch_dedup import Steps, wal


def test_the_steps_of_a_spike_are_shown_and_stay_skipped_after_a_prune(tmp_path):
    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = train(tmp_path, dedup={"embed": False}, logging_strategy="steps", logging_steps=1, **options)
    logged = [entry["step"] for entry in trainer.state.log_history if "loss" in entry]
    assert sorted(set(wal.find(tmp_path, ROWS).step)) == logged == [1, 2, 3, 4]
    spike = np.concatenate(trainer.model.batches[2:6]).tolist()
    assert [each.record["input_ids"] for each in wal.show(tmp_path, 2, 4, ROWS).records] == spike
    assert wal.info(tmp_path / "checkpoint-2").loaders[0].global_step == 2
    for _ in range(2):
        for later in range(2, 5):
            shutil.rmtree(tmp_path / f"checkpoint-{later}", ignore_errors=True)
        dedup = {"embed": False, "exclude": Steps(tmp_path, 2, 4)}
        counts = train(tmp_path, resume=tmp_path / "checkpoint-1", dedup=dedup, **options).model.trained()
        assert counts == [int(record not in spike) for record in range(SIZE)]
        pruned = wal.prune(tmp_path, delete=True, idle_days=0)
        assert pruned.checkpoints == [str(tmp_path / f"checkpoint-{step}") for step in (1, 2)]
        assert all(wal.verify(checkpoint).ok for checkpoint in pruned.checkpoints)


def test_an_accelerators_checkpoint_is_read_and_kept(tmp_path):
    loop = Loop(project_dir=str(tmp_path))
    loop.epoch(lambda index: index != 2 or loop.accelerator.save_state(tmp_path / "saved"))
    assert wal.verify(tmp_path / "saved").digests == 12
    assert wal.prune(tmp_path).checkpoints == [str(tmp_path / "saved")]


def test_a_random_state_whose_save_was_interrupted_does_not_block_a_resume(tmp_path):
    options = {"num_train_epochs": 1, "save_strategy": "steps", "save_steps": 100}
    train(tmp_path, **options)
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    shutil.copy(checkpoint / "rng_state.pth", checkpoint / "rng_state_0.pth")
    with zipfile.ZipFile(checkpoint / "rng_state_1.pth", "w") as archive:
        archive.writestr("rng_state_1/version", "3")
    assert train(tmp_path, resume=True, **options).model.trained() == [1] * SIZE
    assert [path.name for path in checkpoint.glob("rng_state_*")] == ["rng_state_0.pth"]
