"""An LRU stack of waves, which gives reuse distances whatever the size of L2.

Each wave has two levels: one for the strips that it loads, and one above that for the tiles that it
stores. A level holds the lines that have not been used since. All the tiles of a wave move through K
together, so a line that is reused at the start of a tile lies under everything from its own level up,
before this wave. One at the end lies under everything above its level, after this wave. In between,
the distance is a straight line, so part of a strip can hit.
"""

from math import erf, sqrt

from l2sim.analytic.records import Rules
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
def add_row(tree: Floats, level: int, lines: Floats, sign: float) -> None:
    """`add_lines`, for a tree with a column for each class of sets."""
    while level > 0:
        row = tree[unsigned(level)]
        for column in range(len(lines)):
            row[column] += sign * lines[column]
        level &= level - 1


@inlined
def row_from(tree: Floats, level: int, top: int, lines: Floats) -> None:
    """`lines_from` for each class, into `lines`."""
    clear(lines)
    while level <= top:
        row = tree[unsigned(level)]
        for column in range(len(lines)):
            lines[column] += row[column]
        level += level & -level


@inlined
def clear(row: Floats) -> None:
    for column in range(len(row)):
        row[column] = 0


@inlined
def missing_share(at_start: float, at_end: float, capacity: float, rules: Rules) -> float:
    """The share of a strip that has left L2, from the reuse distances of its two ends."""
    if rules.hashed:
        share = 0.0
        for phase in range(_PHASES):
            distance = at_start + (at_end - at_start) * (phase + 0.5) / _PHASES
            share += _overflows(max(distance, 0.0) / capacity * rules.ways, rules.ways) / _PHASES
        return share
    return modulo_share(at_start, at_end, capacity, capacity / rules.ways)


@inlined
def modulo_share(at_start: float, at_end: float, capacity: float, sets: float) -> float:
    """Sets hold whole lines, so they overflow one by one, over the next way's worth of distance."""
    near, far = min(at_start, at_end) - sets, max(at_start, at_end)
    if far <= capacity:
        return 0.0
    return 1.0 if near >= capacity else (far - capacity) / (far - near)


@inlined
def _overflows(mean: float, ways: int) -> float:
    """The chance that a Poisson count of other lines fills a set (Wilson and Hilferty's approximation)."""
    deviations = ((mean / ways) ** (1 / 3) - 1 + 1 / (9 * ways)) * 3 * sqrt(ways)
    return 0.5 + 0.5 * erf(deviations / sqrt(2))
