"""An LRU stack of waves, which gives reuse distances whatever the size of L2.

Each wave has two levels: one for the strips that it loads, and one above that for the tiles that it
stores. A level holds the lines that have not been used since. All the tiles of a wave move through K
together, so a line that is reused at the start of a tile lies under everything from its own level up,
before this wave. One at the end lies under everything above its level, after this wave. In between,
the distance is a straight line, so part of a strip can hit.
"""

from math import erf, sqrt

from l2sim.engines.compiling import inlined, unsigned
from l2sim.engines.costs import Floats

_PHASES = 4


@inlined
def add_lines(tree: Floats, level: int, lines: float) -> None:
    """`tree` is a Fenwick tree of sums from each level up. Levels count from 1."""
    while level > 0:
        tree[unsigned(level)] += lines
        level &= level - 1


@inlined
def lines_from(tree: Floats, level: int, top: int) -> float:
    lines = 0.0
    while level <= top:
        lines += tree[unsigned(level)]
        level += level & -level
    return lines


@inlined
def missing_share(at_start: float, at_end: float, capacity: float, hashed_ways: int) -> float:
    """The share of a strip that has left L2, from the reuse distances of its two ends."""
    if hashed_ways:
        share = 0.0
        for phase in range(_PHASES):
            distance = at_start + (at_end - at_start) * (phase + 0.5) / _PHASES
            share += _overflows(max(distance, 0.0) / capacity * hashed_ways, hashed_ways) / _PHASES
        return share
    near, far = min(at_start, at_end), max(at_start, at_end)
    if far <= capacity:
        return 0.0
    return 1.0 if near >= capacity else (far - capacity) / (far - near)


@inlined
def _overflows(mean: float, ways: int) -> float:
    """The chance that a Poisson count of other lines fills a set (Wilson and Hilferty's approximation)."""
    deviations = ((mean / ways) ** (1 / 3) - 1 + 1 / (9 * ways)) * 3 * sqrt(ways)
    return 0.5 + 0.5 * erf(deviations / sqrt(2))
