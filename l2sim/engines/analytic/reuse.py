"""Finds which of a wave's strips miss, from their reuse distances.

An LRU stack of waves gives the distances, whatever the size of L2. Each wave puts two *levels* on the stack:
one for the strips that it loads, and one above that for the tiles that it stores. A level holds those of its
lines that have not been used since.

All the tiles of a wave move through K together. So a line that is reused at the start of a tile lies under
everything from its own level up, as the stack was before this wave. A line at the end of the tile lies under
everything above its level, as the stack is after this wave. In between, the distance changes linearly, so
part of a strip can hit.

A modulo index adds conflicts. With 2,048 sets and a pitch of 32 lines, one column of lines falls in only
every 32nd set. That common factor of the pitch and the number of sets is the tensor's *period*. A strip that
is a few such columns crowds into a few *classes* of sets, so each class has its own reuse distances.
"""

from math import erf, sqrt

import numpy as np

from l2sim.engines.analytic.records import NEVER, Rules, Walk, Work
from l2sim.engines.compiling import Record, inlined, signed, unsigned
from l2sim.engines.costs import Floats

_SAMPLES = 4  # Under a hashed index, the distance is sampled at this many points along a strip.


@inlined
def use_strips(walk: Walk, work: Work, count: int, first_stream: int, end_stream: int) -> tuple[int, float]:
    """Open a level for these streams of the wave's `count` tiles, and list the strips that they use.

    Return the number of those strips, and the lines that bypass L2.
    """
    state = walk.state[0]
    state.top += 1
    top, used, bypassing_lines = state.top, 0, 0.0
    walk.tree[top] = walk.dirty[top] = walk.levels[top].seen = 0
    for place in range(count):
        core = walk.cores[unsigned(walk.wave[unsigned(place)])]
        for stream in range(first_stream, end_stream):
            traffic = work.traffic[unsigned(core.shape), unsigned(stream)]
            span = work.spans[unsigned(core.tile), unsigned(stream)]
            if not traffic.allocates:
                bypassing_lines += traffic.lines
            elif traffic.lines and _join(walk.fetches[span.number], span, top, place):
                for strip in range(span.first, span.end):
                    use = walk.uses[strip]
                    if use.level != top:
                        use.old_level, use.level, use.spans = use.level, top, 0
                        walk.wave_strips[unsigned(used)] = strip
                        used += 1
                    use.spans += 1
    return used, bypassing_lines


@inlined
def _join(fetch: Record, span: Record, top: int, place: int) -> bool:
    """Count a core among a span's users. Return whether it is the first in this wave."""
    leads: bool = fetch.level != top
    if leads:
        fetch.level, fetch.leader, fetch.corner, fetch.users, fetch.alike = top, place, span.corner, 0, 0
        fetch.ready = np.inf
    fetch.users += 1
    fetch.alike += span.corner == fetch.corner
    return leads


@inlined
def restack(walk: Walk, rules: Rules, used: int) -> None:
    """Move the used strips to the new level, and find the reuse distances of each level that they leave."""
    state, has_classes = walk.state[0], walk.class_tree.shape[1] > 0
    top, levels, lines = state.top, 0, 0.0
    _clear(walk.class_tree[top])
    _clear(walk.class_taken[0])
    for place in range(used):
        index = unsigned(walk.wave_strips[unsigned(place)])
        strip, old_level = walk.strips[index], signed(walk.uses[index].old_level)
        period = walk.operands[unsigned(strip.operand)].period
        lines += strip.lines
        _spread(walk.class_taken, 0, strip, period)
        if old_level == NEVER:
            continue
        level = walk.levels[unsigned(old_level)]
        if level.seen != top:
            walk.wave_levels[unsigned(levels)] = old_level
            levels += 1
            level.seen, level.place, level.taken = top, levels, 0
            level.at_start = _lines_from(walk.tree, old_level, top)
            if has_classes:
                _row_from(walk.class_tree, old_level, top, walk.class_missing[levels])
                _clear(walk.class_taken[levels])
        level.taken += strip.lines
        _spread(walk.class_taken, level.place, strip, period)
    for place in range(levels + 1):
        changed, sign = (walk.wave_levels[place - 1], -1.0) if place else (top, 1.0)
        _add_lines(walk.tree, changed, -walk.levels[changed].taken if place else lines)
        if has_classes:
            _add_row(walk.class_tree, changed, walk.class_taken[place], sign)
    for place in range(levels):
        old_level = walk.wave_levels[place]
        level = walk.levels[old_level]
        level.at_end = _lines_from(walk.tree, old_level + 1, top)
        if has_classes:
            _row_from(walk.class_tree, old_level + 1, top, walk.class_taken[place + 1])
            level.missing = _shares_by_class(
                level, walk.class_missing[place + 1], walk.class_taken[place + 1], rules
            )
        else:
            level.missing = _missing_share(level.at_start, level.at_end, rules.capacity, rules)
    if top % 2 == 0:
        state.wave_lines = max(state.wave_lines, _lines_from(walk.tree, top - 1, top))


@inlined
def count_misses(walk: Walk, rules: Rules, used: int, fetches: bool) -> float:
    """Return how many lines of the used strips miss, and add them to the counters of their operands."""
    missing = 0.0
    for place in range(used):
        index = unsigned(walk.wave_strips[unsigned(place)])
        use, strip = walk.uses[index], walk.strips[index]
        level, operand = walk.levels[unsigned(use.old_level)], walk.operands[unsigned(strip.operand)]
        use.missing = 1.0 if use.old_level == NEVER else level.missing
        if use.old_level != NEVER and strip.width < operand.period and 0 < level.missing < 1:
            use.missing = _mean_over_classes(walk.class_missing[level.place], strip, operand.period)
        missing += strip.lines * use.missing
        if use.old_level == NEVER:
            operand.compulsory += strip.lines * fetches
        elif fetches:
            operand.working_set = max(operand.working_set, level.at_start, level.at_end)
            for size in range(len(walk.capacities)):
                share = _missing_share(level.at_start, level.at_end, walk.capacities[size], rules)
                walk.curve[size, strip.operand] += strip.lines * share
    return missing


@inlined
def write_backs(walk: Walk, capacity: float) -> float:
    """Return how many dirty lines this wave pushed out of L2."""
    state, lines = walk.state[0], 0.0
    while state.cleaned < state.top:
        level = state.cleaned + 2
        room = capacity - _lines_from(walk.tree, level + 1, state.top)
        kept = min(walk.dirty[level], max(room, 0.0))
        lines += walk.dirty[level] - kept
        walk.dirty[level] = kept
        if room > 0:
            break
        state.cleaned = level
    return lines


@inlined
def _add_lines(tree: Floats, level: int, lines: float) -> None:
    """Add lines to a level. `tree` is a Fenwick tree of sums from each level up, and levels count from 1."""
    while level > 0:
        tree[unsigned(level)] += lines
        level &= level - 1


@inlined
def _lines_from(tree: Floats, level: int, top: int) -> float:
    """Return the lines in the levels from `level` to `top`."""
    lines = 0.0
    while level <= top:
        lines += tree[unsigned(level)]
        level += level & -level
    return lines


@inlined
def _add_row(tree: Floats, level: int, lines: Floats, sign: float) -> None:
    """Do as `_add_lines` does, in a tree with a column for each class of sets."""
    while level > 0:
        row = tree[unsigned(level)]
        for column in range(len(lines)):
            row[column] += sign * lines[column]
        level &= level - 1


@inlined
def _row_from(tree: Floats, level: int, top: int, lines: Floats) -> None:
    """Set `lines` to what `_lines_from` gives for each class of sets."""
    _clear(lines)
    while level <= top:
        row = tree[unsigned(level)]
        for column in range(len(lines)):
            lines[column] += row[column]
        level += level & -level


@inlined
def _clear(row: Floats) -> None:
    for column in range(len(row)):
        row[column] = 0


@inlined
def _missing_share(at_start: float, at_end: float, capacity: float, rules: Rules) -> float:
    """Return the share of a strip that has left L2, given the reuse distances of its two ends."""
    if rules.hashed:
        share = 0.0
        for sample in range(_SAMPLES):
            distance = at_start + (at_end - at_start) * (sample + 0.5) / _SAMPLES
            share += _overflows(max(distance, 0.0) / capacity * rules.ways, rules.ways) / _SAMPLES
        return share
    return _modulo_share(at_start, at_end, capacity, capacity / rules.ways)


@inlined
def _modulo_share(at_start: float, at_end: float, capacity: float, sets: float) -> float:
    """Return `_missing_share` under a modulo index.

    Sets hold whole lines, so they overflow one by one, while the distance exceeds the capacity by up to a
    way.
    """
    near, far = min(at_start, at_end) - sets, max(at_start, at_end)
    if far <= capacity:
        return 0.0
    return 1.0 if near >= capacity else (far - capacity) / (far - near)


@inlined
def _overflows(mean: float, ways: int) -> float:
    """Return the chance that a Poisson count of other lines fills a set, by Wilson and Hilferty's formula."""
    deviations = ((mean / ways) ** (1 / 3) - 1 + 1 / (9 * ways)) * 3 * sqrt(ways)
    return 0.5 + 0.5 * erf(deviations / sqrt(2))


@inlined
def _spread(rows: Floats, row: int, strip: Record, period: int) -> None:
    """Add the strip to its classes, at the size that would fill all of L2 as it fills them."""
    if strip.width < period:
        lines = strip.lines * period / strip.width
        for column in range(strip.column, strip.column + strip.width):
            set_class = signed(unsigned(column) % unsigned(period))
            while set_class < rows.shape[1]:
                rows[unsigned(row), unsigned(set_class)] += lines
                set_class += period


@inlined
def _mean_over_classes(row: Floats, strip: Record, period: int) -> float:
    """Return the mean of `row` over the classes of sets in which the strip lies."""
    total = count = 0.0
    for column in range(strip.column, strip.column + strip.width):
        set_class = signed(unsigned(column) % unsigned(period))
        while set_class < len(row):
            total, count = total + row[unsigned(set_class)], count + 1
            set_class += period
    return total / count


@inlined
def _shares_by_class(level: Record, at_start: Floats, at_end: Floats, rules: Rules) -> float:
    """Overwrite `at_start` with the share of the level that misses in each class, and return its mean."""
    classes, sets = len(at_start), rules.capacity / rules.ways
    start_sum = end_sum = share_sum = 0.0
    for set_class in range(classes):
        start_sum, end_sum = start_sum + at_start[set_class], end_sum + at_end[set_class]
    even_start, even_end = level.at_start - start_sum / classes, level.at_end - end_sum / classes
    for set_class in range(classes):
        at_start[set_class] = _modulo_share(
            even_start + at_start[set_class], even_end + at_end[set_class], rules.capacity, sets
        )
        if at_start[set_class]:
            share_sum += at_start[set_class]
    return share_sum / classes
