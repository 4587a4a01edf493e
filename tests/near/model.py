"""Words, shingles and sketches in plain Python, from their definitions."""

import random
import unicodedata

import numpy as np
from xxhash import xxh3_64_intdigest

from torch_dedup.hashing import digest_records
from torch_dedup.hashing.characters import UNSPACED
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.hashing.key_values import encode_records
from torch_dedup.hashing.sketches import similarity_of, sketch_keys

MASK = 2**64 - 1


def words_of(value):
    """By NFKC over the whole text, where the tokenizer decomposes one character at a time."""
    if isinstance(value, dict):
        return words_of([value[name] for name in sorted(value, key=lambda name: (len(name), name))])
    if isinstance(value, list):
        return [word for item in value for word in words_of(item)]
    if not isinstance(value, str):
        return [] if value is None else [value]
    words, state = [], None
    for character in unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", value).casefold()):
        category = unicodedata.category(character)[0]
        if category == "M":
            if state:
                words[-1] += character
        elif category not in "LN":
            state = None
        elif character > "\u0dff" and any(first <= ord(character) <= last for first, last in UNSPACED):
            words.append(character)
            state = "single"
        elif state == "run":
            words[-1] += character
        else:
            words.append(character)
            state = "run"
    return words


def shingles_of(value):
    words = words_of(value)
    return set(zip(*(words[first:] for first in range(5)), strict=False))


def jaccard(first, second):
    return len(first & second) / len(first | second) if first and second else 0


def mix(value):
    for _ in range(2):
        value = (value ^ value >> 32) * 0xD6E8FEB86659FD93 & MASK
    return value ^ value >> 32


def word_hash(word):
    if isinstance(word, int):
        return mix(word + 0x165667B19E3779F9 & MASK)
    total = 0
    for character in unicodedata.normalize("NFKD", word):
        value = ord(character) * 0xD6E8FEB86659FD93 & MASK
        factor = 1 if unicodedata.category(character)[0] == "M" else 0x9E3779B97F4A7C15
        total = total * factor + (value ^ value >> 32) & MASK
    return total


def sketch_of(value):
    shingles = [
        mix(sum(word_hash(word) * 0xC2B2AE3D27D4EB4F ** (4 - place) for place, word in enumerate(shingle)) & MASK)
        for shingle in shingles_of(value)
    ]
    if not shingles:
        return bytes(64)
    bins = []
    for number in range(128):
        factor = xxh3_64_intdigest(bytes([number])) | 1
        chosen = [each % 2**32 for each in shingles if each >> 57 == number and each % 2**32 != 2**32 - 1]
        winner = min(chosen or [(factor * each + (each >> 32)) % 2**32 for each in shingles])
        bins.append(winner * 0x9E3779B1 % 2**32 >> 28)
    return bytes(low | high << 4 for low, high in zip(bins[:64], bins[64:], strict=True))


def prints_of(values):
    return Fingerprints(digest_records(values), sketch_values(values))


def random_words(generator: random.Random, count):
    return [f"w{number}" for number in generator.choices(range(50_000), k=count)]


def edited(generator: random.Random, words, changes):
    words = list(words)
    for place in generator.sample(range(len(words)), changes):
        words[place] = f"x{generator.randrange(10**9)}"
    return words


def token_rows(seed, count, length):
    return np.random.default_rng(seed).integers(0, 2**30, (count, length))


def sketch_values(values):
    return sketch_keys(encode_records(values))


def similarity(first, second):
    """The estimated Jaccard index of each pair of sketches. The two broadcast against each other."""
    different = first ^ second
    equal = np.count_nonzero(different & 15 == 0, axis=-1) + np.count_nonzero(different < 16, axis=-1)
    return np.where(first.any(axis=-1) & second.any(axis=-1), similarity_of(equal), 0.0)
