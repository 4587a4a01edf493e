"""How a turn adds a queue's records to the open batch: by records, or by tokens."""

from collections.abc import Sequence

import numpy as np

from torch_dedup.index.base import NO_ROWS
from torch_dedup.planning.orders import Integers
from torch_dedup.planning.queues import Queue
from torch_dedup.planning.screening import Screen
from torch_dedup.planning.tally import Tally
from torch_dedup.planning.values import Value


class BatchPiece(Value):
    """Records of one offer that are in one batch."""

    queue: Queue
    positions: Integers
    spans: Integers | None = None  # With packing, a row for each document: its first token and its end.


class OpenBatch:
    """It stays open from turn to turn until it is full, so only the last step of a pass can be short."""

    __slots__ = ("pieces", "room", "used")

    def __init__(self, room: list[int]) -> None:
        self.room = room  # Records or tokens that each source may still add.
        self.used = [0] * len(room)
        self.pieces: list[BatchPiece] = []

    def add(self, piece: BatchPiece, amount: int) -> None:
        source = piece.queue.source
        self.pieces.append(piece)
        self.used[source] += amount
        self.room[source] = max(0, self.room[source] - amount)


class RecordFiller:
    def __init__(self, screen: Screen, tallies: Sequence[Tally]) -> None:
        self._screen, self._tallies = screen, tallies
        self.start_step(0)

    def start_step(self, step: int) -> None:
        self._step = step
        self.continued: Sequence[int] = ()  # The digests of documents that earlier steps began,
        self.continued_sources: Sequence[int] = ()  # and their sources.

    def fill(self, batch: OpenBatch, queue: Queue, stop: int) -> bool:
        """Judge the queue's first candidates, before index `stop`. False if that must wait for the worker."""
        judged, _, positions = self._stage(queue, stop, batch.room[queue.source])
        if len(positions):
            batch.add(BatchPiece(queue, positions), len(positions))
        queue.advance(judged, positions)
        return True

    def records_for(self, queue: Queue, room: int) -> int:
        return room

    def _stage(self, queue: Queue, stop: int, wanted: int) -> tuple[int, Integers, Integers]:
        """How many candidates were judged, and the rows and positions of those that go into the batch."""
        first, tally = queue.waiting[0], self._tallies[queue.source]
        positions = first.positions[first.judged : stop]
        verdict = self._screen.two_stage.stage(self._step, first.records[first.judged : stop], wanted)
        if self._screen.settings.audit:
            judged = min(wanted, len(positions))
            rows = np.arange(judged)
            tally.add_audit(queue, positions[:judged], verdict)
        else:
            rows = verdict.kept
            judged = rows.item(-1) + 1 if len(rows) == wanted else len(positions)
            if len(rows) < judged:
                queue.note_duplicates(positions[:judged], rows, verdict.near)
        tally.begun += len(rows)
        return judged, rows, positions.take(rows)


class TokenFiller(RecordFiller):
    """A document is staged with its first token. If it is cut, `Screen.unfinished` holds how much was used."""

    def start_step(self, step: int) -> None:
        super().start_step(step)
        self._carried_over = set(self._screen.unfinished)

    def fill(self, batch: OpenBatch, queue: Queue, stop: int) -> bool:
        first, room = queue.waiting[0], batch.room[queue.source]
        lengths = first.lengths[first.judged : stop, 0]
        if not len(lengths):
            queue.tokenize(first, room)
            return False
        ends = lengths.cumsum()
        whole = min(int(ends.searchsorted(room, "right")), int(ends.searchsorted(room)) + 1)
        if whole and self._screen.unfinished:
            suspects = self._screen.may_be_unfinished(first.records[first.judged : first.judged + whole])
            whole = int(suspects.argmax()) if suspects.any() else whole
        if not whole:
            self._fill_with_one(batch, queue)
            return True
        _, rows, positions = self._stage(queue, first.judged + whole, whole)
        self._add(batch, queue, positions, np.stack([np.zeros_like(rows), lengths[rows]], axis=1))
        queue.advance(whole, positions)
        return True

    def _fill_with_one(self, batch: OpenBatch, queue: Queue) -> None:
        """The next document does not fit, or may have been begun already."""
        screen, first, room = self._screen, queue.waiting[0], batch.room[queue.source]
        row = slice(first.judged, first.judged + 1)
        length, content = first.lengths[first.judged].tolist()
        document = first.records.digests.item(first.judged), content
        cuts = screen.settings.packing == "blocks"
        if not cuts and batch.pieces and len(screen.preview(first.records[row]).kept):
            batch.room[queue.source] = 0  # It opens the next batch.
            queue.walked = max(queue.walked, first.positions.item(first.judged))
            return
        start = screen.unfinished.pop(document, 0)
        if not start and not len(self._stage(queue, row.stop, 1)[1]):
            queue.advance(1, NO_ROWS)
            return
        if document in self._carried_over:
            self._carried_over.remove(document)
            self.continued = *self.continued, document[0]
            self.continued_sources = *self.continued_sources, queue.source
        end = min(length, start + room) if cuts else length
        self._add(batch, queue, first.positions[row], np.array([[start, end]]))
        if end < length:
            screen.unfinished[document] = end
            queue.stay_at(first.positions.item(first.judged))
        else:
            queue.advance(1, first.positions[row])

    def _add(self, batch: OpenBatch, queue: Queue, positions: Integers, spans: Integers) -> None:
        lengths = spans[:, 1] - spans[:, 0]
        if (tokens := int(lengths.sum())) > 0:
            batch.add(BatchPiece(queue, positions[lengths > 0], spans[lengths > 0]), tokens)
            self._tallies[queue.source].tokens += tokens

    def records_for(self, queue: Queue, room: int) -> int:
        return queue.documents_for(room)
