"""Several sources in one stream, in set shares."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, Literal

from torch_dedup.errors import SetupError
from torch_dedup.sources.adapt import as_source, is_path
from torch_dedup.sources.base import Shard, Source
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.file_source import FileSource


class Mix(Source):
    """Named sources that are trained on together, with one set across them.

    Args:
        sources: Any sources, by name. A checkpoint knows them by these names.
        weights: Each source's share of the records that are trained on, or of the tokens with `pack=`. They need
            not add up to 1, and a source with weight 0 is not read. By default all are equal.
        until: "all" goes on with the other sources when one runs dry; "first" ends the pass there.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, float] | None = None,
        until: Literal["all", "first"] = "all",
    ) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(n, str) and n for n in sources):
            raise SetupError("Mix takes its sources by name, as in Mix({'web': 'web/', 'code': 'code/'}).")
        if any(isinstance(source, Mix) for source in sources.values()):
            raise SetupError("A Mix cannot hold another. List all sources in one, and multiply their weights.")
        if until not in ("all", "first"):
            raise SetupError(f"until= is 'all' or 'first', not {until!r}.")
        self.weights = _checked(dict.fromkeys(sources, 1.0) if weights is None else weights, sources)
        self.sources = {name: FileSource(each) if is_path(each) else each for name, each in sources.items()}
        self.until = until

    def read(self, shard: Shard) -> Iterator[Chunk]:
        """One source after another, for looking records up. Training reads each by itself, and mixes them."""
        for source in self.sources.values():
            yield from as_source(source).chunks(shard)


def _checked(weights: Mapping[str, float], sources: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(weights, Mapping) or weights.keys() != sources.keys():
        raise SetupError(f"weights= needs a number for each of {', '.join(sources)}, by name, and no other.")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise SetupError(f"The weight of {name!r} must be a number of at least 0, not {weight!r}.")
    if not any(weights.values()):
        raise SetupError("All weights are 0, so there is nothing to train on. Give a source a weight above 0.")
    return {name: float(weight) for name, weight in weights.items()}
