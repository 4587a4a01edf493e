"""Whole-file scans: a local tree beside fclones and jdupes, and the requests that a bucket takes."""

import json
import logging
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from benchmarks.report import Row, main

PEERS = {
    "fclones --hash-fn sha256": ["fclones", "group", "--hash-fn", "sha256"],
    "fclones": ["fclones", "group"],
    "jdupes": ["jdupes", "--recurse", "--quiet"],
}


def make_tree(root: Path, files: int) -> int:
    """Log-normal sizes with a mean of 100 kB. A quarter of the files repeat another. Gives the bytes."""
    rng = random.Random(0)
    noise = rng.randbytes(16 << 20)
    sizes = [min(int(rng.lognormvariate(math.log(100_000) - 0.5, 1)) + 16, len(noise)) for _ in range(files)]
    distinct = files - files // 4
    contents = [*range(distinct), *(rng.randrange(distinct) for _ in range(files - distinct))]
    rng.shuffle(contents)
    for index, content in enumerate(contents):
        path = root / f"{index // 1000:02}" / f"{index // 100 % 10}" / f"{index:05}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.to_bytes(8) + noise[: sizes[content] - 8])
    os.sync()
    return sum(sizes[content] for content in contents)


def evict(root: Path) -> None:
    """Drops the files' contents from the page cache. Their folders and inodes stay cached."""
    for path in root.rglob("*.bin"):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def timed(command: list[str]) -> tuple[float, str]:
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        subprocess.run(command, stdout=output, stderr=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - start
        output.seek(0)
        return seconds, output.read()


def local_rows(folder: Path, files: int) -> Iterator[Row]:
    tree = folder / "tree"
    size = make_tree(tree, files)
    peers = {name: command for name, command in PEERS.items() if shutil.which(command[0])}
    for cache, repeats in (("warm", 5), ("cold", 1)) if hasattr(os, "posix_fadvise") else (("warm", 5),):
        best: dict[str, float] = {}
        for repeat in range(repeats):
            catalog = str(folder / f"{cache}-{repeat}.sqlite")
            ours = [sys.executable, "-m", "torch_dedup", "files", "scan", "--json", "--catalog", catalog]
            found = set()
            for name, command in ({"first": ours, "second": ours} | peers).items():
                if cache == "cold":
                    evict(tree)
                seconds, output = timed([*command, str(tree)])
                best[name] = min(seconds, best.get(name, math.inf))
                found.add(output.count(".bin"))
                if command is ours and json.loads(output)["duplicates"] != files // 4:
                    raise AssertionError("The scan missed duplicates.")
            if len(found) > 1:
                raise AssertionError(f"The programs disagree on the number of files in groups: {found}")
        shown = ", ".join(f"{name} {best[name]:.2f} s" if name in best else f"{name} not installed" for name in PEERS)
        lead = best.get("fclones --hash-fn sha256", math.nan) / best["first"]
        yield Row(
            f"scan {files:,} files, {size / 1e9:.1f} GB, {cache} page cache, whole command",
            f"{best['first']:.2f} s",
            shown,
            "no peer" if math.isnan(lead) else f"{lead:.2f}x",
            "1x fclones --hash-fn sha256",
            None if math.isnan(lead) else lead >= 1,
        )
        gain = best["first"] / best["second"]
        yield Row(f"second scan, {cache}", f"{best['second']:.2f} s", "", f"{gain:.1f}x", "5x the first", gain >= 5)


@contextmanager
def counting_s3() -> Iterator[Counter[str]]:
    """moto on loopback, and a count of its requests and of the objects' bytes that it sent."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    application, lock, counts = DomainDispatcherApplication(create_backend_app), threading.Lock(), Counter[str]()

    def counted(environ, start_response):
        with lock:
            body = list(application(environ, start_response))
            kind = "LIST" if "list-type" in environ["QUERY_STRING"] else environ["REQUEST_METHOD"]
            counts.update({kind: 1, f"{kind} {environ['PATH_INFO']}": 1})
            counts["bytes"] += sum(map(len, body)) if kind == "GET" else 0
            return body

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, counted, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
    }
    try:
        with patch.dict(os.environ, environment, clear=True):
            yield counts
    finally:
        server.shutdown()


def s3_rows(folder: Path, objects: int) -> Iterator[Row]:
    import boto3

    from torch_dedup.files import scan

    total = make_tree(folder / "objects", objects)
    sizes = {path.name: path.stat().st_size for path in (folder / "objects").rglob("*.bin")}
    shared = Counter(sizes.values())
    with counting_s3() as counts:
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="bench")
        for path in (folder / "objects").rglob("*.bin"):
            client.put_object(Bucket="bench", Key=path.name, Body=path.read_bytes(), ChecksumAlgorithm="CRC64NVME")
        for work, catalog, trust in (
            ("--trust-crc64", "trusting", True),
            ("default", "default", False),
            ("second scan", "default", False),
        ):
            counts.clear()
            if scan("s3://bench", catalog=folder / catalog, trust_crc64=trust).duplicates != objects // 4:
                raise AssertionError("The scan missed duplicates.")
            heads = {name: counts[f"HEAD /bench/{name}"] for name in sizes}
            most, lone = max(heads.values()), sum(heads[name] for name in sizes if shared[sizes[name]] == 1)
            yield Row(
                f"scan {objects:,} objects, {total / 1e6:.0f} MB, on moto, {work}",
                f"{counts['LIST']} LIST, {counts['HEAD']} HEAD, {counts['GET']} GET, {counts['bytes'] / 1e6:.1f} MB",
                "",
                f"at most {most} HEAD an object, {lone} for unique sizes",
                "at most 1, none for unique sizes, no download" if trust else "",
                (most <= 1 and not lone and not counts["GET"]) if trust else None,
            )


def run(scale: float) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        return [*local_rows(folder, max(8, int(20_000 * scale))), *s3_rows(folder, max(8, int(400 * scale)))]


if __name__ == "__main__":
    main(run)
