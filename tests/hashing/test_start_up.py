import json
import subprocess
import sys

import pyarrow as pa

from torch_dedup.hashing import digest, digest_batch, native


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
