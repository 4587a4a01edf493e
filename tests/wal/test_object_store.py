import io
import random
import threading
import uuid
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.wal.helpers import KEY, entries, resume, state, write
from torch_dedup import outages
from torch_dedup.errors import LogError
from torch_dedup.log import log as log_module
from torch_dedup.log import writers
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
        write(log, [step], size=1 if step else 100)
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
    with pytest.raises(LogError, match="Cannot write a log"):
        Log(f"s3://{bucket}/dedup", KEY)
    s3.mkdir(bucket)
    log = Log(f"s3://{bucket}/dedup", KEY)
    s3.rmdir(bucket)  # Which must be empty.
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


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("size", [lambda step: 3, lambda step: 300 - step], ids=["equal", "shrinking"])
def test_a_resume_asks_little_of_the_store_however_many_checkpoints_were_saved(monkeypatch, resumes, size):
    monkeypatch.setattr(log_module, "EMBED_BYTES", 0)
    url = f"memory://{uuid.uuid4()}"
    log, written = Log(url, KEY), []
    for step in range(255):
        written += write(log, [step], size=size(step))
        snapshot = log.snapshot()
        log = resume(snapshot, url) if resumes else log
    asked, ask = [], Folder._ask
    monkeypatch.setattr(Folder, "_ask", lambda self, *a, **k: asked.append(a[0]) or ask(self, *a, **k))
    assert entries(resume(snapshot, url)) == written
    assert "ls" not in asked
    assert len(asked) <= 3 * 8 + 6
    assert sum(Folder(url).list().values()) < 8 * len(log.snapshot(True)) + 1000 * 255
    MemoryFileSystem().rm(url, recursive=True)


@pytest.mark.parametrize("seed", range(4))
def test_verify_and_prune_follow_objects_that_repeat_others(monkeypatch, seed):
    monkeypatch.setattr(writers, "_SEAL_BYTES", 2000)
    rng, root, memory = random.Random(seed), f"memory://{uuid.uuid4()}", MemoryFileSystem()
    log, written, saved, kept = Log(f"{root}/dedup", KEY), [], [], {}
    for step in range(60):
        written = written + write(log, [step], size=10)
        saved.append((log.snapshot(False), written))
        if step == 59 or rng.random() < 0.05:
            upload(memory, f"{root}/{step}.ckpt", log)
            kept[f"{root}/{step}.ckpt"] = written
        if rng.random() < 0.15:
            snapshot, written = rng.choice(saved[-3:])
            log = resume(snapshot, f"{root}/dedup")
    assert (verify(root).ok, verify(root).digests, sum(run.digests for run in info(root).runs)) == (True, 600, 600)
    began = {run.name: (run.resumed, run.inherited_digests) for run in info(root).runs}
    assert len(prune(root, delete=True, idle_days=0).unneeded) > 20
    assert verify(root).ok
    assert {path: entries(open_history(path)[0]) for path in kept} == kept
    assert {run.name: (run.resumed, run.inherited_digests) for run in info(root).runs}.items() <= began.items()


@pytest.fixture
def outage(s3, monkeypatch):
    """A second server for the same buckets. The clock moves only by pauses, and it is away until `ends`."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Response

    moto, outage = DomainDispatcherApplication(create_backend_app), SimpleNamespace(now=0, ends=0, status=503)

    def application(environ, start_response):
        if outage.now >= outage.ends:
            return moto(environ, start_response)
        if outage.status is None:
            environ["werkzeug.socket"].shutdown(2)
        return Response("Away", outage.status)(environ, start_response)

    def sleep(seconds):
        outage.now += seconds

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    options = {"endpoint_url": f"http://127.0.0.1:{server.port}", "config_kwargs": {"retries": {"max_attempts": 0}}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setattr(type(s3), "retries", 1)
    monkeypatch.setattr(outages, "time", SimpleNamespace(monotonic=lambda: outage.now, sleep=sleep))
    yield outage
    server.shutdown()


@pytest.mark.parametrize("status", [503, 502, None], ids=["unavailable", "bad gateway", "hangs up"])
def test_an_outage_of_the_store_is_waited_out(run, outage, status):
    def meanwhile(action):
        outage.status, outage.ends = status, outage.now + (30 if status else 2)
        done = action()
        assert outage.now >= outage.ends
        return done

    log = meanwhile(lambda: Log(run, KEY))
    written = write(log, [0])
    snapshot = meanwhile(lambda: log.snapshot(False))
    assert meanwhile(lambda: entries(resume(snapshot))) == written
    assert meanwhile(lambda: is_history(run))


def test_a_long_outage_blames_the_store_and_a_refusal_is_not_waited_for(run, outage):
    log = Log(run, KEY)
    written = write(log, [0])
    outage.status, outage.ends = 403, 1000
    with pytest.raises(LogError, match="Cannot write a log"):
        Log(run, KEY)
    assert outage.now == 0
    outage.status = 503
    with pytest.raises(LogError, match="has not answered for 120 s"):
        log.snapshot(False)
    outage.ends = 0
    assert entries(resume(log.snapshot(False))) == written
