import subprocess
import sys
import traceback
from contextlib import contextmanager
from functools import reduce

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.ecosystem.sources import DISTINCT, NUMBERS, pipe
from tests.probe import QUIET, Probe
from torch_dedup import DedupCallback, DedupDataLoader, DedupIterableDataset, DedupIterDataPipe
from torch_dedup.errors import SetupError

LATER_STAGES = {
    "map": lambda pipe: pipe.map(int),
    "shuffle": lambda pipe: pipe.shuffle(),
    "batch": lambda pipe: pipe.batch(2),
    "fork": lambda pipe: pipe.fork(2)[0],
    "zip": lambda pipe: IterableWrapper(NUMBERS).zip(pipe),
    "many at once": lambda pipe: IterableWrapper([1]).concat(*[IterableWrapper([1])] * 70, pipe),
    "many in a row": lambda pipe: reduce(lambda earlier, _: earlier.map(int), range(20), pipe),
}


pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")


@contextmanager
def refusal(match):
    """Lightning's clean-up adds an error of its own to one that a loader raises in `iter()`."""
    with pytest.raises((SetupError, RuntimeError)) as caught:
        yield
    error = caught.value if caught.type is SetupError else caught.value.__context__
    traceback.clear_frames(error.__traceback__)  # Ends the workers now: in a garbage collection that takes seconds.
    assert isinstance(error, SetupError) and match in str(error)


def fit(loader, folder, callbacks):
    model = Probe(DISTINCT)
    pl.Trainer(callbacks=callbacks, max_epochs=2, default_root_dir=folder, **QUIET).fit(model, loader)
    return model


def epochs(loader, count=2):
    passes = []
    for _ in range(count):
        passes.append(list(loader))
        getattr(loader, "commit", int)()
    return passes


@pytest.mark.parametrize("loader", [DataLoader, DedupDataLoader])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}])
def test_workers_shuffle_alike_so_that_each_record_is_read_once_in_a_new_order(loader, options):
    first, second = epochs(loader(pipe(audit=True), None, **options))
    assert sorted(first) == sorted(second) == sorted(NUMBERS)
    assert first != second


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_plain_loader_drops_duplicates_across_workers(start_method):
    loader = DataLoader(pipe(), None, num_workers=2, multiprocessing_context=start_method)
    assert sorted(loader) == list(range(DISTINCT))


@pytest.mark.parametrize("loader", [DataLoader, DedupDataLoader])
def test_the_shuffle_follows_torchs_seed_and_the_loaders_switch(loader):
    orders = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        orders.append(list(loader(pipe(), None)))
    assert orders[0] == orders[1] != orders[2]
    assert list(loader(pipe(), None, shuffle=False)) == list(dict.fromkeys(NUMBERS))


def test_a_pipe_inside_the_dataset_is_sharded_too():
    dataset = DedupIterableDataset(IterableWrapper(NUMBERS).shuffle().sharding_filter(), audit=True)
    assert sorted(DataLoader(dataset, None, num_workers=2)) == sorted(NUMBERS)


def test_the_callback_trains_on_a_pipe_once_an_epoch(tmp_path):
    loader = DataLoader(DedupIterDataPipe(IterableWrapper(NUMBERS).shuffle().sharding_filter()), 4, num_workers=2)
    assert fit(loader, tmp_path, [DedupCallback()]).trained() == [2] * DISTINCT
    assert pipe().count() == DISTINCT


@pytest.mark.parametrize("name", LATER_STAGES)
def test_a_later_stage_is_refused_where_a_resume_is_promised(name, tmp_path):
    with pytest.raises(SetupError, match="comes after the dedup wrapper"):
        DedupDataLoader(LATER_STAGES[name](pipe()))
    with pytest.raises(SetupError, match="comes after the dedup wrapper"):
        fit(DataLoader(LATER_STAGES[name](pipe())), tmp_path, [DedupCallback()])


def test_a_plain_loader_allows_later_stages_but_no_later_sharding():
    assert sorted(DataLoader(pipe().shuffle().map(int), None, num_workers=2)) == list(range(DISTINCT))
    with refusal("Put it before"):
        list(DataLoader(IterableWrapper(NUMBERS).dedup().sharding_filter(), None, num_workers=2))


@pytest.mark.parametrize(
    "imports", ["import torch, torch_dedup", "import torch_dedup; assert 'torch' not in sys.modules"]
)
def test_dedup_is_a_method_of_pipes_in_either_import_order(imports):
    program = f"import sys; {imports}; import torch; assert 'dedup' in torch.utils.data.IterDataPipe.functions"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [lambda: DedupIterableDataset(NUMBERS), pipe, lambda: pipe().map(int)])
def test_a_stateful_loader_is_refused_before_its_first_batch(make, workers):
    with refusal("Replace `StatefulDataLoader(` with `DedupDataLoader(`"):
        next(iter(StatefulDataLoader(make(), 4, num_workers=workers)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("callbacks", [list, lambda: [DedupCallback()]])
def test_a_stateful_loader_is_refused_under_lightning(callbacks, workers, tmp_path):
    with refusal("use a plain `DataLoader(` and DedupCallback"):
        fit(StatefulDataLoader(DedupIterableDataset(NUMBERS), 4, num_workers=workers), tmp_path, callbacks())
