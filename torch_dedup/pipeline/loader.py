"""The DataLoader for plain loops, Fabric and torchrun."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from torch_dedup.errors import SetupError
from torch_dedup.pipeline.launcher import Launcher
from torch_dedup.pipeline.session import RANK_TIMEOUT, Session
from torch_dedup.pipeline.stats import Stats


class DedupDataLoader(DataLoader[Any]):
    """A `DataLoader` for a `DedupIterableDataset`, whose state holds exactly the batches that were committed.

    Args:
        wal_dir: A folder or fsspec URL for the log. Without one, the state carries the log itself.
        replica: With tensor or pipeline parallelism, this rank's data-parallel index. Ranks with the same
            one get the same batches.
        rank_timeout: Seconds to wait for a rank that is silent or has not called `iter()`.
    """

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        wal_dir: str | os.PathLike[str] | None = None,
        replica: int | None = None,
        rank_timeout: float = RANK_TIMEOUT,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.wal_dir = None if wal_dir is None else os.fspath(wal_dir)
        launcher = Launcher(self)
        self._controls = _Controls(
            launcher, Session(launcher.dataset.key, self.wal_dir, replica=replica, rank_timeout=rank_timeout)
        )
        # Fabric's wrapper copies a loader's attributes, but not its methods.
        for name in ("commit", "state_dict", "load_state_dict"):
            setattr(self, name, getattr(self._controls, name))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Roll back this pass's uncommitted batches and continue it, or begin the next if it has ended."""
        if _called_by_lightning_fit():
            return raising(SetupError("Under a Trainer nothing would commit. Add DedupCallback() to its callbacks."))
        return self._controls.iterate(self)

    def __len__(self) -> int:
        raise TypeError("A deduplicated stream has no length. `dataset.count()` reads it and counts its records.")

    def __bool__(self) -> bool:
        return True

    def commit(self, batches: int | None = None) -> None:
        """Say that the weights now hold all delivered batches, or the oldest `batches` uncommitted ones."""
        self._controls.commit(batches)

    def state_dict(self) -> dict[str, Any]:
        """What was committed. Rank 0's is the job's; the others return an empty one, and no rank waits."""
        return self._controls.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._controls.load_state_dict(state)

    @property
    def stats(self) -> Stats:
        """The pass so far, up to the last delivered batch; after its end, its totals."""
        return self._controls.shown.stats


class _Controls:
    def __init__(self, launcher: Launcher, session: Session) -> None:
        self.launcher, self.session = launcher, session
        self.shown = session  # Whose stats the loader reports: under a Trainer, the callback runs it.
        self._ever_committed = False

    def iterate(self, loader: DataLoader[Any]) -> Iterator[Any]:
        self.launcher.refresh(loader)
        self.shown = self.session
        return self.session.batches(self.launcher, ends_pass=True)

    def commit(self, batches: int | None = None) -> None:
        self._ever_committed = True
        self.session.commit(batches)

    def state_dict(self) -> dict[str, Any]:
        if self.session.delivered > 2 and not self._ever_committed:
            warnings.warn(
                f"{self.session.delivered} batches were delivered and commit() was never called, so a resume from "
                "this state trains on all of them again. Call loader.commit() after each optimizer step.",
                stacklevel=2,
            )
        return self.session.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.session.load_state_dict(state)


def raising(error: Exception) -> Iterator[Any]:
    """Raises at the first batch. Lightning's teardown would hide an error from `iter()` behind one of its own."""
    raise error
    yield


def _called_by_lightning_fit() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("lightning.pytorch.", "pytorch_lightning.")):
            return False
        if module.endswith(("evaluation_loop", "prediction_loop", "fit_loop")):
            return bool(module.endswith("fit_loop"))
        frame = frame.f_back
    return False
