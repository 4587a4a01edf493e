import json
import pickle
import random
from collections import Counter

import pyarrow as pa
import pytest

from tests.near.model import edited, random_words, shingles_of, words_of
from torch_dedup import Containing, DedupIterableDataset
from torch_dedup.errors import DigestError, SetupError
from torch_dedup.offline import scan
from torch_dedup.sources.chunks import ArrowChunk, RecordChunk

BEFORE = "Read the question below with care, then choose the best of the four answers and explain why it is right."
AFTER = "Give your answer as a single letter on a line of its own."


def sentences(seed, count, shortest, longest=None):
    generator = random.Random(seed)
    return [" ".join(random_words(generator, generator.randint(shortest, longest or shortest))) for _ in range(count)]


def in_pages(texts):
    return [f"{page} {text} {page[::-1]}" for page, text in zip(sentences("pages", len(texts), 30), texts, strict=True)]


def pairs_in(items, records):
    return list(zip(*(each.tolist() for each in items.pairs(RecordChunk(records), None)), strict=True))


def found(items, records):
    return items.matches(RecordChunk(records), None).tolist()


@pytest.mark.parametrize("template", ["{}", f"{BEFORE} {{}} {AFTER}", "Question: {} Answer with one letter:"])
def test_items_are_found_verbatim_reformatted_and_with_a_word_changed(template):
    questions, generator = sentences(0, 5000, 25, 60), random.Random(0)
    items, expected = Containing(list(map(template.format, questions))), [(row, row) for row in range(5000)]
    changed = [" ".join(edited(generator, question.split(), 1)) for question in questions]
    reformatted = [question.upper().replace(" ", ",\n  ") for question in questions]
    for planted in questions, reformatted, changed, list(map(template.format, changed)):
        assert pairs_in(items, in_pages(planted)) == expected
    assert not any(found(items, in_pages([question[: len(question) // 2] for question in questions])))
    assert (items.item_count, items.without_shingles) == (5000, 0)


@pytest.mark.parametrize(("before", "start"), [("", "which of the following is the best"), (BEFORE, "what is")])
def test_one_changed_word_hides_no_item_of_25_wherever_it_is(before, start):
    questions = [f"{start} {rest}".split()[:25] for rest in sentences(0, 25, 25)]
    items = Containing([" ".join([before, *words]) for words in questions])
    changed = [" ".join([*words[:place], "other", *words[place + 1 :]]) for place, words in enumerate(questions)]
    assert all(found(items, in_pages(changed)))


@pytest.mark.parametrize("own", [1, 3, 8])
@pytest.mark.parametrize(("count", "templates"), [(12, 1), (600, 20), (15_000, 120)])
def test_a_template_alone_matches_nothing(count, templates, own):
    heads = sentences(1, templates, 60)
    texts = [f"{heads[row % templates]} {text} {AFTER}" for row, text in enumerate(sentences(2, count, own))]
    items = Containing([*texts, AFTER])
    assert all(found(items, in_pages(texts[:500])))
    others = [f"{head} {filling} {AFTER}" for head in heads for filling in ("", "an entirely different question here")]
    assert not any(found(items, in_pages(others)))


def test_items_that_are_put_together_from_templates_are_found():
    starts, ends = sentences(1, 20, 12), sentences(2, 20, 12)
    texts = [f"{start} and so it was that {end}" for start in starts for end in ends]
    items = Containing(texts)
    assert pairs_in(items, in_pages(texts)) == [(row, row) for row in range(400)]
    assert not any(found(items, in_pages([f"{start} and so it was that" for start in starts] + ends)))


@pytest.mark.parametrize("seed", range(3))
def test_without_templates_the_rule_is_four_words_in_five(seed):
    generator = random.Random(seed)
    texts = list({" ".join(generator.choices("abcd", k=generator.randint(5, 22))): 0 for _ in range(60)})
    texts += ["e f " * 10]
    records = [" ".join(generator.choices("abcd", k=generator.randrange(1500))) for _ in range(40)] + ["e f e f e f"]
    assert max(Counter(shingle for text in texts for shingle in shingles_of(text)).values()) <= 10
    expected = []
    for row, shingles in enumerate(map(shingles_of, records)):
        for number, words in enumerate(map(words_of, texts)):
            starts = [start for start in range(len(words)) if tuple(words[start : start + 5]) in shingles]
            if 5 * len({start + place for start in starts for place in range(5)}) >= 4 * len(words):
                expected.append((row, number))
    assert 100 < len(expected) < 0.9 * len(texts) * len(records)
    assert pairs_in(Containing(texts), records) == expected


def test_a_short_item_matches_only_a_record_of_the_same_words():
    items = Containing(["Paris, France", "", "paris france", "one two three four five"])
    records = ["PARIS France!", "I went to Paris, France last year", "", "France Paris", "one two three", "four five"]
    assert pairs_in(items, records) == [(0, 0)]
    assert (items.item_count, items.without_shingles) == (2, 1)
    assert found(Containing(["yes"]), ["Yes.", "no"]) == [True, False]


def test_a_repeated_item_is_no_template():
    question, *others = sentences(0, 5, 12)
    assert pairs_in(Containing(others + [question] * 50), in_pages([question])) == [(0, 4)]


def test_records_that_hold_a_whole_benchmark_list_every_item():
    texts = sentences(0, 9000, 6)
    items = Containing(texts)
    assert pairs_in(items, [" ".join(texts)] * 4) == [(row, item) for row in range(4) for item in range(9000)]
    assert found(items, []) == []


def test_files_chats_other_scripts_and_token_ids(tmp_path):
    questions = ["小明有三个苹果又买了五个一共有几个", "แมวมีกี่ขาและกี่หาง", "भारत की राजधानी का नाम क्या है"]
    path = tmp_path / "test.jsonl"
    path.write_text("".join(json.dumps({"question": each, "answer": "8"}) + "\n" for each in questions))
    items = Containing(path, key="question")
    chats = [[{"role": "user", "content": f"请问。{each} ครับ"}] for each in [*questions, "你好"]]
    chunk = ArrowChunk(pa.record_batch({"messages": chats}))
    for copy in pickle.loads(pickle.dumps(items)), items, pickle.loads(pickle.dumps(items)):
        assert copy.matches(chunk, "messages").tolist() == [True, True, True, False]
    assert pickle.loads(pickle.dumps(items)).matches(chunk, None).sum() == 3
    assert items.texts([2, 0]) == [questions[2], questions[0]]
    assert Containing(path, key=["question", "answer"]).texts([0]) == [f"{questions[0]} 8"]
    assert found(Containing([list(range(250, 262))]), [list(range(400)), list(range(255))]) == [True, False]


def test_text_is_found_in_the_bytes_of_a_webdataset_sample():
    question, other = sentences(0, 2, 12)
    sample = {"__key__": question, "__url__": "shard.tar", "jpg": b"\xff\xd8"}
    samples = [sample | {"txt": text.encode()} for text in in_pages([question, other])]
    assert found(Containing([question]), samples) == [True, False]


def test_the_source_is_read_once_and_only_when_needed():
    reads = []
    items = Containing(lambda: reads.append(1) or sentences(0, 3, 9))
    assert not reads
    assert found(items, sentences(0, 4, 9)) == [True, True, True, False]
    assert items.texts([1]) == sentences(0, 2, 9)[1:]
    assert reads == [1]


def test_the_fingerprint_is_equal_for_equal_sets():
    texts = sentences(0, 20, 8)
    same = Containing([{"q": text.upper()} for text in texts[::-1] * 2], key="q")
    assert Containing(texts).fingerprint == same.fingerprint
    assert Containing([*texts[1:], "another"]).fingerprint != same.fingerprint


def test_set_ups_that_would_exclude_nothing_are_refused(tmp_path):
    rows = [{"question": "one two three four five", "answer": "six"}]
    with pytest.raises(SetupError, match="fields 'question', 'answer'"):
        found(Containing(rows), ["a"])
    with pytest.raises(DigestError, match=r"In the items of a list.*fields are: 'question'"):
        found(Containing(rows, key="prompt"), ["a"])
    for empty in [], ["", "?"]:
        with pytest.raises(SetupError, match="no item with any words"):
            found(Containing(empty), ["a"])
    for record in [101, 2003, 102], {"input_ids": [101, 2003, 102]}:
        with pytest.raises(SetupError, match="are text, but the records' key holds token IDs"):
            found(Containing(rows, key="question"), [record])
    (tmp_path / "test.txt").touch()
    with pytest.raises(SetupError, match="texts that name files"):
        Containing([str(tmp_path / "test.txt")])


@pytest.mark.parametrize("key", ["id", "url", ["id", "url"], lambda row: hash(row["text"])])
def test_a_key_that_is_only_an_id_is_refused_until_the_text_is_named(tmp_path, key):
    question = "how many legs do three spiders have in all"
    rows = [{"id": n, "url": f"http://a/b/c/d/e/{n}", "text": f"page {n} {question * (n == 1)}"} for n in range(3)]
    options = {"key": key, "exclude": Containing([question])}
    with pytest.raises(SetupError, match=r"would find nothing.*exclude_key="):
        list(DedupIterableDataset(rows, **options))
    assert list(DedupIterableDataset(rows, exclude_key="text", **options)) == [rows[0], rows[2]]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    if not callable(key):
        with pytest.raises(SetupError, match="would find nothing"):
            scan(path, **options)
        assert scan(path, "text", exclude=options["exclude"]).kept == 2
