"""Walks over a Plan, one wave of tiles at a time.

A wave is the tiles that run side by side. Reuse distances say which of its strips miss. Where several cores
share a missing strip, the one in front pays for the misses, and the others cannot overtake it without paying
themselves. Each core keeps its own clock, so a core that has been spared misses leads a later wave. Memory
must keep up with the whole wave.
"""

import numpy as np

from l2sim.engines.analytic.paces import finish_tile, latency_ticks
from l2sim.engines.analytic.records import Walk, Work
from l2sim.engines.analytic.reuse import count_misses, restack, use_strips, write_backs
from l2sim.engines.analytic.sharing import charge_misses, wait_for_fetches, wait_staggered
from l2sim.engines.compiling import Record, compiled, inlined, unsigned
from l2sim.problems import Ints
from l2sim.program.program import NO_ITEM, Table

# A call returns once its tiles times the chip's cores exceed this, so that Ctrl-C stays prompt.
_PAIRS_PER_CALL = 2**22


@compiled
def run_phase(walk: Walk, work: Work) -> bool:
    """Run waves, and return whether the phase has ended.

    If it has not, call again to go on, after making sure that the walk has two free levels.
    """
    state, loaded_streams, staggered = walk.state[0], work.spans.shape[1] - 1, len(work.rotations) > 0
    if not state.working:
        state.working, state.taken = _link_items(walk, work), 0
    pause = state.taken + _PAIRS_PER_CALL // len(walk.cores)
    while state.working:
        if state.top + 2 >= len(walk.tree) or state.taken > pause:
            return False
        count = _form_wave(walk, work, state.working, state.taken)
        state.taken += count
        state.waves += 1
        lines = 0.0
        # The loads and the stores each open a level.
        for first, end in ((0, loaded_streams), (loaded_streams, loaded_streams + 1)):
            used, bypassing_lines = use_strips(walk, work, count, first, end)
            restack(walk, work.rules, used)
            fetches = work.traffic[0, first].fetches
            missing = count_misses(walk, work.rules, used, fetches)
            lines += bypassing_lines + missing * fetches
        walk.dirty[state.top] = missing  # These are the lines that the stores missed.
        lines += write_backs(walk, work.rules.capacity)
        least_ticks = _least_ticks(walk, work, count, lines)
        for place in range(count):
            if charge_misses(walk, work, count, place) and work.rules.waits and not staggered:
                wait_for_fetches(walk, work, place)
        for place in range(count if work.rules.waits and staggered else 0):
            wait_staggered(walk, work, count, place)
        _finish_wave(walk, work, count, least_ticks)
        state.working = _retire(walk, work, state.working, state.taken)
    state.end = max(state.end, state.memory_free)
    for core in walk.cores:
        state.end = max(state.end, core.store_end)
    return True


@inlined
def _link_items(walk: Walk, work: Work) -> int:
    """Link each core's items into a list that starts at its `next`. Return how many cores have any."""
    for core in walk.cores:
        core.next = NO_ITEM
        if work.rules.has_barrier:
            core.start = walk.state[0].end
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
    """Give a tile to each core that starts before any of those tiles can end. Return how many get one."""
    horizon, count, last_rank, in_order = np.inf, 0, 0.0, True
    while count < working:
        core = walk.cores[unsigned(walk.wave[unsigned(count)])]
        if core.start >= horizon:
            break
        core.item = taken + count if work.rules.queued else core.next
        core.next = work.successors[unsigned(core.item)]
        core.tile = work.tile_of_item[unsigned(core.item)]
        core.shape = work.shape_of_item[unsigned(core.item)]
        hit_time = work.paces[unsigned(core.shape)].hit_time
        horizon = min(horizon, core.start + hit_time)
        # The rank says which core is in front halfway, because a quick tile overtakes a slow one.
        core.rank = core.start + hit_time / 2
        last_rank, in_order = core.rank, in_order and core.rank >= last_rank
        count += 1
    if not in_order:
        _sort_by_rank(walk.wave, walk.cores, count)
    return count


@inlined
def _retire(walk: Walk, work: Work, working: int, taken: int) -> int:
    """Drop the cores that have finished, sort the others by their clocks, and return their number."""
    kept = 0
    for place in range(working):
        index = walk.wave[unsigned(place)]
        core = walk.cores[unsigned(index)]
        core.rank, walk.wave[unsigned(kept)] = core.start, index
        kept += work.rules.queued or core.next != NO_ITEM
    _sort_by_rank(walk.wave, walk.cores, kept)
    return min(kept, len(work.successors) - taken)


@inlined
def _sort_by_rank(wave: Ints, cores: Table, count: int) -> None:
    """Put the first `count` of `wave` in order of `rank`. Ties stay as they are."""
    for place in range(1, count):
        index = wave[unsigned(place)]
        rank = cores[unsigned(index)].rank
        while place and cores[unsigned(wave[unsigned(place - 1)])].rank > rank:
            wave[unsigned(place)] = wave[unsigned(place - 1)]
            place -= 1
        wave[unsigned(place)] = index


@inlined
def _least_ticks(walk: Walk, work: Work, count: int, missed_lines: float) -> float:
    """Return the least time that memory, L2 and the link allow the wave's tiles. Cores keep their offsets."""
    state, rules = walk.state[0], work.rules
    start = size_bytes = lines = 0.0
    for place in range(count):
        core = walk.cores[unsigned(walk.wave[unsigned(place)])]
        pace = work.paces[unsigned(core.shape)]
        start, size_bytes, lines = start + core.start, size_bytes + pace.bytes, lines + pace.lines
    start /= count
    memory_ticks, l2_ticks = missed_lines * rules.memory_ticks_per_line, size_bytes * rules.l2_ticks_per_byte
    link_ticks = missed_lines * rules.link_ticks_per_miss + lines * rules.link_ticks_per_access
    state.memory_ticks += memory_ticks
    state.memory_free = max(state.memory_free, start) + memory_ticks
    state.l2_free = max(state.l2_free, start) + l2_ticks
    state.link_free = max(state.link_free, start) + link_ticks
    end: float = max(state.memory_free, state.l2_free * (l2_ticks > 0), state.link_free * (link_ticks > 0))
    return end - start


@inlined
def _finish_wave(walk: Walk, work: Work, count: int, least_ticks: float) -> None:
    """Multiply and store the wave's tiles."""
    for place in range(count):
        index = unsigned(walk.wave[unsigned(place)])
        core = walk.cores[index]
        pace = work.paces[unsigned(core.shape)]
        work.runs[index, unsigned(core.shape)] += 1
        _hold_to_bandwidth(core, pace, least_ticks)
        finish_tile(core, pace, work.rules)


@inlined
def _hold_to_bandwidth(core: Record, pace: Record, least_ticks: float) -> None:
    """Make the tile's loads last at least `least_ticks`, and count its delays."""
    loaded = max(core.loaded, core.start + least_ticks)
    core.miss_delay += core.alone - core.hitting
    core.wait_delay += core.loaded - core.alone
    core.memory_delay += loaded - core.loaded
    busy = pace.lead + pace.loads + core.lead_misses + core.misses
    # A pipe that keeps ahead of the cube runs empty after each panel, and so sees the latency each time.
    busy += pace.panels * latency_ticks(pace, core.share)
    # A load that is held up keeps MTE2 busy, except while its only slot is in use.
    held_up = loaded - core.start - pace.computes * (pace.slots == 1)
    core.load_ticks += min(max(busy, held_up) if loaded > core.alone else busy, loaded - core.start)
    core.loaded = loaded
