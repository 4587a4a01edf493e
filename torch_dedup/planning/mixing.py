"""How many rows of each batch go to each source of a mixture."""

import math
from collections.abc import Sequence


class Mixer:
    """A source's credit is how many rows it is behind its share. It stays near 0, so shares hold over few steps."""

    def __init__(self, weights: Sequence[float], credits: Sequence[float] | None = None) -> None:
        self._weights = list(weights)  # 0 for a source that has run dry.
        self.credits = tuple(credits or [0.0] * len(weights))

    @property
    def dry(self) -> tuple[int, ...]:
        return tuple(source for source, weight in enumerate(self._weights) if not weight)

    @property
    def heaviest(self) -> int:
        return self._weights.index(max(self._weights))

    def retire(self, source: int) -> None:
        """The others share its weight from now on."""
        self._weights[source] = 0.0

    def quotas(self, rows: int) -> list[int]:
        """The rows of the next batch for each source."""
        due = self._due(rows)
        live = [source for source, weight in enumerate(self._weights) if weight]
        quotas = [min(rows, max(0, math.floor(each))) for each in due]
        while live and (lacking := rows - sum(quotas)):
            if lacking > 0:
                quotas[max(live, key=lambda source: due[source] - quotas[source])] += 1
            else:
                quotas[min((s for s in live if quotas[s]), key=lambda source: due[source] - quotas[source])] -= 1
        return quotas

    def charge(self, rows: Sequence[float]) -> None:
        """A batch is made, with this many rows from each source."""
        rows = [each if weight else 0.0 for each, weight in zip(rows, self._weights, strict=True)]
        self.credits = tuple(due - each for due, each in zip(self._due(sum(rows)), rows, strict=True))

    def _due(self, rows: float) -> list[float]:
        total = sum(self._weights)
        return [
            credit + rows * weight / total if weight else 0.0
            for credit, weight in zip(self.credits, self._weights, strict=True)
        ]
