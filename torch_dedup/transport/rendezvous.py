"""Brings the ranks together in a gloo group of our own, through the job's Store."""

import resource
import secrets
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_dedup import torch_private
from torch_dedup.errors import PeerError, SetupError

_SPARE_FILES = 1024  # For the rest of the process: the training group, workers, data.


def job_size() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def missing_ranks(ranks: list[int], timeout: float) -> PeerError:
    return PeerError(
        f"Rank {', '.join(map(str, ranks))} did not call iter() on this dedup loader within {timeout:g} s. Every "
        "rank must iterate it, the same number of times. If that rank is only slow, raise `rank_timeout=`."
    )


def join_group(timeout: float) -> Any:
    """All ranks call it, for their loaders in the same order.

    The Store may outlive a launch, and hold its keys. So each rank asks under a random name, and believes only an
    answer to that name. The answer is a new prefix for the group's own keys.
    """
    rank, ranks = job_size()
    _allow_sockets(ranks)
    store = torch_private.prefixed_store("torch_dedup")
    prefix = _admit_ranks(store, ranks, timeout) if rank == 0 else _ask_rank_0(store, rank, timeout)
    # Not `new_group`: that is a collective of the training group, and would shift the numbers of later groups.
    return dist.ProcessGroupGloo(
        torch_private.prefixed_store(f"torch_dedup/{prefix}"), rank, ranks, timedelta(seconds=timeout)
    )


def _admit_ranks(store: Any, ranks: int, timeout: float) -> str:
    prefix, missing = secrets.token_hex(8), list(range(1, ranks))
    for _ in _polls(timeout):
        missing = [rank for rank in missing if not store.check([f"{prefix}/joined/{rank}"])]
        if not missing:
            store.set(f"{prefix}/missing", "")
            return prefix
        for rank in missing:
            if store.check([f"asks/{rank}"]):
                store.set(f"answer/{store.get(f'asks/{rank}').decode()}", prefix)
    store.set(f"{prefix}/missing", " ".join(map(str, missing)))
    raise missing_ranks(missing, timeout)


def _ask_rank_0(store: Any, rank: int, timeout: float) -> str:
    name = secrets.token_hex(8)
    store.set(f"asks/{rank}", name)
    prefix = _wait_for(store, f"answer/{name}", timeout)
    store.set(f"{prefix}/joined/{rank}", "1")
    if missing := _wait_for(store, f"{prefix}/missing", 2 * timeout):
        raise missing_ranks(list(map(int, missing.split())), timeout)
    return prefix


def _wait_for(store: Any, key: str, timeout: float) -> str:
    # The Store's own wait would hold its one connection, which the training group may need meanwhile.
    for _ in _polls(timeout):
        if store.check([key]):
            return str(store.get(key).decode())
    raise missing_ranks([0], timeout)


def _polls(timeout: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + timeout, 0.001
    while time.monotonic() < deadline:
        yield
        time.sleep(pause := min(2 * pause, 0.1))


def _allow_sockets(ranks: int) -> None:
    """gloo opens a socket to every other rank, and the usual limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    wanted = max(soft, _SPARE_FILES) + ranks  # On top of what is allowed now, since each loader has its group.
    if hard != resource.RLIM_INFINITY and hard < 2 * ranks + 64:
        raise SetupError(
            f"This process may open only {hard} files, and {ranks} ranks need a socket each. Raise the hard limit to "
            f"{wanted} or more, with `ulimit -Hn` or the container's settings."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))
