"""Who splits a source with whom.

Workers split a source by position, which is only right if they all see the same records in the same order. So each
sends a fingerprint of what it sees, and splits only with those that sent the same. Every group reads all of its
own data, and what several groups have in common is dropped as duplicates.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Share(NamedTuple):
    rank: int
    ranks: int
    worker: int
    workers: int
    group: str = ""  # Names the group, if there are several.


def share_out(fingerprints: Sequence[Sequence[str]]) -> list[list[Share]]:
    """`fingerprints[replica][worker]` to that worker's share."""
    groups = defaultdict(list)
    for replica, seen in enumerate(fingerprints):
        if len(set(seen)) == 1:
            groups[seen[0]].append(replica)
    shares = [[Share(0, 1, 0, 1, each) for each in seen] for seen in fingerprints]
    for fingerprint, replicas in groups.items():
        name = "" if len(replicas) == len(fingerprints) else fingerprint
        for rank, replica in enumerate(replicas):
            workers = len(fingerprints[replica])
            shares[replica] = [Share(rank, len(replicas), worker, workers, name) for worker in range(workers)]
    return shares
