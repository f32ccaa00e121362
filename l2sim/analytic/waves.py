"""The walk over a Plan, one wave of tiles at a time.

A wave is the tiles that run side by side. Reuse distances say which of its strips miss. Of the cores
that share a missing strip, the first to start pays for the misses, and the others cannot overtake it
without paying themselves. Each core keeps its own clock, so a core that has been spared misses leads
a later wave. Memory must keep up with the whole wave.
"""

from typing import NamedTuple

import numpy as np

from l2sim.analytic.pipeline import Misses, finish_tile, load_end
from l2sim.analytic.stack import add_lines, lines_from, missing_share
from l2sim.engines.compiling import Record, compiled, inlined, signed, unsigned
from l2sim.engines.costs import Floats
from l2sim.program.program import Table
from l2sim.workload.arithmetic import Ints

NEVER = 0  # the level of a strip that has not been used
_UNCLAIMED = -1.0
_TINY = 1e-9

USE = np.dtype([("level", "i4"), ("old_level", "i4"), ("missing", "f8"), ("ready", "f8")])
LEVEL = np.dtype([("seen", "i8"), *((name, "f8") for name in ("at_start", "at_end", "taken", "missing"))])
OPERAND = np.dtype([(name, "f8") for name in ("compulsory", "working_set")])
STATE = np.dtype(
    [
        *((name, "i8") for name in ("top", "waves", "hashed_ways", "accumulators", "oldest_dirty")),
        *((name, "f8") for name in ("capacity", "ticks_per_line", "overlap", "unit_flag")),
        *((name, "f8") for name in ("memory_free", "memory_ticks", "wave_lines", "written_back")),
        *((name, "?") for name in ("queued", "waits")),
    ],
    align=True,
)


class Walk(NamedTuple):
    """What lasts from one phase or launch to the next."""

    state: Table
    strips: Table
    uses: Table  # by strip
    tree: Floats
    levels: Table
    dirty: Floats  # by level: the lines that it made dirty
    operands: Table
    capacities: Floats  # of other L2s, in lines
    curve: Floats  # [capacity, operand]: capacity misses
    cores: Table
    wave: Ints  # the cores with work, by their clocks
    wave_strips: Ints
    wave_levels: Ints


class Work(NamedTuple):
    """One phase."""

    core_of_item: Ints
    tile_of_item: Ints
    shape_of_item: Ints
    spans: Table
    paces: Table
    flows: Table
    queue: Ints  # the items, core by core
    runs: Floats  # [core, shape]
    misses: Floats  # [core, stream]
    merged: Floats  # likewise


@compiled
def run_phase(walk: Walk, work: Work) -> None:
    working = _deal(walk, work)
    taken = 0
    while working:
        count = _form_wave(walk, work, working, taken)
        taken += count
        fetched = _use_strips(walk, work, count, 0, work.spans.shape[1] - 1)
        stored = _use_strips(walk, work, count, work.spans.shape[1] - 1, work.spans.shape[1])
        state = walk.state[0]
        state.waves += 1
        memory_ticks = (fetched + stored + _write_backs(walk)) * state.ticks_per_line
        least_ticks = _through_memory(walk, count, memory_ticks)
        for place in range(count):
            _run_tile(walk, work, walk.wave[place], least_ticks)
        working = _retire(walk, work, working, taken)


@inlined
def _deal(walk: Walk, work: Work) -> int:
    """Sort the items by core. Returns how many cores have any."""
    cores = walk.cores
    for core in cores:
        core.end = 0
    for index in work.core_of_item:
        cores[unsigned(index)].end += 1
    working = first = 0
    for index in range(len(cores)):
        core = cores[index]
        walk.wave[working] = index
        working += core.end > 0
        core.next, core.end, first = first, first, first + core.end
    for item in range(len(work.core_of_item)):
        core = cores[unsigned(work.core_of_item[item])]
        work.queue[unsigned(core.end)] = item
        core.end += 1
    return working


@inlined
def _form_wave(walk: Walk, work: Work, working: int, taken: int) -> int:
    """Give a tile to each core that starts before any of those tiles can end. Returns their number."""
    horizon, count = np.inf, 0
    while count < working:
        core = walk.cores[unsigned(walk.wave[unsigned(count)])]
        if core.start >= horizon:
            break
        core.item = taken + count if walk.state[0].queued else work.queue[unsigned(core.next)]
        core.next += 1
        core.shape = work.shape_of_item[unsigned(core.item)]
        pace = work.paces[unsigned(core.shape)]
        horizon = min(horizon, core.start + max(pace.lead + pace.loads, pace.computes))
        count += 1
    return count


@inlined
def _retire(walk: Walk, work: Work, working: int, taken: int) -> int:
    """Sort the cores that still have work by their clocks, and return their number."""
    wave, queued, kept = walk.wave, walk.state[0].queued, 0
    for old_place in range(working):
        index = wave[unsigned(old_place)]
        core = walk.cores[unsigned(index)]
        if queued or core.next < core.end:
            place = kept
            while place and walk.cores[unsigned(wave[unsigned(place - 1)])].start > core.start:
                wave[unsigned(place)] = wave[unsigned(place - 1)]
                place -= 1
            wave[unsigned(place)] = index
            kept += 1
    return min(kept, len(work.queue) - taken)


@inlined
def _use_strips(walk: Walk, work: Work, count: int, first_stream: int, end_stream: int) -> float:
    """Move the wave's strips of these streams to a new level. Returns the lines that cross memory."""
    state = walk.state[0]
    state.top += 1
    top, used, uncached = state.top, 0, 0.0
    for place in range(count):
        core = walk.cores[unsigned(walk.wave[unsigned(place)])]
        tile = unsigned(work.tile_of_item[unsigned(core.item)])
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
                        use.old_level, use.level, use.ready = use.level, top, _UNCLAIMED
                        walk.wave_strips[unsigned(used)] = strip
                        used += 1
    _restack(walk, used)
    fetches = work.flows[0, first_stream].fetches
    missing = _count_misses(walk, used, fetches)
    if end_stream == work.spans.shape[1]:
        walk.dirty[unsigned(top)] = missing
    return uncached + missing * fetches


@inlined
def _restack(walk: Walk, used: int) -> None:
    """Find the reuse distances of each level that these strips come from."""
    state = walk.state[0]
    top, levels, lines = state.top, 0, 0.0
    for place in range(used):
        strip = unsigned(walk.wave_strips[unsigned(place)])
        old_level = walk.uses[strip].old_level
        level = walk.levels[unsigned(old_level)]
        if old_level != NEVER and level.seen != top:
            level.seen, level.taken, level.at_start = top, 0, lines_from(walk.tree, signed(old_level), top)
            walk.wave_levels[unsigned(levels)] = old_level
            levels += 1
        level.taken += walk.strips[strip].lines
        lines += walk.strips[strip].lines
    for place in range(levels):
        add_lines(walk.tree, walk.wave_levels[place], -walk.levels[walk.wave_levels[place]].taken)
    add_lines(walk.tree, top, lines)
    for place in range(levels):
        level = walk.levels[walk.wave_levels[place]]
        level.at_end = lines_from(walk.tree, walk.wave_levels[place] + 1, top)
        level.missing = missing_share(level.at_start, level.at_end, state.capacity, state.hashed_ways)
    if top % 2 == 0:
        state.wave_lines = max(state.wave_lines, lines_from(walk.tree, top - 1, top))


@inlined
def _count_misses(walk: Walk, used: int, fetches: bool) -> float:
    missing = 0.0
    for place in range(used):
        index = unsigned(walk.wave_strips[unsigned(place)])
        use, strip = walk.uses[index], walk.strips[index]
        level, operand = walk.levels[unsigned(use.old_level)], walk.operands[unsigned(strip.operand)]
        use.missing = 1.0 if use.old_level == NEVER else level.missing
        missing += strip.lines * use.missing
        if use.old_level == NEVER:
            operand.compulsory += strip.lines * fetches
        elif fetches:
            operand.working_set = max(operand.working_set, level.at_start, level.at_end)
            for size in range(len(walk.capacities)):
                share = missing_share(
                    level.at_start, level.at_end, walk.capacities[size], walk.state[0].hashed_ways
                )
                walk.curve[size, strip.operand] += strip.lines * share
    return missing


@inlined
def _write_backs(walk: Walk) -> float:
    """The dirty lines that this wave pushed out of L2."""
    state, lines = walk.state[0], 0.0
    while state.oldest_dirty <= state.top:
        dirty = walk.dirty[unsigned(state.oldest_dirty)]
        room = state.capacity - lines_from(walk.tree, state.oldest_dirty + 1, state.top)
        walk.dirty[unsigned(state.oldest_dirty)] = min(dirty, max(room, 0.0))
        lines += dirty - walk.dirty[unsigned(state.oldest_dirty)]
        if room > 0:
            break
        state.oldest_dirty += 2
    return lines


@inlined
def _through_memory(walk: Walk, count: int, ticks: float) -> float:
    """How long memory makes the wave's tiles last. It serves cores in turn, so they keep their offsets."""
    state, start = walk.state[0], 0.0
    for place in range(count):
        start += walk.cores[unsigned(walk.wave[unsigned(place)])].start
    start /= count
    state.memory_free = max(state.memory_free, start) + ticks
    state.memory_ticks += ticks
    return state.memory_free - start  # type: ignore[no-any-return]


@inlined
def _run_tile(walk: Walk, work: Work, index: int, least_ticks: float) -> None:
    core, state = walk.cores[unsigned(index)], walk.state[0]
    pace, tile = work.paces[unsigned(core.shape)], unsigned(work.tile_of_item[unsigned(core.item)])
    streams = work.spans.shape[1]
    lead = own = followed = ready = store = 0.0
    share = whole_share = _TINY
    for stream in range(streams):
        flow, span = work.flows[unsigned(core.shape), unsigned(stream)], work.spans[tile, unsigned(stream)]
        paid = shared = part = 0.0
        if not flow.allocates:
            paid, part = flow.lines, 1.0
        elif flow.lines:
            for strip in range(span.first, span.end):
                use = walk.uses[strip]
                part = max(part, use.missing)
                if use.ready == _UNCLAIMED:
                    paid += walk.strips[strip].lines * use.missing
                    use.ready = np.inf
                elif use.missing:
                    shared += walk.strips[strip].lines * use.missing
                    ready = max(ready, use.ready * (stream < streams - 1))
        work.misses[unsigned(index), unsigned(stream)] += paid
        work.merged[unsigned(index), unsigned(stream)] += shared
        if stream == streams - 1:
            store = paid * flow.ticks_per_miss * flow.fetches
        elif flow.lead:
            lead += paid * flow.ticks_per_miss
        else:
            own += paid * flow.ticks_per_miss
            followed += shared * flow.ticks_per_miss
            share, whole_share = max(share, part * (paid > 0)), max(whole_share, part)

    misses = Misses(lead, own, share)
    hitting = load_end(core, pace, Misses(0.0, 0.0, 1.0))
    alone = load_end(core, pace, misses) if lead + own else hitting
    waiting = alone
    if state.waits and ready > alone:
        waiting = min(ready, load_end(core, pace, Misses(lead, own + followed, whole_share)))
    loaded = max(waiting, core.start + least_ticks)
    for stream in range(streams - 1):
        span = work.spans[tile, unsigned(stream)]
        for strip in range(span.first, span.end):
            if walk.uses[strip].ready != _UNCLAIMED:
                walk.uses[strip].ready = min(walk.uses[strip].ready, loaded)

    core.miss_delay += alone - hitting
    core.wait_delay += waiting - alone
    core.memory_delay += loaded - waiting
    busy = pace.lead + pace.loads + lead + own
    core.load_ticks += busy if loaded == alone else max(busy, loaded - core.start - _idle(core, pace))
    work.runs[unsigned(index), unsigned(core.shape)] += 1
    finish_tile(core, pace, state, misses, loaded, pace.store + store)


@inlined
def _idle(core: Record, pace: Record) -> float:
    """How long MTE2 waits for slots during a tile whose loads set the pace."""
    return pace.computes * (pace.slots == 1)  # type: ignore[no-any-return]
