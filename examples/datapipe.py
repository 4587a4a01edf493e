"""Deduplicate a DataPipe. `dedup` comes last; shuffling and sharding come before it."""

from torch.utils.data.datapipes.iter import IterableWrapper

from torch_dedup import DedupDataLoader


def main() -> None:
    lines = [f"Line {n % 40}" for n in range(100)]
    pipe = IterableWrapper(lines).shuffle().sharding_filter().dedup(transform=str.lower)
    loader = DedupDataLoader(pipe, batch_size=8, num_workers=2)

    trained = 0
    for batch in loader:
        trained += len(batch)
        loader.commit()
    print(f"Trained on {trained} of {loader.stats.records} lines.")


if __name__ == "__main__":
    main()
