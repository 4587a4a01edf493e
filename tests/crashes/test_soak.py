import pytest

from tests.soak import soak_one


@pytest.mark.parametrize("seed", range(3))
def test_random_kills_lose_and_repeat_nothing(seed):
    counts = soak_one(seed, most_kills=6)
    assert counts["kills"] > 0 and (counts["lost"], counts["repeated"]) == (0, 0)
