"""Where a run stands in its epochs, and how many optimizer steps it has left.

The Trainer derives both from `global_step`, which goes wrong once the number of ranks or the batch size changes.
"""

import math
from dataclasses import dataclass


@dataclass
class Epochs:
    rows_per_batch: int  # On all ranks together.
    accumulation: int
    batches: int  # In one epoch. For a loader of no length, a guess that only the logged `epoch` depends on.
    # Checkpoints hold these two, which mean the same on any number of ranks.
    finished: int = 0
    rows: int = 0  # Trained on in the current epoch.

    def advance(self, batches: int) -> None:
        self.rows += batches * self.rows_per_batch

    def finish_epoch(self) -> None:
        self.finished, self.rows = self.finished + 1, 0

    @property
    def position(self) -> float:
        """What the Trainer logs as `epoch`. It is whole only at an epoch's end."""
        done = self.rows / self.rows_per_batch
        return self.finished + done / max(self.batches, done + 1)

    def steps_until(self, epochs: float) -> int:
        """Exact, or after a change of ranks at most one too many: a schedule must not reach zero too early."""
        whole, per_epoch = math.floor(epochs), math.ceil(self.batches / self.accumulation)
        in_part_epoch = math.ceil(epochs * per_epoch) - whole * per_epoch
        done = self.rows // self.rows_per_batch
        if self.finished >= whole:
            return max(0, in_part_epoch - done // self.accumulation) if self.finished == whole else 0
        in_this_epoch = math.ceil(max(1, self.batches - done) / self.accumulation)
        return in_this_epoch + (whole - self.finished - 1) * per_epoch + in_part_epoch
