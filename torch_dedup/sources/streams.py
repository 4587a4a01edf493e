"""Sources that can only be iterated."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch_dedup.errors import SetupError
from torch_dedup.sources.base import Shard, Source, set_epoch
from torch_dedup.sources.libraries import library_source


def refuse_mapping(source: Any) -> None:
    if isinstance(source, Mapping):
        raise SetupError(
            f"The source is a {type(source).__name__}, whose items would be its keys. Pass one split of it, such "
            "as source['train'], or a list of its records."
        )


class StreamSource(Source):
    """An iterable, or a function that returns one. Striding it would lose records if it shards itself."""

    shards_itself = shares_objects = True

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def state_dict(self) -> Any:
        return self._stream.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._stream.load_state_dict(state)

    def read(self, shard: Shard) -> Iterable[Any]:
        set_epoch(self._stream, shard)
        if isinstance(self._stream, Iterable):
            return self._stream
        stream = self._stream()
        if not isinstance(stream, Iterable) and not hasattr(stream, "__getitem__"):
            raise SetupError(f"The source function returned a {type(stream).__name__}. It must return an iterable.")
        refuse_mapping(stream)
        if (known := library_source(stream, made_in_worker=True)) is not None:
            # The function may have taken this worker's share already.
            return known.read(shard if known.shards_itself else shard.everything())
        set_epoch(stream, shard)
        return stream  # type: ignore[no-any-return]


class PipeSource(StreamSource):
    """An `IterDataPipe`, sharded and seeded as a DataLoader would if it could see it."""

    def read(self, shard: Shard) -> Iterable[Any]:
        import torch
        from torch.utils.data.graph_settings import apply_random_seed, apply_sharding

        # Each rank's share does not depend on its worker count, so ranks may differ in that.
        apply_sharding(self._stream, shard.ranks * shard.workers, shard.worker * shard.ranks + shard.rank)
        generator = torch.Generator().manual_seed(hash((shard.drawn_seed, shard.seed, shard.pass_index)) % 2**32)
        apply_random_seed(self._stream, generator)
        return super().read(shard)
