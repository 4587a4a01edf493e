import hashlib
import json
import os
import random
import subprocess
import sys
import uuid
from pathlib import Path

import boto3
from botocore.config import Config

from torch_dedup.cli import main

PREFIX = 16 * 1024


def noise(size, seed=0):
    return random.Random(f"{size}/{seed}").randbytes(size)


def sample_tree():
    """12 files and 7 contents, among them some that only their first or their last byte tells apart."""
    big = noise(PREFIX + 100)
    return {
        "a/big.bin": big,
        "b/big copy.bin": big,
        "b/deep/big.bin": big,
        "a/other-end.bin": big[:-1] + bytes([big[-1] ^ 1]),
        "a/other-start.bin": bytes([big[0] ^ 1]) + big[1:],
        "lonely.bin": noise(777),
        "small.txt": b"small",
        "b/sm\u00e4ll.txt": b"small",
        "a/small.txt": b"SMALL",
        "empty": b"",
        "a/empty": b"",
        "b/empty": b"",
    }


def expected_groups(files):
    by_content = {}
    for name, data in files.items():
        by_content.setdefault(data, []).append(name)
    return sorted(sorted(names) for names in by_content.values() if len(names) > 1)


def found_groups(report, place):
    return sorted(sorted(name[len(place.url) + 1 :] for name in group.locations) for group in report.groups())


def crc64_twin(data):
    """Other bytes of the same length, prefix and CRC64NVME: adding the polynomial changes no CRC."""
    polynomial = (0x9A6C9329AC4BC9B5 << 1 | 1).to_bytes(9, "little")
    return data[:-9] + bytes(a ^ b for a, b in zip(data[-9:], polynomial, strict=True))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Folder:
    def __init__(self, path):
        self.path = Path(os.path.realpath(path))
        self.url = str(self.path)

    def put(self, files, **_):
        for name, data in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(data)
        return self

    def delete(self, name):
        (self.path / name).unlink()

    def everything(self):
        paths = (path for path in self.path.rglob("*") if path.is_file() and not path.is_symlink())
        return {str(path.relative_to(self.path)): path.read_bytes() for path in paths}


class Bucket:
    """A prefix in a new bucket."""

    def __init__(self):
        self.name = f"b{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}/data"
        self.client = s3_client()
        self.client.create_bucket(Bucket=self.name)

    def put(self, files, **options):
        for name, data in files.items():
            self.client.put_object(Bucket=self.name, Key=f"data/{name}", Body=data, **options)
        return self

    def put_in_parts(self, name, data, part_bytes, algorithm=None, **options):
        address = {"Bucket": self.name, "Key": f"data/{name}"}
        asked = {"ChecksumAlgorithm": algorithm} if algorithm else {}
        address["UploadId"] = self.client.create_multipart_upload(**address, **asked, **options)["UploadId"]
        parts = []
        for number, start in enumerate(range(0, len(data), part_bytes), 1):
            answer = self.client.upload_part(
                **address, **asked, PartNumber=number, Body=data[start : start + part_bytes]
            )
            parts.append(
                {"PartNumber": number} | {k: answer[k] for k in ("ETag", f"Checksum{algorithm}") if k in answer}
            )
        self.client.complete_multipart_upload(**address, MultipartUpload={"Parts": parts})

    def head(self, name):
        return self.client.head_object(Bucket=self.name, Key=f"data/{name}", ChecksumMode="ENABLED")

    def delete(self, name):
        self.client.delete_object(Bucket=self.name, Key=f"data/{name}")

    def keys(self):
        return [item["Key"] for item in self.client.list_objects_v2(Bucket=self.name).get("Contents", ())]

    def everything(self):
        return {
            key.removeprefix("data/"): self.client.get_object(Bucket=self.name, Key=key)["Body"].read()
            for key in self.keys()
        }


_clients = {}


def s3_client():
    """It sends no checksum unless asked to."""
    key = os.environ["AWS_ENDPOINT_URL"], os.environ["AWS_ACCESS_KEY_ID"]
    if key not in _clients:
        config = Config(request_checksum_calculation="when_required", response_checksum_validation="when_required")
        _clients[key] = boto3.Session().client("s3", config=config)
    return _clients[key]


def copies(place):
    """The files at a destination, without our records."""
    records = (".torch-dedup/id", ".torch-dedup/manifests/")
    return {name: data for name, data in place.everything().items() if not name.startswith(records)}


def references(place):
    """Each location's content, by a reading of the manifest that shares no code with the package."""
    held = place.everything()
    latest = {}
    for name in sorted(name for name in held if name.startswith(".torch-dedup/manifests/")):
        latest |= {
            line["location"]: line["copy"] for line in map(json.loads, held[name].splitlines()) if "copy" in line
        }
    return {location: held[path] for location, path in latest.items()}


def assert_migrated(files, source, destination):
    assert references(destination) == {f"{source.url}/{name}": data for name, data in files.items()}
    assert sorted(copies(destination).values()) == sorted(set(files.values()))


def command(capsys, *arguments):
    status = main(["files", *map(str, arguments)])
    return status, *capsys.readouterr()


def start(*arguments, before=""):
    """The command in a process of its own, after some Python."""
    code = f"{before}\nimport sys\nfrom torch_dedup.cli import main\nsys.exit(main(['files', *sys.argv[1:]]))"
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
