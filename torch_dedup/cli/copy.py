"""`torch-dedup copy`: each distinct record once."""

import argparse

from torch_dedup.cli import inputs
from torch_dedup.errors import SetupError
from torch_dedup.printing import printable


def register(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subcommands.add_parser(
        "copy",
        help="write each distinct record once, to one file or to a folder of shards",
        description="Write the first copy of each record to OUT, in order, and list each duplicate with the "
        "copy that was kept. After a kill, the same command resumes.",
        usage="%(prog)s PATH... -o OUT [--key COLUMN]... [--exclude PATH]... [options]",
        epilog="example: torch-dedup copy 'raw/*.jsonl.gz' -o clean.parquet --key text",
    )
    inputs.add_paths(parser)
    about = "a .parquet, .jsonl, .jsonl.gz or .jsonl.zst file, or FOLDER/ for a shard for each input; may be a URL"
    parser.add_argument("-o", "--output", metavar="OUT", help=about)
    about = "the shards' format: parquet, jsonl, jsonl.gz or jsonl.zst (default: each input's own)"
    parser.add_argument("--to", metavar="FORMAT", help=about)
    inputs.add_options(parser, exclude="leave out the records that are in it")
    parser.add_argument("--overwrite", action="store_true", help="replace OUT; an input is never replaced")
    parser.set_defaults(run=_run)


@inputs.naming_flags()
def _run(arguments: argparse.Namespace) -> int:
    if not arguments.output:
        raise SetupError("Name the output with -o, as in: torch-dedup copy data/ -o clean.parquet")
    source, key, exclude = inputs.open_inputs(arguments)
    import json
    from dataclasses import asdict

    from torch_dedup.offline.copying import copy

    options = {"to": arguments.to, "overwrite": arguments.overwrite, **inputs.common_options(arguments)}
    report = copy(source, arguments.output, key, exclude=exclude, **options)
    if arguments.json:
        print(json.dumps(asdict(report)))
        return 0
    totals = [
        ("records", report.records, f"resumed after {report.resumed:,}" if report.resumed else ""),
        ("written", report.unique, f"to {report.output}"),
        ("duplicates", report.duplicates, f"listed in {report.references}"),
        *[("near", report.near_duplicates, "listed there too")] * (arguments.near is not None),
        *[("excluded", report.excluded, "")] * bool(exclude),
        *[("bad lines", report.bad_lines, "skipped")] * (arguments.on_bad_lines == "skip"),
    ]
    for name, count, note in totals:
        print(printable(f"{name:<10}  {count:>{len(f'{report.records:,}')},}  {note}".rstrip()))
    if arguments.exclude and not arguments.exclude_containing and not report.excluded:
        print(f"\n{inputs.NO_OVERLAP}")
    return 0
