"""Imported by the fork server, so that no launch has to load the compiled kernels."""

import numpy as np

from torch_dedup.index import DigestCounter, DigestSet

_digests = np.arange(3, dtype=np.uint64)
_set = DigestSet()
_set.insert_until(_digests, 1), _set.insert(_digests), _set.contains(_digests), _set.remove(_digests)
DigestCounter().add(_digests)
