"""Tells whether the worker that claimed a copy is still at it.

A wrong answer costs time or a spare copy, and never a file: the conditional writes see to that.
"""

import json
import os
import time
from contextlib import suppress
from threading import Event, Thread

from torch_dedup.files.catalogs.base import Catalog

BEAT_SECONDS = 3.0
SILENT_SECONDS = 20.0


class Heartbeat:
    def __init__(self, catalog: Catalog) -> None:
        self.worker = os.urandom(12).hex()
        self._catalog = catalog
        self._done = Event()
        self._thread = Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> None:
        self._beat(time.time())
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        with suppress(Exception):  # The others then wait out the silence.
            self._beat(0)

    def _keep_beating(self) -> None:
        while not self._done.wait(BEAT_SECONDS):
            with suppress(Exception):  # A catalog that stays down fails the job itself.
                self._beat(time.time())

    def _beat(self, now: float) -> None:
        key = f"worker/{self.worker}"
        beat = json.dumps({"time": now, "host": os.uname().nodename, "pid": os.getpid()})
        self._catalog.swap(key, self._catalog.read(key), beat)

    def is_alive(self, worker: str | None) -> bool:
        if worker == self.worker:
            return True
        text = self._catalog.read(f"worker/{worker}") if worker else None
        if text is None:
            return False
        beat = json.loads(text)
        if beat["host"] == os.uname().nodename:
            try:
                os.kill(beat["pid"], 0)
            except ProcessLookupError:
                return False
            except PermissionError:
                pass
        return bool(abs(time.time() - beat["time"]) < SILENT_SECONDS)
