import re
import runpy
from pathlib import Path


def test_the_example_drops_similar_files_and_those_that_hold_a_question(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "near_duplicates.py"), run_name="__main__")
    output = capsys.readouterr().out
    exact, near, whole, containing = (tuple(map(int, row)) for row in re.findall(r"(\d+) near, (\d+) excl", output))
    assert (exact, whole, containing) == ((0, 0), (0, 0), (0, 2))
    assert near[0] > 10
    assert "namely heapq.py textwrap.py" in output
