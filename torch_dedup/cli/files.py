"""`torch-dedup files`: whole-file deduplication."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from torch_dedup import files
from torch_dedup.printing import byte_size, counted, printable

_OPTIONS: dict[str, dict[str, Any]] = {
    "--catalog": {
        "metavar": "PATH|dynamodb://TABLE",
        "help": "where signatures are kept and copies elected (default: ~/.cache/torch-dedup/files.sqlite)",
    },
    "--create-table": {
        "action": "store_true",
        "help": "create the DynamoDB table and its index if they are missing",
    },
    "--trust-crc64": {
        "action": "store_true",
        "help": "take equal CRC64NVME checksums as proof of equal content; only where nobody crafts files",
    },
    "--algorithm": {
        "default": "crc64nvme",
        "help": "the checksum: crc64nvme (default), crc32, crc32c, md5, sha1 or sha256",
    },
    "--dry-run": {
        "action": "store_true",
        "help": "count what would be copied, and leave the destination alone",
    },
    "--source": {"help": "also check that every file that is now in SOURCE has been migrated"},
    "--json": {"action": "store_true", "help": "print one JSON object"},
}


def register(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "files",
        help="find equal files, and copy each content once",
        description="Find equal files in local folders and on S3 (s3://BUCKET/PREFIX), and copy each content once.",
        epilog="The exit code is 0 if all is well, 1 if files were skipped or found wrong, and 2 after an error.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(run: Callable[[argparse.Namespace], int], summary: str, operands: str, options: str) -> None:
        command = commands.add_parser(
            run.__name__.lstrip("_"), help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        for operand in operands.split():
            name = operand.rstrip(".")
            command.add_argument(
                name.lower().replace("|", "_or_"), metavar=name, nargs="+" if name != operand else None
            )
        for option in options.split():
            command.add_argument(option, **_OPTIONS[option])
        command.set_defaults(run=run)

    scanning = "--catalog --create-table --trust-crc64 --json"
    add(_scan, "list the groups of equal files, and the bytes to be saved", "SOURCE...", scanning)
    add(
        _migrate,
        "copy each content once, with a manifest from every file to its copy",
        "SOURCE DESTINATION",
        f"--dry-run --algorithm {scanning}",
    )
    add(_duplicates, "list the scanned files that are equal to one", "LOCATION|HASH", "--catalog --json")
    add(
        _verify,
        "check a migration's copies against its manifest",
        "DESTINATION",
        "--source --trust-crc64 --json",
    )
    add(_restore, "rebuild the original tree from a migration", "DESTINATION TARGET", "--algorithm --json")
    add(_signature, "print files' checksums, as S3 stores them but in hex", "LOCATION...", "--algorithm")


def _scan(arguments: argparse.Namespace) -> int:
    report = files.scan(
        arguments.source,
        catalog=arguments.catalog,
        trust_crc64=arguments.trust_crc64,
        create_table=arguments.create_table,
    )
    if arguments.json:
        return _print_json(report, groups=_groups_as_json(report.streamed_groups()))
    _write(_groups_as_text(report.streamed_groups()))
    return _finish(report.skipped, f"{_totals(report)}; {byte_size(report.bytes_saved)} to be saved")


def _migrate(arguments: argparse.Namespace) -> int:
    report = files.migrate(
        arguments.source,
        arguments.destination,
        catalog=arguments.catalog,
        trust_crc64=arguments.trust_crc64,
        algorithm=arguments.algorithm,
        dry_run=arguments.dry_run,
        create_table=arguments.create_table,
    )
    if arguments.json:
        return _print_json(report)
    copied = f"{'would copy' if arguments.dry_run else 'copied'} {counted(report.copied, 'file')}"
    return _finish(
        report.skipped,
        f"{_totals(report)}; {copied} ({byte_size(report.bytes_copied)}), saving {byte_size(report.bytes_saved)}",
    )


def _duplicates(arguments: argparse.Namespace) -> int:
    import json

    rest = files.duplicates(arguments.location_or_hash, catalog=arguments.catalog)
    first = next(rest)
    locations = (member.location for member in chain([first], rest))
    if arguments.json:
        start = f'{{"hash": {json.dumps(first.file_hash)}, "size": {first.size}, "locations": ['
        _write(chain([start], _with_commas(map(json.dumps, locations)), ["]}\n"]))
    else:
        _write(f"{printable(location)}\n" for location in locations)
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    report = files.verify(arguments.destination, source=arguments.source, trust_crc64=arguments.trust_crc64)
    if arguments.json:
        return _print_json(report)
    summary = f"Checked {counted(report.files, 'file')} in {counted(report.copies, 'copy', 'copies')}"
    return _finish(report.problems, summary if report.problems else f"{summary}; all is well", "failed")


def _restore(arguments: argparse.Namespace) -> int:
    report = files.restore(arguments.destination, arguments.target, algorithm=arguments.algorithm)
    if arguments.json:
        return _print_json(report)
    return _finish(report.skipped, f"Restored {counted(report.files, 'file')} ({byte_size(report.bytes)})")


def _signature(arguments: argparse.Namespace) -> int:
    for location in arguments.location:
        print(f"{files.signature(location, arguments.algorithm)}  {printable(location)}")
    return 0


def _groups_as_text(groups: Iterable[tuple[str, int, Iterable[str]]]) -> Iterator[str]:
    for file_hash, size, locations in groups:
        yield f"{file_hash}  {byte_size(size)} each\n"
        for location in locations:
            yield f"  {printable(location)}\n"


def _groups_as_json(groups: Iterable[tuple[str, int, Iterator[str]]]) -> Iterator[str]:
    from json.encoder import encode_basestring_ascii as quoted

    comma = ""
    for file_hash, size, locations in groups:
        yield f'{comma}{{"hash": "{file_hash}", "size": {size}, "locations": [{quoted(next(locations))}'
        for location in locations:
            yield f", {quoted(location)}"
        yield "]}"
        comma = ", "


def _print_json(report: Any, groups: Iterable[str] | None = None) -> int:
    """In pieces, since the lists may have millions of items. A report's last field is its list of problems."""
    import json

    *counts, (name, problems) = report._asdict().items()
    listed = chain([', "groups": ['], groups, ["]"]) if groups is not None else ()
    items = _with_commas(json.dumps(problem._asdict()) for problem in problems)
    _write(chain([json.dumps(dict(counts))[:-1]], listed, [f', "{name}": ['], items, ["]}\n"]))
    return 1 if problems else 0


def _with_commas(items: Iterable[str]) -> Iterator[str]:
    return (f", {item}" if index else item for index, item in enumerate(items))


def _write(pieces: Iterable[str]) -> None:
    pieces = iter(pieces)
    while text := "".join(islice(pieces, 1000)):  # Few system calls, even where stdout is unbuffered.
        sys.stdout.write(text)


def _finish(problems: Any, summary: str, verb: str = "skipped") -> int:
    sys.stdout.flush()
    for location, reason in problems:
        print(f"{verb}: {printable(location)}: {printable(reason)}", file=sys.stderr)
    print(f"{summary}; {len(problems):,} {verb}." if problems else f"{summary}.")
    return 1 if problems else 0


def _totals(report: Any) -> str:
    return (
        f"{counted(report.files, 'file')} ({byte_size(report.bytes)}): {report.unique:,} unique, "
        f"{counted(report.duplicates, 'duplicate')}"
    )
