"""Keeps a kill from leaving a worker or its files behind."""

import multiprocessing
import multiprocessing.connection
import os
import secrets
import sys
import threading


def leave_nothing_behind() -> None:
    """Call in a DataLoader worker."""
    threading.Thread(target=_exit_with_parent, name="dedup watchdog", daemon=True).start()
    if sys.platform == "linux":
        # Tensors are passed through a socket that `multiprocessing` would put in a temporary folder. Its
        # clients are authenticated, so an abstract name, which needs no cleaning up, is as safe.
        multiprocessing.connection.arbitrary_address = _abstract_address  # type: ignore[attr-defined]


def _abstract_address(family: str) -> str | tuple[str, int]:
    return f"\0dedup-{secrets.token_hex(8)}" if family == "AF_UNIX" else ("localhost", 0)


def _exit_with_parent() -> None:
    # torch looks only between batches, and can then block for ever on a queue that no one reads. Meanwhile the
    # worker's copies of the dead rank's sockets would hide that death from the other ranks.
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    while parent is not None and parent.is_alive() and os.getppid() == parent_id:
        parent.join(0.5)
    if parent is not None:
        os._exit(1)
