import json
import os

from tests.files.helpers import command, sample_tree, sha256, start


def test_each_command_reports_in_words(place, capsys):
    source, destination, target = place().put({"a": b"same", "b": b"same", "c": b"other"}), place(), place()
    totals = "3 files (13 B): 2 unique, 1 duplicate"
    group = f"sha256:{sha256(b'same')}  4 B each\n  {source.url}/a\n  {source.url}/b\n"
    for arguments, output in [
        (("scan", source.url), f"{group}{totals}; 4 B to be saved.\n"),
        (("duplicates", source.path / "b"), f"{source.url}/a\n{source.url}/b\n"),
        (("migrate", source.url, destination.url, "--dry-run"), f"{totals}; would copy 2 files (9 B), saving 4 B.\n"),
        (("migrate", source.url, destination.url), f"{totals}; copied 2 files (9 B), saving 4 B.\n"),
        (("verify", destination.url, "--source", source.url), "Checked 3 files in 2 copies; all is well.\n"),
        (("restore", destination.url, target.url), "Restored 3 files (13 B).\n"),
        (("signature", source.path / "a", "--algorithm", "SHA-256"), f"{sha256(b'same')}  {source.url}/a\n"),
    ]:
        assert command(capsys, *arguments) == (0, output, "")


def test_each_command_reports_in_json(place, store, capsys):
    source, destination = place(store).put(sample_tree()), place(store)

    def report(*arguments):
        status, output, _ = command(capsys, *arguments, "--json")
        assert status == 0
        return json.loads(output)

    scanned = report("scan", source.url)
    assert (scanned["files"], scanned["unique"], scanned["duplicates"], scanned["skipped"]) == (12, 7, 5, [])
    assert [len(group["locations"]) for group in scanned["groups"]] == [3, 2, 3]
    assert report("duplicates", scanned["groups"][0]["hash"]) == scanned["groups"][0]
    assert report("migrate", source.url, destination.url)["copied"] == 7
    assert report("verify", destination.url)["problems"] == []
    assert report("restore", destination.url, place().url)["files"] == 12


def test_the_exit_code_tells_of_skipped_files_and_of_errors(place, capsys):
    source, destination = place().put({"a": b"x"}), place()
    os.mkfifo(source.path / "pi\npe\x1b[2J")
    for arguments in (("scan", source.url), ("migrate", source.url, destination.url), ("verify", destination.url)):
        status, output, errors = command(capsys, *arguments)
        assert (status, errors.count("\n")) == (1, 1)
        assert "pi\\npe\\x1b[2J: " in errors
        assert output.endswith(("1 skipped.\n", "1 failed.\n"))
        assert command(capsys, *arguments, "--json")[0] == 1
    for arguments, cause in [
        (("scan", destination.path / "typo"), "no file or folder"),
        (("migrate", source.url, place().url, "--algorithm", "adler"), "Unknown algorithm"),
        (("migrate", source.url, destination.path / "a"), "not a folder"),
        (("restore", destination.url, source.path / "a"), "not a folder"),
        (("verify", source.url), "no manifest"),
        (("verify", destination.url, "--source", place().url), "was not migrated"),
        (("signature", source.url), "no file"),
    ]:
        status, output, errors = command(capsys, *arguments)
        assert (status, output, cause in errors) == (2, "", True)


def test_local_use_needs_neither_aws_nor_torch(place):
    source, destination = place().put(sample_tree()), place()
    without = (
        "import sys; sys.modules.update(dict.fromkeys(['boto3', 'botocore', 'awscrt', 'torch', 'numba', 'numpy']))"
    )
    for arguments, status in [
        (("migrate", source.url, destination.url), 0),
        (("verify", destination.url), 0),
        (("restore", destination.url, place().url), 0),
        (("scan", "s3://bucket"), 2),
    ]:
        process = start(*arguments, before=without)
        process.communicate()
        assert process.returncode == status
