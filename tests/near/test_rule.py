import functools
import random
from collections import defaultdict

import numpy as np
import pytest

from tests.near.model import edited, jaccard, prints_of, random_words, shingles_of, similarity, token_rows
from torch_dedup.errors import DigestError, SetupError
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.index import near
from torch_dedup.index.near import Near
from torch_dedup.index.rules import make_rule
from torch_dedup.index.two_stage import TwoStageSet


@functools.cache
def families(length, count):
    """Groups of texts that were edited from one another, shuffled. Only texts of one group share a shingle."""
    generator, texts = random.Random(length), []
    for family in range(count):
        versions = [random_words(generator, generator.randrange(length // 2, 2 * length))]
        for _ in range(4):
            words = generator.choice(versions)
            changes = int(len(words) * generator.random() ** 2 / 8)
            versions.append(edited(generator, words, changes) + random_words(generator, generator.randrange(3)))
        texts += [(family, " ".join(words)) for words in versions]
    generator.shuffle(texts)
    values = [text for _, text in texts]
    groups = defaultdict(list)
    for row, (family, text) in enumerate(texts):
        groups[family].append((row, shingles_of(text)))
    pairs = {(a, b): jaccard(x, y) for group in groups.values() for a, x in group for b, y in group if a < b}
    return prints_of(values), pairs


def templated(count, alike, seed=0):
    """Rows of 200 shingles, of which any two have the similarity `alike`."""
    rows = token_rows(seed, count, 204)
    shared = 4 + int(400 * alike / (1 + alike))
    rows[:, :shared] = rows[0, :shared]
    return rows


def mixed(seed, count):
    """Equal, similar, templated and short records."""
    generator = np.random.default_rng(seed)
    rows = templated(count // 3, 0.7, seed)[generator.integers(0, count // 3, count)]
    rows[::2, :100] += rows[::2, -1:]
    return prints_of([row[: generator.choice([3, 180, 190, 204])] + (row[-1] % 999) * (row[-2] % 2) for row in rows])


def as_lists(verdict):
    return verdict.kept.tolist(), verdict.near.tolist()


@pytest.mark.parametrize("threshold", [0.5, 0.6, 0.7, 0.8, 0.9, 0.95])
@pytest.mark.parametrize(("length", "count"), [(20, 1200), (500, 250)])
def test_few_are_dropped_wrongly_and_few_pairs_are_missed(threshold, length, count):
    records, pairs = families(length, count)
    kept = set(Near(threshold).admit(records, len(records)).kept.tolist())
    dropped = set(range(len(records))) - kept
    justified = {b for (a, b), exact in pairs.items() if a in kept and exact >= threshold - 0.1}
    assert len(dropped) > 100
    assert len(dropped - justified) < 0.01 * len(dropped)
    close = [pair for pair, exact in pairs.items() if exact >= min(threshold + 0.1, 1)]
    assert len(close) > 20
    assert sum(a in kept and b in kept for a, b in close) < 0.01 * len(close)


@pytest.mark.parametrize(("threshold", "alike"), [(0.8, 0.58), (0.9, 0.7), (0.5, 0.25)])
def test_a_template_drops_nothing_and_hides_no_near_duplicate(threshold, alike):
    rows, rule = templated(10_000, alike), Near(threshold)
    assert len(rule.admit(prints_of(list(rows)), len(rows)).kept) == len(rows)
    similar, copies = min(threshold + 0.15, 0.98), rows[-1000:].copy()
    copies[:, -int(200 * (1 - similar) / (1 + similar)) :] += 1
    partners = rule.partners(prints_of(list(copies))).numbers
    assert (partners == np.arange(9000, 10_000)).mean() > 0.98


def test_texts_that_are_nearly_all_template_are_near_duplicates():
    records = prints_of(list(templated(2000, 0.92)))
    assert len(Near(0.8).admit(records, 2000).kept) < 5


def test_nothing_is_dropped_in_favour_of_a_dropped_record():
    words = token_rows(0, 1, 4000)[0]
    records = prints_of([words[start : start + 1000] for start in range(0, 3000, 20)])
    verdict, partners = Near(0.8).admit_with_partners(records)
    assert 15 < len(verdict.kept) < 40
    assert (partners.numbers[verdict.kept] == -1).all()
    rows = verdict.kept[partners.numbers[verdict.near]]
    assert (rows < verdict.near).all()
    estimates = similarity(records.sketches[rows], records.sketches[verdict.near])
    assert (estimates == partners.similarities[verdict.near]).all()
    assert (estimates >= 0.8).all()


def test_equal_records_are_told_from_near_ones():
    text = " ".join(random_words(random.Random(0), 80))
    records = prints_of([text, text + " more", text, text + " more", "a b", "A b", "a b", text.upper()])
    verdict, partners = Near(0.8).admit_with_partners(records)
    assert as_lists(verdict) == ([0, 4, 5], [1, 3, 7])
    assert partners.numbers.tolist() == [-1, 0, 0, 0, -1, -1, 1, 0]
    assert partners.similarities[[0, 2, 6, 7]].tolist() == [0, 1, 1, 1]
    assert as_lists(Near(1).admit(records[np.array([0, 7])], 2)) == ([0], [1])


@pytest.mark.parametrize("threshold", [0.6, 0.8])
def test_verdicts_do_not_depend_on_batches_growth_loading_or_rolling_back(threshold, monkeypatch):
    records, generator = mixed(1, 3000), random.Random(0)
    expected = as_lists(Near(threshold).admit(records, len(records)))
    assert min(map(len, expected)) > 300
    monkeypatch.setattr(near, "_FIRST_CAPACITY", 3)
    monkeypatch.setattr(near, "_SMALL", 0)
    rule, start, kept, dropped = Near(threshold), 0, [], []
    while start < len(records):
        if generator.random() < 0.3:
            trial = records[generator.randrange(len(records)) :][:200]
            rule.release(trial[rule.admit(trial, 200).kept])
        if generator.random() < 0.05:
            rule = Near(threshold)
            blocks = np.array_split(np.array(kept, np.int64), 3)
            rule.load((records[rows] for rows in blocks), generator.choice([0, len(kept), 10**5]))
        batch, wanted = records[start : start + 40], generator.randrange(1, 40)
        verdict = rule.admit(batch, wanted)
        kept += (verdict.kept + start).tolist()
        dropped += (verdict.near + start).tolist()
        start += verdict.kept[-1] + 1 if len(verdict.kept) == wanted else len(batch)
    assert (kept, dropped) == expected
    assert len(rule) == len(kept)


def test_what_a_preview_drops_stays_dropped_for_the_same_reason():
    records, rule = mixed(2, 6000), Near(0.8)
    kept, similar = set(range(6000)), set()
    for start in range(0, 6000, 300):
        rule.admit(records[start : start + 300], 300)
        size, (now_kept, now_similar) = len(rule), map(set, as_lists(rule.preview(records)))
        assert len(rule) == size
        assert now_kept <= kept
        assert similar <= now_similar <= similar | kept
        kept, similar = now_kept, now_similar
    assert not kept
    assert similar


def test_batches_are_rolled_back_newest_first():
    records, staged = prints_of(list(token_rows(0, 6, 20))), TwoStageSet(make_rule(near=0.8))
    staged.stage("first", records[:3])
    staged.stage("second", records[3:])
    staged.roll_back("second")
    assert staged.preview(records).kept.tolist() == [3, 4, 5]
    rule = Near(0.8)
    rule.admit(records, 6)
    with pytest.raises(SetupError, match="newest first"):
        rule.release(records[:3])
    assert not len(rule.preview(records).kept)
    rule.release(Fingerprints.join([]))
    rule.release(records)
    assert len(rule) == 0


def test_a_record_takes_under_200_bytes_right_after_the_table_has_grown():
    generator, rule = np.random.default_rng(0), Near(0.8)
    records = Fingerprints(np.arange(5000, dtype=np.uint64), generator.integers(0, 256, (5000, 64), np.uint8))
    rule.load([records], 8000)
    assert rule._capacity >= 2 * len(rule)
    entries, *others = (array.nbytes for array in rule._memory)
    assert (entries + sum(others) / 2) / len(rule) < 200  # Only the entries are spread over all their pages.


@pytest.mark.parametrize("value", [0.49, 1.01, 80, True, "0.8", float("nan")])
def test_a_threshold_outside_the_range_is_refused(value):
    with pytest.raises(SetupError, match=r"from 0\.5 to 1"):
        make_rule(near=value)


def test_repeats_and_records_without_sketches_are_refused():
    with pytest.raises(SetupError, match="max_repeats=2"):
        make_rule(2, near=0.8)
    with pytest.raises(DigestError, match="needs a sketch"):
        Near(0.8).admit(Fingerprints(np.ones(2, np.uint64)), 2)
