"""Tells the user what a pass is doing when it is not plain: counting, replaying, wasting work, or finding nothing."""

import sys
import warnings
from itertools import islice

import numpy as np
from tqdm import tqdm

from torch_dedup.coordinator.ledger import Ledger
from torch_dedup.coordinator.stalls import StallWarning
from torch_dedup.errors import SetupError
from torch_dedup.planning.cursor import Cursor
from torch_dedup.planning.orders import Offer
from torch_dedup.planning.queues import Queue
from torch_dedup.planning.schedule import PATIENCE
from torch_dedup.planning.settings import Settings
from torch_dedup.sources.marks import Skip
from torch_dedup.tables import DigestSet

_REMEMBERED = 1 << 16
_HEAD = 16  # Records at the start of a stream that are compared with other workers'.
_BAR_DELAY_SECONDS = 2


class Monitor:
    def __init__(self, settings: Settings, cursor: Cursor, ledger: Ledger, is_counting: bool) -> None:
        self._settings, self._workers = settings, sum(cursor.layout)
        self._to_replay = sum(source.stats.records for source in cursor.sources_in_use)
        self._offered = 0
        self._positions: dict[Queue, int] = {}
        self._heads: dict[Queue, bytes] | None = {} if self._workers > 1 else None
        self._full_heads: set[tuple[int, bytes]] = set()
        # The first digests that this pass committed, until a replay has met one.
        self._expected: DigestSet | None = None
        for block in islice(ledger.history("epoch"), 1 if self._to_replay else 0):
            self._expected = DigestSet()
            self._expected.insert(block.digests[:_REMEMBERED])
        self._read_far_enough: set[Queue] = set()  # They should have met one by now.
        self._stalls = StallWarning(self._workers, max(self._to_replay, ledger.count(settings.scope)))
        self._bar = None
        if self._to_replay or is_counting:
            self._bar = tqdm(
                desc="torch_dedup: counting" if is_counting else "torch_dedup: replaying to the checkpoint",
                total=self._to_replay or None,
                unit=" records",
                unit_scale=True,
                delay=_BAR_DELAY_SECONDS,
                leave=False,
                mininterval=0.2 if sys.stderr.isatty() else 10,
            )

    def offered(self, queue: Queue, offer: Offer) -> None:
        count = queue.offered - self._positions.get(queue, 0)
        self._positions[queue] = queue.offered
        self._offered += count
        if self._bar is not None:
            self._bar.update(count)
            if 0 < self._to_replay <= self._offered:
                self.close()
        if self._expected is not None:
            self._look_for_committed_records(queue, offer, self._expected)
        if self._heads is not None and self._settings.sources[queue.source].shards_itself:
            self._compare_heads(queue, offer, self._heads)

    def _look_for_committed_records(self, queue: Queue, offer: Offer, expected: DigestSet) -> None:
        if any(isinstance(mark, Skip) for mark in offer.marks) or expected.contains(offer.records.digests).any():
            self._expected = None
        elif offer.last or queue.offered >= 2 * min(self._to_replay, 1 << 20) // self._workers + PATIENCE:
            self._read_far_enough.add(queue)
            if len(self._read_far_enough) == self._workers * len(self._settings.sources) and self._offered:
                self._expected = None
                warnings.warn(
                    f"Since the resume, {self._offered:,} records were read and none is among those that the "
                    "checkpoint had trained on. Usually the records change before they reach DedupIterableDataset "
                    "(augmentation, packing, or a random or time field in the key), and then all of them are "
                    "trained on again: do such work in `transform=` or `pack=`. If the data was replaced on "
                    "purpose, ignore this.",
                    stacklevel=1,
                )

    def _compare_heads(self, queue: Queue, offer: Offer, heads: dict[Queue, bytes]) -> None:
        if len(head := heads.get(queue, b"")) == 8 * _HEAD:
            return
        head = heads[queue] = (head + offer.records.digests[:_HEAD].tobytes())[: 8 * _HEAD]
        if len(head) < 8 * _HEAD and not offer.last:
            return
        if (queue.source, head) in self._full_heads and len(np.unique(np.frombuffer(head, np.uint64))) > 2:
            self._heads = None
            self._report_unsharded_source()
        self._full_heads.add((queue.source, head))

    def _report_unsharded_source(self) -> None:
        cause = "Several workers or ranks are reading the same records, so the source does not shard itself."
        remedy = (
            "Split the source by `torch.utils.data.get_worker_info()` and by rank, or pass a list, a map-style "
            "dataset or files, which are split for you."
        )
        if self._settings.max_repeats > 1:
            raise SetupError(f"{cause} With max_repeats=, each reader's copy would be trained on. {remedy}")
        waste = f"with {self._workers} readers up to {1 - 1 / self._workers:.0%} of the reading is wasted"
        effect = (
            "An audit trains on every reader's copy."
            if self._settings.audit
            else f"The repeats are dropped, but {waste}."
        )
        warnings.warn(f"{cause} {effect} {remedy}", stacklevel=1)

    def stepped(self) -> None:
        self._stalls.found_something(self._offered)

    def stalled(self) -> None:
        if self._bar is None or not self._to_replay:
            self._stalls.found_nothing(self._offered)

    def ended(self, unfinished_documents: int) -> None:
        if unfinished_documents:
            warnings.warn(
                f"{unfinished_documents} documents were half trained at the checkpoint, and the same tokens did not "
                "come again, so their ends were left out. Their source is gone, the data or the tokenizer has "
                "changed, or transform= has a random generator of its own: use the global ones.",
                stacklevel=1,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
