"""The dataset of the inner DataLoader: in each worker it connects, seeds, and runs a `Worker` for every pass."""

import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from torch_dedup import torch_private
from torch_dedup.planning.cursor import Seeds
from torch_dedup.planning.orders import Stop
from torch_dedup.transport.messages import Delivery, Failed, WorkerHello
from torch_dedup.transport.sockets import Address, Client, DirectClient
from torch_dedup.transport.tensors import send_small_tensors_by_value
from torch_dedup.worker import seeding
from torch_dedup.worker.batches import Batching
from torch_dedup.worker.cleanup import leave_nothing_behind
from torch_dedup.worker.options import Options
from torch_dedup.worker.worker import Worker


class WorkerDataset(IterableDataset[list[Delivery]]):
    def __init__(
        self,
        options: Options,
        batching: Batching,
        address: Address,
        generation: int,
        worker_init_fn: Callable[[int], None] | None,
        persistent: bool,
    ) -> None:
        self._options, self._batching, self._address = options, batching, address
        self._generation, self._worker_init_fn, self._persistent = generation, worker_init_fn, persistent
        self._initial_seeds: Seeds | None = None  # As `worker_init_fn` left the generators.

    def __iter__(self) -> Iterator[list[Delivery]]:
        self._generation += 1
        return self._run(self._generation - 1)

    def _run(self, generation: int) -> Iterator[list[Delivery]]:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        if info is not None and self._initial_seeds is None:
            leave_nothing_behind()
            send_small_tensors_by_value()
        try:
            client = (DirectClient if info is None else Client)(self._address)
        except ConnectionError:
            return
        is_exiting = sys.is_finalizing  # By then this module's names may be gone.
        try:
            try:
                client.send(WorkerHello(generation, worker, os.getpid()))
                (welcome, *mail), *more = client.receive()
            except ConnectionError:
                return  # A newer iterator has taken over.
            with seeding.KeepStates(info is None):
                self._seed(seeding.shifted(welcome.start.seeds, worker), welcome.start.pass_index, info)
                running = Worker(self._options, self._batching, client, welcome, worker, workers, info is None)
            yield from running.deliveries([mail, *more])
        except Exception:
            with suppress(ConnectionError):
                client.send(Failed(traceback.format_exc()))
            raise
        finally:
            if not is_exiting():
                with closing(client), suppress(ConnectionError):
                    client.send(Stop())

    def _seed(self, seeds: Seeds, pass_index: int, info: Any) -> None:
        """Seed as a DataLoader would, but from saved seeds, and alike in new and persistent workers."""
        if info is not None:
            if self._initial_seeds is None:
                first = seeding.for_pass(seeds, 0 if self._persistent else pass_index)
                seeding.seed_all(first)
                # So that `worker_init_fn` finds the user's source at `get_worker_info().dataset.source`.
                torch_private.set_worker_info(info, seed=first[2], dataset=self._options)
                # Here and not in the DataLoader, so that the coordinator hears of it if it raises.
                if self._worker_init_fn is not None:
                    self._worker_init_fn(info.id)
                self._initial_seeds = random.getrandbits(32), int(np.random.randint(2**31)), torch.initial_seed()
            torch_private.set_worker_info(info, seed=seeding.for_pass(seeds, pass_index)[2])
        seeding.seed_all(seeding.for_pass(self._initial_seeds or seeds, pass_index))
