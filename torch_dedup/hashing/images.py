"""Encodes a PIL image by what it shows: not by its file format, metadata or palette order."""

import struct
from typing import Any

from torch_dedup.errors import DigestError
from torch_dedup.hashing import format as fmt
from torch_dedup.hashing.format import Encoded, frame, join_frames


def encode_image(image: Any) -> Encoded:
    try:
        count = _readable_frames(image)
        if count == 1:
            return fmt.IMAGE, _still(image)
        # Animations often open with the same picture, so every frame counts.
        position = image.tell()
        parts = [frame((fmt.INT, struct.pack("<q", position)))]
        for index in range(count):
            image.seek(index)
            parts.append(_still(image))
        image.seek(position)
        return fmt.IMAGE, b"".join(parts)
    except (OSError, ValueError, EOFError) as error:
        raise DigestError(
            f"An image cannot be decoded ({error}). Yield the file's bytes and decode them in transform=, or "
            "pass key= with other fields."
        ) from error


def _readable_frames(image: Any) -> int:
    try:
        # Counting frames seeks. In a closed file that fails halfway and spoils the image, so ask first.
        closed = getattr(getattr(image, "_fp", None), "closed", False)
        return 1 if closed else int(getattr(image, "n_frames", 1))
    except ValueError:
        return 1  # Closed: the loaded frame is all there is.


def _still(image: Any) -> bytes:
    if image.mode in ("P", "PA") or ("transparency" in image.info and image.mode in ("1", "L", "RGB")):
        image = image.copy().convert("RGBA")  # `convert` writes the transparency into its image's palette.
        if image.getextrema()[3] == (255, 255):
            image = image.convert("RGB")
    parts = (
        (fmt.TEXT, image.mode.encode()),
        (fmt.INT, struct.pack("<q", image.width)),
        (fmt.INT, struct.pack("<q", image.height)),
        (fmt.BYTES, image.tobytes()),
    )
    return join_frames(parts)
