"""Messages between ranks, on a gloo group of our own."""

import pickle
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from torch_dedup.errors import PeerError
from torch_dedup.transport import tensors
from torch_dedup.transport.rendezvous import join_group

_FIRST_BYTES = 1 << 16  # A message's length and start; gloo must know the size of the rest beforehand.
_HEARTBEAT, _GOODBYE = -1, -2
_GOODBYE_SECONDS = 20


class Link:
    """Sends never block. `heard(peer, message)` and `lost(peer, error, in_good_order)` run on other threads."""

    def __init__(
        self, timeout: float, heard: Callable[[int, Any], None], lost: Callable[[int, PeerError, bool], None]
    ) -> None:
        self._group = join_group(timeout)
        self._timeout, self._heard, self._lost = timeout, heard, lost
        self._outboxes: dict[int, SimpleQueue[bytes | int]] = {}
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        _open_links.add(self)

    @property
    def peers(self) -> set[int]:
        with self._lock:
            return set(self._outboxes)

    def connect(self, peer: int) -> SimpleQueue[bytes | int]:
        """Both ranks must do this."""
        with self._lock:
            if peer not in self._outboxes:
                self._outboxes[peer] = SimpleQueue()
                for work in (self._write, self._read):
                    self._threads.append(threading.Thread(target=work, args=(peer,), name="dedup link", daemon=True))
                    self._threads[-1].start()
            return self._outboxes[peer]

    def send(self, peer: int, message: Any) -> None:
        self.connect(peer).put(tensors.dumps(message))

    def _write(self, peer: int) -> None:
        item: bytes | int = _HEARTBEAT
        while item != _GOODBYE:
            try:
                item = self._outboxes[peer].get(timeout=min(5.0, self._timeout / 4))
            except Empty:
                item = _HEARTBEAT
            length, data = (item, b"") if isinstance(item, int) else (len(item), item)
            framed = bytearray(length.to_bytes(8, "little", signed=True)) + data
            try:
                for piece in torch.frombuffer(framed, dtype=torch.uint8).tensor_split([_FIRST_BYTES]):
                    if len(piece):
                        self._group.send([piece], peer, 0).wait()
            except RuntimeError:
                return  # The reader meets the same fault, and reports it.

    def _read(self, peer: int) -> None:
        first = torch.empty(_FIRST_BYTES, dtype=torch.uint8, device="cpu")
        while True:
            waiting_since = time.monotonic()
            try:
                self._group.recv([first], peer, 0).wait()
                length = int(first.numpy()[:8].view("<i8")[0])
                data = first.numpy()[8 : 8 + max(0, length)]
                if length > len(data):
                    rest = torch.empty(length - len(data), dtype=torch.uint8, device="cpu")
                    self._group.recv([rest], peer, 0).wait()
                    data = np.concatenate([data, rest.numpy()])
            except RuntimeError:
                silent = time.monotonic() - waiting_since >= self._timeout
                what = f"has been silent for {self._timeout:g} s" if silent else "died or lost its connection"
                self._leave(peer, f"Rank {peer} {what}. Launch again to resume from the last checkpoint.", False)
                return
            if length == _GOODBYE:
                self._leave(peer, f"Rank {peer} has exited, but this rank wants more batches.", True)
                return
            if length != _HEARTBEAT:
                try:
                    self._heard(peer, pickle.loads(data.data))
                except Exception as error:
                    self._lost(peer, PeerError(f"A batch from rank {peer} cannot be unpickled: {error!r}"), False)

    def _leave(self, peer: int, reason: str, in_good_order: bool) -> None:
        self._outboxes[peer].put(_GOODBYE)
        self._lost(peer, PeerError(reason), in_good_order)

    def close(self) -> None:
        """Deliver what was sent, and part. A thread still inside gloo at exit would abort the process."""
        for outbox in list(self._outboxes.values()):
            outbox.put(_GOODBYE)
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        if not any(thread.is_alive() for thread in self._threads):
            self._group = None
            _open_links.discard(self)


# A forked worker that collected a gloo group as garbage would crash on the threads that it did not inherit.
_open_links: set[Link] = set()
