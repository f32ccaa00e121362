"""Which rectangles hold each line of the line cache.

A group is lines with one history: the same rectangles hold them, they arrived together, and one operand
dirtied them, or none. A line was last used when the latest of its holders was, so a hit need not visit it.
"""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, inlined, signed, unsigned
from l2sim.engines.memory.directory import NOBODY, Directory, Fields, next_free, remove, sparse_table
from l2sim.engines.memory.marks import mark
from l2sim.engines.tally import integer_columns
from l2sim.problems import Ints
from l2sim.program.program import Table

_HOLDERS = 6  # enough for unaligned rows of a quarter of a line. One more takes the place of the earliest.
_CHILDREN = 256

_GROUP: Fields = [
    ("resident", "i8"),
    ("holders", "u4", (_HOLDERS + 1,)),  # entries of the directory, the latest first, and then NOBODY
    ("writer", "u1"),
    ("dirty_count", "u1"),  # of each line, in what the cache counts
    ("ready_tick", "i8"),
    ("born", "i8"),  # the clock of the access that made it a child
    ("parent", "u4"),  # the group that its lines came from; or the next in the free list
    ("wanted", "u4"),  # what that access wanted of them
]


class Groups(NamedTuple):
    """Group NOBODY has the empty ways."""

    pool: Table
    table: Table
    stamps: Ints  # a line was last used at this plus its own number, unless a holder has a later stamp
    children: Table  # recent ones, by a hash of their parent

    def used(self) -> Table:
        return self.table[1 : self.pool["used"][0] + 1]


class Access(NamedTuple):
    """A request that has lines to visit."""

    holder: int  # its entry of the directory, which already has the new stamp
    old_stamp: int  # which stands for the lines that it has not reached yet
    clock: int
    writer: int
    allocates: bool
    visits_all: bool  # and not only the lines that its entry has marked
    shares: bool  # lines that it hits keep their other holders


def new_groups(most: int, more: Fields) -> Groups:
    """Each gets `more` fields."""
    pool = np.zeros(1, integer_columns("used", "free"))
    table = sparse_table(most + 1, _GROUP + more)
    return Groups(pool, table, np.zeros(most + 1, np.int64), np.zeros(_CHILDREN, np.uint32))


@inlined
def new_group(groups: Groups, holder: int, stamp: int, writer: int) -> int:
    """With no lines yet."""
    pool = groups.pool[0]
    number = next_free(pool)
    group = groups.table[unsigned(number)]
    pool.free, group.writer, group.dirty_count = group.parent, writer, 1
    for rank in range(_HOLDERS):
        group.holders[rank] = NOBODY
    group.holders[0], groups.stamps[unsigned(number)] = holder, stamp
    return number


@inlined
def child_of(groups: Groups, entry: Record, access: Access, parent: int, wanted: int, shares: bool) -> int:
    """The group for those of the parent's lines of which the access wants the same. A new one is empty."""
    place = unsigned((parent + 37 * wanted) % _CHILDREN)
    group, child = groups.table[unsigned(parent)], groups.table[groups.children[place]]
    if child.born != access.clock or child.parent != parent or child.wanted != wanted:
        groups.children[place] = new_group(groups, access.holder, entry.stamp, access.writer or group.writer)
        child = groups.table[groups.children[place]]
        child.born, child.parent, child.wanted = access.clock, parent, wanted
        child.ready_tick = group.ready_tick
        for rank in range((_HOLDERS - 1) * shares):
            child.holders[rank + 1] = group.holders[rank]
    return signed(groups.children[place])


@inlined
def move(groups: Groups, directory: Directory, entry: Record, way: Record, target: int, shares: bool) -> None:
    """A line joins a group whose latest holder is `entry`. Its old group, if it has one, loses it."""
    left, way.group = signed(way.group), target
    entry.resident += 1
    groups.table[unsigned(target)].resident += 1
    if left != NOBODY:
        leave(groups, directory, left, signed(way.line), (_HOLDERS - 1) * shares)


@inlined
def leave(groups: Groups, directory: Directory, number: int, line: int, rank: int) -> None:
    """A group loses a line, and so do its holders from this rank on."""
    holders = groups.table[unsigned(number)].holders
    while holders[unsigned(rank)] != NOBODY:
        holder = holders[unsigned(rank)]
        if directory.entries[holder].marked:
            mark(directory.entries[holder], line, directory.pool[0].line_shift)
        release(directory, signed(holder))
        rank += 1
    shrink(groups, number)


@inlined
def release(directory: Directory, index: int) -> None:
    entry = directory.entries[unsigned(index)]
    entry.resident -= 1
    if entry.resident == 0:
        remove(directory, index)


@inlined
def shrink(groups: Groups, number: int) -> None:
    pool, group = groups.pool[0], groups.table[unsigned(number)]
    group.resident -= 1
    if group.resident == 0:
        group.parent, group.born, pool.free = pool.free, 0, number


@inlined
def holds(group: Record, index: int) -> bool:
    rank = 0
    while group.holders[unsigned(rank)] != index and group.holders[unsigned(rank)] != NOBODY:
        rank += 1
    return group.holders[unsigned(rank)] == index  # type: ignore[no-any-return]


@inlined
def latest_stamp(group: Record, entries: Table) -> int:
    """Of its holders."""
    stamp: int = entries[group.holders[0]].stamp
    rank = 1
    while group.holders[unsigned(rank)] != NOBODY:
        stamp, rank = max(stamp, entries[group.holders[unsigned(rank)]].stamp), rank + 1
    return stamp
