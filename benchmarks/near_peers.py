"""Other tools for the same jobs, each from raw text on one thread, with shingles of five words and 128 hashes."""

import json
import os
import re
import subprocess
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from xxhash import xxh64_intdigest

THRESHOLD = 0.8


def _shingles(text: str) -> list[str]:
    """The quickest way in Python, for tools that take no text. It does not strip punctuation."""
    words = text.lower().split()
    return list(map(" ".join, zip(words, words[1:], words[2:], words[3:], words[4:], strict=False))) or [text]


def gaoya(texts: list[str]) -> object:
    from gaoya.minhash import MinHashStringIndex

    index = MinHashStringIndex(32, THRESHOLD, 16, 8, None, "word", True, (5, 5))
    return [index.insert_document(row, text) for row, text in enumerate(texts) if not index.query(text)]


def rensa(texts: list[str]) -> object:
    from rensa import RMinHash, RMinHashLSH

    index, flags = RMinHashLSH(THRESHOLD, 128, 16), []
    for start in range(0, len(texts), 256):
        matrix = RMinHash.digest_matrix_from_token_sets(list(map(_shingles, texts[start : start + 256])), 128, 42)
        flags += index.insert_matrix_and_query_duplicate_flags(matrix, start)
    return flags


def fast_sketch(texts: list[str]) -> object:
    from FastSketchLSH import LSH, FastSimilaritySketch

    sketch, index = FastSimilaritySketch(128), LSH(128, 16, num_threads=1)
    batches = (list(map(_shingles, texts[start : start + 256])) for start in range(0, len(texts), 256))
    return [index.insert_and_query_duplicates(sketch.batch(batch, num_threads=1)) for batch in batches]


def datasketch(texts: list[str]) -> object:
    from datasketch import MinHash, MinHashLSH

    index = MinHashLSH(THRESHOLD, 128, params=(16, 8))
    sketches = MinHash.generator((list(map(str.encode, _shingles(text))) for text in texts), num_perm=128)
    return [index.insert(row, sketch) for row, sketch in enumerate(sketches) if not index.query(sketch)]


def datatrove(texts: list[str]) -> object:
    """Only the first of its four stages, which makes the signatures, and with words split at spaces."""
    from datatrove.pipeline.dedup.minhash import MinhashDedupSignature
    from datatrove.utils.word_tokenizers import WordTokenizer

    class AtSpaces(WordTokenizer):
        word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

    stage = MinhashDedupSignature("memory://signatures", language=AtSpaces())
    stage._hash_func = lambda text: xxh64_intdigest(text.encode())  # Its own passes a str, which xxhash 4 refuses.
    return [stage.get_signature(hashes) for hashes in map(stage.get_shingles, texts) if hashes.size]


def installed() -> dict[str, Callable[[list[str]], object]]:
    peers = {"gaoya": gaoya, "rensa": rensa, "FastSketchLSH": fast_sketch}
    peers |= {"datasketch": datasketch, "datatrove": datatrove}
    return {name: peer for name, peer in peers.items() if find_spec(name)}


def decon_seconds(python: str, items: list[str], records: Path, folder: Path) -> float:
    """The CPU time in which AI2's decon searches a folder of JSON Lines, once its index is built."""
    (folder / "items").mkdir()
    with open(folder / "items" / "items.jsonl", "w") as file:
        for row, item in enumerate(items):
            numbers = {"eval_instance_index": row, "doc_id": row + 1, "fingerprint": str(row)}
            print(json.dumps({"eval_key": "items", "split": "test", "question": item, **numbers}), file=file)
    script = "import decon, sys; decon.detect(decon.Config(*sys.argv[1:], worker_threads=1))"
    before = os.times()
    output = subprocess.check_output([python, "-c", script, records, folder / "items", folder / "report"], text=True)
    _, _, user, system, elapsed = (end - start for start, end in zip(before, os.times(), strict=True))
    return float(re.search(r"Detection time +([\d.]+)s", output)[1]) * (user + system) / elapsed
