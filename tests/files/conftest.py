import io
import logging
import threading
import uuid
from typing import NamedTuple

import botocore.loaders
import botocore.session
import pytest

from tests.files.helpers import Bucket, Folder


class Request(NamedTuple):
    operation: str  # LIST, HEAD, GET, PUT, COPY, POST or DELETE on S3, and the action's name on DynamoDB.
    path: str
    environ: dict
    body: bytes


class Wire:
    """moto on loopback, behind a layer that records each request, and lets a test answer in its place."""

    def __init__(self, application):
        self._application, self._lock = application, threading.Lock()
        self.requests = []
        self.interfere = None  # (request, forward) -> a response, or None to forward it.

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Response
        from werkzeug.wsgi import get_input_stream

        operation = environ.get("HTTP_X_AMZ_TARGET", "").rpartition(".")[2] or environ["REQUEST_METHOD"]
        if "list-type" in environ["QUERY_STRING"]:
            operation = "LIST"
        elif "HTTP_X_AMZ_COPY_SOURCE" in environ:
            operation = "COPY"
        path = environ["PATH_INFO"].encode("latin-1").decode()
        request = Request(operation, path, environ, get_input_stream(environ).read())

        def forward(body=request.body):
            with self._lock:  # moto's conditional writes are not atomic.
                sent = environ | {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
                response = Response.from_app(self._application, sent, buffered=True)
            response.headers.pop("x-amz-crc32", None)  # So that a test may edit the answer.
            return response

        self.requests.append(request)
        response = self.interfere(request, forward) if self.interfere else None
        return (forward() if response is None else response)(environ, start_response)

    def paths(self, operation, place):
        """The files of a bucket that such requests were for."""
        start = f"/{place.name}/data/"
        paths = (
            r.path.removeprefix(start) for r in self.requests if r.operation == operation and r.path.startswith(start)
        )
        return sorted(path for path in paths if not path.startswith(".torch-dedup/"))


@pytest.fixture(scope="session")
def _server():
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    wire = Wire(DomainDispatcherApplication(create_backend_app))
    server = make_server("127.0.0.1", 0, wire, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield wire, f"http://127.0.0.1:{server.server_port}", botocore.loaders.create_loader()
    server.shutdown()


@pytest.fixture
def wire(_server, monkeypatch):
    wire, url, loader = _server
    wire.requests, wire.interfere = [], None
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    # Each job makes its own session, and parsing the service models anew would be most of the tests' time.
    monkeypatch.setattr(botocore.session, "create_loader", lambda *_: loader)
    yield wire
    wire.interfere = None


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setenv("AWS_RETRY_MODE", "standard")
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    monkeypatch.setattr("torch_dedup.files.aws.back_off", lambda _: None)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def place(request, tmp_path):
    """Makes an empty place in the store of that name."""

    def make(store="local"):
        if store == "local":
            return Folder(tmp_path / uuid.uuid4().hex[:8])
        request.getfixturevalue("wire")
        return Bucket()

    return make


@pytest.fixture
def new_catalog(request, tmp_path):
    def make(kind):
        if kind == "sqlite":
            return str(tmp_path / f"{uuid.uuid4().hex[:8]}.sqlite")
        from torch_dedup.files.catalogs import open_catalog

        request.getfixturevalue("wire")
        name = f"dynamodb://t{uuid.uuid4().hex}"
        open_catalog(name, create_table=True).close()
        return name

    return make


@pytest.fixture(params=["sqlite", "dynamodb"])
def catalog(request, new_catalog):
    return new_catalog(request.param)


@pytest.fixture(params=["local", "s3"])
def store(request):
    return request.param
