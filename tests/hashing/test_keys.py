import enum
import operator
import re
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from torch_dedup.errors import DigestError
from torch_dedup.hashing import check_key, describe_key, digest, key_columns, key_form, normalized_text


def prefix(record, length=10, **options):
    return record[:length]


@dataclass(frozen=True)
class Prefix:
    length: int

    def __call__(self, record):
        return record[: self.length]


class Counting:
    calls = 0

    def __call__(self, record):
        self.calls += 1
        return record


class Column(enum.StrEnum):
    TEXT = "text"


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ([], "empty"),
        ({"a", "b"}, "set"),
        ({"a": 1}, "dict"),
        (b"a", "bytes"),
        (1.5, "float"),
        (True, "True"),
        (["a", None], "None"),
        (["a", len], "len"),
        (iter(["a"]), "iterator"),
    ],
)
def test_a_bad_key_is_refused_with_its_fault(key, message):
    with pytest.raises(DigestError, match=message):
        check_key(key)


def test_fields_are_found_in_every_kind_of_record():
    @dataclass
    class Sample:
        text: str

    row = np.array([("a",)], dtype=[("text", "U1")])[0]
    for record in ({"text": "a"}, Sample("a"), namedtuple("Sample", "text")("a"), row):
        assert digest(record, "text") == digest(record, Column.TEXT) == digest("a")
    assert digest(("b", "a"), -1) == digest({1: "a"}, np.int64(1)) == digest("a")


def test_dots_are_not_paths():
    assert digest({"a.b": "x", "a": {"b": "y"}}, "a.b") == digest("x")
    with pytest.raises(DigestError, match="Dots are not paths"):
        digest({"a": {"b": "y"}}, "a.b")


def test_an_index_never_picks_one_letter_of_a_text():
    with pytest.raises(DigestError, match="type str"):
        digest("text", 0)


@pytest.mark.parametrize(
    ("key", "description"),
    [
        (None, "the whole record"),
        ("text", 'field "text"'),
        (["text"], 'field "text"'),
        (Column.TEXT, 'field "text"'),
        (("0", 0), 'fields "0", 0'),
        (prefix, "function prefix"),
        (str.lower, "function str.lower"),
        (partial(prefix, length=5, by=object(), f=len), "function prefix(by=object, f=len, length=5)"),
        (partial(prefix, skip={"a", "b"}), f"function prefix(skip=#{digest([{'b', 'a'}]):016x})"),
        (partial(prefix, drop=re.compile("a+")), 'function prefix(drop=pattern("a+", 32))'),
        (operator.itemgetter("a", 1), 'function itemgetter("a", 1)'),
        (Prefix(3), "function Prefix(length=3)"),
        (Counting(), "function Counting"),
        (
            normalized_text("a", case=False),
            'normalized_text(field "a", unicode=NFKC, case=False, whitespace=True)',
        ),
    ],
)
def test_descriptions_are_a_stored_format(key, description):
    assert describe_key(key) == description


def test_keys_have_one_form_if_their_digests_can_match():
    groups = [
        ["prompt", ["question"], 0],
        [["a", "b"], ("c", 1)],
        [["a", "b", "c"]],
        [None],
        [normalized_text("prompt"), normalized_text(["question"])],
        [normalized_text("prompt", case=False)],
        [normalized_text(["a", "b"])],
        [prefix],
        [Prefix(3), Prefix(3)],
    ]
    forms = [{key_form(key) for key in group} for group in groups]
    assert all(len(form) == 1 for form in forms)
    assert len(set.union(*forms)) == len(groups)


def test_a_key_names_its_columns_only_if_it_can_name_them_all():
    assert key_columns("a") == key_columns(normalized_text("a")) == ["a"]
    assert key_columns(["b", "a", "b"]) == ["b", "a"]
    assert [key_columns(key) for key in (None, ["a", 0], prefix, normalized_text())] == [None] * 4
