import uuid

import pytest

from tests.wal.disk import Disk
from torch_dedup.log import storage, writers


@pytest.fixture
def disk(tmp_path, monkeypatch):
    (tmp_path / "disk").mkdir()
    disk = Disk(tmp_path.resolve() / "disk")
    monkeypatch.setattr(writers, "os", disk)
    monkeypatch.setattr(storage, "os", disk)
    return disk


@pytest.fixture(params=["memory", "disk", "object store"])
def directory(request, tmp_path):
    places = {"memory": None, "disk": tmp_path / "dedup", "object store": f"memory://{uuid.uuid4()}/dedup"}
    return places[request.param]
