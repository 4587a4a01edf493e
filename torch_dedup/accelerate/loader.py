"""The loader that `accelerator.prepare` returns."""

import os
from collections.abc import Iterator
from typing import Any

from torch_dedup.accelerate import internals
from torch_dedup.accelerate.checkpoints import add_state_file
from torch_dedup.accelerate.lookahead import Lookahead
from torch_dedup.errors import SetupError
from torch_dedup.loading.loader import DedupDataLoader
from torch_dedup.log.checkpoints import LOG_FOLDER


def prepare(accelerator: Any, loader: DedupDataLoader, device_placement: bool | None) -> "PreparedLoader":
    internals.check(accelerator)
    if not isinstance(loader, PreparedLoader):
        loader = PreparedLoader(accelerator, loader, device_placement)
    internals.list_as_prepared(accelerator, loader)
    add_state_file(accelerator)
    return loader


class PreparedLoader(DedupDataLoader):
    """Shares its state with the loader that was prepared."""

    remainder = -1  # Tells `gather_for_metrics` that the last batch has no padding to cut off.

    def __init__(self, accelerator: Any, original: DedupDataLoader, device_placement: bool | None) -> None:
        self.__dict__.update(vars(original))
        self._accelerator = accelerator
        places = accelerator.device_placement if device_placement is None else device_placement
        self._device = accelerator.device if places else None
        self._batches: Lookahead | None = None
        self.end_of_dataloader = False
        # Both loaders must commit alike, since only this one knows of the batch that it reads ahead.
        vars(self)["commit"] = vars(original)["commit"] = self._commit
        project = accelerator.project_dir
        self._controls.session.use_defaults(
            wal_dir=None if project is None else os.path.join(project, LOG_FOLDER),
            replica=accelerator.process_index // internals.ranks_per_replica(accelerator),
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        accelerator, session, launcher = self._accelerator, self._controls.session, self._controls.launcher
        launcher.refresh(self)
        self._batches = batches = Lookahead(session, launcher, self._device, accelerator.non_blocking)
        self.end_of_dataloader = False
        try:
            with internals.as_active_loader(accelerator, self):
                for batch in batches:
                    self.end_of_dataloader = batches.finished
                    yield batch
            if self._batches is batches and session.exhausted:  # Not after a later iter() or load.
                session.end_pass()
        except GeneratorExit:
            if self._batches is batches:
                session.stop()
            raise

    def _commit(self, batches: int | None = None) -> None:
        if not self._accelerator.sync_gradients:
            batches = 0  # Like the prepared optimizer's `step()`, it does nothing inside an accumulation window.
        elif self._batches is not None:
            given = self._batches.uncommitted
            if batches is not None and batches > given:
                raise SetupError(f"Cannot commit {batches} batches: {given} are delivered and not yet committed.")
            batches = given if batches is None else batches
        self._controls.commit(batches)

    def set_epoch(self, epoch: int) -> None:
        """Scripts call this on prepared loaders. This one counts its passes by itself."""
