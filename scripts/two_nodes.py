"""Run one job as two nodes that share neither a network stack nor a disk, kill one, resume, and check the weights.

    sudo .venv/bin/python scripts/two_nodes.py

Needs Linux, root and iproute2. The nodes are network namespaces, joined by a veth pair and connected to nothing else.
Each has its own folder mounted at the same path, which hides the other's. The model has one weight a record, which
counts how often it was trained on that record.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

DISTINCT, SAVE_EVERY, KILL_AFTER = 4000, 25, 60
NAMESPACES = [f"torch-dedup-{os.getpid()}-{node}" for node in range(2)]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # Reserved for examples.
PATIENCE = 180


def write_data(root: Path) -> list[int]:
    """The nodes' records overlap, and node 1 has far fewer, so node 0 must send it batches."""
    draw = random.Random(0)
    shares = [draw.choices(range(DISTINCT), k=6000), draw.choices(range(DISTINCT), k=1500)]
    for node, records in enumerate(shares):
        (root / f"node-{node}").mkdir()
        (root / f"node-{node}" / "records.json").write_text(json.dumps(records))
    return shares[0] + shares[1]


def train() -> None:
    """One node's rank. Its disk is the working directory."""
    import torch
    import torch.distributed as dist

    from torch_dedup import DedupDataLoader, DedupIterableDataset

    def own_records() -> list[int]:
        worker = torch.utils.data.get_worker_info()
        return json.loads(Path("records.json").read_text())[worker.id :: worker.num_workers]

    torch.multiprocessing.set_start_method("fork")
    dist.init_process_group("gloo")
    leader, step = dist.get_rank() == 0, 0
    loader = DedupDataLoader(DedupIterableDataset(own_records), batch_size=8, num_workers=2, wal_dir="dedup")
    counter = torch.nn.Embedding.from_pretrained(torch.zeros(DISTINCT, 1), freeze=False)
    model = torch.nn.parallel.DistributedDataParallel(counter)
    optimizer = torch.optim.SGD(model.parameters(), lr=dist.get_world_size())  # DDP averages the gradients.

    saved = [torch.load("last.pt") if Path("last.pt").exists() else None]
    dist.broadcast_object_list(saved)
    if state := saved[0]:
        model.load_state_dict(state["model"])
        loader.load_state_dict(state["data"])
        step = state["step"]
    first_step = step
    for batch in loader:
        optimizer.zero_grad()
        (-model(batch).sum()).backward()
        optimizer.step()
        loader.commit()
        step += 1
        if leader and step % SAVE_EVERY == 0:
            torch.save({"model": model.state_dict(), "data": loader.state_dict(), "step": step}, "next.pt")
            os.replace("next.pt", "last.pt")
        if step == KILL_AFTER:
            Path("under-way").touch()
        time.sleep(0.01)  # A step of a larger model.
    sees = [name for name in ("records.json", "last.pt", "dedup") if Path(name).exists()]
    result = {"steps": [first_step, step], "weights": counter.weight.flatten().tolist(), "sees": sees}
    Path("result.json").write_text(json.dumps(result | loader.stats._asdict()))
    dist.destroy_process_group()


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def network() -> Iterator[None]:
    with ExitStack() as cleanup:
        for name in NAMESPACES:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {NAMESPACES[0]} link add eth0 type veth peer name eth0 netns {NAMESPACES[1]}")
        for name, address in zip(NAMESPACES, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield


def kill(node: subprocess.Popen[bytes]) -> None:
    """The rank and its workers."""
    if node.poll() is None:
        os.killpg(node.pid, signal.SIGKILL)
        node.wait()


@contextmanager
def job(root: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    # `ip netns exec` also makes a mount namespace, so these mounts are the node's own, and end with it.
    boot = 'mount --bind "$1/node-$RANK" "$1" && mount -t tmpfs tmpfs /dev/shm && cd "$1" && exec "$2" "$3" --node'
    shared = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "eth0"}
    with ExitStack() as cleanup:
        nodes = []
        for rank, name in enumerate(NAMESPACES):
            command = [
                "ip",
                "netns",
                "exec",
                name,
                "sh",
                "-c",
                boot,
                "sh",
                root,
                sys.executable,
                Path(__file__).resolve(),
            ]
            environment = {**os.environ, **shared, "RANK": str(rank), "TMPDIR": str(root), "OMP_NUM_THREADS": "1"}
            log = cleanup.enter_context(open(root / f"{rank}.log", "w"))
            nodes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True))
            cleanup.callback(kill, nodes[-1])
        yield nodes


def require(condition: bool, problem: str, root: Path) -> None:
    if not condition:
        sys.exit("".join(log.read_text() for log in sorted(root.glob("*.log"))) + f"FAILED: {problem}")


def crash(root: Path) -> None:
    with job(root) as (survivor, victim):
        deadline = time.monotonic() + PATIENCE
        while not (root / "node-1" / "under-way").exists():
            running = survivor.poll() is None and victim.poll() is None
            require(running and time.monotonic() < deadline, "the job did not get under way.", root)
            time.sleep(0.01)
        kill(victim)
        killed_at = time.monotonic()
        print(f"Killed node 1 with SIGKILL, after step {KILL_AFTER}.")
        require(survivor.wait(PATIENCE) != 0, "node 0 did not notice.", root)
    print(f"Node 0 exited {time.monotonic() - killed_at:.1f} s later, saying:")
    for line in (root / "0.log").read_text().splitlines():
        if "Rank 1" in line or "Error:" in line:
            print(f"    {line}")


def resume(root: Path, records: list[int]) -> None:
    with job(root) as nodes:
        require(not any(node.wait(PATIENCE) for node in nodes), "the resumed job failed.", root)
    results = [json.loads((root / f"node-{node}" / "result.json").read_text()) for node in range(2)]
    for node, result in enumerate(results):
        print("Node {} resumed at step {} and ended at step {}.".format(node, *result["steps"]), end=" ")
        print(f"Its disk has: {', '.join(result['sees'])}")
    result, distinct = results[0], set(records)
    surplus = [round(weight) - (record in distinct) for record, weight in enumerate(result["weights"])]
    lost, again = sum(count < 0 for count in surplus), sum(count for count in surplus if count > 0)
    print(f"{result['records']} records read, {result['duplicates']} duplicates dropped.")
    print(f"From the weights: {sum(map(bool, result['weights']))} records trained on, {lost} lost, {again} repeated.")
    print(f"The loader reports {result['repeated']} repeated, to give each node a batch in the last step.")
    require(result["weights"] == results[1]["weights"], "the nodes' weights differ.", root)
    require((lost, again) == (0, result["repeated"]), "the weights disagree with a Python set of the records.", root)
    require((result["records"], result["unique"]) == (len(records), len(distinct)), "the counts are wrong.", root)


def main() -> None:
    if os.geteuid() != 0 or not shutil.which("ip"):
        sys.exit("Network namespaces need root and the `ip` command. Install iproute2, and run this with sudo.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that it cleans up.
    with tempfile.TemporaryDirectory() as folder, network():
        records = write_data(Path(folder))
        print(f"Training on two nodes, {' and '.join(ADDRESSES)}, with 2 workers each.", flush=True)
        crash(Path(folder))
        resume(Path(folder), records)


if __name__ == "__main__":
    train() if sys.argv[1:] == ["--node"] else main()
