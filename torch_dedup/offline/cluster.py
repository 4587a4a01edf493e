"""The executor that runs tasks on Ray, which schedules them and retries those whose worker or node has died."""

import logging
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pickle import PicklingError
from typing import Any

from torch_dedup.errors import PeerError, SetupError

_RETRIES = 10


@contextmanager
def connect(address: str, cores: int) -> Iterator[None]:
    """`cores` is the size of the cluster that the address "local" starts. A caller's connection is used as it is."""
    try:
        import ray
    except ImportError as error:
        raise SetupError("ray= needs Ray: pip install ray.") from error
    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    options: dict[str, Any] = {"num_cpus": cores, "include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise SetupError(f"Ray cannot be reached at {address}: {error} Check ray=.") from error
    try:
        yield
    finally:
        ray.shutdown()


def run_on_ray(function: Callable[[Any], Any], items: Sequence[Any]) -> Generator[Any, None, None]:
    """Each item's result, in order."""
    import ray

    try:
        # As bytes, because Ray would hand its arrays to the workers as read-only views.
        shared = ray.put(ray.cloudpickle.dumps(function))
    except (TypeError, PicklingError) as error:
        raise SetupError(f"With ray=, the key must be picklable, with all that it uses: {error}") from error
    remote = ray.remote(max_retries=_RETRIES)(_call)
    # In a list, the reference reaches the task unresolved.
    pending = [remote.remote([shared], item) for item in items][::-1]
    try:
        while pending:
            yield ray.get(pending.pop())
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise PeerError(f"Ray gave up on a task: {error} The same command goes on from here.") from error
    finally:
        for reference in pending:
            ray.cancel(reference, force=True)


def _call(shared: list[Any], item: Any) -> Any:
    return _fetch(shared[0])(item)


@lru_cache(maxsize=1)
def _fetch(reference: Any) -> Any:
    """A stage's function may hold large tables, so a worker unpickles it once."""
    import ray

    return ray.cloudpickle.loads(ray.get(reference))
