"""Runs the benchmarks, each in a process of its own, and writes their tables into docs/benchmarks.md."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
NAMES = [
    "index",
    "hashing",
    "overhead",
    "wrapper",
    "tokenizing",
    "mixtures",
    "training",
    "trainers",
    "coordinator",
    "resume",
    "shuffle",
    "near",
    "offline",
    "files",
]
SCALES = {"offline": 2}  # The size for which its bars are set.


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; all by default")
    for name in parser.parse_args().names or NAMES:
        command = [sys.executable, "-m", f"benchmarks.{name}", "--scale", str(SCALES.get(name, 1))]
        output = subprocess.check_output(command, text=True)
        table = "".join(line for line in output.splitlines(keepends=True) if line.startswith("|"))
        print(table, flush=True)
        before, after = re.split(rf"(?<=<!-- {name} -->\n)(?:\|.*\n)*", PAGE.read_text())
        PAGE.write_text(before + table + after)


main()
