import os

import pytest

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings in globals."""
    from tests.probe_hugging_face import reset_accelerate

    reset_accelerate()
    yield
    reset_accelerate()
