"""Reads as little as it takes to tell, for every two files, whether they are equal.

Two files of one size are *suspects* until a signature that both have differs, or both have a proof. Each
step gathers one kind of evidence, from the cheapest up, on those that are suspects still.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import compress, groupby, product
from operator import attrgetter
from typing import Any

from torch_dedup.errors import SetupError
from torch_dedup.files.catalogs.base import COLUMNS
from torch_dedup.files.entry import Entry, FileError
from torch_dedup.files.inventory import ENTRY, Inventory, entry_of
from torch_dedup.files.lockstep import MOST_FILES, read_in_step
from torch_dedup.files.signatures import ALGORITHMS, KINDS, PREFIX_BYTES, proof, signatures_of
from torch_dedup.threads import map_ahead

# Learns about some files, and gives each one's error.
Step = Callable[[list[Entry]], Sequence[FileError | None]]

_REMOTE = "location >= CAST('s3://' AS BLOB)"
_PROFILE = " + ".join(f"{1 << bit} * ({kind} IS NOT NULL)" for bit, kind in enumerate(KINDS))
# Below this size, fetching a prefix from an object that has a proof saves its twin too little.
_LARGE_BYTES = 8 << 20
_PAGE_ROWS = 2048
_TASK_ROWS, _TASK_BYTES = 256, 16 << 20
_SAVE_SECONDS = 2  # What a kill can undo, and how soon other workers learn of a reading.


class Comparison:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._db, self._stores = inventory, inventory.db, inventory.stores
        self._proof = proof(inventory.trust_crc64)
        self._saved_at = time.monotonic()

    def run(self) -> None:
        empty = "size = 0 AND sha256 IS NULL"
        if self._db.execute(f"SELECT 1 FROM work WHERE {empty} LIMIT 1").fetchall():
            self._db.execute(
                f"UPDATE work SET sha256 = ?, crc64nvme = ?, unsaved = 1 WHERE {empty}",
                (signatures_of([], ["sha256"])["sha256"], "0" * 16),
            )
        self._db.executescript(f"""
            DROP TABLE IF EXISTS suspects;
            CREATE TABLE suspects (id INTEGER PRIMARY KEY);
            CREATE TABLE IF NOT EXISTS recent (id INTEGER PRIMARY KEY);
            INSERT INTO suspects SELECT rowid FROM work WHERE size IN (
                SELECT size FROM work GROUP BY size HAVING count(*) > 1 AND count({self._proof}) < count(*)
            )
        """)
        self._narrow()
        if self._db.execute("SELECT 1 FROM suspects LIMIT 1").fetchall():
            self._gather_all()
        if self._inventory.trust_crc64:
            # Files proven equal by SHA-256 must share one name for their content.
            self._db.execute("""
                UPDATE work SET crc64nvme = known.value, unsaved = 1 FROM (
                    SELECT sha256, max(crc64nvme) AS value FROM work WHERE sha256 IS NOT NULL GROUP BY sha256
                ) AS known WHERE work.sha256 = known.sha256 AND crc64nvme IS NULL AND known.value IS NOT NULL
            """)

    def _gather_all(self) -> None:
        unproven = f"{self._proof} IS NULL"
        self._gather(_each(self._stores.probe), "NOT probed", remote=True, probing=True)
        # Local files go first, and in the algorithms that objects carry, which may spare a download.
        counts = ", ".join(f"count({kind})" for kind in ALGORITHMS)
        [carried] = self._db.execute(f"SELECT {counts} FROM work WHERE rowid IN suspects AND {_REMOTE}")
        kinds = sorted({self._proof, *compress(ALGORITHMS, carried)})
        worth = unproven if self._inventory.trust_crc64 else f"({unproven} OR size > {_LARGE_BYTES})"
        no_prefix = f"prefix IS NULL AND size > {PREFIX_BYTES} AND {worth}"
        self._gather(partial(self._prefixes, kinds), no_prefix, remote=False)
        self._gather(_each(self._prefix), no_prefix, remote=True)
        self._gather(partial(self._whole, kinds), unproven, remote=False)
        self._gather(_each(lambda entry: self._stores.compute(entry, [self._proof])), unproven, remote=True)

    def _prefix(self, entry: Entry) -> None:
        self._stores.compute(entry, ["prefix"])

    def _prefixes(self, kinds: list[str], entries: list[Entry]) -> list[FileError | None]:
        """Where a size has few files, those whose prefixes are equal are read on while they are open."""
        errors: list[FileError | None] = []
        for _, run in groupby(entries, attrgetter("size")):
            if len(few := list(run)) <= MOST_FILES:
                errors += read_in_step(self._stores.local, few, kinds, with_prefixes=True)
            else:
                errors += _each(self._prefix)(few)
        return errors

    def _whole(self, kinds: list[str], entries: list[Entry]) -> list[FileError | None]:
        errors: list[FileError | None] = []
        for _, run in groupby(entries, lambda entry: (entry.size, entry.signatures.get("prefix"))):
            alike = list(run)
            for start in range(0, len(alike), MOST_FILES):
                errors += read_in_step(self._stores.local, alike[start : start + MOST_FILES], kinds)
        return errors

    def _narrow(self) -> None:
        """Keeps the suspects that still have a partner. Files with the same kinds of signature are taken
        together, so the cost does not grow with the number of pairs."""
        self._db.executescript(f"""
            CREATE TABLE facts AS SELECT rowid AS id, {_PROFILE} AS profile, size, {", ".join(KINDS)}
            FROM work WHERE rowid IN suspects;
            DELETE FROM suspects
        """)
        profiles = [profile for (profile,) in self._db.execute("SELECT DISTINCT profile FROM facts")]
        for one, other in product(profiles, repeat=2):
            common = [kind for bit, kind in enumerate(KINDS) if one & other & 1 << bit]
            if self._proof in common or "sha256" in common:
                continue
            values = ", ".join(["size", *common])
            twice = f"GROUP BY {values} HAVING count(*) > 1" if one == other else ""
            self._db.execute(
                f"""INSERT OR IGNORE INTO suspects SELECT id FROM facts WHERE profile = {one}
                AND ({values}) IN (SELECT {values} FROM facts WHERE profile = {other} {twice})"""
            )
        self._db.execute("DROP TABLE facts")

    def _gather(self, step: Step, condition: str, *, remote: bool, probing: bool = False) -> None:
        """Runs a step on the suspects that meet an SQL condition. `probing` notes that their store has been asked."""
        # Other scans' files go first: if they are gone, ours need no reading.
        for whose in ("NOT mine", "mine"):
            wanted = f"{whose} AND ({_REMOTE}) = {remote} AND {condition}"
            self._db.executescript(f"""
                DROP TABLE IF EXISTS queue;
                CREATE TABLE queue AS SELECT rowid AS id FROM work WHERE rowid IN suspects AND {wanted}
                ORDER BY size, prefix
            """)
            [(count,)] = self._db.execute("SELECT count(*) FROM queue")
            if count:
                self._run_tasks(step, self._tasks(count, wanted, remote), remote, probing)
                self._narrow()

    def _run_tasks(self, step: Step, tasks: Iterator[list[Any]], remote: bool, probing: bool) -> None:
        unreachable: list[FileError | None] = []

        def perform(task: list[Any]) -> tuple[list[Any], list[Entry], Sequence[FileError | None]]:
            entries = [entry_of(row[2:]) for row in task]
            try:
                return task, entries, unreachable * len(task) or step(entries)
            except SetupError as error:
                if task[0][1] or not remote:
                    raise
                # Another scan's bucket is out of reach. Do not wait for it again and again.
                unreachable[:] = [FileError(str(error))]
                return task, entries, unreachable * len(task)

        threads = 16 if remote else min(8, max(2, os.cpu_count() or 1))
        learnt: dict[int, dict[str, str]] = {}
        try:
            with closing(map_ahead(perform, tasks, threads, ahead=4 * threads, stop=self._stores.stop)) as results:
                for task, entries, errors in results:
                    for row, entry, error in zip(task, entries, errors, strict=True):
                        if error:
                            self._inventory.drop(row[0], error)
                        else:
                            learnt[row[0]] = entry.signatures
                    due = time.monotonic() > self._saved_at + _SAVE_SECONDS
                    if due or len(learnt) >= _PAGE_ROWS:
                        self._record(learnt, probing, save=due)
            self._record(learnt, probing, save=False)
        except (KeyboardInterrupt, SetupError):
            self._record(learnt, probing, save=True)
            raise

    def _tasks(self, count: int, wanted: str, remote: bool) -> Iterator[list[Any]]:
        """Workers on the same files start at different places, and take over each other's results."""
        page_rows = 100 if remote else _PAGE_ROWS
        starts = range(0, count, page_rows)
        first = int.from_bytes(os.urandom(4)) % len(starts)
        for start in (*starts[first:], *starts[:first]):
            page = (
                f"SELECT id, mine, {ENTRY} FROM queue CROSS JOIN work ON work.rowid = id "
                f"WHERE queue.rowid > {start} AND queue.rowid <= {start + page_rows} AND {wanted}"
            )
            if self._inventory.catalog.may_have_changed(self._db):
                self._adopt(self._db.execute(page).fetchall())
            task: list[Any] = []
            size = 0
            for row in self._db.execute(page).fetchall():
                # Local files of one size stay together, so that they can be read in step.
                full = len(task) >= _TASK_ROWS or size >= _TASK_BYTES
                if task and (remote or (full and (row[3] != task[-1][3] or len(task) % MOST_FILES == 0))):
                    yield task
                    task, size = [], 0
                task.append(row)
                size += row[3]
            if task:
                yield task

    def _adopt(self, rows: list[Any]) -> None:
        """Takes over the signatures that other workers have saved for these files."""
        ids = {row[2:5]: row[0] for row in rows}
        merged = ", ".join(f"{kind} = coalesce({kind}, ?)" for kind in KINDS)
        known = self._inventory.catalog.get([row[2] for row in rows])
        self._db.executemany(
            f"UPDATE work SET probed = max(probed, ?), {merged} WHERE rowid = ?",
            [(*row[COLUMNS.index("probed") :], ids[row[:3]]) for row in known if row[:3] in ids],
        )

    def _record(self, learnt: dict[int, dict[str, str]], probing: bool, *, save: bool) -> None:
        kinds = set().union(*learnt.values())
        changes = "".join(f"{kind} = coalesce(json_extract(value, '$.{kind}'), {kind}), " for kind in kinds)
        # One statement: with one for each row, this thread would queue for the GIL after every row.
        self._db.execute(
            f"""UPDATE work SET {changes} probed = probed OR {probing}, unsaved = 1 FROM json_each(?)
            WHERE work.rowid = CAST(key AS INTEGER)""",
            [json.dumps(learnt)],
        )
        self._db.execute("REPLACE INTO recent SELECT value FROM json_each(?)", [json.dumps(list(learnt))])
        learnt.clear()
        if save:
            self._inventory.save("rowid IN recent")
            self._db.execute("DELETE FROM recent")
            self._saved_at = time.monotonic()


def _each(learn: Callable[[Entry], None]) -> Step:
    def attempt(entry: Entry) -> FileError | None:
        try:
            learn(entry)
        except FileError as error:
            return error
        return None

    return lambda entries: [attempt(entry) for entry in entries]
