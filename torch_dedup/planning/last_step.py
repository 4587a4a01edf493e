"""Spreads what is left at the end of a pass over all replicas, since each must have a batch in every step."""

import numpy as np

from torch_dedup.planning.filling import BatchPiece

Batch = list[BatchPiece]


def spread(batches: list[Batch], replicas: int, cut_documents: bool) -> tuple[list[Batch], list[BatchPiece]]:
    """Halves the largest batch until each replica has one. Also returns the single records that had to be repeated."""
    batches, repeated = list(batches), list[BatchPiece]()
    sizes = [sum(_size(piece, cut_documents) for piece in batch) for batch in batches]
    while len(batches) < replicas:
        largest = sizes.index(max(sizes))
        size = sizes[largest] // 2
        if size:
            sizes[largest] -= size
            batches[largest], extra = _split(batches[largest], sizes[largest], cut_documents)
        else:
            extra = batches[len(repeated)]
            repeated += extra
        batches.append(extra)
        sizes.append(size or 1)
    return batches, repeated


def _size(piece: BatchPiece, cut_documents: bool) -> int:
    """Into how many pieces it could be cut."""
    return int(np.diff(piece.spans).sum()) if cut_documents and piece.spans is not None else len(piece.positions)


def _split(batch: Batch, at: int, cut_documents: bool) -> tuple[Batch, Batch]:
    front, back = Batch(), Batch()
    for piece in batch:
        queue, positions, spans = piece.queue, piece.positions, piece.spans
        if cut_documents and spans is not None:
            starts, stops = spans.T
            lengths = stops - starts
            cuts = starts + np.clip(at - (lengths.cumsum() - lengths), 0, lengths)
            halves = [
                BatchPiece(queue, positions[high > low], np.stack([low, high], axis=1)[high > low])
                for low, high in ((starts, cuts), (cuts, stops))
            ]
        else:
            rows = slice(max(0, at)), slice(max(0, at), None)
            halves = [BatchPiece(queue, positions[half], None if spans is None else spans[half]) for half in rows]
        for side, half in zip((front, back), halves, strict=True):
            if len(half.positions):
                side.append(half)
        at -= _size(piece, cut_documents)
    return front, back
