"""Seeded inputs, and a stopwatch that gives each contender the same chances."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa


def texts(count: int, size: int, duplicates: float = 0.0, seed: int = 0) -> pa.Array:
    """`count` texts of `size` bytes, of which that share repeat another."""
    rng = np.random.default_rng(seed)
    distinct = max(1, round(count * (1 - duplicates)))
    letters = rng.integers(ord("a"), ord("z") + 1, distinct * size, np.uint8)
    letters[3::7] = ord(" ")
    buffers = [None, pa.py_buffer(np.arange(distinct + 1) * size), pa.py_buffer(letters)]
    rows = np.concatenate([np.arange(distinct), rng.integers(distinct, size=count - distinct)])
    return pa.Array.from_buffers(pa.large_string(), distinct, buffers).take(rng.permutation(rows))


def race(
    *contenders: Callable[[], Any], rounds: int = 3, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """The least time of each, in alternating runs."""
    best = [float("inf")] * len(contenders)
    for _ in range(rounds):
        for place, contender in enumerate(contenders):
            started = clock()
            contender()
            best[place] = min(best[place], clock() - started)
    return best
