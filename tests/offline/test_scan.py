import multiprocessing
import os
import threading
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.offline.helpers import numbered, shrink, write
from torch_dedup import FileSource, digest, normalized_text
from torch_dedup.errors import SetupError, SourceError
from torch_dedup.offline import Hint, plot, scan


@pytest.mark.parametrize("threads", [1, 3])
def test_every_figure_matches_a_counter(tmp_path, monkeypatch, threads):
    shrink(monkeypatch.setattr)
    rows = numbered(1503, 700)
    names = "a.parquet", "b.jsonl", "c.csv.gz"
    paths = [write(tmp_path / name, rows[501 * n :][:501]) for n, name in enumerate(names)]
    (tmp_path / "b0.txt").touch()
    report = scan(tmp_path, "text", top=25, threads=threads)

    counts, repeats = Counter(), []
    for row in rows:
        repeats.append(row["text"] in counts)
        counts[row["text"]] += 1
    assert (report.records, report.unique, report.duplicates) == (1503, len(counts), sum(repeats))
    assert [(file.path, file.records, file.duplicates) for file in report.files if file.records] == [
        (str(path), 501, sum(repeats[501 * n :][:501])) for n, path in enumerate(paths)
    ]
    assert [(each.count, each.preview, each.digest) for each in report.most_repeated] == [
        (count, f'"{text}"', f"{digest(text):016x}") for text, count in counts.most_common(25)
    ]
    assert report.repeat_counts == Counter(counts.values())
    assert [(part.records, part.duplicates) for part in report.stream] == [
        (len(repeats[start:][:20]), sum(repeats[start:][:20])) for start in range(0, 1503, 20)
    ]
    assert report.excluded is None


def test_null_and_empty_keys_are_counted(tmp_path):
    pairs = [(None, None), (None, None), ("", None), ("", []), (" ", []), ("x", [1])]
    path = write(tmp_path / "a.jsonl", [{"a": a, "b": b} for a, b in pairs])
    keys = "a", "b", ["a", "b"], None, lambda row: row["a"], normalized_text("a")
    found = [(report.null_keys, report.empty_keys) for report in (scan(path, key) for key in keys)]
    assert found == [(2, 2), (3, 2), (2, 2), (2, 2), (2, 2), (2, 3)]


def test_the_overlap_with_excluded_records_is_counted(tmp_path):
    train = write(tmp_path / "train.parquet", [{"text": text} for text in "aabcd"])
    report = scan(train, "text", exclude=write(tmp_path / "test.txt", [{"text": text} for text in "abz"]))
    assert (report.records, report.unique, report.excluded, report.excluded_unique) == (5, 4, 3, 2)


def test_an_excluded_set_that_could_never_match_is_refused(tmp_path):
    train, test = (write(tmp_path / name, [{"id": 1, "n": 2}]) for name in ("a.parquet", "b.csv"))
    with pytest.raises(SetupError, match="could match nothing"):
        scan(train, "id", exclude=test)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv"])
def test_an_id_that_keeps_equal_rows_apart_is_pointed_out(tmp_path, name):
    rows = numbered(500, 300)
    path = write(tmp_path / name, rows + rows[:7])
    report = scan(path)
    assert report.duplicates == 7
    assert report.hints == [Hint(["id"], 500 - len({row["text"] for row in rows}), ["text"])]
    assert scan(path, ["id", "text"]).hints == []


def test_two_ids_are_pointed_out_together_and_prose_never(tmp_path):
    rows = [{"n": n, "page": f"https://example.org/{n}", "text": f"text {n % 90}"} for n in range(100)]
    assert scan(write(tmp_path / "a.jsonl", rows)).hints == [Hint(["n", "page"], 10, ["text"])]
    rows = [{"text": f"some prose {n}", "label": n % 2} for n in range(100)]
    assert scan(write(tmp_path / "a.jsonl", rows)).hints == []


def test_a_hint_counts_across_tasks_and_leaves_out_whole_repeats(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr)
    rows = [{"id": n, "text": f"text {n % 300}"} for n in range(600)]
    (hint,) = scan(write(tmp_path / "a.jsonl", rows * 9)).hints
    assert hint.duplicates == 300


def test_previews_are_short_and_harmless(tmp_path):
    row = {"text": '\x1b[2J\n"\u202e', "image": os.urandom(2000), "long": "x" * 500}
    (repeat,) = scan(write(tmp_path / "a.parquet", [row, row])).most_repeated
    assert repeat.preview.startswith(r'{text: "\x1b[2J\n\"\u202e", image: <2,000 bytes>, long: "xxx')
    assert len(repeat.preview) == 100


def test_rows_that_python_cannot_represent_are_still_counted(tmp_path):
    pq.write_table(pa.table({"when": pa.array([2**62] * 2, pa.timestamp("ms"))}), tmp_path / "a.parquet")
    assert scan(tmp_path).duplicates == 1
    with pytest.raises(SourceError, match=r"a\.parquet holds a value that Python cannot represent"):
        list(FileSource(tmp_path))


def test_an_error_stops_every_worker(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr, chunk=30, piece=30_000)
    write(tmp_path / "0.jsonl", numbered(300, 10))
    write(tmp_path / "a.parquet", [{"body": "x"}])
    write(tmp_path / "b.jsonl", numbered(3000, 10))
    before = threading.active_count(), multiprocessing.active_children()
    with pytest.raises(SourceError, match=r"a\.parquet: key= asks for 'text'.*'body'"):
        scan(tmp_path, "text", threads=4)
    assert threading.active_count() <= before[0] and set(multiprocessing.active_children()) <= set(before[1])


def test_the_plot_shows_the_report(tmp_path):
    report = scan(write(tmp_path / "a.txt", [{"text": text} for text in "ab" + "c" * 12]))
    stream, spread = plot(report, tmp_path / "a.png").axes
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert stream.lines[0].get_ydata()[-1] == report.duplicate_rate == 11 / 14
    assert [bar.get_width() for bar in spread.patches] == [2, 0, 0, 0, 1]
    (tmp_path / "a.txt").write_text("")
    assert plot(scan(tmp_path / "a.txt"), tmp_path / "a.svg").get_suptitle().startswith("0 records")
