"""`near=` and `Containing` through `DedupDataLoader`: how often they are right, how fast, and in how much memory.

Peers that are not installed are left out. Times are CPU time, without workers.
"""

import argparse
import gc
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks import inputs, near_peers
from benchmarks.near_inputs import SCRIPTS, Writer, long_lines, shingles, similar_pairs, source_files
from benchmarks.report import Row, table
from torch_dedup import Containing, DedupDataLoader, DedupIterableDataset

THRESHOLDS = (0.5, 0.8, 0.9)
TEMPLATE = "Read the question below with care, then choose the best of the four answers. {} Answer with one letter."


def batches(source: Any, wal_dir: str | None = None, **options: Any) -> Iterator[Any]:
    loader = DedupDataLoader(DedupIterableDataset(source, **options), batch_size=256, wal_dir=wal_dir)
    for batch in loader:
        yield batch
        loader.commit()


def kept_rows(texts: list[str], **options: Any) -> set[int]:
    records = [{"text": text, "row": row} for row, text in enumerate(texts)]
    return {row for batch in batches(records, key="text", **options) for row in batch["row"].tolist()}


def seconds(work: Callable[[], Any], rounds: int = 3) -> float:
    gc.freeze()  # Or each contender would pay for collections that walk the inputs.
    times = []
    for _ in range(rounds):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def loading_seconds(source: Any, **options: Any) -> float:
    return seconds(lambda: sum(1 for _ in batches(source, **options)), rounds=4)


def megabytes(texts: list[str]) -> float:
    return sum(len(text.encode()) for text in texts) / 1e6


def quality(name: str, texts: list[str]) -> Iterator[Row]:
    pairs = similar_pairs(texts, min(THRESHOLDS) - 0.1)
    wrong, missed = [], []
    for threshold in THRESHOLDS:
        kept = kept_rows(texts, near=threshold)
        close = [pair for pair, exact in pairs.items() if exact >= threshold - 0.1]
        justified = {row for pair in close for row, other in (pair, pair[::-1]) if other in kept}
        dropped = set(range(len(texts))) - kept
        wrong.append((len(dropped - justified), len(dropped)))
        close = [pair for pair, exact in pairs.items() if exact >= threshold + 0.1]
        missed.append((sum(first in kept and second in kept for first, second in close), len(close)))
    for what, counts in ("Wrong drops", wrong), ("Missed pairs", missed):
        worst = max(part / max(whole, 1) for part, whole in counts)
        figures = "; ".join(f"{part:,} of {whole:,}" for part, whole in counts)
        yield Row(f"{what}, {name}", figures, "", f"{worst:.2%}", "under 1%", worst < 0.01)


def templated(count: int) -> Row:
    writer = Writer()
    template = " ".join(writer.words(150))
    texts = [f"{template} {' '.join(writer.words(54))}" for _ in range(count)]
    dropped = count - len(kept_rows(texts, near=0.8))
    work = "Wrong drops, texts on one template (similarity 0.57), at 0.8"
    return Row(work, f"{dropped} of {count:,}", "", str(dropped), "none", not dropped)


def speed(name: str, texts: list[str]) -> Row:
    ours = megabytes(texts) / loading_seconds(texts, near=near_peers.THRESHOLD)
    peers = near_peers.installed()

    def rate(peer: str, part: list[str]) -> float:
        return megabytes(part) / seconds(partial(peers[peer], part), rounds=2)

    work, bar = f"Speed, {name}", 10 if megabytes(texts) * 1e6 > 500 * len(texts) else 3
    if not peers:
        return Row(work, f"{ours:.0f} MB/s")
    # To keep the run short, only the fastest on a sample gets all the texts. A small index flatters the others.
    rates = {peer: rate(peer, texts[::30]) for peer in peers}
    fastest = max(rates, key=rates.get)
    rates[fastest] = rate(fastest, texts)
    ratio, figures = ours / max(rates.values()), ", ".join(f"{peer} {value:.3g}" for peer, value in rates.items())
    return Row(work, f"{ours:.0f} MB/s", figures, f"{ratio:.1f}x", f"{bar}x", ratio >= bar)


def scripts(count: int) -> Row:
    documents = {script: Writer(script).texts(count, 800) for script in SCRIPTS}
    rates = {script: megabytes(texts) / loading_seconds(texts, near=0.8) for script, texts in documents.items()}
    share = min(rates.values()) / rates["ASCII"]
    figures = ", ".join(f"{script} {rate:.0f}" for script, rate in rates.items())
    return Row("Speed, synthetic documents by script", f"{figures} MB/s", "", f"{share:.2f}x", "0.33x", share >= 1 / 3)


def sentences(count: int) -> Iterator[Any]:
    import pyarrow as pa

    for start in range(0, count, 50_000):
        yield pa.record_batch({"text": inputs.texts(min(50_000, count - start), 70, seed=start)})


def peak_bytes(count: int) -> float:
    """For a process of its own, since a process's peak cannot be reset."""
    options = {"key": "text", "near": 0.8, "output": "arrow"}
    with tempfile.TemporaryDirectory() as folder:
        sum(1 for _ in batches(partial(sentences, 100_000), **options))
        before = psutil.Process().memory_info().rss
        kept = sum(map(len, batches(partial(sentences, count), folder, **options)))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return (1024 * int(status["VmHWM"].split()[0]) - before) / kept


def memory(count: int) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        size = pool.submit(peak_bytes, count).result()
    return Row(f"Peak memory a kept record, {count:,} records, at 0.8", f"{size:.0f} B", "", "", "200 B", size <= 200)


def containing(pages: list[str], count: int, decon: str | None) -> Iterator[Row]:
    writer = Writer()
    questions = [writer.words(writer.random.randint(25, 50)) for _ in range(count)]
    items = [TEMPLATE.format(" ".join(words)) for words in questions]
    benchmark = Containing(items)
    build = seconds(lambda: benchmark.item_count, rounds=1)
    yield Row(f"`Containing`, indexing {count:,} templated items", f"{build:.1f} s")

    def changed(words: list[str]) -> str:
        place = writer.random.randrange(len(words))
        return " ".join([*words[:place], "something", *words[place + 1 :]])

    plants = {
        "verbatim": lambda words: TEMPLATE.format(" ".join(words)),
        "reformatted": lambda words: ",\n".join(words).upper(),
        "one word changed": changed,
        "the template alone": lambda words: TEMPLATE.format(" ".join(writer.words(30))),
    }
    for name, plant in plants.items():
        chosen = writer.random.sample(questions, len(pages))
        texts = [f"{page[:2000]} {plant(words)} {page[2000:]}" for page, words in zip(pages, chosen, strict=True)]
        found = len(texts) - len(kept_rows(texts, exclude=benchmark))
        wanted = 0 if "template" in name else len(texts)
        figures = f"{found:,} of {len(texts):,}", "", f"{found / len(texts):.1%}", f"{wanted / len(texts):.0%}"
        yield Row(f"`Containing`, pages flagged: {name}", *figures, found == wanted)

    def compare(work: str, ours: float, name: str, peer: float, bar: int) -> Row:
        rates = f"{megabytes(pages) / ours:.0f} MB/s", f"{name} {megabytes(pages) / peer:.3g}"
        return Row(f"`Containing`, speed, {work}", *rates, f"{peer / ours:.1f}x", f"{bar}x", peer / ours >= bar)

    known = {shingle for item in items for shingle in shingles(item)}
    by_hand = seconds(lambda: [known.intersection(shingles(page)) for page in pages], rounds=1)
    yield compare("Python strings", loading_seconds(pages, exclude=benchmark), "a `set` of n-grams", by_hand, 20)
    if decon:
        with tempfile.TemporaryDirectory() as folder:
            records = Path(folder, "records")
            records.mkdir()
            (records / "pages.jsonl").write_text("".join(json.dumps({"text": page}) + "\n" for page in pages))
            ours = loading_seconds(records, key="text", exclude=benchmark)
            yield compare("JSON Lines", ours, "decon", near_peers.decon_seconds(decon, items, records, Path(folder)), 2)


def run(scale: float, own_texts: list[Path], decon: str | None) -> Iterator[Row]:
    files = source_files(int(scale * 40e6))
    corpora = {
        "source files": files,
        "their longer lines": long_lines(files),
        "synthetic documents": Writer().texts(int(scale * 6000), 800),
        "synthetic sentences": Writer().texts(int(scale * 200_000), 18),
    }
    for path in own_texts:
        corpora[f"lines of {path.name}"] = list(dict.fromkeys(path.read_text().splitlines()))
    for name, texts in corpora.items():
        yield from quality(name, texts[:30_000])
    yield templated(int(scale * 50_000))
    for name, texts in corpora.items():
        yield speed(name, texts)
    yield scripts(int(scale * 3000))
    yield memory(int(scale * 10_000_000))
    yield from containing(files, int(scale * 100_000), decon)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("texts", nargs="*", type=Path, help="more real text: files with one record a line")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of every input")
    parser.add_argument("--decon", metavar="PYTHON", help="a Python that has the package `decontaminate`")
    arguments = parser.parse_args()
    print(table(run(arguments.scale, arguments.texts, arguments.decon)))
