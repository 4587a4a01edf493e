import random
import re
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.hashing.helpers import random_column
from tests.near.model import (
    jaccard,
    random_words,
    shingles_of,
    similarity,
    sketch_of,
    sketch_values,
    word_hash,
    words_of,
)
from torch_dedup import normalized_text
from torch_dedup.errors import DigestError, SourceError
from torch_dedup.hashing import characters
from torch_dedup.hashing.key_values import encode_records, encode_rows
from torch_dedup.hashing.sketches import band_keys, sketch_keys
from torch_dedup.hashing.words import split_words
from torch_dedup.sources.chunks import ArrowChunk, RecordChunk
from torch_dedup.sources.keys import fingerprints

TEXT = " ".join(random_words(random.Random(0), 60))
ALPHABETS = {
    "ascii": "abcXYZ019 _-.,\n\t\0",
    "accents": "éÉeE\u0301\u0323ñüßİıǅΣςάЙё -",  # noqa: RUF001
    "forms": "ﬁＡ１²½™ℌ㍿㌖ﷺ…\u00a0\u2003≠😀\ufe0f\u200d\ud800a ",  # noqa: RUF001
    "chinese": "中文字符⼀𠀀々，。a1 ",  # noqa: RUF001
    "japanese": "ひらがなか\u3099カタｶﾞﾊﾟー漢、A",
    "korean": "한국어가\u1100\u1161\u11a8ㄱa .",
    "thai": "ภาษไทย\u0e31\u0e34\u0e38\u0e48\u0e33๑ ",
    "hindi": "हनदक़ड\u093f\u0940\u094d\u0902\u093c१। ",
}


def hashed_words(keys):
    return [
        words.hashes[start:stop].tolist()
        for words in split_words(keys)
        for start, stop in zip(words.bounds[:-1], words.bounds[1:], strict=True)
    ]


def assert_follows_the_model(values):
    expected = [[word_hash(word) for word in words_of(value)] for value in values]
    for value, found, wanted in zip(values, hashed_words(encode_records(values)), expected, strict=True):
        assert found == wanted, ascii(value)


def estimate(first, second):
    return float(similarity(*sketch_values([first, second])))


@pytest.mark.parametrize("name", [*ALPHABETS, "all"])
def test_words_and_sketches_follow_their_definition(name):
    generator, alphabet = random.Random(name), ALPHABETS.get(name, "".join(ALPHABETS.values()))
    texts = ["".join(generator.choices(alphabet, k=generator.randrange(40))) for _ in range(300)]
    texts.append("".join(generator.choices(alphabet, k=6000)))
    assert_follows_the_model(texts)
    assert [bytes(row) for row in sketch_values(texts[-20:])] == [sketch_of(text) for text in texts[-20:]]


def test_every_character_of_unicode_14_follows_the_definition():
    assigned = np.flatnonzero(characters.categories()[:0xF0000] != ord("U")).tolist()
    # Only a sample of the large blocks, in which all characters are alike.
    codes = [code for code in assigned if code % 16 == 0 or not (0x3400 < code < 0xF900 or 0x20000 < code < 0x2F800)]
    assert_follows_the_model([f"a{chr(code)}b" for code in codes])


def test_the_listed_categories_are_pythons():
    listed = characters.categories().tobytes().decode()
    if unicodedata.unidata_version == "14.0.0":
        assert listed.count("U") == sum(unicodedata.category(chr(code)) == "Cn" for code in range(0x110000))
    names = {"L": "L", "N": "L", "M": "M"}
    known = (code for code, letter in enumerate(listed) if letter != "U")
    assert [code for code in known if names.get(unicodedata.category(chr(code))[0], "S") != listed[code]] == []


def test_a_character_newer_than_unicode_14_is_a_word_and_is_never_folded():
    # From Unicode 15 on, NFKC makes the first of these the second.
    newer, plain = hashed_words(encode_records(["x\U0001e030y", "x \u0430 y"]))
    assert len(newer) == 3
    assert (newer[0], newer[2]) == (plain[0], plain[2])
    assert newer[1] != plain[1]


def test_the_published_vectors_hold():
    page = (Path(__file__).parents[2] / "docs/internals/sketch-format.md").read_text()
    rows = re.findall(r"^\| `(.+)` \| (\d+) \| `([0-9a-f]{16})` \|$", page, re.MULTILINE)
    assert len(rows) >= 8
    for source, count, start in rows:
        value = eval(source)
        assert len(hashed_words(encode_records([value]))[0]) == int(count)
        assert bytes(sketch_values([value])[0, :8]).hex() == start


def test_chats_and_token_ids_are_their_words_in_order():
    generator = random.Random(1)
    turns = [{"content": " ".join(random_words(generator, 7)), "role": role} for role in ("user", "assistant")]
    values = [turns, {"messages": turns, "note": None}, [1, 2, 255, 3, 4], [7, 50_000, -1, 2, 9], [2**40, 1, 2, 3, 4]]
    assert_follows_the_model([*values, [[1, 2, 3], [4, 5]], [], {}, None])
    assert [bytes(row) for row in sketch_values(values)] == [sketch_of(value) for value in values]
    ids = list(range(1000, 1040))
    forms = [ids, tuple(ids), np.array(ids, np.uint16), torch.tensor(ids), torch.tensor([ids])]
    assert {bytes(row) for row in sketch_values(forms)} == {sketch_of(ids)}


def test_rows_are_split_alike_across_the_buffers_bounds():
    texts = ["㌖" * 30_000, *(f"{row} {TEXT}" for row in range(3000)), "", "a " * 100_000]
    assert (sketch_values(texts)[::97] == np.concatenate([sketch_values([text]) for text in texts[::97]])).all()
    assert [len(words) for words in hashed_words(encode_records(texts))] == [180_000, *[61] * 3000, 0, 100_000]


def test_bytes_that_are_no_text_never_read_past_their_end():
    generator = random.Random(2)
    pieces = [b"a", b" ", b"\xc3", b"\xa9", b"\xe4", b"\xb8", b"\xf0", b"\x9f", b"\xf4", b"\xff", b"\xc0", b"\xe0"]
    values = [b"".join(generator.choices(pieces, k=generator.randrange(12))) for _ in range(2000)]
    expected = [[word_hash(word) for word in words_of(value.decode(errors="replace"))] for value in values]
    known = [all(unicodedata.category(each) != "Cn" for each in value.decode(errors="replace")) for value in values]
    for found, wanted, is_known in zip(hashed_words(encode_records(values)), expected, known, strict=True):
        assert found == wanted or not is_known


@pytest.mark.parametrize("seed", range(2))
def test_arrow_and_python_give_the_same_words_for_any_type(seed):
    generator = random.Random(seed)
    for _ in range(100):
        array, values = random_column(generator, 12)
        assert hashed_words(encode_rows(array)) == hashed_words(encode_records(values)), array.type
        assert (sketch_keys(encode_rows(array)) == sketch_values(values)).all()


@pytest.mark.parametrize("key", [None, "text", ["chat", "text"], normalized_text("text"), lambda row: row["chat"]])
def test_chunks_of_either_kind_give_the_same_fingerprints(key):
    records = [
        {"text": f"Number {row}: {TEXT}", "chat": [{"role": "user", "content": TEXT[row:]}], "id": row or None}
        for row in range(40)
    ]
    turned = [dict(reversed(record.items())) for record in records]
    arrow = ArrowChunk(pa.RecordBatch.from_pylist(records))
    for chunk in arrow, RecordChunk(turned):
        found = fingerprints(chunk, key, True)
        assert (found.digests == arrow.digests(key)).all()
        assert (found.sketches == fingerprints(RecordChunk(records), key, True).sketches).all()
        assert found.sketches.any(axis=1).all()
        assert fingerprints(chunk, key, False).sketches is None
        assert fingerprints(chunk.take(np.empty(0, np.int64)), key, True).sketches.shape == (0, 64)


def test_a_key_function_is_called_once_and_its_errors_get_out():
    calls = []
    fingerprints(RecordChunk([TEXT, "b"]), lambda text: calls.append(text) or text, True)
    assert calls == [TEXT, "b"]
    with pytest.raises(SourceError, match="raised StopIteration"):
        fingerprints(RecordChunk([[1], []]), lambda items: next(iter(items)), True)
    with pytest.raises(DigestError, match="fields are: 'a'"):
        fingerprints(RecordChunk([{"a": 1}]), "text", True)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: bytes([n]) * 9,
        lambda n: np.full(8, n / 2),
        lambda n: np.full((4, 4), n, np.uint8),
        lambda n: np.arange(8) == n,
    ],
)
def test_values_without_words_must_be_equal(make):
    assert estimate({"caption": TEXT, "image": make(1)}, {"caption": TEXT, "image": make(2)}) < 0.1
    assert estimate({"caption": TEXT, "image": make(1)}, {"caption": TEXT + " more", "image": make(1)}) > 0.9


def test_single_values_are_words_that_include_their_fields_name():
    assert estimate({"id": 1, "score": 0.5, "text": TEXT}, {"id": 2, "score": 0.5, "text": TEXT}) > 0.85
    assert estimate(dict.fromkeys("abcdefgh", 1), dict.fromkeys("ijklmnop", 1)) < 0.1


def test_bytes_may_differ_only_as_the_whole_key_and_if_they_are_utf_8():
    assert estimate([TEXT.encode()], [TEXT.encode() + b"\1"]) < 0.1
    assert estimate(TEXT.encode(), TEXT.upper()) == 1
    assert estimate(TEXT.encode() + b"\xff\1", TEXT.encode() + b"\xff\2") < 0.1


def test_a_key_of_fewer_than_five_words_is_near_nothing():
    sketches = sketch_values(["one two three four", "", None, b"\xff" * 99, "one two three four five"])
    assert sketches.any(axis=1).tolist() == [False, False, False, False, True]
    assert similarity(sketches, sketches).tolist() == [0, 0, 0, 0, 1]
    assert (band_keys(sketches, 0.8) != 0).sum(axis=1).tolist() == [0, 0, 0, 0, 12]


@pytest.mark.parametrize("length", [8, 30, 200, 2000])
def test_the_estimate_is_unbiased_and_close(length):
    generator = random.Random(length)
    firsts = [generator.choices(range(10**6), k=length) for _ in range(200)]
    seconds = [words[: generator.randrange(length * 3 // 4, length)] + words[:2] for words in firsts]
    exact = [jaccard(shingles_of(a), shingles_of(b)) for a, b in zip(firsts, seconds, strict=True)]
    errors = similarity(sketch_values(firsts), sketch_values(seconds)) - exact
    assert abs(errors.mean()) < 0.01
    assert errors.std() < 0.05


@pytest.mark.parametrize("threshold", [0.5, 0.7, 0.8, 0.9])
def test_similar_rows_share_a_band_and_others_do_not(threshold):
    rows = np.random.default_rng(0).integers(0, 2**30, (500, 204))
    changed, similar = rows.copy(), threshold + 0.1
    changed[:, 204 - int(200 * (1 - similar) / (1 + similar)) :] += 1
    keys, others = (band_keys(sketch_values(list(each)), threshold) for each in (rows, changed))
    assert (keys == others).any(axis=1).mean() > (0.99 if threshold > 0.5 else 0.97)
    assert len(np.unique(keys)) > 0.9999 * keys.size
