"""The one place that decides whether a record is kept."""

from collections.abc import Hashable, Iterable

from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.index.rules import Rule, Verdict


class TwoStageSet:
    """A kept record is first staged in a batch. The batch is later committed, or rolled back.

    The rule holds the records of both stages, so a commit moves nothing: it only forgets how to undo the batch.
    With `audit`, every record is staged, and verdicts only say what the rule would have dropped.
    One thread at a time may use it.
    """

    def __init__(self, rule: Rule, *, audit: bool = False) -> None:
        self._rule, self._audit = rule, audit
        self._batches: dict[Hashable, list[Fingerprints]] = {}

    @property
    def open_batches(self) -> list[Hashable]:
        """The batches that are neither committed nor rolled back, oldest first."""
        return list(self._batches)

    @property
    def staged_count(self) -> int:
        return sum(len(part) for parts in self._batches.values() for part in parts)

    def restore(self, committed: Iterable[Fingerprints], expected: int) -> None:
        """Take in about `expected` records that an earlier set committed, in the order of their commits."""
        if not self._audit:
            self._rule.load(committed, expected)
            return
        for block in committed:
            self._rule.admit(block, len(block))

    def preview(self, records: Fingerprints) -> Verdict:
        """Stage nothing. A record that is dropped here is also dropped later, unless a batch is rolled back."""
        return self._rule.preview(records)

    def stage(self, batch: Hashable, records: Fingerprints, wanted: int | None = None) -> Verdict:
        """Judge records in order, and add those that are kept to `batch`. Stops once `wanted` are added."""
        wanted = len(records) if wanted is None else wanted
        if self._audit:
            staged = records[:wanted]
            verdict = self._rule.admit(staged, wanted)
        else:
            verdict = self._rule.admit(records, wanted)
            staged = records[verdict.kept]
        if len(staged):
            self._batches.setdefault(batch, []).append(staged)
        return verdict

    def staged(self, batch: Hashable) -> Fingerprints:
        return Fingerprints.join(self._batches.get(batch, ()))

    def close(self) -> None:
        """Free the rule's memory. Nothing more can be staged, but open batches can still be committed."""
        del self._rule

    def commit(self, batch: Hashable) -> Fingerprints:
        """Make the batch permanent. Returns its records, for the caller to log."""
        return Fingerprints.join(self._batches.pop(batch, ()))

    def roll_back(self, batch: Hashable) -> Fingerprints:
        """Forget the batch, so that its records can be staged again. Returns them."""
        records = Fingerprints.join(self._batches.pop(batch, ()))
        self._rule.release(records)
        return records
