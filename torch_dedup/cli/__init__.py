"""The `torch-dedup` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from torch_dedup.cli import files
from torch_dedup.errors import DedupError

# Each has `register(subcommands)`, which sets `run` on its parsers, and imports what is heavy only in `run`.
_COMMANDS = (files,)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torch-dedup", description="Find duplicates, and ask what a checkpoint was trained on."
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.register(subcommands)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader left, as `head` does; keep the interpreter's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DedupError, OSError) as error:
        print(f"torch-dedup: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("torch-dedup: interrupted", file=sys.stderr)
        return 130
    return status
