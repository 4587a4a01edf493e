"""`torch-dedup log`: what a checkpoint was trained on, and the upkeep of a log folder."""

import argparse
import dataclasses
import json
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch_dedup.cli import inputs
from torch_dedup.errors import DedupError, SourceError
from torch_dedup.printing import byte_size, counted, printable

if TYPE_CHECKING:
    from torch_dedup.wal.audit import PassInfo, Progress
    from torch_dedup.wal.lookup import Found

_PREVIEW_CHARACTERS = 60
_SHOWN_PASSES = 12
_FILE_HELP = "a file, folder or glob of records; may be repeated"
_KEY_HELP = "the key's columns, if named otherwise here"


def register(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    about = "ask what a checkpoint was trained on; check or prune its log"
    parser = subcommands.add_parser("log", help=about, description=f"{about.capitalize()}.")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add(name: str, run: Callable[[argparse.Namespace], int], about: str, more: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=about, description=f"{about.capitalize()}. {more}")
        action.add_argument("path", metavar="PATH", help="a checkpoint, a log folder or a run folder; may be a URL")
        action.add_argument("--json", action="store_true", help="print one JSON object")
        if name != "prune":
            about = "another place where a checkpoint's log may be"
            action.add_argument("--wal-dir", action="append", default=[], metavar="FOLDER", help=about)
        action.set_defaults(run=partial(_run, run))
        return action

    add("info", _info, "show the runs, forks, passes and counts", "")
    add("verify", _verify, "check every frame", "Exits with 1 if anything is damaged or missing.")

    find = add("find", _find, "tell whether records were trained on, and when", "Exits with 1 if none was.")
    what = find.add_mutually_exclusive_group(required=True)
    what.add_argument("--text", action="append", help="a value of the key's field; may be repeated")
    what.add_argument("--record", action="append", type=_record, metavar="JSON", help="a record; may be repeated")
    what.add_argument("--file", action="append", metavar="PATH", help=_FILE_HELP)
    find.add_argument("--key", action="append", metavar="COLUMN", help=_KEY_HELP)
    about = "also match a record that is at least this similar (default: 0.8), if the run had near="
    find.add_argument("--near", nargs="?", const=0.8, type=float, metavar="SIMILARITY", help=about)
    find.add_argument("--limit", type=_count, metavar="N", help="list N matches (default: 20; all with --json)")
    inputs.add_reading_options(find)

    show = add("show", _show, "print the records of some optimizer steps", "Exits with 1 if the files lack any.")
    about = "from step A up to B, which is left out; or one step"
    show.add_argument("--steps", required=True, type=_steps, metavar="A:B", help=about)
    show.add_argument("--file", required=True, action="append", metavar="PATH", help=_FILE_HELP)
    show.add_argument("--key", action="append", metavar="COLUMN", help=_KEY_HELP)
    show.add_argument("--jsonl", action="store_true", help="print each record whole, as a line of JSON")
    inputs.add_reading_options(show)

    more = "Every checkpoint at or below the log folder's parent is kept. Removes nothing without --delete."
    prune = add("prune", _prune, "remove the segments that no checkpoint or live run needs", more)
    prune.add_argument("--delete", action="store_true", help="really remove them")
    prune.add_argument("--keep", action="append", default=[], metavar="PATH", help="more checkpoints, or their folder")
    about = "files or folders that need not stay resumable"
    prune.add_argument("--ignore", action="append", default=[], metavar="PATTERN", help=about)
    about = "on an object store or another machine, a run is live until it is idle this long (default: 7)"
    prune.add_argument("--idle-days", type=float, default=7.0, metavar="DAYS", help=about)


def _run(action: Callable[[argparse.Namespace], int], arguments: argparse.Namespace) -> int:
    try:
        return action(arguments)
    except DedupError as error:  # It may quote a checkpoint or a record.
        raise DedupError(printable(str(error))) from error


def _record(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not JSON ({error}); for plain text use --text") from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number, 0 or more")
    return int(text)


def _steps(text: str) -> tuple[int, int]:
    start, colon, stop = text.partition(":")
    if not start.isdecimal() or (colon and not stop.isdecimal()):
        raise argparse.ArgumentTypeError("give the first step and the one after the last, as in 1180:1230")
    return int(start), int(stop) if colon else int(start) + 1


def _info(arguments: argparse.Namespace) -> int:
    from torch_dedup.wal import info

    with _progress("digests") as progress:
        found = info(arguments.path, search=arguments.wal_dir, progress=progress)
    if arguments.json:
        _print_json(dataclasses.asdict(found))
        return 0
    holds = counted(len(found.loaders), "loader") if found.loaders else counted(len(found.runs), "run")
    _say(f"{found.path}: {holds}")
    for loader in found.loaders:
        step = loader.optimizer_step if loader.global_step is None else loader.global_step
        saved = {"pass": loader.pass_index, "step": step, "batch": loader.step}
        places = ["the checkpoint"] * loader.embedded + [loader.folder] * bool(loader.folder)
        print()
        _say(f"loader {loader.where}".rstrip())
        _field("key", loader.key)
        _field("saved at", ", ".join(f"{name} {n:,}" for name, n in saved.items() if n is not None))
        _field("counts", ", ".join(f"{name} {n:,}" for name, n in loader.stats.items() if n))
        _field("log", f"{counted(loader.digests, 'digest')}, {byte_size(loader.bytes)}")
        _field("kept in", " and ".join(map(str, places)))
        if loader.compacted_before:
            _field("note", f"passes before {loader.compacted_before} hold only each record's first commit")
        _say_passes(loader.passes)
    for run in found.runs:
        print()
        _say(f"run {run.name}{' (in use)' if run.live else ''}")
        _field("key", run.key)
        if run.resumed:
            fork = f"; a fork, without its last {run.left_behind:,}" if run.left_behind else ""
            _field("resumed", f"{run.resumed} after {counted(run.inherited_digests, 'digest')}{fork}")
        _field(
            "wrote", f"{counted(run.digests, 'digest')}, {byte_size(run.bytes)} in {counted(run.segments, 'segment')}"
        )
        _say_passes(run.passes)
    return 0


def _say_passes(passes: Sequence["PassInfo"]) -> None:
    hidden = range(_SHOWN_PASSES // 2, len(passes) - _SHOWN_PASSES // 2)
    for number, each in enumerate(passes):
        if number not in hidden:
            steps = f"{'batches' if each.counts_batches else 'steps'} {each.first_step:,} to {each.last_step:,}"
            _field(f"pass {each.pass_index}", f"{counted(each.digests, 'digest')}, {steps}")
        elif number == hidden[0]:
            _field("...", f"{len(hidden):,} more; --json lists them")


def _verify(arguments: argparse.Namespace) -> int:
    from torch_dedup.wal import verify

    with _progress("digests") as progress:
        verdict = verify(arguments.path, search=arguments.wal_dir, progress=progress)
    if arguments.json:
        _print_json(dataclasses.asdict(verdict))
    else:
        for kind, lines in (("problem", verdict.problems), ("note", verdict.notes)):
            for line in lines:
                _say(f"{kind}: {line}")
        state = "intact" if verdict.ok else counted(len(verdict.problems), "problem")
        checked = f"{counted(verdict.frames, 'good frame')}, {counted(verdict.digests, 'digest')}"
        _say(f"{verdict.path}: {state}; {checked}")
    return 0 if verdict.ok else 1


@inputs.naming_flags()
def _find(arguments: argparse.Namespace) -> int:
    from torch_dedup.wal import find, find_text

    records: Any = arguments.text or arguments.record or inputs.open_files(arguments.file, arguments)
    if arguments.text and arguments.key:
        raise SourceError("--text has no columns. Leave out --key, or use --record.")
    with _progress("records") as progress:
        look_up: Any = find_text if arguments.text else partial(find, key=arguments.key)
        found = look_up(arguments.path, records, near=arguments.near, search=arguments.wal_dir, progress=progress)
    total, trained = len(found.trained), int(found.trained.sum())
    limit = 20 if arguments.limit is None and not arguments.json else arguments.limit
    rows = found.trained.nonzero()[0][:limit]
    notes = list(found.notes)
    if arguments.text and any(_is_json(text) for text, hit in zip(records, found.trained, strict=True) if not hit):
        notes.append("--text matches text only. For a number or a list, give the record with --record.")
    if arguments.json:
        matches = [_match(found, row, *place) for row, place in zip(rows.tolist(), _places(found, rows), strict=True)]
        _print_json({"records": total, "trained": trained, "matches": matches, "notes": notes})
    else:
        shown = rows.tolist() if arguments.file else list(range(total))
        _say_matches(found, shown, _records_at(records, shown), arguments.near is not None)
        rest = f"; the first {len(rows):,} are listed" if arguments.file and 0 < len(rows) < trained else ""
        near = "" if arguments.near is None else ", or near one that was"
        _say(f"{trained:,} of {counted(total, 'record')} trained on{near}{rest}")
        for note in notes:
            _say(f"note: {note}")
    return 0 if trained else 1


def _places(found: "Found", rows: Iterable[int]) -> list[tuple[str | None, int]]:
    """Each record's file, and its row there."""
    files, starts = [None, *found.files], [0, *found.files.values()]
    numbers = ((bisect_right(starts, row) - 1, int(row)) for row in rows)
    return [(files[number], row - starts[number]) for number, row in numbers]


def _match(found: "Found", row: int, file: str | None, file_row: int) -> dict[str, Any]:
    when = {name: getattr(found, name)[row].item() for name in ("pass_index", "step", "counts_batches", "similarity")}
    return {"row": row, "file": file, "file_row": file_row, **when, "log": found.logs[found.log[row]]}


def _is_json(text: str) -> bool:
    try:
        return not isinstance(_record(text), str)
    except argparse.ArgumentTypeError:
        return False


def _records_at(records: Any, rows: list[int]) -> list[Any]:
    import numpy as np

    from torch_dedup.wal.records import read_chunks

    wanted = np.array(rows, np.int64)
    picked: list[Any] = []
    for _, _, chunk in read_chunks(records) if rows else ():
        here = wanted < len(chunk)
        picked += chunk.take(wanted[here]).records()
        wanted = wanted[~here] - len(chunk)
        if not len(wanted):
            break
    return picked


def _say_matches(found: "Found", rows: list[int], records: list[Any], near: bool) -> None:
    table = []
    for row, (file, file_row), record in zip(rows, _places(found, rows), records, strict=True):
        line = {"file": str(file), "row": f"{file_row:,}", "trained": "no", "pass": "-", "step": "-", "log": "-"}
        if found.trained[row]:
            line |= {"trained": "yes", "pass": f"{found.pass_index[row]:,}", "step": f"{found.step[row]:,}"}
            line["log"] = found.logs[found.log[row]]
        if near:
            line["similarity"] = f"{found.similarity[row]:.2f}" if found.trained[row] else "-"
        for column, values in (("file", found.files), ("log", found.logs)):
            if len(values) <= 1:
                del line[column]
        table.append(line | {"record": _preview(record)})
    _say_table(table)


@inputs.naming_flags()
def _show(arguments: argparse.Namespace) -> int:
    from torch_dedup.wal import show

    files = inputs.open_files(arguments.file, arguments)
    start, stop = arguments.steps
    with _progress("records") as progress:
        shown = show(arguments.path, start, stop, files, key=arguments.key, search=arguments.wal_dir, progress=progress)
    if arguments.json:
        _print_json({"records": list(map(vars, shown.records)), "missing": shown.missing})
    elif arguments.jsonl:
        for each in shown.records:
            _print_json(vars(each))
    else:
        table = []
        for each in shown.records:
            steps = f"{each.steps[0]:,}" + f" to {each.steps[-1]:,}" * (len(each.steps) > 1)
            table.append(
                {"step": steps, "file": str(each.file), "row": f"{each.row:,}", "record": _preview(each.record)}
            )
        _say_table(table)
        _say(f"{counted(len(shown.records), 'record')} in steps {start}:{stop}")
    if shown.missing and not arguments.json:
        lack = f"The files lack {counted(shown.missing, 'record')} of these steps"
        print(f"{lack}. Name all that the run read, with the same reading options.", file=sys.stderr)
    return 1 if shown.missing else 0


def _preview(record: Any) -> str:
    text = record if isinstance(record, str) else json.dumps(record, ensure_ascii=False, default=str)
    return text if len(text) <= _PREVIEW_CHARACTERS else f"{text[: _PREVIEW_CHARACTERS - 3]}..."


def _say_table(rows: list[dict[str, str]]) -> None:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        _say("  ".join([*(cell.rjust(width) for cell, width in zip(line[:-1], widths, strict=False)), line[-1]]))


def _prune(arguments: argparse.Namespace) -> int:
    from torch_dedup.wal import prune

    options = {name: getattr(arguments, name) for name in ("delete", "keep", "ignore", "idle_days")}
    with _progress("checkpoints") as progress:
        done = prune(arguments.path, progress=progress, **options)
    if arguments.json:
        _print_json(dataclasses.asdict(done))
        return 0
    _say(f"{done.folder} serves {counted(len(done.checkpoints), 'checkpoint')}:")
    for checkpoint in done.checkpoints:
        _say(f"  {checkpoint}")
    verb = "removed" if done.deleted else "would remove"
    for fate in done.kept:
        if fate.reason.removesuffix(" needs it") not in done.checkpoints:
            _say(f"keeping {fate.name} ({byte_size(fate.bytes)}): {fate.reason}")
    for fate in done.unneeded:
        _say(f"{verb} {fate.name} ({byte_size(fate.bytes)})")
    freed = f"{counted(len(done.unneeded), 'segment')} ({byte_size(sum(fate.bytes for fate in done.unneeded))})"
    _say(f"{verb} {freed}, keeping {len(done.kept):,}")
    if done.unneeded and not done.deleted:
        _say("Add --delete to do so. If checkpoints elsewhere use this log, name them with --keep.")
    return 0


@contextmanager
def _progress(unit: str) -> Iterator["Progress"]:
    from tqdm import tqdm

    with tqdm(unit=f" {unit}", unit_scale=True, leave=False, delay=0.5, disable=not sys.stderr.isatty()) as bar:
        yield bar.update


def _say(line: str) -> None:
    print(printable(line))


def _field(name: str, value: str) -> None:
    if value:
        _say(f"  {name:<9} {value}")


def _print_json(value: Any) -> None:
    print(json.dumps(value, default=str))
