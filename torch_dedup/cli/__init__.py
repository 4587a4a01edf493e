"""The `torch-dedup` command."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from torch_dedup.cli.parser import Parser, ShowVersion
from torch_dedup.errors import DedupError
from torch_dedup.printing import printable

# Each module has `register(subcommands)`, which sets `run` on its parsers, and imports what is heavy only in `run`.
_COMMANDS = "scan", "copy", "log", "files"


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="torch-dedup", description="Find duplicates, and ask what a checkpoint was trained on.")
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="show the version and exit")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    argv = sys.argv[1:] if argv is None else argv
    for command in argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS:
        import_module(f"{__name__}.{command}").register(subcommands)
    if not argv:
        parser.print_help(sys.stderr)
        return 2
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The data may have letters that the locale lacks.
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader left, as `head` does; keep the interpreter's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DedupError, OSError) as error:
        print(f"torch-dedup: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("torch-dedup: interrupted", file=sys.stderr)
        return 130
    return status
