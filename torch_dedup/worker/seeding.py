"""The global random generators, handled so that a source and a transform each see a stream of their own.

Neither then depends on how far the other has run, which timing and a resume both change.
"""

import random
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from torch_dedup.planning.cursor import Seeds

States = tuple[Any, ...]

_ODD = 0x9E3779B1


def draw_seeds(generator: torch.Generator | None = None) -> Seeds:
    """One from each generator, so that ranks which seeded one of them alike stay alike in it."""
    drawn = int(torch.randint(2**31, (), generator=generator, device="cpu"))
    if generator is not None:
        return drawn, drawn, drawn
    return random.getrandbits(31), int(np.random.randint(2**31)), drawn


def shifted(seeds: Seeds, by: int) -> Seeds:
    python, numpy, torch_seed = ((seed + by) % 2**32 for seed in seeds)
    return python, numpy, torch_seed


def for_pass(seeds: Seeds, pass_index: int) -> Seeds:
    # An offset keeps the distance between workers' seeds, which some sources use to find a common one.
    return shifted(seeds, pass_index * _ODD)


def seed_all(seeds: Seeds) -> None:
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch.default_generator.manual_seed(seeds[2])


def seed_from(*numbers: int) -> None:
    number = xxh3_64_intdigest(str(numbers).encode())
    seed_all((number, number >> 32, number % 2**32))


def get_states() -> States:
    return random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()


def set_states(states: States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.default_generator.set_state(states[2])


class KeepStates:
    """Puts the generators back as they were, if `active`: in the training process they are the model's too."""

    def __init__(self, active: bool) -> None:
        self._active = active

    def __enter__(self) -> None:
        if self._active:
            self._states = get_states()

    def __exit__(self, *_: object) -> None:
        if self._active:
            set_states(self._states)
