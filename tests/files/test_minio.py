"""MinIO checks the checksums that it is sent, which moto does not."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest

from tests.files.helpers import Bucket, assert_migrated, noise, sample_tree
from torch_dedup.files import migrate, restore, scan, signature, verify
from torch_dedup.files.signatures import ALGORITHMS

pytestmark = pytest.mark.skipif(not shutil.which("minio"), reason="there is no `minio` on PATH")


@pytest.fixture
def minio(tmp_path, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    keys = {"MINIO_ROOT_USER": "testing", "MINIO_ROOT_PASSWORD": "testing-testing", "HOME": str(tmp_path)}
    arguments = ["minio", "server", "--quiet", "--address", address, tmp_path / "minio"]
    server = subprocess.Popen(arguments, env=os.environ | settings | keys, stdout=subprocess.DEVNULL)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["MINIO_ROOT_PASSWORD"])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        while server.poll() is None:
            with suppress(OSError), direct.open(f"http://{address}/minio/health/cluster"):
                break
            time.sleep(0.1)
        yield
    finally:
        server.kill()
        server.wait()


def test_files_go_up_across_and_back_through_minio(minio, place):
    large = noise(11 << 20)
    local = place().put({"small": b"123456789", "large": large})
    for algorithm in ALGORITHMS:
        bucket = Bucket()
        assert not list(migrate(local.url, bucket.url, algorithm=algorithm).skipped)
        for name in ("small", "large"):
            assert signature(f"{bucket.url}/{name}", algorithm) == signature(local.path / name, algorithm)
        assert not list(verify(bucket.url).problems)

    odd = {"new\nline+ %20": b"odd"}
    files = sample_tree() | odd | {"whole": large, "parts/crc32": large, "parts/crc64": large, "parts/own": large[1:]}
    source, destination = Bucket().put(sample_tree(), ChecksumAlgorithm="CRC64NVME"), Bucket()
    source.put(odd | {"whole": large}).put_in_parts("parts/crc32", large, 5 << 20, "CRC32")
    source.put_in_parts("parts/crc64", large, 6 << 20, "CRC64NVME")
    source.put_in_parts("parts/own", large[1:], 5 << 20)
    assert scan(f"{source.url}/b", trust_crc64=True, catalog=local.path / "trusting").bytes_read == 0
    report = migrate(source.url, destination.url)
    assert (report.copied, list(report.skipped)) == (10, [])
    assert_migrated(files, source, destination)
    assert migrate(source.url, destination.url).bytes_read == 0
    assert not list(verify(destination.url, source=source.url).problems)
    for target in (place(), Bucket()):
        assert not list(restore(destination.url, target.url).skipped)
        assert target.everything() == files

    trusting = Bucket()
    report = migrate(f"{source.url}/parts/crc64", trusting.url, trust_crc64=True, catalog=local.path / "other")
    assert (report.copied, report.bytes_read) == (1, 0)
