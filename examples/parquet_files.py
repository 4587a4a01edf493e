"""Deduplicate Parquet files as columns, stop halfway, and resume without reading the finished row groups."""

import tempfile
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from torch_dedup import DedupDataLoader, DedupIterableDataset


def make_loader(folder: str) -> DedupDataLoader:
    dataset = DedupIterableDataset(f"{folder}/*.parquet", key="text", shuffle=True, output="tensors")
    return DedupDataLoader(dataset, batch_size=50, num_workers=2)


def main(folder: str) -> None:
    for file in range(4):  # Neighbouring files overlap by half.
        numbers = range(200 * file, 200 * file + 400)
        table = pa.table({"text": [f"document {n}" for n in numbers], "label": [n % 2 for n in numbers]})
        pq.write_table(table, f"{folder}/{file}.parquet", row_group_size=100)

    trained = 0
    loader = make_loader(folder)
    for batch in islice(loader, 10):
        trained += len(batch["label"])  # A tensor. Text stays an Arrow array.
        loader.commit()
    state = loader.state_dict()  # Save it with the model's weights.

    loader = make_loader(folder)
    loader.load_state_dict(state)
    for batch in loader:
        trained += len(batch["label"])
        loader.commit()
    print(f"Trained on {trained} of {loader.stats.records} rows.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
