import csv
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torch_dedup.offline import exchange, hash_stage, inputs, near_stage, outputs
from torch_dedup.sources.adapt import as_source
from torch_dedup.sources.base import Shard
from torch_dedup.sources.formats import delimited, ipc, json_file, lines, parquet, tar


def shrink(patch, chunk=500, piece=2000):
    """Makes small files span many chunks, pieces, tasks and blocks. `patch` is a `setattr`."""
    for module in delimited, ipc, json_file, lines, parquet, tar:
        patch(module, "CHUNK_BYTES", chunk)
    for module in ipc, lines:
        patch(module, "PIECE_BYTES", piece)
    patch(inputs, "_PIECE_COST_BYTES", 0)
    patch(inputs, "_LEAST_SPAN_BYTES", 4000)
    patch(inputs, "_LEAST_STRETCH_ROWS", 170)
    patch(hash_stage, "_BUCKET_BYTES", 2000)
    patch(exchange, "_BLOCK_ROWS", 70)
    patch(exchange, "_LEAST_TASK_ROWS", 150)
    patch(near_stage, "_FEW_RECORDS", 0)
    patch(near_stage, "_BUCKET_ROWS", 500)
    patch(near_stage, "_STEP_ROWS", 30)
    patch(outputs, "_GROUP_BYTES", 1500)
    patch(outputs, "_MEMBER_BYTES", 1500)


def write(path, rows, group=40):
    """Writes dicts in the format that the name says, and returns the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group)
    elif path.suffix in (".arrow", ".arrows"):
        table = pa.Table.from_pylist(rows)
        with (pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table, group)
    elif path.suffix in (".csv", ".tsv"):
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".txt":
        path.write_text("".join(row["text"] + "\n" for row in rows), encoding="utf-8")
    else:
        plain = write(path.with_suffix(""), rows, group)
        with pa.output_stream(path) as compressed:
            compressed.write(plain.read_bytes())
        plain.unlink()
    return path


def numbered(count, distinct, seed=0):
    """Rows with an ID each, whose texts repeat."""
    generator = random.Random(seed)
    texts = (int(distinct * generator.random() ** 2) for _ in range(count))
    return [{"id": number, "text": f"text number {text}"} for number, text in enumerate(texts)]


def edited_texts(count=450):
    """Fresh texts, texts on a template, short ones, copies, and edits of any earlier text."""
    draw, texts = random.Random(0), []

    def words(number):
        return [f"w{draw.randrange(5000)}" for _ in range(number)]

    template = words(40)
    for _ in range(count):
        earlier = draw.choice(texts or [template])
        place = draw.randrange(len(earlier))
        edited = earlier[:place] + words(1) + earlier[place + 1 :]
        texts.append(draw.choice([words(50), template + words(9), words(2), earlier, edited, edited]))
    return [{"id": number, "text": " ".join(text)} for number, text in enumerate(texts)]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def chunks_of(source, shard=None):
    return list(as_source(source).chunks(shard or Shard()))


def digests_of(source, key=None):
    return np.concatenate([chunk.digests(key) for chunk in chunks_of(source)]).tolist()
