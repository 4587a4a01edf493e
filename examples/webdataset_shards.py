"""Deduplicate webdataset samples whatever their `__key__`, and decode only those that are kept."""

import tempfile
from typing import Any

import numpy as np
import webdataset as wds

from torch_dedup import DedupDataLoader, DedupIterableDataset

decoder = wds.Decoder([wds.imagehandler("torchrgb")])


def decode(sample: dict[str, Any]) -> tuple[Any, int]:
    sample = decoder(sample)
    return sample["png"], sample["cls"]


def main(folder: str) -> None:
    with wds.ShardWriter(f"{folder}/%d.tar", maxcount=25, verbose=0) as writer:
        for n in range(100):
            writer.write({"__key__": f"sample{n}", "png": np.full((8, 8, 3), n % 40, np.uint8), "cls": n % 2})

    shards = wds.WebDataset(folder + "/{0..3}.tar", shardshuffle=4, nodesplitter=wds.split_by_node).shuffle(50)
    loader = DedupDataLoader(DedupIterableDataset(shards, transform=decode), batch_size=8, num_workers=2)

    trained = 0
    for images, _labels in loader:
        trained += len(images)
        loader.commit()
    print(f"Trained on {trained} of {loader.stats.records} samples.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
