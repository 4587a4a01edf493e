import os

import pytest
import torch

# Libraries ask for CUDA as the fork server imports them, and its children could not use it after that.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.device_count():
        pytest.skip("No GPU.")
