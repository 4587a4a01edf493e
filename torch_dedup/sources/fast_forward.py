"""`fast_forward=True`: a stream's own `state_dict()` as a bookmark."""

import io
from collections.abc import Iterator
from pickle import UnpicklingError
from typing import Any

import torch

from torch_dedup.errors import SetupError
from torch_dedup.sources.base import Shard, Source
from torch_dedup.sources.chunker import Chunker
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.marks import Bookmark, Skip


class FastForward(Source):
    """`stream` is a `Source` with `state_dict` and `load_state_dict`. A state of None means that it has none."""

    shards_itself = True

    def __init__(self, stream: Any) -> None:
        self._stream, self.shares_objects = stream, stream.shares_objects

    def read(self, shard: Shard) -> Iterator[Chunk | Bookmark | Skip]:
        # A state says nothing about another worker's records, so any other topology finds none, and replays.
        name = f"{shard.rank}/{shard.ranks} {shard.worker}/{shard.workers} {shard.same_workers}"
        if (token := shard.token(name)) is not None:
            self._stream.load_state_dict(_load(token))
            yield Skip(name)
        chunker, count, token, checked = Chunker(self._stream.read(shard)), 0, None, False
        while isinstance(chunk := chunker.read(max(1, count)), Chunk):
            # A state is used only once more records have followed it: at its end, a stream may have reset it.
            if token is not None:
                yield Bookmark(name, token)
            yield chunk
            count += len(chunk)
            token = None if chunker.is_inside_an_item else _save(self._stream.state_dict())
            if token is not None and not checked:
                _load(token)  # A state that cannot be loaded should fail now, and not at the resume.
                checked = True


def _save(state: Any) -> bytes | None:
    if state is None:
        return None
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def _load(token: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(token), weights_only=True)
    except UnpicklingError as error:
        raise SetupError(
            "fast_forward=True needs a source whose state_dict() holds only numbers, text, tensors, lists and "
            "dicts, since a checkpoint must load without running code. Convert the rest, or remove the option."
        ) from error
