"""The loaders that the Trainer iterates in place of the user's."""

import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader

from torch_dedup.errors import SetupError
from torch_dedup.lightning.internals import is_trainers_call
from torch_dedup.loading.callers import raising
from torch_dedup.loading.launcher import Launcher
from torch_dedup.loading.loader import DedupDataLoader
from torch_dedup.loading.recognize import dedup_dataset_of
from torch_dedup.loading.session import Session
from torch_dedup.loading.stages import refuse_hidden_wrapper
from torch_dedup.sources.adapt import is_instance


def is_dedup_loader(loader: Any) -> bool:
    """Whether this loader is ours to run. Raises for one that holds the wrapper but could not be exact."""
    if not isinstance(loader, DataLoader):
        refuse_hidden_wrapper(loader)
        return False
    dataset = dedup_dataset_of(loader.dataset)
    if dataset is None:
        return False
    if is_instance(loader, "torchdata.stateful_dataloader", "StatefulDataLoader"):
        dataset.state_dict()  # Raises, and says what to use.
    if type(loader).__iter__ not in (DataLoader.__iter__, DedupDataLoader.__iter__):
        raise SetupError(
            f"{type(loader).__name__} has an __iter__ of its own, which could hold batches back. Use a plain "
            "DataLoader, and do that work in collate_fn or the module's on_before_batch_transfer."
        )
    return True


class SessionLoader(DataLoader[Any]):
    """Has the settings of the user's loader, and gives the batches of `session`."""

    def __init__(self, original: DataLoader[Any], launcher: Launcher, session: Session) -> None:
        hidden = ("commit", "state_dict", "load_state_dict")
        self.__dict__.update({name: value for name, value in vars(original).items() if name not in hidden})
        self.original, self.launcher, self.session = original, launcher, session
        if isinstance(original, DedupDataLoader):
            original._controls.shown = session
        if launcher.dataset.sized:
            # Lightning fears that such a length counts each worker's records again.
            warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__` defined")

    def __len__(self) -> int:
        if not self.launcher.dataset.sized:
            raise TypeError("A deduplicated stream has no length, unless its dataset has sized=True.")
        return self.session.length(self.launcher)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        try:
            self.launcher.refresh(self)
            if is_trainers_call(sys._getframe(1)):
                return self._batches()
            # The user is looking at `trainer.train_dataloader`, which must not disturb the Trainer's iterator.
            return self.session.unlogged_twin().batches(Launcher(self))
        except Exception as error:
            return raising(error)

    def _batches(self) -> Iterator[Any]:
        raise NotImplementedError


class EvaluationLoader(SessionLoader):
    """Each `iter()` is a fresh pass."""

    def _batches(self) -> Iterator[Any]:
        if self.session.generation >= 0:
            self.session.commit()
            self.session.end_pass()
        return self.session.batches(self.launcher)


class TrainingLoader(SessionLoader):
    """Each `iter()` goes on with the session's pass. The `CommitTracker` ends passes, and sets both functions."""

    on_iter: Callable[[], None]
    is_replaying: Callable[[], bool]

    def _batches(self) -> Iterator[Any]:
        self.on_iter()
        return chain(self.session.batches(self.launcher), self._passes_after_replay())

    def _passes_after_replay(self) -> Iterator[Any]:
        """If the batches so far were an earlier epoch's, whose gradients were lost, this epoch's pass follows."""
        while self.is_replaying():
            self.session.end_pass()
            yield from self.session.batches(self.launcher)

    # Lightning warns at a resume unless a loader has these. The callback holds the state.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
