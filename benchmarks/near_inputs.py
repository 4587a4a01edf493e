"""Texts for the near-duplicate benchmark, and their exact similarities."""

import random
import re
import sysconfig
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate, chain
from pathlib import Path

WORD = re.compile(r"[^\W_]+")
# The code points of each script's common letters, and what parts its words.
SCRIPTS = {
    "ASCII": (range(0x61, 0x7B), " "),
    "Chinese": (range(0x4E00, 0x5A00), ""),
    "Thai": ([*range(0xE01, 0xE2F), *range(0xE30, 0xE3A)], ""),
    "Hindi": ([*range(0x915, 0x93A), *range(0x93E, 0x94E)], " "),
    "Russian": (range(0x430, 0x450), " "),
    "Korean": (range(0xAC00, 0xD7A4), " "),
}


def source_files(size: int) -> list[str]:
    """About `size` bytes of Python's own and its packages' code and licences. Only ASCII, which `WORD` splits right."""
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    paths = {path for root in roots for pattern in ("*.py", "LICENSE*") for path in root.rglob(pattern)}
    # Files of one name are taken together, since those are the likeliest copies.
    texts = []
    for path in sorted(filter(Path.is_file, paths), key=lambda path: (random.Random(path.name).random(), path)):
        if 200 < path.stat().st_size < 50_000 and (data := path.read_bytes()).isascii():
            texts.append(data.decode())
            size -= len(data)
        if size < 0:
            break
    return list(dict.fromkeys(texts))


def long_lines(texts: list[str]) -> list[str]:
    lines = (line.strip() for text in texts for line in text.splitlines() if len(line) > 50)
    return [line for line in dict.fromkeys(lines) if len(WORD.findall(line)) >= 10]


class Writer:
    """Makes up words with Zipf's frequencies."""

    def __init__(self, script: str = "ASCII", seed: int = 0) -> None:
        self.random = random.Random(seed)
        codes, self.space = SCRIPTS[script]
        self._words = [
            "".join(map(chr, self.random.choices(codes, k=self.random.randint(2, 8)))) for _ in range(50_000)
        ]
        self._weights = list(accumulate(1 / rank for rank in range(10, 50_010)))

    def words(self, count: int) -> list[str]:
        return self.random.choices(self._words, cum_weights=self._weights, k=count)

    def texts(self, count: int, length: int) -> list[str]:
        """Of about `length` words. A fifth are earlier ones, a little longer and with up to a tenth changed."""
        texts: list[list[str]] = []
        for _ in range(count):
            if texts and self.random.random() < 0.2:
                words = self.random.choice(texts) + self.words(self.random.randint(1, 3))
                for word in self.words(int(length * self.random.random() ** 2 / 10)):
                    words[self.random.randrange(len(words))] = word
            else:
                words = self.words(self.random.randint(length * 2 // 3, length * 4 // 3))
            texts.append(words)
        return list(dict.fromkeys(map(self.space.join, texts)))


def shingles(text: str) -> Iterator[tuple[str, ...]]:
    words = WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return zip(words, words[1:], words[2:], words[3:], words[4:], strict=False)


def similar_pairs(texts: list[str], least: float) -> dict[tuple[int, int], float]:
    """The exact Jaccard index of every pair that reaches `least`. Such a pair shares one of its rarest shingles."""
    sets = [set(map(hash, shingles(text))) for text in texts]
    counts = Counter(chain.from_iterable(sets))
    holders, pairs = defaultdict(list), {}
    for row, own in enumerate(sets):
        shared = sorted((counts[shingle], shingle) for shingle in own if counts[shingle] > 1)
        rarest = [shingle for _, shingle in shared[: max(0, len(shared) - int(least * len(own)) + 1)]]
        for other in {other for shingle in rarest for other in holders[shingle]}:
            common = len(own & sets[other])
            if (similarity := common / (len(own) + len(sets[other]) - common)) >= least:
                pairs[other, row] = similarity
        for shingle in rarest:
            holders[shingle].append(row)
    return pairs
