"""Each library's data, with record numbers. Spawned workers import this, so it loads little."""

import io
import random
import tarfile
from operator import itemgetter

from torch.utils.data.datapipes.iter import IterableWrapper

from torch_dedup import DedupIterableDataset

DISTINCT = 60
NUMBERS = random.Random(0).sample([*range(DISTINCT), *range(0, DISTINCT, 2)], DISTINCT * 3 // 2)


def png(number):
    from PIL import Image

    buffer = io.BytesIO()
    Image.new("L", (2, 2), number).save(buffer, "png")
    return buffer.getvalue()


def write_shards(folder, shards):
    """Equal samples get different keys and lie in different shards."""
    for shard in range(shards):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for index in range(shard, len(NUMBERS), shards):
                for suffix, data in (("png", png(NUMBERS[index])), ("cls", b"%d" % NUMBERS[index])):
                    member = tarfile.TarInfo(f"sample{index}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def shards(folder, **options):
    import webdataset as wds

    return wds.WebDataset(sorted(map(str, folder.glob("*.tar"))), **{"shardshuffle": False, **options})


def pixel(record):
    return record["image"].getpixel((0, 0))


def decoded_pixel(sample):
    from webdataset.autodecode import Decoder, imagehandler

    return Decoder([imagehandler("pill")])(sample)["png"].getpixel((0, 0))


def images():
    import datasets

    column = [{"bytes": png(number), "path": f"{index}.png"} for index, number in enumerate(NUMBERS)]
    return datasets.Dataset.from_dict({"image": column}).cast_column("image", datasets.Image())


def table(folder, rank, ranks):
    return DedupIterableDataset(images().shuffle(seed=1), transform=pixel, shuffle=True)


def stream(folder, rank, ranks):
    from datasets.distributed import split_dataset_by_node

    shuffled = images().to_iterable_dataset(num_shards=3).shuffle(seed=1, buffer_size=20)
    return DedupIterableDataset(split_dataset_by_node(shuffled, rank, ranks), transform=pixel)


def forwarded_stream(folder, rank, ranks):
    import datasets

    def note(row):
        with open(folder / "read", "a") as file:
            file.write(".")
        return row

    rows = datasets.Dataset.from_dict({"n": NUMBERS}).to_iterable_dataset(num_shards=6).map(note)
    return DedupIterableDataset(rows, transform=itemgetter("n"), fast_forward=True)


def web(folder, rank, ranks):
    import webdataset as wds

    return DedupIterableDataset(shards(folder, nodesplitter=wds.split_by_node).shuffle(20), transform=decoded_pixel)


def pipe(folder=None, rank=0, ranks=1, **options):
    return IterableWrapper(NUMBERS).map(lambda number: number).shuffle().sharding_filter().dedup(**options)
