"""The exact L2: every line in a set-associative cache.

Two shortcuts make its cost follow misses rather than accesses. Neither changes a count.

1. Each line is owned by the rectangle that touched it last, and recency is kept per rectangle.
   A rectangle that still owns all its lines hits in constant time.
2. Sets that have had the same history hold the same owners in the same ways, and so drop the same
   way. A strided rectangle crosses many such sets in a row, and only the first needs a search.
"""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import HOST_LINE_BYTES, Record, inlined, prefetch, signed, unsigned
from l2sim.engines.memory.directory import (
    NOBODY,
    Directory,
    enter,
    find,
    hash_below,
    lines_of_row,
    missed,
    remove,
    write_back,
)
from l2sim.engines.memory.interface import CLEAN, WRITERS, Lookup, Request
from l2sim.engines.tally import integer_columns
from l2sim.hardware.soc import MAX_WAYS, Soc
from l2sim.program.program import Table
from l2sim.workload import Ints

_LRU, _FIFO, _RANDOM = range(3)
_ABSENT = -1
_PREFETCHED_ROWS = 1024
_OWN_FETCH = -1

_WAY = np.dtype([("line", "u4"), ("owner", "u4")])
_WAY_BYTES = _WAY.itemsize
# Kept only for the lines of a mixed entry, which may have come from other entries.
_PAST = np.dtype([("ready_tick", "i8"), ("writer", "i8")])
_STATE = integer_columns("sets", "ways", "replacement", "hashed", "seed", "clock", "histories")


class LineCache(NamedTuple):
    directory: Directory
    state: Table
    ways: Table  # sets x ways, flat
    pasts: Table  # likewise
    stamps: Ints  # by entry; a line was last used at its owner's stamp plus its own number
    history: Ints  # by set. LRU: equal for sets with equal histories. Otherwise: fills so far.

    @property
    def written_back(self) -> Ints:
        return self.directory.written_back

    def resident_lines(self) -> tuple[Ints, Ints]:
        entries = self.directory.used_entries()
        return entries["address"], entries["resident"]

    def dirty_lines(self) -> Ints:
        entries = self.directory.used_entries()
        lines = np.bincount(entries["writer"], entries["resident"], WRITERS)
        inherits = entries["mixed"] & (entries["writer"] == CLEAN) & (entries["resident"] > 0)
        if inherits.any():
            lines += np.bincount(self.pasts["writer"][inherits[self.ways["owner"]]], minlength=WRITERS)
        return lines.astype(np.int64)


def new_line_cache(directory: Directory, soc: Soc, ways: int) -> LineCache:
    replacement = {"lru": _LRU, "fifo": _FIFO, "random": _RANDOM}[soc.l2_replacement]
    sets = soc.l2_sets
    state = np.array([(sets, ways, replacement, soc.l2_index == "hashed", soc.seed, 1, 0)], _STATE)
    stamps, history = np.zeros(len(directory.entries), np.int64), np.zeros(sets, np.int64)
    held, pasts = np.zeros(sets * ways, _WAY), np.zeros(sets * ways, _PAST)
    return LineCache(directory, state, held, pasts, stamps, history)


@inlined
def access_lines(cache: LineCache, request: Request) -> Lookup:
    directory = cache.directory
    known = signed(find(directory, request))
    entry = directory.entries[unsigned(known)]
    if known != NOBODY and entry.resident == entry.lines:
        if request.writer != CLEAN:
            entry.writer = request.writer
        _stamp(cache, known, request)
        return Lookup(entry.lines, 0, 0, entry.ready_tick, 0)

    may_hit = known != NOBODY or not (request.exclusive and request.allocates)
    mixed = not request.exclusive or (known != NOBODY and (entry.mixed or entry.writer != CLEAN))
    index = enter(directory, request)
    entry = directory.entries[index]
    entry.mixed = mixed
    entry.resident = 1  # keeps the entry alive if it evicts its own first lines
    _stamp(cache, index, request)
    if may_hit or cache.state[0].hashed:
        _prefetch_sets(cache, request)
    hits = 0
    if may_hit or cache.state[0].replacement != _LRU:
        hits = _touch_each_line(cache, request, index)
    else:
        _fill_absent_lines(cache, request, index)
    lookup = missed(directory, hits, entry.lines - hits, entry.ready_tick)
    _release(directory, index, 1)
    return lookup


@inlined
def _stamp(cache: LineCache, index: int, request: Request) -> None:
    state, line_shift = cache.state[0], cache.directory.pool[0].line_shift
    first_line, end = request.address >> line_shift, lines_of_row(request, request.rows - 1, line_shift, 0)[1]
    cache.stamps[unsigned(index)] = state.clock - first_line
    state.clock += end - first_line


@inlined
def _release(directory: Directory, index: int, lines: int) -> None:
    entry = directory.entries[unsigned(index)]
    entry.resident -= lines
    if entry.resident == 0:
        remove(directory, index)


@inlined
def _set_of(state: Record, line: int, previous_line: int, previous_set: int) -> int:
    if state.hashed:
        return hash_below(line, state.sets)
    # Stepping on from the previous line saves most divisions.
    stepped = previous_set + line - previous_line
    return stepped if stepped < state.sets else signed(unsigned(stepped) % unsigned(state.sets))


@inlined
def _prefetch_sets(cache: LineCache, request: Request) -> None:
    """The host's own cache misses would otherwise come one at a time, and dominate."""
    state = cache.state[0]
    end = previous_line = set_index = 0
    for row in range(min(request.rows, _PREFETCHED_ROWS)):
        first, end = lines_of_row(request, row, cache.directory.pool[0].line_shift, end)
        for line in range(first, min(end, first + _PREFETCHED_ROWS)):
            set_index, previous_line = _set_of(state, line, previous_line, set_index), line
            for way in range(0, state.ways, HOST_LINE_BYTES // _WAY_BYTES):
                prefetch(cache.ways, set_index * state.ways + way)


@inlined
def _touch_each_line(cache: LineCache, request: Request, index: int) -> int:
    """The plain way: look for each line in its set. Returns the hits."""
    state, entry = cache.state[0], cache.directory.entries[index]
    hits = end = previous_line = set_index = way = 0
    for row in range(request.rows):
        first, end = lines_of_row(request, row, cache.directory.pool[0].line_shift, end)
        for line in range(first, end):
            set_index, previous_line = _set_of(state, line, previous_line, set_index), line
            entry.lines += 1
            found = _way_holding(cache, set_index, line, way)
            if found == _ABSENT and not request.allocates:
                continue
            way = found if found != _ABSENT else _victim(cache, set_index)
            slot = unsigned(set_index * state.ways + way)
            ready_tick, writer = _past_of(cache, slot)
            if found != _ABSENT:
                hits += 1
                entry.ready_tick = max(entry.ready_tick, ready_tick)
            else:
                write_back(cache.directory, writer, 1)
                ready_tick, writer = _OWN_FETCH, CLEAN
            if entry.mixed:
                cache.pasts[slot].ready_tick, cache.pasts[slot].writer = ready_tick, writer
            if cache.ways[slot].owner != NOBODY:
                _release(cache.directory, cache.ways[slot].owner, 1)
            cache.ways[slot].line, cache.ways[slot].owner = line, index
            entry.resident += 1
            if state.replacement == _LRU:
                state.histories += 1
                cache.history[unsigned(set_index)] = state.histories
    return hits


@inlined
def _fill_absent_lines(cache: LineCache, request: Request, index: int) -> None:
    """The quick way, under LRU, for a rectangle none of whose lines is in the cache."""
    state, directory = cache.state[0], cache.directory
    line_shift, ways = directory.pool[0].line_shift, state.ways
    lines = end = previous_line = set_index = 0
    # A run is a series of sets with one history. They all drop the same way, which has the same owner.
    run_history, new_history, run_start, way, victim = -1, 0, 0, 0, signed(NOBODY)
    for row in range(request.rows):
        first, end = lines_of_row(request, row, line_shift, end)
        for line in range(first, end):
            set_index, previous_line = _set_of(state, line, previous_line, set_index), line
            if cache.history[unsigned(set_index)] != run_history:
                _hand_over(directory, victim, index, lines - run_start)
                run_history, run_start = cache.history[unsigned(set_index)], lines
                state.histories += 1
                new_history = state.histories
                way = _least_recent_way(cache, set_index)
                slot = unsigned(set_index * ways + way)
                victim = signed(cache.ways[slot].owner)
                if directory.entries[victim].mixed and directory.entries[victim].writer == CLEAN:
                    # Such a line's set has a history of its own, so this run is one line long.
                    write_back(directory, cache.pasts[slot].writer, 1)
            filled = cache.ways[unsigned(set_index * ways + way)]
            filled.line, filled.owner = line, index
            cache.history[unsigned(set_index)] = new_history
            lines += 1
    _hand_over(directory, victim, index, lines - run_start)
    directory.entries[index].lines = lines


@inlined
def _hand_over(directory: Directory, victim: int, index: int, lines: int) -> None:
    directory.entries[unsigned(index)].resident += lines
    if victim != NOBODY:
        write_back(directory, directory.entries[unsigned(victim)].writer, lines)
        _release(directory, victim, lines)


@inlined
def _past_of(cache: LineCache, slot: int) -> tuple[int, int]:
    """When the line in this slot arrives, and who dirtied it."""
    owner = cache.directory.entries[cache.ways[slot].owner]
    ready_tick, writer = owner.ready_tick, signed(owner.writer)
    if owner.mixed:
        past = cache.pasts[slot]
        ready_tick = owner.fetched_tick if past.ready_tick == _OWN_FETCH else past.ready_tick
        writer = past.writer if writer == CLEAN else writer
    return ready_tick, writer


@inlined
def _way_holding(cache: LineCache, set_index: int, line: int, likely_way: int) -> int:
    ways = cache.state[0].ways
    likely = cache.ways[unsigned(set_index * ways + likely_way)]
    if likely.line == line and likely.owner != NOBODY:
        return likely_way
    for way in range(ways):
        held = cache.ways[unsigned(set_index * ways + way)]
        if held.line == line and held.owner != NOBODY:
            return way
    return _ABSENT


@inlined
def _victim(cache: LineCache, set_index: int) -> int:
    state = cache.state[0]
    if state.replacement == _LRU:
        return _least_recent_way(cache, set_index)
    fills: int = cache.history[set_index]
    cache.history[set_index] += 1
    if state.replacement == _FIFO or fills < state.ways:
        return fills % state.ways  # type: ignore[no-any-return]
    return hash_below((fills * state.sets + set_index) ^ (state.seed << 32), state.ways)


@inlined
def _least_recent_way(cache: LineCache, set_index: int) -> int:
    """An empty way has stamp 0 and line 0, so it goes first."""
    ways = unsigned(cache.state[0].ways)
    first = unsigned(set_index) * ways
    oldest = 2**63 - 1
    for way in range(ways):
        held = cache.ways[first + way]
        # With the way in the low bits this needs no branch; which way is oldest cannot be predicted.
        oldest = min(oldest, (cache.stamps[held.owner] + held.line) * MAX_WAYS + signed(way))
    return oldest & (MAX_WAYS - 1)
