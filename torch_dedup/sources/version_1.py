"""A run that continues a version 1 log must make the digests that version 1 made. Files see to that themselves."""

from collections.abc import Mapping

import numpy as np

from torch_dedup.sources.chunks import Chunk, RecordChunk, without_provenance


def as_version_1_compared(chunk: Chunk) -> Chunk:
    """Whole records. Version 1 took any with a `__key__` for a webdataset sample, and left that field out."""
    (first,) = chunk.take(np.zeros(1, np.int64)).keyed(None).records()
    if isinstance(first, Mapping) and "__key__" in first:
        return RecordChunk(list(map(without_provenance, chunk.keyed(None).records())))
    return chunk
