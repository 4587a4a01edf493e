"""Telling the user what a pass is doing when it is not plain: replaying, wasting work, or finding nothing."""

import sys
import warnings
from itertools import islice

import numpy as np
from tqdm import tqdm

from torch_dedup.pipeline.backlog import Backlog
from torch_dedup.pipeline.drought import Drought
from torch_dedup.pipeline.messages import Offer, Rules
from torch_dedup.pipeline.schedule import PATIENCE
from torch_dedup.pipeline.sieve import History
from torch_dedup.tables import DigestSet

_SAMPLE = 1 << 16
_HEAD = 16
_BAR_DELAY_SECONDS = 2


class Watch:
    def __init__(self, rules: Rules, lanes: int, to_replay: int, committed: int) -> None:
        self._to_replay = to_replay
        self._offered = 0
        self._sample: DigestSet | None = None
        self._heads: dict[Backlog, bytes] | None = {} if rules.shards_itself and lanes > 1 else None
        self._full_heads: set[bytes] = set()
        self._lanes = lanes
        self._well_read: set[Backlog] = set()  # Lanes that should have met a committed record by now.
        self._bar = None
        if to_replay:
            self._bar = tqdm(
                desc="torch_dedup: replaying to the checkpoint",
                total=to_replay,
                unit=" records",
                unit_scale=True,
                delay=_BAR_DELAY_SECONDS,
                leave=False,
                mininterval=0.2 if sys.stderr.isatty() else 10,
            )
        self._drought = Drought(lanes, max(to_replay, committed))

    def expect(self, this_pass: History) -> None:
        """Remember the first digests committed in this pass, which a replay should meet."""
        for digests, _ in islice(this_pass, 1):
            self._sample = DigestSet()
            self._sample.insert(digests[:_SAMPLE])

    def offered(self, lane: Backlog, offer: Offer) -> None:
        count = offer.skipped + len(offer.digests)
        self._offered += count
        if self._bar is not None:
            self._bar.update(count)
            if self._offered >= self._to_replay:
                self.close()
        if self._sample is not None:
            if offer.skipped or self._sample.contains(offer.digests).any():
                self._sample = None
            elif offer.last or lane.offered + count >= 2 * min(self._to_replay, 1 << 20) // self._lanes + PATIENCE:
                self._well_read.add(lane)
                if len(self._well_read) == self._lanes and self._offered:
                    self._warn_of_strangers()
        if self._heads is not None and len(self._heads.get(lane, b"")) < 8 * _HEAD:
            head = self._heads[lane] = (self._heads.get(lane, b"") + offer.digests[:_HEAD].tobytes())[: 8 * _HEAD]
            if len(head) == 8 * _HEAD or offer.last:
                self._compare_head(head)

    def _compare_head(self, head: bytes) -> None:
        if head in self._full_heads and len(np.unique(np.frombuffer(head, np.uint64))) > 2:
            self._heads = None
            warnings.warn(
                "Several workers or ranks are reading the same records, so the source does not shard itself. "
                f"The repeats are dropped, but with {self._lanes} readers up to {1 - 1 / self._lanes:.0%} of "
                "the reading is wasted. Split the source by `torch.utils.data.get_worker_info()` and by rank, "
                "or pass a list, a map-style dataset or files, which are split for you.",
                stacklevel=1,
            )
        self._full_heads.add(head)

    def _warn_of_strangers(self) -> None:
        self._sample = None
        warnings.warn(
            f"Since the resume, {self._offered:,} records were read and none is among those that the checkpoint "
            "had trained on. Usually the records change before they reach DedupIterableDataset (augmentation, "
            "packing, or a random or time field in the key), and then all of them are trained on again: do such "
            "work in `transform=` or `pack=`. If the data was replaced on purpose, ignore this.",
            stacklevel=1,
        )

    def stepped(self) -> None:
        self._drought.relieved(self._offered)

    def starved(self) -> None:
        if self._bar is None:
            self._drought.goes_on(self._offered)

    def ended(self, unfinished_documents: int) -> None:
        if unfinished_documents:
            warnings.warn(
                f"{unfinished_documents} documents were half trained at the checkpoint, and the same tokens did not "
                "come again, so their ends were left out. The data or the tokenizer has changed, or transform= "
                "has a random generator of its own: use the global ones.",
                stacklevel=1,
            )
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
