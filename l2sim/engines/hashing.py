"""Integer hashes, so that every result repeats on every machine."""

import numpy as np

from l2sim.engines.compiling import inlined

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIXER = np.uint64(0xD6E8FEB86659FD93)
_HALF = np.uint64(32)


@inlined
def hash_below(key: int, bound: int) -> int:
    """A well-mixed number in [0, bound), for a bound of at most 2^32."""
    mixed = np.uint64(key) * _GOLDEN
    mixed = (mixed ^ (mixed >> _HALF)) * _MIXER
    return np.int64((mixed >> _HALF) * np.uint64(bound) >> _HALF)  # type: ignore[return-value]
