"""One measured figure beside its peers and its bar, and the table that shows them."""

import argparse
import compileall
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    ours: str
    peers: str = ""
    result: str = ""  # The figure that the bar is about, such as "2.4x".
    bar: str = ""
    met: bool | None = None


def table(rows: Iterable[Row]) -> str:
    lines = ["| work | torch_dedup | peers | result | bar | met |", "|---|---|---|---|---|---|"]
    verdict = {True: "yes", False: "**no**", None: ""}
    lines += [f"| {' | '.join(row[:-1])} | {verdict[row.met]} |" for row in rows]
    return "\n".join(lines)


def main(run: Callable[[float], list[Row]]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of every input")
    # The peers are installed with their bytecode, which a checkout may lack.
    compileall.compile_dir(Path(__file__).parents[1] / "torch_dedup", quiet=1)
    print(table(run(parser.parse_args().scale)))
