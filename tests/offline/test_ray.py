import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ISOLATED = [sys.executable, ROOT / "scripts/isolated.py"]


@pytest.mark.parametrize("scenario", ["local", "two_nodes"])
def test_ray_writes_what_local_processes_do(tmp_path, scenario):
    probe = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"Ray runs only in a network namespace, and none can be made here: {probe.stderr.strip()[-200:]}")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Ray's sockets are there, whose paths must be short.
        command = [*ISOLATED, sys.executable, "-m", "tests.offline.on_ray", scenario, tmp_path]
        environment = os.environ | {"RAY_TMPDIR": short, "PYTHONPATH": str(ROOT)}
        subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=240)
