"""Runs a user's loader as lanes, inside a plain DataLoader that neither batches nor collates."""

import os
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert, get_worker_info

from torch_dedup.errors import SetupError
from torch_dedup.hashing import describe_key
from torch_dedup.pipeline import generators
from torch_dedup.pipeline.dataset import DedupIterableDataset
from torch_dedup.pipeline.lane import Lane
from torch_dedup.pipeline.lifetime import when_dropped
from torch_dedup.pipeline.local import Address, Client, DirectClient
from torch_dedup.pipeline.makers import Batching
from torch_dedup.pipeline.messages import Failed, Parcel, Rules, Seeds, Stop
from torch_dedup.pipeline.orphans import leave_nothing_behind
from torch_dedup.pipeline.packing import Blocks
from torch_dedup.pipeline.recognize import dedup_dataset_of
from torch_dedup.pipeline.small_tensors import send_small_tensors_by_value

_WORKER_SETTINGS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_SETTINGS = (*_WORKER_SETTINGS, "batch_size", "collate_fn", "generator", "worker_init_fn")


class Launcher:
    def __init__(self, loader: DataLoader[Any]) -> None:
        dataset = dedup_dataset_of(loader.dataset)
        if dataset is None:
            raise SetupError(
                f"DedupDataLoader takes a DedupIterableDataset, not a {type(loader.dataset).__name__}. Wrap it: "
                "DedupDataLoader(DedupIterableDataset(source), ...)."
            )
        self.dataset = dataset
        self._inner: DataLoader[Any] | None = None
        self._expected: tuple[Address, int, Seeds] | None = None
        self.refresh(loader)

    def refresh(self, loader: DataLoader[Any]) -> None:
        """Take the loader's settings as they are now. Holding the loader would keep its workers alive."""
        self.loader = SimpleNamespace(**{name: getattr(loader, name) for name in _SETTINGS})
        self.rules = _rules(self.dataset, loader)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_inner": None, "_expected": None}

    def launch(self, address: Address, generation: int, seeds: Seeds) -> Iterator[list[Parcel]]:
        loader = self.loader
        name = (address, generation, seeds)
        # Persistent workers count generations by themselves, so they serve only an unbroken series.
        fresh = not loader.persistent_workers or name != self._expected
        if self._inner is None or fresh:
            custom = loader.collate_fn not in (default_collate, default_convert)
            batching = Batching(self.rules, loader.batch_size is not None, loader.collate_fn, custom)
            self._inner = DataLoader(
                _Lanes(
                    self.dataset,
                    batching,
                    address,
                    generation,
                    loader.worker_init_fn,
                    loader.persistent_workers,
                ),
                batch_size=None,
                collate_fn=_as_it_is,
                **{name: getattr(loader, name) for name in _WORKER_SETTINGS},
                generator=torch.Generator(),  # Lanes seed themselves; the trainer's generator is left alone.
            )
        self._expected = (address, generation + 1, seeds)
        parcels = iter(self._inner)
        if fresh and loader.persistent_workers:
            when_dropped(self._inner, parcels._shutdown_workers)  # type: ignore[attr-defined]
        return parcels


def _as_it_is(parcel: Any) -> Any:
    return parcel


def _rules(dataset: DedupIterableDataset, loader: DataLoader[Any]) -> Rules:
    pack, capacity = dataset.pack, loader.batch_size or 1
    packing = None
    if isinstance(pack, Blocks):
        packing, capacity = "blocks", capacity * pack.seq_len
    elif pack is not None:
        if capacity != 1:
            raise SetupError("TokenBudget decides how many documents a batch has. Remove batch_size=.")
        packing, capacity = "budget", pack.max_tokens
    if dataset.output != "records" and loader.batch_size is None:
        raise SetupError(f"output={dataset.output!r} makes batches of batch_size rows. Pass batch_size=.")
    return Rules(
        key=describe_key(dataset.key),
        scope=dataset.scope,
        capacity=capacity,
        packing=packing,
        drop_last=loader.drop_last,
        max_repeats=dataset.max_repeats,
        audit=dataset.audit,
        reports_duplicates=dataset.on_duplicate is not None,
        shards_itself=dataset.shards_itself,
        shuffle_seed=dataset.seed if dataset.shuffle else None,
    )


class _Lanes(IterableDataset[list[Parcel]]):
    def __init__(
        self,
        dataset: DedupIterableDataset,
        batching: Batching,
        address: Address,
        generation: int,
        init_worker: Callable[[int], None] | None,
        persistent: bool,
    ) -> None:
        self._dataset, self._batching, self._address = dataset, batching, address
        self._generation, self._init_worker, self._persistent = generation, init_worker, persistent
        self._roots: Seeds | None = None

    def __iter__(self) -> Iterator[list[Parcel]]:
        self._generation += 1
        return self._parcels(self._generation - 1)

    def _parcels(self, generation: int) -> Iterator[list[Parcel]]:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        if info is not None and self._roots is None:
            leave_nothing_behind()
            send_small_tensors_by_value()
        try:
            client = (DirectClient if info is None else Client)(self._address)
        except ConnectionError:
            return
        with closing(client):
            try:
                client.send((generation, worker, os.getpid()))
                (start, *mail), *more = client.receive()
            except ConnectionError:
                return  # A newer iterator has taken over.
            try:
                with generators.Shield(info is None):
                    self._seed(generators.shifted(start.seeds, worker), start.pass_index, info)
                    lane = Lane(self._dataset, self._batching, client, start, worker, workers, info is None)
                yield from lane.parcels([mail, *more])
            except Exception:
                with suppress(ConnectionError):
                    client.send(Failed(traceback.format_exc()))
                raise
            finally:
                with suppress(ConnectionError):
                    client.send(Stop())

    def _seed(self, seeds: Seeds, pass_index: int, info: Any) -> None:
        """Seed as a DataLoader would, but from saved seeds, and alike in new and persistent workers."""
        if info is not None:
            if self._roots is None:
                first = generators.for_pass(seeds, 0 if self._persistent else pass_index)
                generators.seed_all(first)
                # What `worker_init_fn` and the source find in `get_worker_info()` is the user's own.
                object.__setattr__(info, "seed", first[2])
                object.__setattr__(info, "dataset", self._dataset)
                # Here and not in the DataLoader, so that the arbiter hears of it if it raises.
                if self._init_worker is not None:
                    self._init_worker(info.id)
                self._roots = random.getrandbits(32), int(np.random.randint(2**31)), torch.initial_seed()
            object.__setattr__(info, "seed", generators.for_pass(seeds, pass_index)[2])
        generators.seed_all(generators.for_pass(self._roots or seeds, pass_index))
