"""Turns one lane's share of a source into offers: hashed chunks, with marks where a resume can pick up."""

import io
import warnings
from collections.abc import Iterator, Mapping
from operator import methodcaller
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from torch_dedup.errors import DigestError, SetupError
from torch_dedup.pipeline.messages import Bookmark, DonePart, Offer
from torch_dedup.sources.adapt import is_instance
from torch_dedup.sources.base import Part, Shard
from torch_dedup.sources.chunker import Chunker
from torch_dedup.sources.chunks import Chunk
from torch_dedup.sources.kinds import check_comparable

if TYPE_CHECKING:
    from torch_dedup.pipeline.dataset import DedupIterableDataset

_NO_DIGESTS = np.empty(0, np.uint64)


class Reader:
    def __init__(
        self,
        dataset: "DedupIterableDataset",
        shard: Shard,
        excluded_kinds: frozenset[Any] = frozenset(),
        done_parts: Mapping[int, DonePart] | None = None,
        bookmark: Bookmark | None = None,
    ) -> None:
        self._dataset, self._shard, self._excluded_kinds = dataset, shard, excluded_kinds
        self._done_parts = done_parts or {}
        self._bookmark = bookmark if dataset.fast_forward else None
        self._source: Any = None
        self._parts: Iterator[Part] | None = None
        self._part: Part | None = None
        self._chunker: Chunker | None = None
        self._rows = 0
        self._state_checked = False
        # Files are decoded ahead in a thread, never block for long, and use no global generator.
        self.reads_files = is_instance(
            dataset.source, "torch_dedup.sources.file_source", "FileSource"
        ) and not callable(dataset.key)
        self.appetite = 1  # How many records one chunk of this source should have at most.

    def read(self, size: int) -> tuple[Offer, Chunk | None]:
        """About `size` more records, or as many as the source gives at once."""
        finished, skipped, excluded = None, 0, 0
        if self._parts is None:
            self._source = self._dataset.open_source()
            self._parts = iter(self._source.parts(self._shard))
            if self._bookmark is not None:
                self._source.load_state_dict(_load(self._bookmark.state))
                skipped, excluded = self._bookmark.position, self._bookmark.excluded
        while True:
            if self._chunker is None:
                part = self._part = next(self._parts, None)
                if part is None:
                    return Offer(_NO_DIGESTS, None, skipped, excluded, finished, last=True), None
                if (done := self._done(part)) is not None:
                    skipped, excluded = skipped + done.rows, excluded + done.excluded
                    continue
                self._chunker, self._rows = (
                    Chunker(part.read(), methodcaller("digests", self._dataset.key)),
                    0,
                )
            state = self._source_state()
            chunk = self._chunker.read(size)
            if chunk is not None:
                self._rows += len(chunk)
                self.appetite = self._chunker.appetite
                return Offer(*self._hash(chunk), skipped, excluded, finished, state), chunk
            assert self._part is not None
            if self._part.name is not None and self._rows:
                finished = _number(self._part.name), DonePart(_number(self._part.version), self._rows)
            self._chunker = None

    def _done(self, part: Part) -> DonePart | None:
        done = None if part.name is None else self._done_parts.get(_number(part.name))
        if done is not None and done.version != _number(part.version):
            warnings.warn(
                f"{part.file} has changed since the checkpoint, or is read with "
                "other options. It is read again, and only its new records are trained on.",
                stacklevel=1,
            )
            return None
        return done

    def _hash(self, chunk: Chunk) -> tuple[Any, Any]:
        dataset = self._dataset
        try:
            digests = chunk.digests(dataset.key)
            apart = dataset.exclude is not None and dataset.exclude_key is not None
            exclusion_digests = chunk.digests(dataset.exclude_key) if apart else None
        except DigestError as error:
            if self._part is None or self._part.name is None:
                raise
            raise DigestError(f"{self._part.file}: {error}") from error
        if self._excluded_kinds:
            check_comparable(chunk, dataset.exclude_key if apart else dataset.key, self._excluded_kinds)
            self._excluded_kinds = frozenset()
        return digests, exclusion_digests

    def _source_state(self) -> bytes | None:
        # Before its first record, a source may not yet have taken up a state that was loaded.
        if not self._dataset.fast_forward or not self._rows:
            return None
        buffer = io.BytesIO()
        torch.save(self._source.state_dict(), buffer)
        if not self._state_checked:
            _load(buffer.getvalue())
            self._state_checked = True
        return buffer.getvalue()


def _number(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def _load(state: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(state), weights_only=True)
    except UnpicklingError as error:
        raise SetupError(
            "fast_forward=True needs a source whose state_dict() holds only numbers, text, tensors, lists and "
            "dicts, since a checkpoint must load without running code. Convert the rest, or remove the option."
        ) from error
