"""Match images with captions. Pairs are compared as encoded bytes, and only those that are kept are decoded.

Needs pillow. The same picture encoded another way counts as another image. Run it again to resume from
run/image_captions.
"""

import io
import random
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from torch.utils.data import DataLoader

from torch_dedup import DedupCallback, DedupIterableDataset

COLOURS, SHAPES = ["red", "green", "blue", "yellow"], ["ellipse", "rectangle"]
WORDS = ["a", *COLOURS, *SHAPES]


def crawl() -> list[dict[str, Any]]:
    """160 pairs, each found at three addresses."""
    pairs = []
    for colour in COLOURS:
        for shape in SHAPES:
            for size in range(10, 30):
                image, file = Image.new("RGB", (32, 32)), io.BytesIO()
                getattr(ImageDraw.Draw(image), shape)((1, 1, size, size), fill=colour)
                image.save(file, "PNG")
                pairs.append({"image": file.getvalue(), "caption": f"a {colour} {shape}"})
    return [{"url": f"https://example.com/{number}.png", **pair} for number, pair in enumerate(3 * pairs)]


def decode(record: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    image = Image.open(io.BytesIO(record["image"])).convert("RGB")
    if random.random() < 0.5:  # Augment here. Before the wrapper, it would make equal images differ.
        image = ImageOps.mirror(image)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
    return pixels, torch.tensor([WORDS.index(word) for word in record["caption"].split()])


class Matcher(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.images = nn.Sequential(nn.Conv2d(3, 16, 5, stride=2), nn.AdaptiveMaxPool2d(1), nn.Flatten())
        self.captions = nn.EmbeddingBag(len(WORDS), 16)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        similarity = self.images(batch[0]) @ self.captions(batch[1]).T
        return nn.functional.cross_entropy(similarity, torch.arange(len(similarity), device=self.device))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main() -> None:
    pl.seed_everything(0)
    # The key leaves out the address, which differs between copies.
    dataset = DedupIterableDataset(crawl(), key=["image", "caption"], transform=decode, shuffle=True)

    dedup = DedupCallback()
    saver = ModelCheckpoint(dirpath="run/image_captions", every_n_train_steps=20, save_last=True)
    trainer = pl.Trainer(callbacks=[dedup, saver], max_epochs=3, devices=1, logger=False)
    trainer.fit(Matcher(), DataLoader(dataset, batch_size=8, num_workers=2), ckpt_path="last")
    print(f"The last epoch trained on {dedup.stats.unique} of {dedup.stats.records} images.")


if __name__ == "__main__":
    main()
