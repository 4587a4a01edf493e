"""The DataLoader for plain loops, Fabric and torchrun."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from torch_dedup.errors import SetupError
from torch_dedup.loading import callers
from torch_dedup.loading.launcher import Launcher
from torch_dedup.loading.session import RANK_TIMEOUT, Session
from torch_dedup.planning.stats import Stats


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
        _refuse_other_orders(
            {**dict(zip(("batch_size", "shuffle", "sampler", "batch_sampler"), args, strict=False)), **kwargs}
        )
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
        if (refusal := callers.refusal()) is not None:
            return callers.raising(refusal)
        return self._controls.iterate(self)

    def __len__(self) -> int:
        """With `sized=True`, the steps of a pass. The first call counts the data, and all ranks must make it."""
        return self._controls.length(self)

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

    @property
    def source_stats(self) -> dict[str, Stats]:
        """For a `Mix`, the same for each source."""
        return {name: stats for name, stats in self._controls.shown.source_stats.items() if name}


class _Controls:
    def __init__(self, launcher: Launcher, session: Session) -> None:
        self.launcher, self.session = launcher, session
        self.shown = session  # Whose stats the loader reports: under a Trainer, the callback runs it.
        self._ever_committed = False

    def iterate(self, loader: DataLoader[Any]) -> Iterator[Any]:
        self.launcher.refresh(loader)
        self.shown = self.session
        return self.session.batches(self.launcher, ends_pass=True)

    def length(self, loader: DataLoader[Any]) -> int:
        if not self.launcher.dataset.sized:
            raise TypeError("A deduplicated stream has no length, unless the dataset counts it first: pass sized=True.")
        self.launcher.refresh(loader)
        return self.session.length(self.launcher)

    def commit(self, batches: int | None = None) -> None:
        self._ever_committed = True
        self.session.commit(batches)

    def state_dict(self) -> dict[str, Any]:
        delivered = self.session.delivered
        is_preview = delivered == 1 and not self.session.is_iterating  # As `next(iter(loader))` leaves it.
        if delivered and not self._ever_committed and not is_preview:
            raise SetupError(
                f"{delivered} batches were delivered and commit() was never called, so a resume from this state "
                "would train on all of them again. Call loader.commit() after each optimizer step, or commit(0) if "
                "none of them was trained on."
            )
        return self.session.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.session.load_state_dict(state)


def _refuse_other_orders(arguments: Mapping[str, Any]) -> None:
    if arguments.get("sampler") is not None or arguments.get("batch_sampler") is not None:
        raise SetupError(
            "DedupDataLoader takes no sampler: it splits the data among ranks itself, and shuffles with the "
            "dataset's shuffle=True. To keep your sampler, give a plain DataLoader "
            "Subset(source, DedupIterableDataset(source).indices()), which has no duplicates, but resumes as before."
        )
    if arguments.get("shuffle"):
        raise SetupError("Pass shuffle=True to DedupIterableDataset, not to the loader.")
