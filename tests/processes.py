"""Runs functions as the ranks of a job, in real processes that can be killed."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Forking from a server that has done the imports makes a launch take a tenth of a second instead of five.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.probe", "tests.probe_hugging_face", "torch._dynamo", "tests.warm_kernels"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _rank_main(function, arguments, environment, output):
    os.setsid()
    os.environ.update(environment)
    tempfile.tempdir = None
    multiprocessing.current_process()._config.pop("tempdir", None)
    multiprocessing.set_start_method("fork", force=True)
    with open(output, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    function(*arguments)


class Job:
    def __init__(self, function, *arguments, ranks=1, **environment):
        self._folder = tempfile.TemporaryDirectory()
        environment = {**os.environ, **environment}
        environment.pop("PL_GLOBAL_SEED", None)
        if ranks > 1:
            environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(ranks))
        self.processes = []
        for rank in range(ranks):
            own = {**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else environment
            output = f"{self._folder.name}/{rank}"
            self.processes.append(_context.Process(target=_rank_main, args=(function, arguments, own, output)))
            self.processes[-1].start()

    def output(self, rank=None):
        paths = sorted(Path(self._folder.name).glob("*" if rank is None else str(rank)))
        return "\n".join(path.read_text(errors="replace") for path in paths)

    def members(self):
        """The live ranks, and every process that they started."""
        sessions, found = {process.pid for process in self.processes}, []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill(self):
        for process in self.members():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)

    def wait(self, seconds=120):
        """The ranks' exit codes. Fails if a process hangs or is left behind."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        while (left := self.members()) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.kill()
        assert not left, f"Still running: {left}\n{self.output()}"
        return [process.exitcode for process in self.processes]

    def succeed(self):
        assert not any(self.wait()), self.output()
        return self
