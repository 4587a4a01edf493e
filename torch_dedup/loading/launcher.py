"""Runs a user's loader as our workers, inside a plain DataLoader that neither batches nor collates."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, default_convert

from torch_dedup import torch_private
from torch_dedup.errors import SetupError
from torch_dedup.hashing.naming import describe_key_and_code
from torch_dedup.loading.lifetime import when_dropped
from torch_dedup.loading.recognize import dedup_dataset_of
from torch_dedup.planning.cursor import Seeds
from torch_dedup.planning.settings import Settings, SourceSettings
from torch_dedup.sources.adapt import as_source
from torch_dedup.sources.streams import StreamSource
from torch_dedup.transport.messages import Delivery, Start
from torch_dedup.transport.sockets import Address
from torch_dedup.worker import seeding
from torch_dedup.worker.batches import Batching, collate
from torch_dedup.worker.options import Options
from torch_dedup.worker.packing import Blocks
from torch_dedup.worker.start import WorkerDataset

_WORKER_ARGUMENTS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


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
        self._stream_states: tuple[int, list[tuple[Any, Any]]] = -1, []  # As they were when that pass began.
        self.refresh(loader)

    def refresh(self, loader: DataLoader[Any]) -> None:
        """Take the loader's arguments as they are now. Holding the loader would keep its workers alive."""
        names = (*_WORKER_ARGUMENTS, "generator", "worker_init_fn")
        self.loader = SimpleNamespace(**{name: getattr(loader, name) for name in names})
        self.settings = _settings(self.dataset, loader)
        is_custom = loader.collate_fn not in (default_collate, default_convert)
        self._batching = Batching(loader.batch_size, loader.collate_fn, is_custom)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_inner": None, "_expected": None, "_stream_states": (-1, [])}

    def launch(
        self, address: Address, generation: int, start: Start
    ) -> tuple[Iterator[list[Delivery]], Callable[[], object]]:
        """The workers' deliveries, and a function that ends the workers unless they are persistent."""
        loader, seeds = self.loader, start.seeds
        if not loader.num_workers:
            self._rewind_streams(start.pass_index)
        # Persistent workers count generations by themselves, so they serve only an unbroken series.
        fresh = not loader.persistent_workers or (address, generation, seeds) != self._expected
        if self._inner is None or fresh:
            options, persistent = self.dataset.options(), loader.persistent_workers
            self._inner = DataLoader(
                WorkerDataset(options, self._batching, address, generation, loader.worker_init_fn, persistent),
                batch_size=None,
                collate_fn=_as_it_is,
                **{name: getattr(loader, name) for name in _WORKER_ARGUMENTS},
                generator=torch.Generator(),  # Workers seed themselves; the trainer's generator is left alone.
            )
        self._expected = (address, generation + 1, seeds)
        with torch.device("cpu"):  # Under another default device, the DataLoader could not draw from that generator.
            bundles = iter(self._inner)
        shut_down = partial(torch_private.shut_down_workers, bundles)
        if fresh and loader.persistent_workers:
            when_dropped(self._inner, shut_down)
        return bundles, shut_down if loader.num_workers and not loader.persistent_workers else lambda: None

    def _rewind_streams(self, pass_index: int) -> None:
        """Workers read copies of a stream. Without workers, one that keeps its position must be put back by hand."""
        if self._stream_states[0] == pass_index:
            for stream, state in self._stream_states[1]:
                stream.load_state_dict(deepcopy(state))
            return
        self._stream_states = pass_index, []
        for each in self.dataset.inputs():
            if isinstance(as_source(each.source), StreamSource) and hasattr(each.source, "load_state_dict"):
                with suppress(Exception):  # It has no state, or none before its first record.
                    self._stream_states[1].append((each.source, deepcopy(each.source.state_dict())))

    def batch_of(self, parts: list[Delivery], start: Start) -> Any:
        first = parts[0]
        if first.parts == 1:
            batch, is_pinned = first.batch, first.sender < 0
        else:
            items = [item for part in sorted(parts, key=lambda part: part.part) for item in pickle.loads(part.batch)]
            with seeding.KeepStates(True), torch.device("cpu"):
                seeding.seed_from(*start.seeds, start.replica, first.step)
                batch, is_pinned = collate(items, self.dataset, self._batching), False
        pins = self.loader.pin_memory and not is_pinned and torch.cuda.is_available()
        return torch_private.pin_memory(batch) if pins else batch


def _as_it_is(bundle: Any) -> Any:
    return bundle


def _settings(options: Options, loader: DataLoader[Any]) -> Settings:
    pack, capacity = options.pack, loader.batch_size or 1
    packing, row_size = None, 1
    if isinstance(pack, Blocks):
        packing, capacity, row_size = "blocks", capacity * pack.seq_len, pack.seq_len
    elif pack is not None:
        if capacity != 1:
            raise SetupError("TokenBudget decides how many documents a batch has. Remove batch_size=.")
        packing, capacity, row_size = "budget", pack.max_tokens, pack.max_tokens
    if options.output != "records" and loader.batch_size is None:
        raise SetupError(f"output={options.output!r} makes batches of batch_size rows. Pass batch_size=.")
    return Settings(
        sources=tuple(
            SourceSettings(each.name, describe_key_and_code(each.key), each.weight, options.open(each).shards_itself)
            for each in options.inputs()
        ),
        until=options.until,
        scope=options.scope,
        capacity=capacity,
        row_size=row_size,
        packing=packing,
        drop_last=loader.drop_last,
        max_repeats=options.max_repeats,
        near=options.near,
        audit=options.audit,
        reports_duplicates=options.on_duplicate is not None,
        shuffle_seed=options.seed if options.shuffle else None,
    )
