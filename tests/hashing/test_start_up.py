import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from torch_dedup.hashing import digest, digest_batch, digest_records, native, record_kernels, records


def run(script, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))


def test_a_few_python_records_load_no_heavy_library():
    script = """
import json, sys
from torch_dedup.hashing import digest_records, normalized_text
for key in (None, "text", normalized_text("text")):
    digest_records([{"text": "a", "ids": [1, 2]}] * 100, key)
print(json.dumps(sorted({"numba", "pyarrow", "torch", "PIL", "pandas"} & set(sys.modules))))
"""
    assert run(script) == []


def test_another_process_gets_the_same_digests_from_cached_kernels_and_without_pandas(tmp_path):
    tags = pa.array([{"b": "X", "a": "y"}], pa.map_(pa.string(), pa.string()))
    table = pa.table({"text": pa.array(["É"]).dictionary_encode(), "ids": [[1000]], "tags": tags})
    with pa.ipc.new_file(tmp_path / "table.arrow", table.schema) as writer:
        writer.write(table)
    script = """
import json, sys, pyarrow as pa
from torch_dedup.hashing import digest_batch, frame_kernels, normalized_text
table = pa.ipc.open_file(sys.argv[1]).read_all()
digest_batch(table, normalized_text())
print(json.dumps([
    digest_batch(table).tolist(),
    sorted({"torch", "PIL", "pandas"} & set(sys.modules)),
    len(frame_kernels.join_fields.stats.cache_misses),
]))
"""
    expected = digest_batch(table).tolist()
    assert run(script, tmp_path / "table.arrow") == [expected, [], 0]


def test_an_xxhash_wheel_that_exports_nothing_gives_the_same_digests(monkeypatch):
    monkeypatch.setattr(native, "XXH3", native.function_address(native.xxh3_through_python))
    for values in (["", "a" * 1000, None], [None], [1, 2]):
        assert digest_batch(pa.array(values)).tolist() == list(map(digest, values))


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(records, "_kernels_pay", lambda: True)
    records._kernel_agrees.cache_clear()
    yield
    records._kernel_agrees.cache_clear()


def test_the_kernels_pass_their_self_test(unchecked):
    assert records._kernel_agrees(True)
    assert records._kernel_agrees(False)


@pytest.mark.parametrize("fault", ["another layout", "a missing function", "a wrong answer"])
def test_kernels_that_fail_their_self_test_are_not_used(unchecked, monkeypatch, fault):
    if fault == "another layout":
        monkeypatch.setattr(record_kernels, "_TYPE_OFFSET", 0)
    elif fault == "a missing function":
        monkeypatch.setattr(record_kernels, "_FUNCTIONS", ("PyList_Gone",))
    else:
        constant = type(native.xxh3_through_python)(lambda *_: 7)
        monkeypatch.setattr(native, "XXH3", native.function_address(constant))
    monkeypatch.setattr(record_kernels, "_API", np.array(record_kernels._addresses(), "i8"))
    for rows in ([str(number) for number in range(50)], [{"id": number} for number in range(50)]):
        with pytest.warns(UserWarning, match="self-test"):
            assert digest_records(rows).tolist() == list(map(digest, rows))
