import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch_dedup

SUMS = """
from torch_dedup.kernels import kernel

@kernel(nogil=False, inline="always")
def one():
    return 1

@kernel
def next_after(number):
    return number + one()
"""
REPORT = "import sums; print(sums.next_after(1), len(sums.next_after.stats.cache_hits))"


def run(folder, code, **variables):
    if not (module := folder / "sums.py").exists():
        module.write_text(SUMS)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    command = [sys.executable, "-B", "-c", code]
    done = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_second_process_loads_a_kernel_from_the_cache(tmp_path):
    assert [run(tmp_path, REPORT), run(tmp_path, REPORT)] == ["2 0", "2 1"]


def test_a_change_anywhere_in_the_package_renews_the_cache(tmp_path):
    package = tmp_path / "torch_dedup"
    shutil.copytree(Path(torch_dedup.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    assert [run(tmp_path, REPORT), run(tmp_path, REPORT)] == ["2 0", "2 1"]
    with open(package / "hashing" / "format.py", "a") as file:
        file.write("\n")
    assert [run(tmp_path, REPORT), run(tmp_path, REPORT)] == ["2 0", "2 1"]


def test_kernels_run_when_no_cache_folder_can_be_written(tmp_path):
    # A file where each folder would be stops root too, which permissions do not.
    blocker = tmp_path / "__pycache__"
    blocker.touch()
    code = f"{REPORT}; print(sums.next_after.stats.cache_path)"
    assert run(tmp_path, code, HOME=str(blocker), XDG_CACHE_HOME=str(blocker)) == "2 0\nNone"


def test_kernels_run_when_the_cache_has_no_room(tmp_path):
    code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); {REPORT}"
    assert run(tmp_path, code) == "2 0"
    assert not list(tmp_path.rglob("*.nbc"))


FORK_WHILE_COMPILING = """
import os, signal, threading, time
from numba.core.compiler_lock import global_compiler_lock
import sums

def compile_slowly():
    with global_compiler_lock:
        compiling.set()
        time.sleep(0.2)

compiling = threading.Event()
threading.Thread(target=compile_slowly).start()
compiling.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(sums.next_after(6))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_forked_while_another_thread_compiles_can_compile(tmp_path):
    assert run(tmp_path, FORK_WHILE_COMPILING) == "7"
