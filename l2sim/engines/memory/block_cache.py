"""The quick L2: one LRU stack in which a whole transfer is one entry, whatever its number of lines.

Take an L2 of 8 lines under a modulo index, and three transfers A, B and C of 3 lines each:

    Read   Hits   Misses   The stack afterwards, oldest first
    A      0      3        A
    B      0      3        A B
    A      3      0        B A
    C      0      3        A C      Nine lines do not fit, so all of B leaves.
    B      0      3        C B

An entry's *age* is the lines of all the entries from it to the newest, itself included. In the table, an
entry leaves once its age exceeds 8. Under a hashed index some sets overflow before others, so an entry loses
its lines in 32 equal parts, one at each of 32 ages (ages.py). With 64 sets of 16 ways, those ages run from
551 to 1,651 lines. A transfer of 64 lines that is read again after 960 others has an age of 1,024. It has
passed 17 of the ages and lost 2 lines at each, so 30 lines hit.

edges.py adds the lines that unaligned neighbours share. tests/test_worked_examples.py checks these numbers.

program/sharing.py lists the cases in which the line cache runs in place of this one.
"""

from typing import Any, NamedTuple

import numpy as np

from l2sim.engines.compiling import inlined, signed, unsigned
from l2sim.engines.memory.ages import ages_of
from l2sim.engines.memory.directory import (
    NO_ENTRY,
    Directory,
    Fields,
    add_entry,
    await_arrival,
    count_lines,
    find_entry,
    finish_access,
    new_directory,
    remove_entry,
    write_back,
)
from l2sim.engines.memory.edges import PARTS, has_edges, part_of_request
from l2sim.engines.memory.interface import CLEAN, WRITERS, Lookup, Request
from l2sim.engines.tally import integer_columns
from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.program import Table

_ENTRY_FIELDS: Fields = [("ages_passed", "u1"), ("older", "u4"), ("newer", "u4"), ("dirty", "i8")]
# Each age is a boundary in the stack. `oldest` is the oldest entry that has not passed it, and `room` is how
# many more lines can be used before that entry does.
_AGE = integer_columns("room", "oldest")


class BlockCache(NamedTuple):
    """The entries of the directory, linked in order of use, and the boundary of each age among them.

    The links form a ring through entry 0, whose `newer` is the oldest entry and whose `older` is the newest.
    """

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
    return BlockCache(directory, np.array([(age, NO_ENTRY) for age in ages], _AGE))


# The SimPy engine shares edges.py, so that module cannot import Numba. Its functions are registered here.
inlined(has_edges)
inlined(part_of_request)


@inlined
def access_block(cache: BlockCache, request: Request) -> Lookup:
    """Look up the request's block, or its three blocks if it has edges, and make each the newest."""
    directory, pool = cache.directory, cache.directory.pool[0]
    split = len(cache.ages) > 1 and has_edges(request, 1 << pool.line_shift)
    hits = misses = ready_tick = pool.arrivals = 0
    for part in range(PARTS if split else 1):
        address, row_bytes, lines = request.address, request.row_bytes, 0
        if split:
            address, row_bytes, lines = part_of_request(request, part, 1 << pool.line_shift)
        index = signed(find_entry(directory, request, address, row_bytes))
        if index == NO_ENTRY:
            lines = lines if split else count_lines(request, pool.line_shift)
            if not (lines and request.allocates):
                misses += lines
                continue
            index = signed(add_entry(directory, request, address, row_bytes))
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
    return finish_access(directory, hits, misses, ready_tick)


@inlined
def _renew(cache: BlockCache, index: int, writer: int) -> None:
    """Refill the entry and make it the newest. It takes room again within each age that it had passed."""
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
    """Return `lines * parts / whole`, rounded to the nearest line."""
    return (2 * lines * parts + whole) // (2 * whole)


@inlined
def _pass_age(cache: BlockCache, age: int) -> None:
    """Move the oldest entry within this age beyond it. It loses one part, and is removed after the last."""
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
        remove_entry(directory, index)


@inlined
def _unlink(cache: BlockCache, index: int) -> None:
    """Take the entry out of the ring, and move on any boundary that points at it."""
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
    ring, entry = entries[NO_ENTRY], entries[unsigned(index)]
    entry.older, entry.newer = ring.older, NO_ENTRY
    entries[ring.older].newer = index
    ring.older = index
    age = 0
    while age < len(cache.ages) and cache.ages[unsigned(age)].oldest == NO_ENTRY:
        cache.ages[unsigned(age)].oldest = index
        age += 1
