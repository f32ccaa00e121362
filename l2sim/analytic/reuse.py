"""Which of a wave's strips miss."""

import numpy as np

from l2sim.analytic.crowding import mean_over_classes, shares_by_class, spread
from l2sim.analytic.records import NEVER, Rules, Walk, Work
from l2sim.analytic.stack import add_lines, add_row, clear, lines_from, missing_share, row_from
from l2sim.engines.compiling import inlined, signed, unsigned


@inlined
def use_strips(walk: Walk, work: Work, count: int, first_stream: int, end_stream: int) -> float:
    """Move the wave's strips of these streams to a new level. Returns the lines that cross memory."""
    state = walk.state[0]
    state.top += 1
    top, used, uncached = state.top, 0, 0.0
    walk.tree[top] = walk.dirty[top] = walk.levels[top].seen = 0
    for place in range(count):
        core = walk.cores[unsigned(walk.wave[unsigned(place)])]
        tile = unsigned(core.tile)
        for stream in range(first_stream, end_stream):
            flow, span = (
                work.flows[unsigned(core.shape), unsigned(stream)],
                work.spans[tile, unsigned(stream)],
            )
            if not flow.allocates:
                uncached += flow.lines
            elif flow.lines:
                for strip in range(span.first, span.end):
                    use = walk.uses[strip]
                    if use.level != top:
                        use.old_level, use.level, use.users, use.leader = use.level, top, 0, place
                        use.begun, use.joined, use.ready = core.start, np.inf, np.inf
                        walk.wave_strips[unsigned(used)] = strip
                        used += 1
                    else:
                        use.joined = min(use.joined, core.start)
                    use.users += 1
    _restack(walk, work.rules, used)
    fetches: bool = work.flows[0, first_stream].fetches
    missing = _count_misses(walk, work.rules, used, fetches)
    if end_stream == work.spans.shape[1]:
        walk.dirty[unsigned(top)] = missing
    return uncached + missing * fetches


@inlined
def _restack(walk: Walk, rules: Rules, used: int) -> None:
    """Find the reuse distances of each level that these strips come from."""
    state, classed = walk.state[0], walk.class_tree.shape[1] > 0
    top, levels, lines = state.top, 0, 0.0
    clear(walk.class_tree[top])
    clear(walk.class_taken[0])
    for place in range(used):
        index = unsigned(walk.wave_strips[unsigned(place)])
        strip, old_level = walk.strips[index], signed(walk.uses[index].old_level)
        period = walk.operands[unsigned(strip.operand)].period
        lines += strip.lines
        spread(walk.class_taken, 0, strip, period)
        if old_level == NEVER:
            continue
        level = walk.levels[unsigned(old_level)]
        if level.seen != top:
            walk.wave_levels[unsigned(levels)] = old_level
            levels += 1
            level.seen, level.place, level.taken = top, levels, 0
            level.at_start = lines_from(walk.tree, old_level, top)
            if classed:
                row_from(walk.class_tree, old_level, top, walk.class_missing[levels])
                clear(walk.class_taken[levels])
        level.taken += strip.lines
        spread(walk.class_taken, level.place, strip, period)
    for place in range(levels + 1):
        changed, sign = (walk.wave_levels[place - 1], -1.0) if place else (top, 1.0)
        add_lines(walk.tree, changed, -walk.levels[changed].taken if place else lines)
        add_row(walk.class_tree, changed, walk.class_taken[place], sign)
    for place in range(levels):
        old_level = walk.wave_levels[place]
        level = walk.levels[old_level]
        level.at_end = lines_from(walk.tree, old_level + 1, top)
        if classed:
            row_from(walk.class_tree, old_level + 1, top, walk.class_taken[place + 1])
            level.missing = shares_by_class(
                level, walk.class_missing[place + 1], walk.class_taken[place + 1], rules
            )
        else:
            level.missing = missing_share(level.at_start, level.at_end, rules.capacity, rules)
    if top % 2 == 0:
        state.wave_lines = max(state.wave_lines, lines_from(walk.tree, top - 1, top))


@inlined
def _count_misses(walk: Walk, rules: Rules, used: int, fetches: bool) -> float:
    missing = 0.0
    for place in range(used):
        index = unsigned(walk.wave_strips[unsigned(place)])
        use, strip = walk.uses[index], walk.strips[index]
        level, operand = walk.levels[unsigned(use.old_level)], walk.operands[unsigned(strip.operand)]
        use.missing = 1.0 if use.old_level == NEVER else level.missing
        if use.old_level != NEVER and strip.width < operand.period and 0 < level.missing < 1:
            use.missing = mean_over_classes(walk.class_missing[level.place], strip, operand.period)
        missing += strip.lines * use.missing
        if use.old_level == NEVER:
            operand.compulsory += strip.lines * fetches
        elif fetches:
            operand.working_set = max(operand.working_set, level.at_start, level.at_end)
            for size in range(len(walk.capacities)):
                share = missing_share(level.at_start, level.at_end, walk.capacities[size], rules)
                walk.curve[size, strip.operand] += strip.lines * share
    return missing


@inlined
def write_backs(walk: Walk, capacity: float) -> float:
    """The dirty lines that this wave pushed out of L2."""
    state, lines = walk.state[0], 0.0
    while state.cleaned < state.top:
        level = state.cleaned + 2
        room = capacity - lines_from(walk.tree, level + 1, state.top)
        kept = min(walk.dirty[level], max(room, 0.0))
        lines += walk.dirty[level] - kept
        walk.dirty[level] = kept
        if room > 0:
            break
        state.cleaned = level
    return lines
