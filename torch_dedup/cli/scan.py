"""`torch-dedup scan`: how many duplicates there are, and which."""

import argparse
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch_dedup.cli import inputs
from torch_dedup.printing import counted, printable

if TYPE_CHECKING:
    from torch_dedup.offline import Leak, NearReport, ScanReport

_MOST_FILES = 20
_MOST_KEY_FLAGS = 8


def register(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subcommands.add_parser(
        "scan",
        help="count the duplicates in files, and show the most repeated",
        description="Count the records that training would drop as duplicates, and show the most repeated.",
        usage="%(prog)s PATH... [--key COLUMN]... [--exclude PATH]... [options]",
        epilog="example: torch-dedup scan train/ --key text --exclude test.jsonl --plot duplicates.png",
    )
    inputs.add_paths(parser)
    inputs.add_options(parser, exclude="count the records that are in it too")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="records to show (default: 10)")
    about = "draw the duplicate rate along the stream, the spread of repeat counts, and near-duplicates by threshold"
    parser.add_argument("--plot", metavar="FILE.png", help=about)
    about = "a folder or URL for the work, from which a killed scan resumes; with --ray, one that all nodes see"
    parser.add_argument("--scratch", metavar="FOLDER", help=about)
    parser.set_defaults(run=_run)


@inputs.naming_flags()
def _run(arguments: argparse.Namespace) -> int:
    source, key, exclude = inputs.open_inputs(arguments)
    import json

    from torch_dedup.offline.plotting import check_plot, plot
    from torch_dedup.offline.scanning import scan

    if arguments.plot:
        check_plot(arguments.plot)
    options = {"top": arguments.top, "scratch": arguments.scratch, **inputs.common_options(arguments)}
    report = scan(source, key, exclude=exclude, **options)
    if arguments.json:
        print(json.dumps(report.to_dict()))
    else:
        for line in _describe(report, arguments):
            print(printable(line))
    if arguments.plot:
        plot(report, arguments.plot)
    return 0


def _describe(report: "ScanReport", arguments: argparse.Namespace) -> Iterator[str]:
    import shlex

    def share(count: int) -> str:
        rate = count / max(1, report.records)
        return "<0.1%" if 0 < rate < 0.0005 else ">99.9%" if 0.9995 <= rate < 1 else f"{rate:.1%}"

    key = " and ".join(arguments.key or ["the whole record"]) + ", normalized" * arguments.normalize
    totals = [
        ("records", report.records, ""),
        ("distinct", report.unique, f"by {key}"),
        ("duplicates", report.duplicates, share(report.duplicates)),
        ("null keys", report.null_keys, ""),
        ("empty keys", report.empty_keys, ""),
    ]
    if near := report.near:
        totals.insert(3, ("near", near.duplicates, f"{share(near.duplicates)} more, at {near.threshold:g}"))
    if arguments.on_bad_lines == "skip":
        totals.append(("bad lines", report.bad_lines, "skipped"))
    if report.excluded is not None:
        totals.append(("excluded", report.excluded, f"{share(report.excluded)}, {report.excluded_unique:,} distinct"))
    if report.near or report.leaks:
        totals.append(("kept", report.kept, share(report.kept)))
    for name, count, note in totals:
        yield f"{name:<10}  {count:>{len(f'{report.records:,}')},}  {note}".rstrip()
    if len(report.files) > 1:
        yield from ("", *_describe_files(report))
    if report.most_repeated:
        rows = [(f"{repeat.count:,}", repeat.preview) for repeat in report.most_repeated]
        yield from ("", *_table([("times", "most repeated"), *rows]))
    if report.near:
        yield from _describe_near(report.near)
    for leak in report.leaks:
        yield from ("", *_describe_leak(leak))
    if report.excluded_equal == 0 and not report.leaks:
        yield from ("", inputs.NO_OVERLAP)
    for hint in report.hints:
        names = " and ".join(map(repr, hint.columns))
        flags = " ".join(
            f"--key={shlex.quote(name)}" if name.startswith("-") else f"--key {shlex.quote(name)}" for name in hint.key
        )
        records = "record differs" if hint.duplicates == 1 else "records differ"
        yield ""
        yield f"{hint.duplicates:,} more {records} from an earlier one only in {names}."
        remedy = flags if len(hint.key) <= _MOST_KEY_FLAGS else "--key for each other column"
        yield f"To count those as duplicates, pass {remedy}"


def _describe_near(near: "NearReport") -> Iterator[str]:
    if near.examples:
        rows = [(f"{pair.similarity:.2f}", pair.differences) for pair in near.examples]
        yield from ("", *_table([("similarity", "[-kept-]{+dropped+}"), *rows]))
    counts = [(f"{threshold:g}", f"{count:,}", "") for threshold, count in near.by_threshold.items()]
    yield from ("", *_table([("threshold", "drops", f"of the first {near.compared:,} distinct records"), *counts]))


def _describe_leak(leak: "Leak") -> Iterator[str]:
    items, records = counted(leak.items, "item"), counted(leak.records, "record")
    yield f"{leak.benchmark}: {leak.leaked_items:,} of {items} found, in {records}"
    if leak.short_items:
        yield f"Too short or all template, and so found only as whole keys: {counted(leak.short_items, 'item')}"
    if leak.most_matched:
        yield from _table([("records", "item"), *((f"{item.records:,}", item.preview) for item in leak.most_matched)])


def _describe_files(report: "ScanReport") -> Iterator[str]:
    files = report.files
    folder = os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071 (URLs too)
    if hidden := max(0, len(files) - _MOST_FILES):
        files = sorted(files, key=lambda file: -file.duplicate_rate)[:_MOST_FILES]
    rows = [
        (
            f"{file.records:,}",
            f"{file.duplicates:,}",
            f"{file.duplicate_rate:.1%}",
            file.path.removeprefix(f"{folder}/") if folder else file.path,
        )
        for file in files
    ]
    yield from _table([("records", "duplicates", "rate", "file"), *rows])
    if hidden:
        yield f"and {hidden:,} more, with no higher rate; --json lists them"


def _table(rows: list[tuple[str, ...]]) -> Iterator[str]:
    """Numbers to the right, and the last column, which is text, to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *numbers, text in rows:
        yield "  ".join([*map(str.rjust, numbers, widths), text]).rstrip()
