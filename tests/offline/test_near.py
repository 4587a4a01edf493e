from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.near.model import similarity, sketch_values
from tests.offline.helpers import contents, edited_texts, shrink, write
from torch_dedup import Containing, DedupIterableDataset, FileSource
from torch_dedup.offline import copy, near_stage, plot, scan
from torch_dedup.offline.differences import differences

ROWS = edited_texts()


def streamed(rows, threshold):
    """What one pass over the rows, in order, keeps."""
    return list(DedupIterableDataset(rows, key="text", near=threshold))


@pytest.fixture
def data(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr, chunk=3000, piece=9000)
    for number, name in enumerate(["a.parquet", "b.jsonl.gz", "c.jsonl"]):
        write(tmp_path / "data" / name, ROWS[150 * number :][:150])
    return tmp_path / "data"


@pytest.mark.parametrize(("threshold", "key"), [(0.6, "text"), (0.8, lambda row: row["text"])])
def test_a_copy_keeps_what_one_pass_does_with_or_without_the_sorting_out(data, tmp_path, monkeypatch, threshold, key):
    excluded = [row for row in ROWS if row["text"] == ROWS[0]["text"]]
    kept = list(DedupIterableDataset(data, key=key, near=threshold, exclude=excluded))
    report = copy(data, tmp_path / "a", key, near=threshold, exclude=excluded, threads=2)
    assert list(FileSource(tmp_path / "a")) == kept
    distinct = len({row["text"] for row in ROWS}) - 1
    assert (report.unique, report.near_duplicates) == (len(kept), distinct - len(kept)) and report.near_duplicates > 30
    assert (report.excluded, report.duplicates) == (len(excluded), len(ROWS) - len(excluded) - distinct)
    monkeypatch.setattr(near_stage, "_FEW_RECORDS", len(ROWS))
    copy(data, tmp_path / "b", key, near=threshold, exclude=excluded, threads=1)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_records_that_share_no_band_skip_the_ordered_decision(data, monkeypatch):
    judge, judged = near_stage._judge, []
    monkeypatch.setattr(near_stage, "_judge", lambda rows, at: judge((judged.append(len(r)) or r for r in rows), at))
    report = copy(data, data.parent / "o.jsonl", "text", near=0.8, threads=1)
    assert report.near_duplicates < sum(judged) < 0.7 * (report.unique + report.near_duplicates)


def test_each_dropped_row_points_to_a_written_one_with_their_similarity(data, tmp_path):
    report = copy(data, tmp_path / "o.jsonl", "text", near=0.8)
    written, references = list(FileSource(report.output)), pq.read_table(report.references).to_pylist()
    rows = {str(path): list(FileSource(path)) for path in data.iterdir()}
    assert [rows[each["file"]][each["row"]] for each in references] == [row for row in ROWS if row not in written]
    for each in references:
        dropped, kept = rows[each["file"]][each["row"]], rows[each["kept_file"]][each["kept_row"]]
        assert kept == written[each["output_row"]] and kept["id"] < dropped["id"]
        assert each["equal"] == (kept["text"] == dropped["text"])
        estimate = 1 if each["equal"] else similarity(*sketch_values([kept["text"], dropped["text"]]))
        assert each["similarity"] == pytest.approx(estimate) and estimate >= 0.8
    assert sum(not each["equal"] for each in references) > report.near_duplicates  # Some of those have copies.


def test_a_scan_counts_each_threshold_and_shows_pairs(data, tmp_path, monkeypatch):
    report, firsts = scan(data, "text", near=0.83, top=4), streamed(ROWS, None)
    near = report.near
    assert report.duplicates == len(ROWS) - len(firsts) and near.compared == len(firsts)
    assert near.by_threshold == {at: len(firsts) - len(streamed(ROWS, at)) for at in near.by_threshold}
    assert near.duplicates == near.by_threshold[0.83] < near.by_threshold[0.5]
    assert len(near.examples) == 4 and np.all(np.diff([pair.similarity for pair in near.examples]) >= 0)
    for pair in near.examples:
        kept, dropped = list(FileSource(pair.kept_file))[pair.kept_row], list(FileSource(pair.file))[pair.row]
        assert pair.differences == differences(kept["text"], dropped["text"])
    assert list(plot(report, tmp_path / "a.png").axes[2].lines[0].get_ydata()) == list(near.by_threshold.values())
    monkeypatch.setattr(near_stage, "_CURVE_RECORDS", 100)
    near = scan(data, "text", near=0.83, threads=1).near
    assert (near.compared, near.by_threshold[0.7]) == (100, 100 - len(streamed(firsts[:100], 0.7)))


def test_differences_are_short_and_harmless():
    same = "word " * 50_000
    assert differences(f"{same}a b c", f"{same}b c \x1b[2J") == r"... word word word [-a-] b c {+\x1b[2J+}"
    assert differences("a  b", "a b") == "(only white space differs)"
    assert len(differences(*(" ".join(str(n * (n % 9 or side)) for n in range(900)) for side in (1, 2)))) == 200


def test_each_benchmark_gets_its_own_leak_report_and_a_copy_leaves_all_out(data, tmp_path):
    questions = [
        f"How many {fruit} does {fruit}man have left in his {fruit} bag?" for fruit in ("figs", "nuts", "plums")
    ]
    pages = [f"Intro. {questions[0].upper()} End.", f"{questions[0]} {questions[1]}", f"{questions[0]} {questions[1]}"]
    write(data / "d.jsonl", [{"id": -1, "text": page} for page in pages])
    quiz = write(tmp_path / "quiz.jsonl", [{"q": question, "a": 1} for question in questions])
    exclude = [Containing(quiz, key="q"), Containing([questions[1], "too short"]), ROWS[:1]]
    times = Counter(row["text"] for row in ROWS)[ROWS[0]["text"]]
    report = scan(data, "text", exclude=exclude, threads=2)
    assert (report.excluded, report.excluded_unique, report.excluded_equal) == (3 + times, 3, times)
    first, second = report.leaks
    assert (first.benchmark, first.items, first.leaked_items, first.records) == (str(quiz), 3, 2, 3)
    assert [(item.records, item.preview) for item in first.most_matched] == [
        (3, f'"{questions[0]}"'),
        (2, f'"{questions[1]}"'),
    ]
    assert (second.items, second.leaked_items, second.records, second.short_items) == (2, 1, 2, 1)
    assert copy(data, tmp_path / "o.jsonl", "text", exclude=exclude, threads=2).excluded == 3 + times
    assert list(FileSource(tmp_path / "o.jsonl")) == streamed(ROWS, None)[1:]
