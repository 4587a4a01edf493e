"""Text lines, CSV and TSV."""

import csv
import gzip
import io
import random
import warnings

import pytest

from tests.offline.helpers import shrink
from tests.sources.reading import digests_of
from torch_dedup import FileSource
from torch_dedup.errors import SourceError

CLEAN = [{"id": "007", "text": "café, au lait"}, {"id": "7", "text": "thé"}]


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(FileSource(tmp_path / name, **options))

    return read


def test_lines_are_those_that_python_reads_wherever_the_cuts_fall(read, monkeypatch):
    generator = random.Random(0)
    for _ in range(150):
        shrink(monkeypatch.setattr, chunk=generator.randint(1, 30), piece=generator.randint(1, 60))
        text = "".join(generator.choices(["\n", "\r\n", "\r", "é", " ", "\u2028", "x" * 40], k=generator.randrange(25)))
        expected = [{"text": line.removesuffix("\n")} for line in io.StringIO(text, newline=None)]
        assert read("\ufeff" + text, "a.txt") == expected
        assert read(gzip.compress(text.encode()), "a.txt.gz") == expected
        assert read(text.encode("utf-16"), "a.txt", encoding="utf-16", skip_lines=2) == expected[2:]


def test_cells_are_those_that_the_csv_module_wrote_wherever_the_cuts_fall(read, monkeypatch):
    generator = random.Random(0)
    for _ in range(150):
        shrink(monkeypatch.setattr, chunk=generator.randint(1, 80))
        delimiter, names = generator.choice(",;\t|"), ["a", "b", "c"]
        marks = ['"', ",", ";", "\t", "\n", "\r\n", "\0", " ", "é", "x" * 40]
        rows = [
            {name: "k" * (name == "b") + "".join(generator.choices(marks, k=generator.randrange(4))) for name in names}
            for _ in range(generator.randrange(8))
        ]
        text = io.StringIO()
        writer = csv.DictWriter(text, names, delimiter=delimiter, quoting=generator.choice([0, 1]))
        writer.writeheader()
        writer.writerows(rows)
        assert read(text.getvalue(), quoting=True) == rows


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n007,"café, au lait"\n7,thé',
        '\ufeffid,text\r\n007,"café, au lait"\r\n7,thé\r\n',
        'id,text\r007,"café, au lait"\r7,thé\r',
        "id;text\n007;café, au lait\n7;thé\n",
        "id\ttext\n007\tcafé, au lait\n7\tthé\n",
        "sep=;\nid;text\n007;café, au lait\n7;thé\n",
        '\n,\nid,text\n\n007,"café, au lait"\n,\n  \n7,thé\n,\n',
        'id,text,,\n007,"café, au lait",,\n7,thé\n',
        'id,,text\n007,,"café, au lait"\n7,,thé\n',
        'id, text\n007, "café, au lait"\n7, thé\n',
        '"id ";"text"\n"007";"café, au lait"\n"7";"thé"\n',
    ],
)
def test_a_table_reads_the_same_as_people_save_it(read, content):
    assert read(content) == CLEAN


def test_options_mend_titles_missing_headers_and_encodings(read):
    body = "007;café, au lait\n7;thé\n"
    assert read(f"Export\nid;text\n{body}".encode("cp1252"), encoding="cp1252", skip_lines=1) == CLEAN
    assert read(body, header=["id", "text"]) == CLEAN
    assert read(body, header=False)[1] == {"column_0": "7", "column_1": "thé"}
    assert read(",text\n0,a\n") == [{"column_0": "0", "text": "a"}]
    assert read("") == read("id,text\n") == []


def test_cells_are_text_until_a_schema_says_otherwise(read, tmp_path):
    assert len(read('n\n7\n007\n7.0\n9007199254740993\n9007199254740992\nNA\n""\n')) == 7
    assert len(set(digests_of(FileSource(tmp_path / "a.csv")))) == 7
    assert read("n,t\n007,007\n,x\n", schema={"n": "int64"}) == [{"n": 7, "t": "007"}, {"n": None, "t": "x"}]


def test_stray_quotes_in_a_tsv_never_swallow_rows(read):
    content = 'id\ttext\n1\t"opens\n2\tbetween\n3\tcloses"\n'
    with pytest.raises(SourceError, match=r"a\.tsv, line 2: .*several rows.*quoting=False.*quoting=True"):
        read(content, "a.tsv")
    assert [row["text"] for row in read(content, "a.tsv", quoting=False)] == ['"opens', "between", 'closes"']
    assert len(read(content, "a.tsv", quoting=True)) == 1
    assert read('id\ttext\n1\t"two\nlines"\n2\t5" disk\n', "a.tsv") == [
        {"id": "1", "text": "two\nlines"},
        {"id": "2", "text": '5" disk'},
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('a,b\n1,"x\ny"\n\n2\n', {}, "line 5: the row has 1 cell, not 2"),
        ("a,b\r\n1,2\r\n1,2,3\r\n", {}, "line 3: the row has 3 cells, not 2"),
        ('a,b\n1,2\n1,"open\n2,3\n', {}, "line 3: a quote opens a cell and never closes.*quoting=False"),
        ('a,b\n1,"Hi" he said\n', {}, "line 2: text follows the quote.*quoting=False"),
        ("Title\na,b\n1,2\n", {}, "line 2: .*skip_lines="),
        ("Title,,\na,b,c\n1,2,3\n", {}, "line 2: .*skip_lines="),
        ("Left,,Right\na,b,c\n1,2,3\n", {}, "line 2: .*skip_lines="),
        ("Title\na;b\n1;2\n", {}, "line 1: .*skip_lines="),
        ("a,b;c\n1,2;3\n", {}, "line 1: .*',' or ';'. Pass delimiter="),
        ("a,a\n1,2\n", {}, "several columns named 'a'"),
        ("a,b\n1,2\nx,3\n", {"schema": {"a": "int32"}}, "line 3: 'x' in column 'a' is not int32"),
        ("a\nb\né\n".encode("cp1252"), {}, "line 3: this is not utf-8 text. Pass encoding="),
        ("a,b\n1,2\n".encode("utf-16"), {}, "line 1: this is not utf-8 text"),
        ("a,b\n1,2\n".encode("utf-16-le"), {}, "line 1: this is not utf-8 text"),
        (b"a\n\x81\n", {"encoding": "cp1252"}, "line 2: this is not cp1252 text"),
    ],
)
def test_a_fault_is_reported_with_its_line_and_remedy(read, content, options, message):
    with pytest.raises(SourceError, match=rf"a\.csv.*{message}"):
        read(content, **options)


def test_a_fault_in_a_later_piece_has_its_line_in_the_whole_file(read, monkeypatch):
    shrink(monkeypatch.setattr, chunk=51)
    content = b"line\r\n" * 2000 + b"\xff\r\n"
    for name, data in ("a.txt", content), ("a.txt.gz", gzip.compress(content)):
        with pytest.raises(SourceError, match="line 2001:"):
            read(data, name)


def test_only_one_space_after_a_delimiter_is_padding(read):
    assert read('a, b\n x,  y\n"p,  q",z\n') == [{"a": " x", "b": " y"}, {"a": "p,  q", "b": "z"}]


@pytest.mark.parametrize("chunk", [60, 1 << 20])
def test_a_tsv_whose_quotes_are_text_keeps_them(read, monkeypatch, chunk):
    shrink(monkeypatch.setattr, chunk=chunk)
    texts = [*(f"plain {n}" for n in range(200)), '"Hello"', '"Stop," she said.', 'A 5" nail', '"never closed']
    content = "text\tn\n" + "".join(f"{text}\t1\n" for text in texts)
    assert [row["text"] for row in read(content, "a.tsv")] == texts


@pytest.mark.parametrize("good", ['"say ""hi"""\t1\n', '"quoted"\t1\n' * 4, '"tab\there"\t1\n'])
def test_damage_in_a_tsv_that_quotes_is_not_taken_for_text(read, good):
    with pytest.raises(SourceError, match="text follows the quote"):
        read(f'text\tn\n{good}"Stop," she said.\t1\n', "a.tsv")


def test_a_stray_cell_in_a_column_without_a_name_is_reported_and_can_be_read(read):
    content = "label,text,,\n" + "x,row,,\n" * 5 + "y,spilled,over,\n"
    with pytest.warns(UserWarning, match=r"a\.csv, line 7: .*does not name.*header=\[names\]"):
        rows = read(content)
    assert rows == [{"label": "x", "text": "row"}] * 5 + [{"label": "y", "text": "spilled"}]
    with warnings.catch_warnings(action="error"):
        assert read(content, columns=["label", "text"]) == rows
        assert read(content, header=["label", "text", "more"], skip_lines=1)[-1]["more"] == "over"


@pytest.mark.parametrize("row", ["cat {n},{n}.5", "cat {n},{odd}", "{n},{odd},cat", "2024-01-1{n},cat {n}", "ham,x{n}"])
def test_a_first_row_that_is_plainly_data_is_not_taken_for_the_header(read, tmp_path, row):
    content = "".join(row.format(n=n, odd=1 - n % 2) + "\n" for n in range(9))
    with pytest.raises(SourceError, match=r"a\.csv, line 1: .*looks like data.*header=False.*header=True"):
        read(content)
    assert len(read(content, header=False)) == 9
    assert list(FileSource(tmp_path).as_of_version_1()) == read(content, header=True)


@pytest.mark.parametrize("header", ["0,1,2", ",0,1", "id,2019,2020", "400,410,420", "a,b,c", "id,1st,2nd"])
def test_names_may_be_numbers(read, header):
    assert len(read(f"{header}\n" + "7,0.5,3\n" * 5)) == 5


def test_a_header_that_repeats_is_not_taken_for_data(read):
    assert len(read("a,b\n1,2\n" * 5)) == 9


def test_a_last_line_without_an_end_counts_when_the_layout_is_judged(read):
    assert read("a,b;c\n1;2") == [{"a,b": "1", "c": "2"}]
