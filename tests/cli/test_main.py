import fcntl
import json
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import zipfile
from importlib.metadata import version

import pytest

from tests.offline.helpers import write
from torch_dedup import FileSource
from torch_dedup.cli import main

ROWS = [{"id": str(number), "text": text} for number, text in enumerate(["a", "b\x1b[2J", "a", "", "b\x1b[2J", "a"])]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data/a.csv", ROWS[:4])
    write(tmp_path / "data/b.jsonl", ROWS[4:])
    write(tmp_path / "test.txt", [{"text": "a"}])


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status
        printed = capsys.readouterr()
        assert not (printed.out if status else printed.err)
        return printed.err if status else printed.out

    return run


def python(code, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True, **options)


def test_scan_prints_a_report(run):
    assert run("scan", "data", "--key", "text", "--exclude", "test.txt").splitlines() == [
        "records     6",
        "distinct    3  by text",
        "duplicates  3  50.0%",
        "null keys   0",
        "empty keys  1",
        "excluded    3  50.0%, 1 distinct",
        "",
        "records  duplicates    rate  file",
        "      4           1   25.0%  a.csv",
        "      2           2  100.0%  b.jsonl",
        "",
        "times  most repeated",
        '    3  "a"',
        r'    2  "b\x1b[2J"',
    ]


def test_scan_without_a_key_names_the_id_and_the_flags_to_pass(run):
    assert run("scan", "data").splitlines()[-2:] == [
        "3 more records differ from an earlier one only in 'id'.",
        "To count those as duplicates, pass --key text",
    ]


def test_scan_prints_one_json_object_and_draws(run, tmp_path):
    excluded = "--exclude", "test.txt", "--exclude", "data/b.jsonl"
    report = json.loads(run("scan", "data", "--key", "text", "--json", "--plot", "a.png", *excluded))
    assert [report[name] for name in ("records", "unique", "duplicates", "excluded")] == [6, 3, 3, 5]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_scan_counts_what_a_run_has_trained_on(run):
    from torch_dedup import DedupDataLoader, DedupIterableDataset

    loader = DedupDataLoader(DedupIterableDataset("data", key="text"), batch_size=1, wal_dir="run/dedup")
    next(iter(loader))
    loader.commit()
    loader.state_dict()
    assert json.loads(run("scan", "data", "--key", "text", "--exclude", "run/dedup", "--json"))["excluded"] == 3
    assert "cannot be compared" in run("scan", "data", "--exclude", "run/dedup", status=2)


def test_copy_says_what_it_wrote(run):
    assert run("copy", "data", "-o", "o.parquet", "--key", "text", "--exclude", "test.txt").splitlines() == [
        "records     6",
        "written     2  to o.parquet",
        "duplicates  1  listed in o.parquet.dedup-refs.parquet",
        "excluded    3",
    ]
    assert list(FileSource("o.parquet")) == [ROWS[1], ROWS[3]]
    assert json.loads(run("copy", "data", "-o", "o.parquet", "--overwrite", "--json"))["unique"] == 6


@pytest.mark.parametrize("flags", ["", "--columns id,q", "--schema id=int64"])
def test_options_that_describe_the_input_hide_no_excluded_record(run, tmp_path, flags):
    (tmp_path / "in.csv").write_bytes("Title\nid,q\n1,é\n2,è\n3,ê\n4,b\n".encode("cp1252"))
    write(tmp_path / "held/a.txt", [{"text": "é"}])
    (tmp_path / "held/b.jsonl").write_bytes('{"q": "è"}\n'.encode())
    (tmp_path / "held/c.csv").write_bytes("Title\nq\nê\n".encode("cp1252"))
    run(*f"copy in.csv -o o.jsonl --key q --skip-lines 1 --encoding cp1252 --exclude held {flags}".split())
    assert [row["q"] for row in FileSource("o.jsonl")] == ["b"]


def test_a_damaged_member_of_an_archive_is_a_one_line_error(run, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "intact\n")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"intact", b"broken"))
    assert "cannot be read as text: Bad CRC-32" in run("scan", "zip://a.txt::a.zip", status=2)


def test_every_reading_option_has_a_flag(run, tmp_path):
    (tmp_path / "export").write_bytes('Title\n01\t"é\tx\n1\t"é\ty\n'.encode("cp1252"))
    flags = r"--format csv --delimiter \t --encoding cp1252 --skip-lines 1 --no-quoting --names n,t,u --columns n,t"
    run("copy", "export", "-o", "o.jsonl", *flags.split(), "--schema", "n=int64")
    assert list(FileSource("o.jsonl")) == [{"n": 1, "t": '"é'}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("scan nothing*", "No data file is at nothing*"),
        ("scan \x1b[2J", r"No data file is at \x1b[2J"),
        ("scan data --key Text", "a.csv: --key asks for 'Text'"),
        ("scan data --format jsonl", "a.csv, line 1: this is not JSON"),
        ("scan data/a.csv --delimiter ::", "--delimiter must be"),
        ("scan data --plot a.txt", "must end in .png"),
        ("scan data --plot nowhere/a.png", "does not exist"),
        ("scan data --threads 0", "--threads must be at least 1"),
        ("scan data --schema id=int64 --schema id=string", "two types"),
        ("scan data --near 0.2", "from 0.5 to 1"),
        ("scan data --field data", "For --field, pass --format 'json'"),
        ("scan data --exclude-containing data/b.jsonl", "as in --exclude-containing data/b.jsonl:id"),
        ("copy data -o out/ --to csv", "--to must be one of parquet"),
        ("copy data -o o.jsonl --to parquet", "name gives its format"),
        ("copy data -o ./", "one of the inputs"),
        ("scan data --names=", "--names must name a column"),
        ("scan data --encoding undefined", "There is no encoding 'undefined'"),
        ("scan data --encoding utf-16", "Change --encoding."),
        ("scan zip://*::test.txt", "cannot be listed: File is not a zip file"),
        ("scan tar://*::test.txt", "cannot be listed"),
        ("copy data -o o.jsonl.bz2", "must end in .parquet"),
        ("copy data -o o.csv", "must end in .parquet"),
        ("copy data/a.csv -o data/b.jsonl", "pass --overwrite."),
        ("copy data -o data/b.jsonl --overwrite", "one of the inputs"),
    ],
)
def test_an_error_is_one_line_that_names_flags(run, arguments, message):
    (line,) = run(*arguments.split(), status=2).splitlines()
    assert line.startswith("torch-dedup: ") and message in line


def test_wrong_usage_is_one_line_too(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["copy"])
    assert capsys.readouterr().err == "torch-dedup copy: the following arguments are required: PATH (see --help)\n"


def test_a_forgotten_output_destroys_nothing(run, tmp_path):
    assert "Name the output with -o" in run("copy", "data/a.csv", "data/b.jsonl", "--overwrite", status=2)
    assert list(FileSource("data")) == ROWS


@pytest.mark.parametrize(
    "arguments",
    [
        "copy data -o a.jsonl -o b.jsonl",
        "scan data --top 10 --top 2",
        "scan data --format csv --format jsonl",
        "scan data --quoting --no-quoting",
        "log find run --text a --limit 1 --limit 2",
        "files scan data --catalog a --catalog b",
    ],
)
def test_an_option_that_takes_one_value_refuses_a_second(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert re.search("is given twice|not allowed with", capsys.readouterr().err)


def test_repeated_columns_add_up(run):
    run("copy", "data", "-o", "o.jsonl", "--columns", "id", "--columns", "text")
    assert list(FileSource("o.jsonl")) == ROWS


@pytest.mark.parametrize("key", [[], ["--key", "text"]])
def test_normalize_ignores_case_and_spaces_but_changes_no_record(run, tmp_path, key):
    write(tmp_path / "in.jsonl", [{"text": text} for text in ("Big  cat", " big CAT", "A", "dog")])
    assert "3  by" in run("scan", "in.jsonl", "--normalize", *key)
    run("copy", "in.jsonl", "-o", "o.jsonl", "--normalize", "--exclude", "test.txt", *key)
    assert list(FileSource("o.jsonl")) == [{"text": "Big  cat"}, {"text": "dog"}]


def test_bad_lines_are_an_error_that_names_the_flag_which_counts_them(run, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"a": 1}\n{"a"\n{"a": 1}\n[\n{"a": 2}\n')
    assert "pass --on-bad-lines skip." in run("scan", "in.jsonl", status=2)
    for command in "scan in.jsonl", "copy in.jsonl -o o.jsonl":
        assert main([*command.split(), "--on-bad-lines", "skip"]) == 0
        printed = capsys.readouterr()
        assert "bad lines   2  skipped" in printed.out.splitlines()
        assert re.findall(r"(?m)^torch-dedup: warning: .*line (\d): skipped", printed.err) == ["2", "4"]
    assert list(FileSource("o.jsonl")) == [{"a": 1}, {"a": 2}]


def test_records_under_a_field_are_read_and_so_are_the_excluded(run, tmp_path):
    for name, rows in ("in.json", ROWS), ("held.json", ROWS[:1]):
        (tmp_path / name).write_text(json.dumps({"version": 1, "data": rows}))
    run("copy", "in.json", "-o", "out/", "--field", "data", "--key", "text", "--exclude", "held.json")
    assert json.loads((tmp_path / "out/in.json").read_text()) == [ROWS[1], ROWS[3]]


def test_near_duplicates_and_leaks_are_shown_and_left_out(run, tmp_path):
    page, question = " ".join(f"w{n}" for n in range(200)), "How many apples does Tom have left after lunch?"
    texts = [page, page.replace("w100", "CHANGED"), page, f"Solve this. {question} Show your work.", "other"]
    write(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    write(tmp_path / "quiz.csv", [{"q": question, "a": "3"}, {"q": "Who wrote this very long book?", "a": "I"}])
    write(tmp_path / "quiz.txt", [{"text": question}])
    assert "pass --exclude-containing" in run("scan", "in.jsonl", "--exclude", "quiz.txt").splitlines()[-1]
    flags = "in.jsonl", "--key", "text", "--near", "0.8", "--exclude-containing", "quiz.csv:q"
    lines = run("scan", *flags, "--plot", "a.png").splitlines()
    assert lines[2:4] == ["duplicates  1  20.0%", "near        1  20.0% more, at 0.8"]
    assert any(line.endswith("  ... w97 w98 w99 [-w100-]{+CHANGED+} w101 w102 w103") for line in lines)
    assert lines[-3:] == ["quiz.csv: 1 of 2 items found, in 1 record", "records  item", f'      1  "{question}"']
    assert json.loads(run("scan", *flags, "--json"))["near"]["by_threshold"]["0.8"] == 1
    assert "near        1  listed there too" in run("copy", *flags, "-o", "out/")
    assert [row["text"] for row in FileSource("out")] == [page, "other"]


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"torch-dedup {version('torch-dedup')}\n"


def test_help_loads_nothing_heavy_and_scan_loads_no_torch():
    code = """
import contextlib, sys
at_start = set(sys.modules)
from torch_dedup.cli import main
for command in "scan", "copy":
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"dataclasses", "json", "platform", "shlex", "torch_dedup.cli.log"} & (set(sys.modules) - at_start)
with contextlib.suppress(SystemExit):
    main(["--help"])
assert not {"numpy", "pyarrow", "numba", "torch"} & set(sys.modules)
assert main(["scan", "data", "--key", "text", "--exclude", "test.txt"]) == 0
assert not {"torch", "lightning", "matplotlib"} & set(sys.modules)
"""
    process = python(code)
    assert "--plot FILE.png" in process.communicate()[0]
    assert process.returncode == 0


def test_a_terminal_gets_a_bar_and_ctrl_c_ends_it_cleanly():
    code = """
import sys, threading
from torch_dedup.cli import main
from torch_dedup.offline.exchange import Spill
Spill.add = lambda *_: (print("scanning", flush=True), [threading.Event().wait(0.05) for _ in range(4000)])
sys.exit(main(["scan", "data"]))
"""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    process = python(code, stderr=terminal, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert process.stdout.readline() == "scanning\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate()[0] == "" and process.returncode == 130
    shown = os.read(screen, 10_000).decode()
    os.close(screen), os.close(terminal)
    assert "hash   0%|" in shown and shown.endswith("\rtorch-dedup: interrupted\r\n")
