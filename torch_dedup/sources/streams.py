"""Sources that can only be iterated."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch_dedup.errors import SetupError
from torch_dedup.sources.base import Part, Shard, Source
from torch_dedup.sources.libraries import library_source


def set_epoch(source: Any, shard: Shard) -> None:
    if callable(getattr(source, "set_epoch", None)):
        source.set_epoch(shard.pass_index)


def refuse_mapping(source: Any) -> None:
    if isinstance(source, Mapping):
        raise SetupError(
            f"The source is a {type(source).__name__}, whose items would be its keys. Pass one split of it, such "
            "as source['train'], or a list of its records."
        )


class StreamSource(Source):
    """An iterable, or a function that returns one. Striding it would lose records if it shards itself."""

    shards_itself = True

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def state_dict(self) -> Any:
        return self._stream.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._stream.load_state_dict(state)

    def parts(self, shard: Shard) -> list[Part]:
        set_epoch(self._stream, shard)
        return [Part(partial(self._read, shard))]

    def _read(self, shard: Shard) -> Iterable[Any]:
        if isinstance(self._stream, Iterable):
            return self._stream
        stream = self._stream()
        if not isinstance(stream, Iterable) and not hasattr(stream, "__getitem__"):
            raise SetupError(f"The source function returned a {type(stream).__name__}. It must return an iterable.")
        refuse_mapping(stream)
        if (known := library_source(stream, made_by_lane=True)) is not None:
            # The function may have taken this lane's share already.
            (part,) = known.parts(
                shard if known.shards_itself else replace(shard, rank=0, ranks=1, worker=0, workers=1)
            )
            return part.read()
        set_epoch(stream, shard)
        return stream  # type: ignore[no-any-return]


class PipeSource(StreamSource):
    """An `IterDataPipe`, sharded and seeded as a DataLoader would if it could see it."""

    def parts(self, shard: Shard) -> list[Part]:
        import torch
        from torch.utils.data.graph_settings import apply_random_seed, apply_sharding

        # Each rank's share does not depend on its worker count, so ranks may differ in that.
        apply_sharding(self._stream, shard.ranks * shard.workers, shard.worker * shard.ranks + shard.rank)
        generator = torch.Generator().manual_seed(hash((shard.drawn_seed, shard.seed, shard.pass_index)) % 2**32)
        apply_random_seed(self._stream, generator)
        return super().parts(shard)
