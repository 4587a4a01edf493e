import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def test_ci_tries_the_oldest_release_that_pip_may_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / ".ci/oldest-versions.txt").read_text().splitlines()
    tried = dict(line.split("==") for line in lines if "==" in line)
    wanted = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["aws"]])
    oldest = {each.name: bound.version for each in wanted for bound in each.specifier if bound.operator == ">="}
    for name in oldest.keys() - {"packaging", "torch", "tqdm"}:
        assert f"{tried.get(name)}.".startswith(f"{oldest[name]}."), name
