"""How one turn fills one batch: by records, or by tokens."""

from typing import NamedTuple

import numpy as np

from torch_dedup.pipeline.backlog import NO_WEIGHTS, Backlog, Screen
from torch_dedup.pipeline.messages import Digests, Integers, Partial

_NONE = np.empty(0, np.int64)


class Batch(NamedTuple):
    lane: Backlog
    positions: Integers
    spans: Integers | None = None  # With packing, one row a document: its first token and its end.

    def size(self, cut_documents: bool) -> int:
        """How many pieces it could be cut into."""
        if self.spans is None:
            return len(self.positions)
        lengths = self.spans[:, 1] - self.spans[:, 0]
        return int(lengths.sum()) if cut_documents else len(lengths)

    def halves(self, cut_documents: bool) -> tuple["Batch", "Batch"]:
        middle = (self.size(cut_documents) + 1) // 2
        if self.spans is None:
            return Batch(self.lane, self.positions[:middle]), Batch(self.lane, self.positions[middle:])
        if not cut_documents:
            return (
                Batch(self.lane, self.positions[:middle], self.spans[:middle]),
                Batch(self.lane, self.positions[middle:], self.spans[middle:]),
            )
        starts, stops = self.spans.T
        lengths = stops - starts
        cuts = starts + np.clip(middle - (lengths.cumsum() - lengths), 0, lengths)
        front, back = (
            Batch(self.lane, self.positions[high > low], np.stack([low, high], axis=1)[high > low])
            for low, high in ((starts, cuts), (cuts, stops))
        )
        return front, back


class RecordFill:
    """One turn's staged records. `room` is what the batch still lacks."""

    def __init__(self, lane: Backlog, screen: Screen, partial: Partial) -> None:
        self._lane, self._screen = lane, screen
        self.room = screen.rules.capacity
        self.partial = partial  # As it stands if the batch is used.
        self._digests: list[Digests] = []
        self._positions: list[Integers] = []

    def take(self, stop: int) -> bool:
        """Judge candidates of the lane's first stretch, before index `stop`. False if that must wait."""
        stretch = self._lane.stretches[0]
        digests = stretch.digests[stretch.taken : stop]
        kept = self._screen.sieve.admit(digests, self.room)
        self.room -= len(kept)
        positions = stretch.positions[stretch.taken : stop].take(kept)
        self._keep(digests.take(kept), positions)
        self._lane.advance(len(digests) if self.room else kept.item(-1) + 1, positions)
        return True

    def _keep(self, digests: Digests, positions: Integers) -> None:
        if len(digests):
            self._digests.append(digests)
            self._positions.append(positions)
            if self._screen.rules.drop_last or self._screen.rules.packing:
                self._screen.tentative.append(digests)

    def lacking_records(self) -> int:
        return self.room

    def finished(self) -> tuple[Digests, Integers]:
        """The records that this batch trains to their end, with their positions."""
        if len(self._digests) == 1:
            return self._digests[0], self._positions[0]
        return np.concatenate([np.empty(0, np.uint64), *self._digests]), np.concatenate([_NONE, *self._positions])

    def batch(self) -> Batch | None:
        return Batch(self._lane, self.finished()[1]) if self._digests else None

    def give_back(self) -> Digests:
        """Unstage all of it, to be met again in the lane's next turn."""
        digests, positions = self.finished()
        if len(digests):
            self._screen.sieve.release(digests)
            self._lane.put_back(digests, positions, self._weights())
        return digests

    def _weights(self) -> Integers:
        return NO_WEIGHTS


class TokenFill(RecordFill):
    """Fills by tokens.

    A document that does not fit is unstaged again, and only `partial` remembers how much of it was used. The
    lane that meets the same tokens next carries on from there, so the remainder has no owner that a resume could
    lose.
    """

    def __init__(self, lane: Backlog, screen: Screen, partial: Partial) -> None:
        super().__init__(lane, screen, dict(partial))
        self._pieces: list[tuple[int, int, int]] = []
        self._whole: list[tuple[int, int]] = []

    def take(self, stop: int) -> bool:
        lane, sieve = self._lane, self._screen.sieve
        stretch = lane.stretches[0]
        weights = stretch.weights[stretch.taken : stop]
        if not len(weights):
            lane.weigh(stretch, self.room)
            return False
        # Only the last document of this run can overflow the batch.
        count = min(len(weights), int(weights[:, 0].cumsum().searchsorted(self.room)) + 1)
        digests = stretch.digests[stretch.taken :][:count]
        rival = self._first_rival(digests, weights[:count, 1])
        if rival is not None:
            count = max(1, rival)
        crowded = rival == 0 and not self._has_room_beside_the_unfinished(digests[:1])
        kept = _NONE if crowded else sieve.admit(digests[:count], count)
        digests, positions, weights = digests[kept], stretch.positions[stretch.taken :][kept], weights[kept]
        whole = sum(map(self._place, digests.tolist(), positions.tolist(), *weights.T.tolist()))
        self._keep(digests[:whole], positions[:whole])
        lane.advance(count, positions)
        if whole < len(kept):
            sieve.release(digests[whole:])
            lane.put_back(digests[whole:], positions[whole:], weights[whole:])
        return True

    def _first_rival(self, digests: Digests, contents: Integers) -> int | None:
        """The first of these that has an unfinished document's key, but may not be its continuation."""
        if not self.partial:
            return None
        unfinished, continued = {digest for digest, _ in self.partial}, set()
        for index, document in enumerate(zip(digests.tolist(), contents.tolist(), strict=True)):
            if document[0] in unfinished:
                if document not in self.partial or document in continued:
                    return index
                continued.add(document)
        return None

    def _has_room_beside_the_unfinished(self, digest: Digests) -> bool:
        wanted = 1 + sum(other == int(digest[0]) for other, _ in self.partial)
        return self._screen.sieve.untrained(digest.repeat(wanted)) == wanted

    def _place(self, digest: int, position: int, length: int, content: int) -> bool:
        """Put as much of a document into the batch as may go. True if that finishes it."""
        start = self.partial.pop((digest, content), 0)
        stop = length
        if length - start > self.room:
            if self._screen.rules.packing == "blocks":
                stop = start + self.room
            elif self._pieces:
                stop = start
            self.room = 0
        else:
            self.room -= length - start
        if stop > start:
            self._pieces.append((position, start, stop))
        if stop == length:
            self._whole.append((length, content))
        elif stop:
            self.partial[digest, content] = stop
        return stop == length

    def lacking_records(self) -> int:
        return self._lane.documents_for(self.room)

    def batch(self) -> Batch | None:
        if not self._pieces:
            return None
        pieces = np.array(self._pieces, np.int64)
        return Batch(self._lane, pieces[:, 0], pieces[:, 1:])

    def _weights(self) -> Integers:
        return np.array(self._whole, np.int64)
