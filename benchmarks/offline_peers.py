"""The peers' programs for `benchmarks.offline`. Each is given `folder`, `format`, `glob` and an empty folder `out`."""

_DUCKDB = """
import duckdb
duckdb.execute("SET enable_progress_bar = false; SET preserve_insertion_order = false")
ask = lambda query: duckdb.execute(query).fetchone()
"""
_POLARS = """
import polars as pl
frame = (pl.scan_parquet if format == "parquet" else pl.scan_ndjson)(glob)
"""
# The engines do less: no repeat counts, previews, order or table of duplicates.
SCAN = {
    "DuckDB": _DUCKDB + "_, unique = ask(f\"SELECT count(*), count(DISTINCT text) FROM '{glob}'\")",
    "Polars": _POLARS + "_, unique = frame.select(pl.len(), pl.col('text').n_unique()).collect().row(0)",
}
COPY = {
    "DuckDB": _DUCKDB
    + """
options = f"FORMAT {format.removesuffix('l')}, PER_THREAD_OUTPUT"
[unique] = ask(f"COPY (SELECT DISTINCT ON (text) * FROM '{glob}') TO '{out}' ({options})")
""",
    "Polars": _POLARS
    + """
kept, path = frame.unique("text"), f"{out}/kept.{format}"
kept.sink_parquet(path, compression="snappy") if format == "parquet" else kept.sink_ndjson(path)
unique = -1
""",
}

_DATATROVE = """
import os
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import readers, writers

reader, files = readers.ParquetReader(folder), len(os.listdir(folder))
writer = writers.ParquetWriter(f"{out}/kept", compression="snappy")

def run(*stages):
    for number, (pipeline, tasks) in enumerate(stages):
        workers = min(tasks, len(os.sched_getaffinity(0)))
        stats = LocalPipelineExecutor(pipeline, tasks, workers, f"{out}/logs{number}", start_method="fork").run()
    return int(stats.stats[-1]["total"].total)
"""
DATATROVE_EXACT = (
    _DATATROVE
    + """
from datatrove.pipeline.dedup import exact_dedup as exact

def text(document) -> bytes:
    return document.text.encode()

config = exact.ExactDedupConfig(content_getter=text)
unique = run(
    ([reader, exact.ExactDedupSignature(f"{out}/signatures", config)], files),
    ([exact.ExactFindDedups(f"{out}/signatures", f"{out}/found", config)], 1),
    ([reader, exact.ExactDedupFilter(f"{out}/found", config), writer], files),
)
"""
)
NEAR = {
    "datatrove": _DATATROVE
    + """
from datatrove.pipeline.dedup import minhash

unique = run(
    ([reader, minhash.MinhashDedupSignature(f"{out}/signatures")], files),
    ([minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], minhash.MinhashConfig().num_buckets),
    ([minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/found")], 1),
    ([reader, minhash.MinhashDedupFilter(f"{out}/found"), writer], files),
)
""",
    # With its quicker hash, and as few permutations as our sketch has bins.
    "text-dedup": """
import os
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=f"{out}/home")
import datasets
from text_dedup.minhash import main

main(
    ["--path", "parquet", "--data_files", glob, "--split", "train", "--column", "text", "--cache_dir", f"{out}/cache"]
    + ["--output", f"{out}/kept", "--threshold", "0.8", "--num_perm", "128", "--hash_func", "xxh3"]
    + ["--num_proc", str(len(os.sched_getaffinity(0)))],
    standalone_mode=False,
)
unique = len(datasets.load_from_disk(f"{out}/kept"))
""",
}
