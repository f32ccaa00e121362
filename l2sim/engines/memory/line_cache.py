"""The exact L2: every line in a set-associative cache.

Its cost follows misses rather than accesses, under any index. Recency is kept by rectangle (groups.py). So
one that still holds all its lines hits in constant time, and one that has lost some visits only those
(marks.py). Neither shortcut changes a count.
"""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, inlined, inlined_by_type, signed, unsigned
from l2sim.engines.memory.directory import (
    NOBODY,
    Directory,
    Fields,
    await_arrival,
    count_lines,
    enter,
    find,
    lines_of_row,
    missed,
    new_directory,
    write_back,
)
from l2sim.engines.memory.groups import (
    Access,
    Groups,
    child_of,
    holds,
    leave,
    move,
    new_group,
    new_groups,
    release,
    shrink,
)
from l2sim.engines.memory.interface import CLEAN, WRITERS, Lookup, Request
from l2sim.engines.memory.marks import MARK_FIELDS, clear_marks, keeps_marks, lay_out_places, list_marked
from l2sim.engines.memory.sectors import SECTOR_FIELDS, note_sector_arrivals, take_sectors
from l2sim.engines.memory.sets import (
    Sets,
    has,
    insert_visit,
    list_rows,
    new_sets,
    replace_line,
    scan_sets,
    scan_stands,
    search,
    way_of,
)
from l2sim.engines.tally import integer_columns
from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.program import Table

_MAX_SHARING_ENTRIES = 2**17  # after so many, a line has one holder, which bounds the directory
_MARKS_PER_VISIT = 4  # so many cost the host as much

_ENTRY_FIELDS: Fields = [
    ("marked", "?"),  # its marks show every line that it lacks
    ("mixed", "?"),  # its lines may have histories of their own; otherwise they are one group
    ("lacking", "?"),  # its last access missed without allocating
    ("group", "u4"),  # of the lines that it fetched last
    ("resident", "i8"),
    ("stamp", "i8"),  # its lines were last used at this plus their own numbers
    ("count", "i8"),  # its lines or sectors, as the cache counts
    ("later_tick", "i8"),  # what `ready_tick` must be at least, once its current access has ended
    *MARK_FIELDS,
]
# Marks are kept only while they pay. `credit` is the visits that they could lately have saved, less their
# cost. `arriving` is the group that the last access fetched.
_STATE = integer_columns("clock", "credit", "arriving", "sharing_entries")


class LineCache(NamedTuple):
    directory: Directory
    groups: Groups
    sets: Sets
    state: Table

    @property
    def written_back(self) -> Ints:
        return self.directory.written_back

    def resident_lines(self) -> tuple[Ints, Ints]:
        groups = self.groups.used()
        return self.directory.entries["address"][groups["holders"][:, 0]], groups["resident"]

    def dirty_lines(self) -> Ints:
        groups = self.groups.used()
        dirty = groups["resident"] * groups["dirty_count"]
        return np.bincount(groups["writer"], dirty, WRITERS).astype(np.int64)


class SectoredCache(LineCache):
    """It counts sectors. Being a type of its own, it is compiled only for those who need it."""


def new_line_cache(soc: Soc, ways: int, typical_lines: int, sectored: bool) -> LineCache:
    lines, sets = soc.l2_sets * ways, new_sets(soc, ways)
    sharing = min(lines, _MAX_SHARING_ENTRIES)
    directory = new_directory(soc, lines + sharing, typical_lines, _ENTRY_FIELDS, sectored)
    # A victim's group outlives it until the end of a pass.
    groups = new_groups(lines + len(sets.visits) + 2, SECTOR_FIELDS if sectored else [])
    state = np.array([(1, 0, 0, sharing)], _STATE)
    return (SectoredCache if sectored else LineCache)(directory, groups, sets, state)


@inlined
def access_lines(cache: LineCache, request: Request) -> Lookup:
    directory, state, visits = cache.directory, cache.state[0], cache.sets.visits
    line_shift = directory.pool[0].line_shift
    index = signed(find(directory, request, request.address, request.row_bytes))
    first_line, end = request.address >> line_shift, lines_of_row(request, request.rows - 1, line_shift, 0)[1]
    stamp, state.clock = state.clock - first_line, state.clock + end - first_line
    entry = directory.entries[unsigned(index)]
    if index != NOBODY and _is_whole(entry) and (request.writer == CLEAN or request.writer == entry.writer):
        entry.stamp = stamp
        return Lookup(entry.count, 0, 0, entry.ready_tick, 0)

    access = _begin(cache, request, index if index != NOBODY else _enter(cache, request, stamp), stamp)
    misses = row = line = 0
    while row < request.rows:
        if access.visits_all:
            count, row, line = list_rows(request, line_shift, visits, row, line)
        else:
            count, row = list_marked(entry, line_shift, visits), request.rows
        scan_sets(cache.sets, cache.groups.stamps, count)
        count, absent = _take_each(cache, access, count)
        _evict_victims(cache, count)
        misses += absent
    return _end(cache, access, misses)


@inlined
def _is_whole(entry: Record) -> bool:
    return entry.resident == entry.lines and not entry.lacking


@inlined
def _enter(cache: LineCache, request: Request, stamp: int) -> int:
    pool = cache.directory.pool[0]
    index = signed(enter(cache.directory, request, request.address, request.row_bytes))
    entry = cache.directory.entries[unsigned(index)]
    sectored = pool.count_shift < pool.line_shift
    entry.lines = count_lines(request, pool.line_shift)
    entry.count = count_lines(request, pool.count_shift) if sectored else entry.lines
    entry.mixed = sectored or not request.exclusive
    entry.stamp, entry.marked = stamp, False
    lay_out_places(entry, pool.line_shift)
    return index


@inlined
def _begin(cache: LineCache, request: Request, index: int, stamp: int) -> Access:
    state, pool, entry = cache.state[0], cache.directory.pool[0], cache.directory.entries[unsigned(index)]
    _note_arrivals(cache, pool.arrival_tick)
    reads = request.writer == CLEAN
    if entry.resident < entry.lines:
        state.credit = min(state.credit + entry.resident * _MARKS_PER_VISIT, len(cache.sets.ways))
    # Its time of arrival may be that of a line that it has lost. That matters only while it lies ahead.
    visits_all = not (reads and entry.marked) or (entry.mixed and entry.ready_tick > request.tick)
    if visits_all:
        entry.ready_tick = 0
    if entry.mixed or not (reads and entry.resident):
        entry.group = new_group(cache.groups, index, stamp, request.writer)
    # Both must last, even if the access evicts its own first lines.
    entry.resident += 1
    cache.groups.table[entry.group].resident += 1
    shares = reads and pool.used <= state.sharing_entries
    access = Access(index, entry.stamp, state.clock, request.writer, request.allocates, visits_all, shares)
    entry.stamp, entry.later_tick, pool.arrivals, pool.arrival_tick = stamp, 0, 0, 0
    await_arrival(cache.directory, index)
    return access


@inlined
def _end(cache: LineCache, access: Access, misses: int) -> Lookup:
    state, entry = cache.state[0], cache.directory.entries[unsigned(access.holder)]
    ready_tick = entry.ready_tick if misses < entry.count else 0
    # Lines that are always read together share one time of arrival, that of the last of them.
    cache.groups.table[entry.group].ready_tick = 0 if entry.mixed else ready_tick
    cache.groups.stamps[entry.group], state.arriving = entry.stamp, entry.group
    entry.ready_tick, entry.writer = max(ready_tick, entry.later_tick), access.writer
    entry.mixed, entry.lacking = entry.mixed or access.writer != CLEAN, misses and not access.allocates
    shrink(cache.groups, signed(entry.group))
    release(cache.directory, access.holder)
    state.credit = max(state.credit - misses, 0)
    entry.marked = _is_whole(entry) and state.credit > 0 and keeps_marks(entry)
    clear_marks(entry)
    return missed(cache.directory, entry.count - misses, misses, ready_tick)


@inlined
def _take_each(cache: LineCache, access: Access, count: int) -> tuple[int, int]:
    """Hit or fill each visit's line in turn. Returns how many visits that came to, and the misses."""
    sets, groups, entries = cache.sets, cache.groups, cache.directory.entries
    place = misses = 0
    while place < count:
        visit = sets.visits[unsigned(place)]
        if not scan_stands(sets, groups, entries, visit):
            search(sets, groups, entries, access, visit)
            victim = way_of(sets, visit)
            # It may evict a line of its own that it has yet to reach, and must then visit that too.
            ahead = victim.line > visit.line and holds(groups.table[victim.group], access.holder)
            if ahead and not access.visits_all:
                insert_visit(sets.visits, place, count, signed(victim.line))
                count += 1
        visit.group, place = NOBODY, place + 1
        misses += _take(cache, access, visit, way_of(sets, visit))
    return count, misses


@inlined
def _evict_victims(cache: LineCache, count: int) -> None:
    for place in range(count):
        victim = cache.sets.visits[unsigned(place)]
        if victim.group != NOBODY:
            group = cache.groups.table[victim.group]
            write_back(cache.directory, signed(group.writer), signed(group.dirty_count))
            leave(cache.groups, cache.directory, signed(victim.group), signed(victim.line), 0)


def _take_line(cache: LineCache, access: Access, visit: Record, way: Record) -> int:
    """Give the access a line, which has this way or is to have it. Returns 1 if it misses."""
    groups, entry = cache.groups, cache.directory.entries[unsigned(access.holder)]
    if not has(way, visit.line):
        if access.allocates:
            replace_line(visit, way)
            move(groups, cache.directory, entry, way, signed(entry.group), False)
        return 1
    group = groups.table[way.group]
    entry.ready_tick = max(entry.ready_tick, group.ready_tick)
    if access.writer != CLEAN or not holds(group, access.holder):
        target = signed(entry.group)
        if entry.mixed:
            target = child_of(groups, entry, access, signed(way.group), 1, access.shares)
        move(groups, cache.directory, entry, way, target, access.shares)
    return 0


def _note_line_arrivals(cache: LineCache, tick: int) -> None:
    """The lines that the last access fetched get the tick that the directory has heard since."""
    group = cache.groups.table[unsigned(cache.state[0].arriving)]
    group.ready_tick = max(group.ready_tick, tick)


def _take_sectors(cache: SectoredCache, access: Access, visit: Record, way: Record) -> int:
    return take_sectors(cache.groups, cache.directory, access, visit, way)


def _note_sector_arrivals(cache: SectoredCache, tick: int) -> None:
    note_sector_arrivals(cache.groups, tick)


_take = inlined_by_type({LineCache: _take_line, SectoredCache: _take_sectors})
_note_arrivals = inlined_by_type({LineCache: _note_line_arrivals, SectoredCache: _note_sector_arrivals})
