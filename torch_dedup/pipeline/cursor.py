"""Where a job stands between two steps. With the log, this is all that a checkpoint needs."""

import base64
import json
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from torch_dedup.pipeline.messages import Bookmark, Digests, DonePart, Partial, Seeds
from torch_dedup.pipeline.stats import Stats


class Place(NamedTuple):
    """How far a lane had come. It decides the order of batches after a resume, never their content."""

    walked: int = 0  # The schedule has judged all records before this position,
    settled: int = 0  # none before this one is waiting for a batch,
    fresh: int = 0  # and refusals count against its patience from this one on.
    excluded: int = 0
    waiting: int = 0


Mark = Bookmark | tuple[int, DonePart]
# The replica, the worker, the fields of its `Place` afterwards, and the marks that it passed. Thousands wait at a
# time, and the garbage collector ignores plain tuples.
Turn = tuple[int, int, tuple[int, int, int, int, int], tuple[Mark, ...]]


class Step(NamedTuple):
    """What committing one batch on every rank changes."""

    digests: Digests
    turns: list[Turn]
    partial: Partial
    stats: Stats


@dataclass
class Cursor:
    pass_index: int = 0
    step: int = 0  # Counts across passes.
    stats: Stats = field(default_factory=Stats)
    last_pass: Stats = field(default_factory=Stats)
    seeds: list[Seeds] = field(default_factory=list)  # One entry a replica.
    partial: Partial = field(default_factory=dict)
    filters: str = ""  # The options under which the parts were done and the places reached.
    done_parts: dict[int, DonePart] = field(default_factory=dict)
    layout: list[int] = field(default_factory=list)  # Lanes in each replica; the rest holds for it only.
    next_workers: dict[int, int] = field(default_factory=dict)
    places: dict[tuple[int, int], Place] = field(default_factory=dict)
    bookmarks: dict[tuple[int, int], Bookmark] = field(default_factory=dict)

    def apply(self, step: Step) -> None:
        self.step += 1
        self.stats = step.stats
        self.partial = step.partial
        for replica, worker, place, marks in step.turns:
            self.next_workers[replica] = (worker + 1) % self.layout[replica]
            self.places[replica, worker] = Place(*place)
            for mark in marks:
                if isinstance(mark, Bookmark):
                    self.bookmarks[replica, worker] = mark
                else:
                    self.done_parts[mark[0]] = mark[1]

    def next_pass(self, steps: list[Step], scope: str, totals: Stats) -> "Cursor":
        """The start of the pass that follows this one, if this one ends after `steps`."""
        partial = steps[-1].partial if steps else self.partial
        return Cursor(
            self.pass_index + 1,
            self.step + len(steps),
            last_pass=totals,
            seeds=self.seeds,
            partial=partial if scope == "run" else {},
        )

    def fitted(self, layout: list[int], filters: str, seeds: list[Seeds]) -> "Cursor":
        """This cursor, less what does not hold for a launch with these lanes and filters."""
        cursor = replace(self, layout=layout, filters=filters, seeds=_spread(self.seeds or seeds, len(layout)))
        if layout != self.layout or filters != self.filters:
            # Any lane may meet all that was read before, and should replay it at full speed.
            unknown = Place(fresh=self.stats.records)
            cursor.next_workers, cursor.bookmarks = {}, {}
            cursor.places = {
                (replica, worker): unknown for replica, workers in enumerate(layout) for worker in range(workers)
            }
        if filters != self.filters:
            cursor.done_parts, cursor.stats = {}, Stats(self.stats.records, self.stats.unique)
        return cursor

    def to_json(self, **notes: Any) -> str:
        parts = np.array([(name, *part) for name, part in self.done_parts.items()], "<u8")
        return json.dumps(
            {
                **notes,
                "pass_index": self.pass_index,
                "step": self.step,
                "stats": self.stats._asdict(),
                "last_pass": self.last_pass._asdict(),
                "seeds": self.seeds,
                "partial": list(self.partial.items()),
                "filters": self.filters,
                "done_parts": _to_text(parts.tobytes()),
                "layout": self.layout,
                "next_workers": list(self.next_workers.items()),
                "places": list(self.places.items()),
                "bookmarks": [
                    (lane, mark.position, _to_text(mark.state), mark.excluded) for lane, mark in self.bookmarks.items()
                ],
            }
        )

    @classmethod
    def from_json(cls, text: str) -> "Cursor":
        saved = json.loads(text)
        parts = np.frombuffer(base64.b64decode(saved["done_parts"]), "<u8").reshape(-1, 4).tolist()
        cursor = cls(
            pass_index=saved["pass_index"],
            step=saved["step"],
            stats=Stats(**saved["stats"]),
            last_pass=Stats(**saved["last_pass"]),
            seeds=[(python, numpy, torch) for python, numpy, torch in saved["seeds"]],
            partial={(digest, content): used for (digest, content), used in saved["partial"]},
            filters=saved["filters"],
            done_parts={name: DonePart(*part) for name, *part in parts},
            layout=saved["layout"],
            next_workers=dict(saved["next_workers"]),
            places={(replica, worker): Place(*place) for (replica, worker), place in saved["places"]},
            bookmarks={
                (replica, worker): Bookmark(position, base64.b64decode(state), excluded)
                for (replica, worker), position, state, excluded in saved["bookmarks"]
            },
        )
        cursor._check()
        return cursor

    def _check(self) -> None:
        rows = [
            (self.pass_index, self.step, *self.stats, *self.last_pass, *self.layout, *self.partial.values()),
            *self.seeds,
            *self.places.values(),
            *((mark.position, mark.excluded) for mark in self.bookmarks.values()),
        ]
        if not all(type(number) is int and 0 <= number < 2**62 for row in rows for number in row):
            raise ValueError("a count is not a count")
        lanes = [*self.next_workers.items(), *self.places, *self.bookmarks]
        if not all(
            replica in range(len(self.layout)) and worker in range(self.layout[replica]) for replica, worker in lanes
        ):
            raise ValueError("a lane is not in the layout")


def _to_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _spread(seeds: list[Seeds], replicas: int) -> list[Seeds]:
    """Seeds for any number of replicas. Those that were equal on all stay equal: sharding may rest on it."""
    spread = seeds[:replicas]
    for replica in range(len(seeds), replicas):
        python, numpy, torch = (
            saved[0] if len(set(saved)) == 1 else (saved[0] + replica * 0x9E3779B1) % 2**32
            for saved in zip(*seeds, strict=True)
        )
        spread.append((python, numpy, torch))
    return spread
