"""What a pass starts from: the ranks' common settings, and the set as the log gives it back."""

from collections.abc import Iterator, Sequence
from dataclasses import fields

from torch_dedup.coordinator.ledger import Ledger
from torch_dedup.errors import SetupError
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.hashing.naming import same_key
from torch_dedup.index.rules import make_rule
from torch_dedup.index.two_stage import TwoStageSet
from torch_dedup.planning.cursor import Cursor
from torch_dedup.planning.screening import Screen
from torch_dedup.planning.settings import Settings
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.tables import DigestCounter
from torch_dedup.transport.messages import Hello, Resume

_SPOKEN = {"capacity": "batch size", "shuffle_seed": "shuffle seed"}


def agreed_settings(hellos: Sequence[Hello]) -> Settings:
    first = hellos[0].settings
    for rank, hello in enumerate(hellos):
        for name in (field.name for field in fields(Settings)):
            if getattr(hello.settings, name) != getattr(first, name):
                raise SetupError(
                    f"Rank {rank} has {_SPOKEN.get(name, name)} {getattr(hello.settings, name)!r} where rank 0 has "
                    f"{getattr(first, name)!r}. Build the dataset and the loader with the same options on every rank."
                )
    return first


def check_resumable(cursor: Cursor, settings: Settings) -> None:
    if cursor.unfinished and settings.packing != "blocks":
        raise SetupError(
            "The checkpoint was saved in the middle of a packed document, whose end would be lost. Resume with "
            "pack=Blocks(...), as it was saved."
        )
    for source, saved in zip(settings.sources, cursor.sources_in_use, strict=True):
        if saved.key and not same_key(saved.key, source.key):
            raise SetupError(
                f"The key changed from {saved.key} to {source.key} within one run, so no record would match an "
                "earlier one. Keep the key, or start a new run."
            )


def restored_screen(ledger: Ledger, cursor: Cursor, settings: Settings, exclusion: Exclusion | None) -> Screen:
    """Every `iter()` builds the set anew from what is committed. That is how uncommitted steps are rolled back."""
    kept = TwoStageSet(make_rule(settings.max_repeats, settings.near), audit=settings.audit)
    kept.restore(_with_sketches(ledger.history(settings.scope), settings), ledger.count(settings.scope))
    replays = None
    if settings.counts_repeats or (settings.reports_duplicates and _has_lost_its_places(cursor)):
        replays = DigestCounter(inherit=False)
        for block in ledger.history("epoch"):
            replays.add(block.digests)
    return Screen(settings, kept, cursor.unfinished, exclusion, replays)


def _has_lost_its_places(cursor: Cursor) -> bool:
    """If so, a position does not tell whether a record was met before the checkpoint."""
    return any(
        sum(place.walked for places in source.places for place in places) < source.stats.records
        for source in cursor.sources_in_use
    )


def _with_sketches(history: Iterator[Fingerprints], settings: Settings) -> Iterator[Fingerprints]:
    for block in filter(len, history):
        if settings.near is not None and block.sketches is None:
            when = "in a new run" if settings.scope == "run" else "at a checkpoint that was saved after an epoch's end"
            raise SetupError(
                "Records were trained on without near=, so the log lacks what it takes to find records near them. "
                f"Resume without near=, and turn it on {when}."
            )
        yield block


def what_workers_must_know(ledger: Ledger, cursor: Cursor, screen: Screen) -> list[Resume]:
    sources = cursor.sources_in_use
    has_history = bool(ledger.count(screen.settings.scope))
    # Under new names, the sources are held to the key that the log began with.
    fallback = "" if any(source.key for source in sources) else ledger.key
    resumes = []
    for source in sources:
        # Where each commit must cancel a record that is read again, none may be skipped.
        bookmarks = source.bookmarks if screen.replays is None else {}
        tokens = {name: bookmark.token for name, bookmark in bookmarks.items()}
        sizes = {name: bookmark.records for name, bookmark in bookmarks.items()}
        resumes.append(
            Resume(tokens, sizes, source.key or fallback, source.sample) if has_history else Resume(tokens, sizes)
        )
    return resumes
