import io
import uuid

import fsspec
import pytest

from tests.wal.helpers import KEY, entries, resume, state, write
from torch_dedup.errors import LogError
from torch_dedup.log import log as log_module
from torch_dedup.log.storage import Folder
from torch_dedup.wal import Log, info, is_history, open_history, prune, verify


@pytest.fixture
def s3(aws_endpoint, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": aws_endpoint})
    return fsspec.filesystem("s3")


@pytest.fixture
def run(s3):
    bucket = f"log-{uuid.uuid4()}"
    s3.mkdir(bucket)
    return f"s3://{bucket}/run"


def upload(s3, path, log):
    import torch

    torch.save({"data": state(log)}, file := io.BytesIO())
    s3.pipe_file(path, file.getvalue())


def test_each_snapshot_seals_one_object_and_any_of_them_resumes(s3, run, tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "EMBED_BYTES", 0)
    log, written, saved = Log(f"{run}/dedup", KEY), [], []
    for step in range(10):
        written += write(log, [step])
        saved.append((log.snapshot(), list(written)))
        assert log.snapshot() == saved[-1][0]
    assert len(s3.find(run)) == 10
    fork = resume(saved[1][0], f"{run}/dedup")
    later = write(fork, [50])
    assert entries(resume(fork.snapshot(), tmp_path)) == saved[1][1] + later
    assert entries(resume(saved[-1][0], f"{run}/dedup")) == written
    assert is_history(run)
    assert verify(run).ok


def test_a_missing_or_short_object_is_named(s3, run):
    log = Log(run, KEY)
    for step in range(2):
        write(log, [step])
        snapshot = log.snapshot(False)
    first = s3.find(run)[0]
    s3.pipe_file(first, s3.cat_file(first)[:-1])
    with pytest.raises(LogError, match=f"{first} is damaged"):
        resume(snapshot, run)
    assert first in verify(run).problems[0]
    s3.rm_file(first)
    with pytest.raises(LogError, match=f"{first} is missing"):
        resume(snapshot, run)


def test_a_refused_upload_loses_nothing_and_makes_no_bucket(s3):
    bucket = f"log-{uuid.uuid4()}"
    log = Log(f"s3://{bucket}/dedup", KEY)
    written = write(log, [0])
    with pytest.raises(LogError, match="Cannot write the log"):
        log.snapshot(False)
    assert not s3.exists(bucket)
    s3.mkdir(bucket)
    written += write(log, [1])
    assert entries(resume(log.snapshot(False))) == written


def test_an_upload_that_lands_after_its_retry_changes_nothing(monkeypatch):
    url, put, delayed = f"memory://{uuid.uuid4()}", Folder.put, []

    def time_out(*arguments):
        delayed.append(arguments)
        raise TimeoutError

    log = Log(url, KEY)
    written = write(log, [0])
    with monkeypatch.context() as patch, pytest.raises(LogError):
        patch.setattr(Folder, "put", time_out)
        log.sync()
    written += write(log, [1])
    snapshot = log.snapshot(False)
    put(*delayed[0])
    assert entries(resume(snapshot)) == entries(Log.reopen(url, KEY)) == written


def test_pruning_waits_until_a_run_has_been_idle(s3, run):
    log = Log(f"{run}/dedup", KEY)
    written = write(log, [0])
    upload(s3, f"{run}/a.ckpt", log)
    write(log, [1])
    log.sync()
    assert prune(run, delete=True).unneeded == []
    assert [each.live for each in info(run).runs] == [None]
    assert len(prune(f"{run}/a.ckpt", delete=True, idle_days=0).unneeded) == 1
    assert [entries(each) for each in open_history(f"{run}/a.ckpt")] == [written]
    assert len(s3.find(f"{run}/dedup")) == 1


def test_a_run_that_has_only_resumed_keeps_its_old_history(s3, run, monkeypatch):
    log = Log(f"{run}/dedup", KEY)
    write(log, [0])
    upload(s3, f"{run}/a.ckpt", log)
    write(log, [1])
    snapshot = log.snapshot(False)
    old, modified = Folder(f"{run}/dedup").list(), Folder.modified
    monkeypatch.setattr(Folder, "modified", lambda folder, name: 0 if name in old else modified(folder, name))
    assert len(prune(run).unneeded) == 1
    resume(snapshot, f"{run}/dedup")
    assert prune(run).unneeded == []
