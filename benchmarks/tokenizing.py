"""From text in Parquet to packed blocks with GPT-2's fast tokenizer, against `datasets` and the tokenizer alone."""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from benchmarks.inputs import race
from benchmarks.near_inputs import long_lines, source_files
from benchmarks.report import Row, main
from benchmarks.wrapper import committing, drain
from torch_dedup import Blocks, DedupDataLoader, DedupIterableDataset

SEQ_LEN, BATCH, MAP_BATCH = 2048, 8, 1000


def stack(rows: list[dict[str, list[int]]]) -> torch.Tensor:
    """Several times faster than `with_format("torch")`."""
    return torch.tensor([row["input_ids"] for row in rows])


def measure(name: str, texts: list[str], tokenizer: Any, path: Path) -> Iterator[Row]:
    def blocks(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        ids = list(chain.from_iterable(tokenizer(batch["text"])["input_ids"]))
        return {"input_ids": [ids[stop - SEQ_LEN : stop] for stop in range(SEQ_LEN, len(ids) + 1, SEQ_LEN)]}

    def alone() -> None:
        for start in range(0, len(texts), MAP_BATCH):
            tokenizer(texts[start : start + MAP_BATCH])

    pq.write_table(pa.table({"text": texts}), path)
    dataset = DedupIterableDataset(path, transform=lambda row: tokenizer.encode(row["text"]), pack=Blocks(SEQ_LEN))
    stream = datasets.IterableDataset.from_parquet(str(path))
    stream = stream.map(blocks, batched=True, batch_size=MAP_BATCH, remove_columns="text")
    ours, streaming, bare = race(
        drain(partial(committing, DedupDataLoader(dataset, BATCH))),
        drain(partial(DataLoader, stream, BATCH, collate_fn=stack)),
        alone,
        clock=time.process_time,
    )
    megabytes = sum(map(len, texts)) / 1e6
    peers = f"`datasets` {megabytes / streaming:.2f}, the tokenizer alone {megabytes / bare:.2f}"
    result, met = f"{streaming / ours:.2f}x, {bare / ours:.2f}x", streaming / ours >= 2 or bare / ours >= 0.9
    yield Row(f"text to blocks, {name}", f"{megabytes / ours:.2f} MB/s", peers, result, "2x, or 0.9x", met)


def run(scale: float) -> list[Row]:
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1")
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=1 << 30)
    files = list(dict.fromkeys(source_files(int(4e6 * scale))))
    inputs = {"source files": files, "their longer lines": list(dict.fromkeys(long_lines(files)))}
    with tempfile.TemporaryDirectory() as folder:
        return [
            row for name, texts in inputs.items() for row in measure(name, texts, tokenizer, Path(folder, "a.parquet"))
        ]


if __name__ == "__main__":
    main(run)
