"""What test_ray.py runs under scripts/isolated.py: `python -m tests.offline.on_ray SCENARIO FOLDER`."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.offline.helpers import contents, edited_texts, write
from torch_dedup import Containing, FileSource
from torch_dedup.cli import main
from torch_dedup.errors import SetupError
from torch_dedup.offline import copy, inputs, near_stage, scan

HEAD = "127.0.0.2:6379"
ROWS = edited_texts()


def write_data(folder):
    # Only the driver cuts the work into tasks, so its own limits decide.
    inputs._LEAST_SPAN_BYTES, inputs._LEAST_STRETCH_ROWS, near_stage._FEW_RECORDS = 1, 170, 0
    names = "a.jsonl", "b.jsonl.gz", "c.jsonl", "d.parquet", "e.jsonl", "f.jsonl"
    return [write(folder / "data" / name, ROWS[75 * n :][:75], group=75) for n, name in enumerate(names)]


def local(folder):
    write_data(folder)
    for name, flags in ("ray", ["--ray", "local"]), ("processes", []):
        assert (
            main(["copy", f"{folder}/data", "-o", f"{folder}/{name}/", "--key", "text", "--threads", "2", *flags]) == 0
        )
    assert contents(folder / "ray") == contents(folder / "processes")


def start_node(folder, address, *options):
    """Each node has its own processes, which all end with the first, and its own disk at `folder / "private"`."""
    boot = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", "--num-cpus=1"]
    ray += [f"--node-ip-address={address}", "--object-store-memory=100000000", *options]
    command = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", boot, folder / "private", *ray]
    # Ray would otherwise take half a minute to give up on a node.
    checks = {"initial_delay_ms": "0", "period_ms": "500", "failure_threshold": "4"}
    environment = {"NODE": address, **{f"RAY_health_check_{name}": value for name, value in checks.items()}}
    node = subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
    assert any("--block" in line for line in node.stdout), f"The node at {address} did not start."
    return node


def two_nodes(folder):
    import ray
    import s3fs
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    ThreadedMotoServer("127.0.0.1", 5000, verbose=False).start()
    options = {"endpoint_url": "http://127.0.0.1:5000", "key": "a", "secret": "b"}
    store = s3fs.S3FileSystem(**options)
    store.mkdir("corpus")
    for path in write_data(folder):
        store.put_file(str(path), f"corpus/raw/{path.name}")
    source = FileSource("s3://corpus/raw", storage_options=options)
    job = {"near": 0.8, "exclude": [Containing([ROWS[20]["text"]]), ROWS[:1]]}
    expected = copy(source, folder / "expected", "text", threads=1, **job)

    (folder / "private").mkdir()
    start_node(folder, "127.0.0.2", "--head", "--port=6379", "--include-dashboard=false")
    second = start_node(folder, "127.0.0.3", f"--address={HEAD}", "--min-worker-port=20000", "--max-worker-port=20099")
    ray.init(HEAD, log_to_driver=False)

    def is_first_time(name):
        first = not (folder / name).exists()
        (folder / name).touch()
        return first

    def key(row):
        """A worker of the head dies. The other node finishes one task, and is killed in its next."""
        node, starts_a_task = os.environ.get("NODE"), row["id"] % 75 == 0
        if node == "127.0.0.2" and is_first_time("worker-died"):
            os.kill(os.getpid(), signal.SIGKILL)
        if node == "127.0.0.3" and starts_a_task and not is_first_time("node-began"):
            (folder / "node-is-busy").touch()
            time.sleep(600)
        while node == "127.0.0.2" and not (folder / "node-is-busy").exists():
            time.sleep(0.05)  # Or the head might do all the work.
        return row["text"]

    def kill_node():
        while not (folder / "node-is-busy").exists():
            time.sleep(0.05)
        second.kill()

    threading.Thread(target=kill_node, daemon=True).start()
    report = copy(source, "s3://corpus/clean/", key, ray=HEAD, **job)
    assert second.poll() == -signal.SIGKILL and (folder / "worker-died").exists()
    assert sorted(node["Alive"] for node in ray.nodes()) == [False, True]
    store.invalidate_cache()
    written = {
        path.removeprefix("corpus/clean/"): data
        for path, data in store.cat("corpus/clean", recursive=True, on_error="omit").items()
    }
    assert written == contents(folder / "expected") and report.near_duplicates == expected.near_duplicates > 0

    assert scan(source, "text", ray=HEAD, scratch="s3://corpus/work") == scan(source, "text", threads=1)
    with pytest.raises(SetupError, match="A worker cannot see"):
        copy(source, folder / "private/out", "text", ray=HEAD)


if __name__ == "__main__":
    if not os.environ.get("TORCH_DEDUP_ISOLATED"):
        sys.exit("Run this under scripts/isolated.py.")
    {"local": local, "two_nodes": two_nodes}[sys.argv[1]](Path(sys.argv[2]))
