"""The fast L2: one LRU stack in which a whole transfer is one entry, counted in lines.

Under a hashed index, ages.py and edges.py refine that.
"""

from typing import Any, NamedTuple

import numpy as np

from l2sim.engines.compiling import inlined, signed, unsigned
from l2sim.engines.memory.ages import ages_of
from l2sim.engines.memory.directory import (
    NOBODY,
    Directory,
    Fields,
    await_arrival,
    count_lines,
    enter,
    find,
    missed,
    new_directory,
    remove,
    write_back,
)
from l2sim.engines.memory.edges import PARTS, has_edges, part_of_request
from l2sim.engines.memory.interface import CLEAN, WRITERS, Lookup, Request
from l2sim.engines.tally import integer_columns
from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.program import Table

_ENTRY_FIELDS: Fields = [("ages_passed", "u1"), ("older", "u4"), ("newer", "u4"), ("dirty", "i8")]
# `room` is the lines that can still be used before the oldest entry within this age, `oldest`, passes it.
_AGE = integer_columns("room", "oldest")


class BlockCache(NamedTuple):
    """Entries form a ring through entry 0, whose `newer` is the oldest and whose `older` is the newest."""

    directory: Directory
    ages: Table

    @property
    def written_back(self) -> Ints:
        return self.directory.written_back

    def resident_lines(self) -> tuple[Ints, Ints]:
        entries = self.directory.used_entries()
        left = len(self.ages) - entries["ages_passed"].astype(np.int64)
        return entries["address"], _part_of(entries["lines"], left, len(self.ages))

    def dirty_lines(self) -> Ints:
        entries = self.directory.used_entries()
        return np.bincount(entries["writer"], entries["dirty"], WRITERS).astype(np.int64)


def new_block_cache(soc: Soc, ways: int, typical_lines: int) -> BlockCache:
    ages = ages_of(soc, ways)
    directory = new_directory(soc, ages[-1], typical_lines, _ENTRY_FIELDS, sectored=False)
    return BlockCache(directory, np.array([(age, NOBODY) for age in ages], _AGE))


inlined(has_edges)
inlined(part_of_request)


@inlined
def access_block(cache: BlockCache, request: Request) -> Lookup:
    directory, pool = cache.directory, cache.directory.pool[0]
    split = len(cache.ages) > 1 and has_edges(request, 1 << pool.line_shift)
    hits = misses = ready_tick = pool.arrivals = 0
    for part in range(PARTS if split else 1):
        address, row_bytes, lines = request.address, request.row_bytes, 0
        if split:
            address, row_bytes, lines = part_of_request(request, part, 1 << pool.line_shift)
        index = signed(find(directory, request, address, row_bytes))
        if index == NOBODY:
            lines = lines if split else count_lines(request, pool.line_shift)
            if not (lines and request.allocates):
                misses += lines
                continue
            index = signed(enter(directory, request, address, row_bytes))
            entry = directory.entries[unsigned(index)]
            entry.lines, entry.dirty, entry.ages_passed = lines, 0, len(cache.ages)
        else:
            _unlink(cache, index)
        entry = directory.entries[unsigned(index)]
        left = len(cache.ages) - entry.ages_passed
        held = _part_of(entry.lines, left, len(cache.ages)) if entry.ages_passed else entry.lines
        hits, misses, ready_tick = hits + held, misses + entry.lines - held, max(ready_tick, entry.ready_tick)
        if held < entry.lines:
            await_arrival(directory, index)
        _renew(cache, index, request.writer)
    return missed(directory, hits, misses, ready_tick)


@inlined
def _renew(cache: BlockCache, index: int, writer: int) -> None:
    """The entry has all its lines again, and takes room within each age that it had passed."""
    entry = cache.directory.entries[unsigned(index)]
    lines, passed, entry.ages_passed = entry.lines, entry.ages_passed, 0
    if writer != CLEAN:
        entry.writer, entry.dirty = writer, lines
    _link_as_newest(cache, index)
    for age in range(passed):
        cache.ages[age].room -= lines
        while cache.ages[age].room < 0:
            _pass_age(cache, age)


@inlined
def _part_of(lines: Any, parts: Any, whole: int) -> Any:
    """To the nearest line."""
    return (2 * lines * parts + whole) // (2 * whole)


@inlined
def _pass_age(cache: BlockCache, age: int) -> None:
    """The oldest entry within this age passes it, and loses its part. After the last age nothing is left."""
    directory, boundary = cache.directory, cache.ages[unsigned(age)]
    index = boundary.oldest
    entry = directory.entries[unsigned(index)]
    boundary.room, boundary.oldest = boundary.room + entry.lines, entry.newer
    entry.ages_passed += 1
    left = len(cache.ages) - entry.ages_passed
    if entry.dirty:
        kept = min(entry.dirty, _part_of(entry.lines, left, len(cache.ages)))
        write_back(directory, signed(entry.writer), entry.dirty - kept)
        entry.dirty = kept
    if left == 0:
        _unlink(cache, index)
        remove(directory, index)


@inlined
def _unlink(cache: BlockCache, index: int) -> None:
    entries = cache.directory.entries
    entry = entries[unsigned(index)]
    entries[entry.older].newer, entries[entry.newer].older = entry.newer, entry.older
    age = signed(entry.ages_passed)
    while age < len(cache.ages) and cache.ages[unsigned(age)].oldest == index:
        cache.ages[unsigned(age)].oldest = entry.newer
        age += 1


@inlined
def _link_as_newest(cache: BlockCache, index: int) -> None:
    entries = cache.directory.entries
    ring, entry = entries[NOBODY], entries[unsigned(index)]
    entry.older, entry.newer = ring.older, NOBODY
    entries[ring.older].newer = index
    ring.older = index
    age = 0
    while age < len(cache.ages) and cache.ages[unsigned(age)].oldest == NOBODY:
        cache.ages[unsigned(age)].oldest = index
        age += 1
