"""Loads each distinct file of a folder or S3 prefix once: python examples/distinct_files.py FOLDER"""

import sys

from torch_dedup import DedupDataLoader, DedupIterableDataset
from torch_dedup.files import DistinctFiles


def decode(record):
    # A real job would decode an image or a sound here. It runs in the workers.
    return {"path": record["path"], "bytes": len(record["data"])}


if __name__ == "__main__":
    dataset = DedupIterableDataset(DistinctFiles(sys.argv[1]), key="location", transform=decode, shuffle=True)
    loader = DedupDataLoader(dataset, batch_size=4, num_workers=2)
    for batch in loader:
        print(*batch["path"], sep="\n")
        loader.commit()
