import pytest

from tests.soak import SOURCES, soak_one


@pytest.mark.parametrize(
    ("source", "trainer"),
    [
        ("rows", "Lightning"),
        ("unseeded", "Lightning"),
        ("files", "Lightning"),
        ("mix", "Trainer"),
        ("by rank", "Accelerate"),
        ("near", "loop"),
    ],
)
def test_random_kills_lose_and_repeat_nothing(source, trainer):
    counts = soak_one(SOURCES.index(source), most_kills=4, trainer=trainer)
    assert counts["kills"] > 0 and (counts["lost"], counts["repeated"]) == (0, 0)
