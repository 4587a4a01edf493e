"""Signatures of local files that are probably equal.

Comparing bytes is ten times as fast as hashing them, so the files are read in step, and one is hashed on its own only
from where it departs from the others.
"""

from collections.abc import Sequence
from contextlib import suppress

from torch_dedup.files.entry import Entry, FileError
from torch_dedup.files.signatures import PREFIX_BYTES, Hasher, prefix_of
from torch_dedup.files.stores.local import LocalStore

MOST_FILES = 8  # Open at once in one thread.


def read_in_step(
    store: LocalStore, entries: Sequence[Entry], kinds: Sequence[str], *, with_prefixes: bool = False
) -> list[FileError | None]:
    """Learns the signatures of files of one size, and gives each one's error.

    `with_prefixes` learns their prefixes too, and then leaves a file whose prefix none of the others has.
    """
    errors: list[FileError | None] = [None] * len(entries)
    readers = [store.read(entry) for entry in entries]
    # Files that have been equal so far, and the state of their hash.
    groups = [(list(range(len(entries))), Hasher(kinds))]
    while groups:
        members, hasher = groups.pop()
        branches: list[tuple[bytes, list[int]]] = []
        for member in members:
            try:
                chunk = next(readers[member], b"")
                if not chunk:
                    entries[member].learn(hasher.signatures())
                    continue
            except FileError as error:
                errors[member] = error
                continue
            for seen, equal in branches:
                if chunk == seen:
                    equal.append(member)
                    break
            else:
                branches.append((chunk, [member]))
        for chunk, equal in branches:
            if with_prefixes and len(chunk) == PREFIX_BYTES:
                prefix = prefix_of(chunk)
                for member in equal:
                    entries[member].signatures["prefix"] = prefix
                if len(equal) == 1:
                    try:
                        with suppress(StopIteration):
                            readers[equal[0]].send(True)
                    except FileError as error:
                        errors[equal[0]] = error
                    continue
            branch = hasher if equal is branches[-1][1] else hasher.copy()
            branch.update(chunk)
            groups.append((equal, branch))
        with_prefixes = False
    return errors
