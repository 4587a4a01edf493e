import os
import threading

import pytest

# Set before any client is made, and inherited by every process that a test starts.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)


@pytest.fixture(scope="session")
def aws_endpoint():
    """The URL of an S3 and DynamoDB server on loopback, which `AWS_ENDPOINT_URL` names too."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    application = DomainDispatcherApplication(create_backend_app)
    lock = threading.Lock()

    def one_at_a_time(environ, start_response):
        # moto's conditional writes are not atomic.
        with lock:
            return list(application(environ, start_response))

    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield os.environ["AWS_ENDPOINT_URL"]
    server.shutdown()
