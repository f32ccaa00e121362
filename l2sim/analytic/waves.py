"""The walk over a Plan, one wave of tiles at a time.

A wave is the tiles that run side by side. Reuse distances say which of its strips miss. Of the cores
that share a missing strip, the first to start pays for the misses, and the others cannot overtake it
without paying themselves. Each core keeps its own clock, so a core that has been spared misses leads
a later wave. Memory must keep up with the whole wave.
"""

import numpy as np

from l2sim.analytic.paces import finish_tile
from l2sim.analytic.records import Walk, Work
from l2sim.analytic.reuse import use_strips, write_backs
from l2sim.analytic.sharing import time_loads
from l2sim.engines.compiling import Record, compiled, inlined, unsigned
from l2sim.program.program import NO_ITEM

_PAIRS_PER_CALL = 2**22  # of a tile and a core, so that Ctrl-C stays prompt


@compiled
def run_phase(walk: Walk, work: Work) -> bool:
    """Returns whether the phase has ended. If not, the next call goes on, given two free levels."""
    state, loaded_streams = walk.state[0], work.spans.shape[1] - 1
    if not state.working:
        state.working, state.taken = _deal(walk, work), 0
    pause = state.taken + _PAIRS_PER_CALL // len(walk.cores)
    while state.working:
        if state.top + 2 >= len(walk.tree) or state.taken > pause:
            return False
        count = _form_wave(walk, work, state.working, state.taken)
        state.taken += count
        state.waves += 1
        lines = 0.0
        for first, end in ((0, loaded_streams), (loaded_streams, loaded_streams + 1)):
            lines += use_strips(walk, work, count, first, end)
        lines += write_backs(walk, work.rules.capacity)
        least_ticks = _through_memory(walk, count, lines * work.rules.ticks_per_line)
        least_ticks = max(least_ticks, _through_l2(walk, work, count, lines))
        time_loads(walk, work, count)
        for place in range(count):
            _finish(work, walk.cores[unsigned(walk.wave[place])], walk.wave[place], least_ticks)
        state.working = _retire(walk, work, state.working, state.taken)
    for core in walk.cores:
        state.end = max(state.end, core.store_end)
    return True


@inlined
def _deal(walk: Walk, work: Work) -> int:
    """Chain each core's items, from its `next`. Returns how many cores have any."""
    for core in walk.cores:
        core.next, core.start = NO_ITEM, walk.state[0].end
    for item in range(len(work.successors) - 1, -1, -1):
        core = walk.cores[unsigned(work.core_of_item[unsigned(item)])]
        work.successors[unsigned(item)], core.next = core.next, item
    working = 0
    for index in range(len(walk.cores)):
        walk.wave[working] = index
        working += walk.cores[index].next != NO_ITEM
    return working


@inlined
def _form_wave(walk: Walk, work: Work, working: int, taken: int) -> int:
    """Give a tile to each core that starts before any of those tiles can end. Returns their number."""
    horizon, count = np.inf, 0
    while count < working:
        core = walk.cores[unsigned(walk.wave[unsigned(count)])]
        if core.start >= horizon:
            break
        core.item = taken + count if work.rules.queued else core.next
        core.next = work.successors[unsigned(core.item)]
        core.tile = work.tile_of_item[unsigned(core.item)]
        core.shape = work.shape_of_item[unsigned(core.item)]
        horizon = min(horizon, core.start + work.paces[unsigned(core.shape)].hit_time)
        count += 1
    return count


@inlined
def _retire(walk: Walk, work: Work, working: int, taken: int) -> int:
    """Sort the cores that still have work by their clocks, and return their number."""
    wave, queued, kept = walk.wave, work.rules.queued, 0
    for old_place in range(working):
        index = wave[unsigned(old_place)]
        core = walk.cores[unsigned(index)]
        if queued or core.next != NO_ITEM:
            place = kept
            while place and walk.cores[unsigned(wave[unsigned(place - 1)])].start > core.start:
                wave[unsigned(place)] = wave[unsigned(place - 1)]
                place -= 1
            wave[unsigned(place)] = index
            kept += 1
    return min(kept, len(work.successors) - taken)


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
def _through_l2(walk: Walk, work: Work, count: int, missed_lines: float) -> float:
    """As `_through_memory`, for L2 itself and for the link between its partitions."""
    state, start, l2_ticks, link_ticks = walk.state[0], 0.0, 0.0, missed_lines * work.rules.link_per_miss
    for place in range(count):
        core = walk.cores[unsigned(walk.wave[unsigned(place)])]
        start += core.start / count
        l2_ticks += work.paces[unsigned(core.shape)].bytes * work.rules.l2_per_byte
        link_ticks += work.paces[unsigned(core.shape)].lines * work.rules.link_per_access
    state.l2_free = max(state.l2_free, start) + l2_ticks
    state.link_free = max(state.link_free, start) + link_ticks
    return max(state.l2_free - start if l2_ticks else 0.0, state.link_free - start if link_ticks else 0.0)


@inlined
def _finish(work: Work, core: Record, index: int, least_ticks: float) -> None:
    pace = work.paces[unsigned(core.shape)]
    loaded = max(core.loaded, core.start + least_ticks)
    core.miss_delay += core.alone - core.hitting
    core.wait_delay += core.loaded - core.alone
    core.memory_delay += loaded - core.loaded
    busy = pace.lead + core.hit_ticks + core.lead_misses + core.misses
    # A load that is held up keeps MTE2 busy, except while its only slot is in use.
    held_up = loaded - core.start - pace.computes * (pace.slots == 1)
    core.load_ticks += min(max(busy, held_up) if loaded > core.alone else busy, loaded - core.start)
    core.loaded = loaded
    work.runs[unsigned(index), unsigned(core.shape)] += 1
    finish_tile(core, pace, work.rules)
