"""`on_bad_lines=`."""

import gzip
import random
import re

import pytest

from tests.offline.helpers import shrink
from tests.sources.reading import read_chunks
from torch_dedup import FileSource
from torch_dedup.errors import SourceError
from torch_dedup.sources.formats import lines

JSON = b'{"n": %d}', [b'{"n": 1', b"[1]", b'{"n": "\xff"}', b"\0\0\0", b'{"n": 1} {"n": 2}']
CSV = b"%d,x", [b"1", b"1,2,3", b'1,"a" b', b"1,\xff"]
CASES = {
    "a.jsonl": (b'{"n": 0}', *JSON, {}),
    "a.jsonl.gz": (b'{"n": 0}', *JSON, {}),
    "typed.jsonl": (b'{"n": 0}', JSON[0], [*JSON[1], b'{"n": "x"}'], {"schema": {"n": "int64"}}),
    "a.txt": (b"0", b"%d", [b"\xff", b"caf\xe9"], {}),
    "a.csv": (b"n,t\n0,x", *CSV, {}),
    "open.csv": (b"n,t\n0,x", CSV[0], [b'1,"open'], {}),
    "typed.csv": (b"n,t\n0,x", CSV[0], [*CSV[1], b"one,x"], {"schema": {"n": "int64"}}),
}


@pytest.mark.parametrize("name", CASES)
def test_bad_lines_are_refused_or_else_skipped_counted_and_reported(tmp_path, monkeypatch, name):
    top, good, faults, options = CASES[name]
    generator = random.Random(0)
    for _ in range(12):
        shrink(monkeypatch.setattr, chunk=generator.randint(30, 300), piece=generator.randint(50, 500))
        bad = sorted(generator.sample(range(1, 60), generator.choice([1, 5, 25])))
        rows = [generator.choice(faults) if n in bad else good % n for n in range(1, 60)]
        content = generator.choice([b"\n", b"\r\n"]).join([top, *rows])
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        numbers = [n + 1 + top.count(b"\n") for n in bad]
        with pytest.raises(SourceError, match=r"line (\d+): .*on_bad_lines='skip'") as refusal:
            list(FileSource(tmp_path / name, **options))
        assert int(re.search(r"line (\d+)", str(refusal.value))[1]) in numbers
        with pytest.warns(UserWarning) as caught:
            chunks = read_chunks(FileSource(tmp_path / name, on_bad_lines="skip", **options))
        kept = [int(next(iter(record.values()))) for chunk in chunks for record in chunk.records()]
        assert kept == [n for n in range(60) if n not in bad]
        assert sum(chunk.bad_lines for chunk in chunks) == len(bad)
        assert all(len(chunk.digests(None)) == len(chunk.arrow()) == len(chunk) for chunk in chunks)
        reported = {int(re.search(rf"{name}, line (\d+): skipped", str(each.message))[1]) for each in caught}
        assert len(reported) == len(caught) == min(len(bad), 10) and reported <= set(numbers)


def test_a_chunk_may_carry_nothing_but_its_count(tmp_path):
    (tmp_path / "a.jsonl").write_text("x\ny\n")
    with pytest.warns(UserWarning):
        (chunk,) = read_chunks(FileSource(tmp_path, on_bad_lines="skip"))
    assert (len(chunk), chunk.bad_lines, chunk.records(), len(chunk.arrow())) == (0, 2, [], 0)


def test_a_warning_does_not_read_far_back_for_its_line(tmp_path, monkeypatch):
    shrink(monkeypatch.setattr, piece=1000)
    monkeypatch.setattr(lines, "_MOST_BYTES_FOR_A_WARNING", 500)
    (tmp_path / "a.txt").write_bytes(b"123456789\n" * 150 + b"\xff23456789\n" + b"123456789\n" * 49)
    with pytest.warns(UserWarning, match="line 51 from byte 1000 on: skipped"):
        assert len(list(FileSource(tmp_path, on_bad_lines="skip"))) == 199


@pytest.mark.parametrize(
    ("content", "message"),
    [("a,b\n1,2\n".encode("utf-16"), "encoding="), (b"Title\na,b\n1,2\n3,4\n", "skip_lines=")],
)
def test_a_file_without_one_good_line_is_still_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(SourceError, match=message):
        list(FileSource(tmp_path, on_bad_lines="skip"))


@pytest.mark.parametrize("options", [{"on_bad_lines": "warn"}, {"field": ["a"]}, {"field": "data"}])
def test_a_wrong_option_is_refused_at_once(tmp_path, options):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(SourceError, match=f"^{next(iter(options))}="):
        FileSource(tmp_path, **options)
