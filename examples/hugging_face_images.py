"""Deduplicate a `datasets` stream of images by their bytes. Only the images that are kept get decoded."""

import datasets
import numpy as np

from torch_dedup import DedupDataLoader, DedupIterableDataset


def main() -> None:
    pictures = [np.full((8, 8, 3), n % 40, np.uint8) for n in range(100)]
    features = datasets.Features(image=datasets.Image(), id=datasets.Value("int64"))
    table = datasets.Dataset.from_dict({"image": pictures, "id": range(100)}, features)

    # Or `load_dataset(..., streaming=True)`. On several ranks, add `split_dataset_by_node(stream, rank, ranks)`.
    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, max_buffer_input_shards=2).with_format("torch")
    loader = DedupDataLoader(DedupIterableDataset(stream, key="image"), batch_size=8, num_workers=2)

    trained = 0
    for batch in loader:
        trained += len(batch["image"])
        loader.commit()
    print(f"Trained on {trained} of {loader.stats.records} images.")


if __name__ == "__main__":
    main()
