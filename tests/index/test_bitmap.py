import numpy as np
import pytest

from torch_dedup.index.bitmap import DigestBitmap


@pytest.mark.parametrize("count", [0, 1, 2, 63, 1023, 1024, 50_000])
def test_the_filter_passes_all_of_its_digests_and_few_others(count):
    digests = np.random.default_rng(count).integers(0, 2**64, count + 100_000, np.uint64)
    bitmap = DigestBitmap(digests[:count])
    assert np.array_equal(bitmap.filter(digests[:count]), digests[:count])
    assert len(bitmap.filter(digests[count:])) < 1000
