"""`accelerator.prepare(loader)`, in this process."""

import itertools

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from tests.probe import with_duplicates
from tests.probe_hugging_face import Counter, reset_accelerate
from tests.processes import Job
from torch_dedup import DedupDataLoader, DedupIterableDataset
from torch_dedup.errors import DedupError, LogError, SetupError

SIZE = 26
RECORDS = with_duplicates(SIZE)


def loader(records=RECORDS, **options):
    return DedupDataLoader(DedupIterableDataset(records, shuffle=True, **options), batch_size=4)


class Loop:
    def __init__(self, accumulate=3, **options):
        reset_accelerate()
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate, **options)
        model = Counter(SIZE)
        prepared = self.accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1), loader())
        self.model, self.optimizer, self.loader = prepared

    def epoch(self, after_batch=lambda index: None):
        for index, batch in enumerate(self.loader):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(batch)["loss"] * self.accelerator.gradient_accumulation_steps)
                self.optimizer.step()
                self.loader.commit()
                self.optimizer.zero_grad()
            after_batch(index)
        return self.model.trained()


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_state_saved_after_any_batch_resumes_exactly(tmp_path, accumulate):
    whole = Loop(accumulate)
    assert whole.epoch(lambda index: whole.accelerator.save_state(tmp_path / str(index))) == [1] * SIZE
    assert whole.epoch() == [2] * SIZE
    for index in range(7):
        again = Loop(accumulate)
        again.accelerator.load_state(tmp_path / str(index))
        assert again.epoch() == [1] * SIZE, index
        assert again.epoch() == [2] * SIZE, index
        assert again.model.batches == whole.model.batches[14 - len(again.model.batches) :]


def test_automatic_names_keep_the_log_in_the_project(tmp_path):
    def loop():
        return Loop(project_config=ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2))

    first, again = loop(), loop()
    first.epoch(lambda index: index > 3 or first.accelerator.save_state())
    assert list((tmp_path / "dedup").glob("*.meta.dedup"))
    again.accelerator.load_state()
    assert again.epoch() == [1] * SIZE and len(again.model.batches) == 4


def test_a_save_over_an_older_one_that_is_cut_short_is_refused_at_the_load(tmp_path, monkeypatch):
    loop = Loop()
    loop.accelerator.save_state(tmp_path)
    loop.epoch()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch, "save", lambda *_, **__: 1 / 0)
        loop.accelerator.save_state(tmp_path)
    with pytest.raises(LogError, match="cut short"):
        Loop().accelerator.load_state(tmp_path)


def test_the_original_loader_commits_what_the_prepared_one_gave():
    before, after = loader(), loader()
    trained = []
    for batch in itertools.islice(Accelerator(cpu=True).prepare(before), 3):
        trained += batch.tolist()
        before.commit()
    after.load_state_dict(before.state_dict())
    assert sorted(trained + torch.cat(list(after)).tolist()) == list(range(SIZE))


def test_a_preview_loses_nothing_and_other_loaders_are_prepared_as_ever():
    loop = Loop()
    next(iter(loop.loader))
    plain = loop.accelerator.prepare(DataLoader(range(8), batch_size=4))
    assert loop.epoch(lambda index: list(plain)) == [1] * SIZE
    assert loop.accelerator.prepare(loop.loader) is loop.loader
    assert loop.loader.stats.unique == SIZE


def test_a_load_during_the_last_batch_does_not_end_the_loaded_pass(tmp_path):
    loop = Loop(1)
    actions = {1: loop.accelerator.save_state, 6: loop.accelerator.load_state}
    assert sum(loop.epoch(lambda index: index in actions and actions[index](tmp_path))) == 8
    assert loop.epoch() == [1] * SIZE


def rank_of_one_replica(folder):
    accelerator = Accelerator(cpu=True)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp_shard", "tp"))
    accelerator._prepare_device_mesh = lambda: mesh
    torch.save(torch.cat(list(accelerator.prepare(loader()))), folder / str(accelerator.process_index))


def test_tensor_parallel_ranks_get_the_same_batches(tmp_path):
    Job(rank_of_one_replica, tmp_path, ranks=2).succeed()
    first, second = (torch.load(tmp_path / rank).tolist() for rank in "01")
    assert first == second and sorted(first) == list(range(SIZE))


def test_several_loaders_are_saved_in_order(tmp_path):
    def prepare(*loaders):
        accelerator = Accelerator(cpu=True)
        return accelerator, *map(accelerator.prepare, loaders)

    accelerator, first, second = prepare(loader(), loader(range(100)))
    for each, count in ((first, 1), (second, 5)):
        list(itertools.islice(each, count))
        with pytest.raises(SetupError, match="Cannot commit"):
            each.commit(count + 1)
        each.commit()
    accelerator.save_state(tmp_path)
    accelerator, first, second = prepare(loader(), loader(range(100)))
    accelerator.load_state(tmp_path)
    assert (len(list(first)), len(list(second))) == (6, 20)
    with pytest.raises(SetupError, match="2 dedup loaders"):
        prepare(loader())[0].load_state(tmp_path)


def test_a_loop_that_never_commits_cannot_save(tmp_path):
    loop = Loop()
    list(loop.loader)
    with pytest.raises(DedupError, match="commit"):
        loop.accelerator.save_state(tmp_path)


def test_batches_are_put_on_the_accelerators_device(monkeypatch):
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    accelerator = Accelerator(cpu=True)
    assert {batch.device.type for batch in accelerator.prepare(loader())} == {"meta"}
    assert {batch.device.type for batch in accelerator.prepare(loader(), device_placement=[False])} == {"cpu"}


def test_a_sized_loader_keeps_its_length():
    prepared = Accelerator(cpu=True).prepare(loader(sized=True))
    assert len(prepared) == len(list(prepared)) == 7


def test_split_batches_and_a_missing_name_are_refused(monkeypatch):
    with pytest.raises(SetupError, match="split_batches"):
        Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True)).prepare(loader())
    monkeypatch.delattr("accelerate.state.GradientState._add_dataloader")
    with pytest.raises(SetupError, match="_add_dataloader"):
        Accelerator(cpu=True).prepare(loader())
