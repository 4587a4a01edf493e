import pickle
import random
import sys
import unicodedata
from dataclasses import dataclass

import pyarrow as pa
import pytest

from tests.hashing.helpers import NUMBERS, STRINGS, random_column
from torch_dedup.errors import DigestError
from torch_dedup.hashing import digest, digest_batch, digest_records, normalized_text, records

CHARACTERS = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000]
ALL_OPTIONS = [
    normalized_text(unicode=form, case=case, whitespace=whitespace)
    for form in ("NFKC", "NFC", False)
    for case in (True, False)
    for whitespace in (True, False)
]


def assert_paths_agree(key, texts):
    assert digest_batch(pa.array(texts), key).tolist() == [digest(key(text)) for text in texts]


@pytest.mark.parametrize(
    ("options", "one", "other"),
    [
        ({"unicode": False}, "caf\xe9", "cafe\u0301"),
        ({"unicode": "NFC"}, "ABC", "\uff21\uff22\uff23"),
        ({"case": False}, "Straße", "STRASSE"),
        ({"whitespace": False}, "a b", "\ta \r\n\u2028b "),
    ],
)
def test_each_difference_is_ignored_unless_switched_off(options, one, other):
    assert digest(one, normalized_text()) == digest(other, normalized_text())
    assert digest(one, normalized_text(**options)) != digest(other, normalized_text(**options))


def test_accents_punctuation_and_word_breaks_still_count():
    texts = ["resume", "résumé", "resume.", "re sume"]
    assert len({digest(text, normalized_text()) for text in texts}) == 4


@pytest.mark.parametrize("form", ["NFKC", "NFC"])
def test_both_paths_agree_on_every_code_point(form):
    # Each stands after a letter that it could join, and before an accent that could join it.
    rows = ["\u0301E".join(CHARACTERS[start : start + 64]) for start in range(0, len(CHARACTERS), 64)]
    assert_paths_agree(normalized_text(unicode=form), rows)


def test_both_paths_agree_on_every_character_that_decomposes():
    composed = [character for character in CHARACTERS[:0x30000] if not unicodedata.is_normalized("NFKD", character)]
    texts = [*composed, *(unicodedata.normalize("NFD", character.upper()) for character in composed)]
    assert_paths_agree(normalized_text(), texts)


def test_both_paths_know_the_same_white_space():
    texts = [f"{space}a{space}{space}b{space}" for space in filter(str.isspace, CHARACTERS)]
    assert set(digest_batch(pa.array(texts), normalized_text(unicode=False)).tolist()) == {digest("a b")}


@pytest.mark.parametrize("key", ALL_OPTIONS, ids=lambda key: key.options)
def test_all_paths_agree_on_random_text(key, monkeypatch):
    rng = random.Random(0)
    plain = [*"abcXYZ@[`{!    ", "Some Words Here"]
    tricky = [
        *map(chr, range(128)),
        *"\0\0\u0301\u0323\u0338\u0345\u1100\u1161\u11a8ßİΣǰ\xa0\x85\xa8\ufdfaก😀",
    ]
    texts = ["".join(rng.choices(plain * rng.choice([1, 50]) + tricky, k=rng.randrange(40))) for _ in range(1000)]
    assert_paths_agree(key, texts)
    monkeypatch.setattr(records, "_kernels_pay", lambda: True)
    for rows in ([*texts, "A\ud800\u0301 \udcc3\udca9"], [*texts, None, ["A"]]):
        assert digest_records(rows, key).tolist() == [digest(row, key) for row in rows]


def test_both_paths_agree_on_nested_columns_and_every_kind_of_field():
    rng = random.Random(0)
    for _ in range(150):
        columns = {name: random_column(rng, 6, leaves=STRINGS * 5 + NUMBERS) for name in "ab"}
        batch = pa.record_batch({name: column[0] for name, column in columns.items()})
        rows = [{name: column[1][row] for name, column in columns.items()} for row in range(6)]
        for key in map(normalized_text, (None, "a", ["b", "a"])):
            assert digest_batch(batch, key).tolist() == [digest(row, key) for row in rows]


def test_text_is_found_in_coded_columns_and_unions():
    texts = pa.array(["A", " b", None, "A"])
    union = pa.UnionArray.from_sparse(pa.array([0, 0, 1, 0], pa.int8()), [texts, pa.array([1, 2, 3, 4])])
    for array in (texts.dictionary_encode(), pa.RunEndEncodedArray.from_arrays([1, 3, 4, 9], texts), union):
        expected = [digest(row, normalized_text()) for row in array.to_pylist()[1:]]
        assert digest_batch(array.slice(1), normalized_text()).tolist() == expected


def test_text_inside_a_chat_is_normalized_and_the_record_is_not():
    @dataclass
    class Turn:
        content: str

    record = {"messages": [Turn("Hi  There")], "id": 1}
    assert normalized_text("messages")(record) == [{"content": "hi there"}]
    assert record["messages"] == [Turn("Hi  There")]


def test_fields_of_other_names_can_match():
    one, other = {"q": "A", "a": "b"}, {"prompt": "a", "reply": "B"}
    assert digest(one, normalized_text(["q", "a"])) == digest(other, normalized_text(["prompt", "reply"]))
    assert digest(one, normalized_text("q")) == digest("a")


def test_the_key_survives_pickling():
    key = normalized_text(["a", "b"], case=False)
    assert pickle.loads(pickle.dumps(key)) == key


def test_bytes_are_refused_rather_than_left_as_they_are():
    with pytest.raises(DigestError, match="Decode them"):
        digest({"txt": b"A"}, normalized_text("txt"))
    with pytest.raises(DigestError, match="Decode them"):
        digest_batch(pa.table({"txt": [b"A"]}), normalized_text("txt"))


@pytest.mark.parametrize("options", [{"unicode": "NFX"}, {"case": "lower"}, {"field": []}, {"field": len}])
def test_bad_options_are_refused(options):
    with pytest.raises(DigestError):
        normalized_text(**options)


def test_passing_the_maker_as_the_key_says_to_call_it():
    with pytest.raises(DigestError, match=r"normalized_text\(\)"):
        digest("some text", normalized_text)
