import json
from pathlib import Path

import numpy as np

from torch_dedup.log.checkpoints import pack_state
from torch_dedup.wal import Log

KEY = 'field "text"'


def u64(*values):
    return np.array(values, np.uint64)


def entries(log, first_pass=0):
    """(pass, step, digest) for each digest."""
    return [
        (block.pass_index, step, digest)
        for block in log.read(first_pass)
        for step, digest in zip(block.steps.tolist(), block.digests.tolist(), strict=True)
    ]


def write(log, steps, pass_index=0, size=3):
    """Appends these steps, and returns their entries."""
    written = []
    for step in steps:
        digests = np.random.default_rng([pass_index, step]).integers(0, 2**64, size, np.uint64)
        log.append(pass_index, step, digests)
        written += [(pass_index, step, digest) for digest in digests.tolist()]
    return written


def resume(snapshot, directory=None, **options):
    return Log.resume(snapshot, directory=directory, key=KEY, **options)


def segments(folder):
    return sorted(Path(folder).glob("*.meta.dedup"))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def state(log, embed=False, **cursor):
    return pack_state(json.dumps(cursor), log.snapshot(embed))


def save(path, log, embed=False, **cursor):
    import torch

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": {"w": torch.ones(2)}, "data": [state(log, embed, **cursor)]}, path)
    return path
