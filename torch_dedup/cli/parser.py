"""The argument parser of every command."""

import argparse
from typing import Any, NoReturn

from torch_dedup.printing import printable


class Parser(argparse.ArgumentParser):
    """Its errors are one line, and it refuses a second value where argparse would silently drop the first."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for name in None, "store":
            self.register("action", name, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")


class _StoreOnce(argparse.Action):
    _given = False

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if self._given:
            raise argparse.ArgumentError(self, "is given twice, but takes one value")
        self._given = True
        setattr(namespace, self.dest, values)


class ShowVersion(argparse.Action):
    """Unlike argparse's own, this looks the version up only when asked, which keeps `--help` quick."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        from importlib.metadata import version

        print(f"torch-dedup {version('torch-dedup')}")
        parser.exit()
