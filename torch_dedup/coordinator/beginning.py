"""What a pass starts from: the ranks' common settings, and the set as the log gives it back."""

from collections.abc import Iterator, Sequence

from torch_dedup.coordinator.ledger import Ledger
from torch_dedup.errors import SetupError
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.hashing.naming import same_key, without_code
from torch_dedup.index.rules import make_rule
from torch_dedup.index.two_stage import TwoStageSet
from torch_dedup.planning.cursor import Cursor
from torch_dedup.planning.screening import Screen
from torch_dedup.planning.settings import Settings
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.tables import DigestCounter
from torch_dedup.transport.messages import Filter, Hello, Resume

_SPOKEN = {"capacity": "batch size", "shuffle_seed": "shuffle seed"}


def agreed_settings(hellos: Sequence[Hello]) -> Settings:
    first = _what_must_agree(hellos[0])
    for rank, hello in enumerate(hellos):
        for name, value in _what_must_agree(hello).items():
            if value != first[name]:
                raise SetupError(
                    f"Rank {rank} has {name} {value!r} where rank 0 has {first[name]!r}. Build the dataset and the "
                    "loader with the same options on every rank."
                )
    return hellos[0].settings


def _what_must_agree(hello: Hello) -> dict[str, object]:
    options = {_SPOKEN.get(name, name): value for name, value in vars(hello.settings).items() if name != "sources"}
    sources = hello.settings.sources
    return options | {
        "weights": {source.name: source.weight for source in sources},
        # Not the function's code: it may read a path that differs from node to node.
        "key": [without_code(source.key) for source in sources],
        "sources that split themselves": [source.shards_itself for source in sources],
        "items of Containing with the hash": hello.benchmarks,
    }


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


def what_workers_must_know(ledger: Ledger, cursor: Cursor, screen: Screen, filters: Sequence[Filter]) -> list[Resume]:
    has_history, is_mid_pass = bool(ledger.count(screen.settings.scope)), bool(ledger.count("epoch"))
    retired = [source.sample for name, source in cursor.sources.items() if name not in cursor.weights and source.sample]
    resumes = []
    for source, its_filter in zip(cursor.sources_in_use, filters, strict=True):
        # Nothing may be skipped if replayed records must be counted, or if the filter may have changed unseen.
        bookmarks = source.bookmarks if screen.replays is None and its_filter.is_complete else {}
        resume = Resume(
            tokens={name: bookmark.token for name, bookmark in bookmarks.items()},
            sizes={name: bookmark.records for name, bookmark in bookmarks.items()},
        )
        if has_history:
            former = () if source.sample else retired
            resume = resume._replace(
                key=source.key, sample=source.sample, retired_samples=former, is_mid_pass=is_mid_pass
            )
        resumes.append(resume)
    return resumes
