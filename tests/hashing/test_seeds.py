import numpy as np
import pyarrow as pa
import pytest

from torch_dedup import normalized_text
from torch_dedup.hashing import digest_batch, digest_records, records
from torch_dedup.hashing.format import CHECK_SEED

ROWS = [{"text": f"Text {n} " * n**2, "ids": list(range(n + 1)), "n": n or None} for n in range(120)]
KEYS = None, "text", "ids", "n", ["text", "n"], normalized_text("text"), lambda row: row["ids"]


@pytest.mark.parametrize("key", KEYS)
def test_another_seed_changes_every_digest_alike_on_every_path(monkeypatch, key):
    expected = digest_batch(pa.Table.from_pylist(ROWS), key, seed=CHECK_SEED)
    assert not set(expected.tolist()) & set(digest_records(ROWS, key).tolist())
    arrays = [{**row, "ids": np.array(row["ids"])} for row in ROWS[:40]]
    for compiled in False, True:
        monkeypatch.setattr(records, "_kernels_pay", lambda compiled=compiled: compiled)
        for rows in ROWS, arrays:
            assert digest_records(rows, key, seed=CHECK_SEED).tolist() == expected[: len(rows)].tolist()
