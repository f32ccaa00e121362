"""Keeps the line cache's recency by rectangle, so that a hit need not visit each line.

A rectangle *holds* the lines that it has used, until they are evicted. A *group* is lines with one history:
the same rectangles hold them, they arrived together, and the same operand dirtied them, or none did. Suppose
that rectangle A reads lines 0 to 3, and then B reads lines 2 to 5. That makes three groups:

    Lines   Holders, the latest first
    0 1     A
    2 3     B A       This is a *child*, which B's access split from A's group.
    4 5     B

A clock counts lines, from 1. So A used its lines at the times 1 to 4, and B used its lines at 5 to 8. One
number, the *stamp*, says all that: a rectangle used line n at its stamp plus n. A's stamp is 1, and B's is 3.

If A is now read again, only its stamp changes, to 9. A line was last used by whichever holder has the latest
stamp. So line 3 was last used at 9 + 3 = 12, and line 4 at 3 + 4 = 7, which makes line 4 the oldest.
tests/test_worked_examples.py checks these numbers.
"""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, inlined, signed, unsigned
from l2sim.engines.memory.directory import NO_ENTRY, Directory, Fields, next_free, remove_entry, sparse_table
from l2sim.engines.memory.marks import mark
from l2sim.engines.tally import integer_columns
from l2sim.problems import Ints
from l2sim.program.program import Table

NO_GROUP = NO_ENTRY  # Group 0 is never handed out. It is the group of an empty way.
# This many holders are enough for unaligned rows of a quarter of a line. One more takes the place of the
# earliest.
_HOLDERS = 6
_CHILDREN = 256

_GROUP: Fields = [
    ("resident", "i8"),  # The group has this many lines.
    # The holders are entries of the directory, the latest first. NO_ENTRY ends the list.
    ("holders", "u4", (_HOLDERS + 1,)),
    ("writer", "u1"),
    ("dirty_count", "u1"),  # Each line has this many dirty sectors, or 1 where the cache counts lines.
    ("ready_tick", "i8"),
    ("split_clock", "i8"),  # For a child, this is the clock of the access that split it off.
    ("parent", "u4"),  # A child's lines came from this group. In a free group, this is the next free one.
    # The access that split off a child asked for these sectors of each of its lines.
    ("requested_sectors", "u4"),
]


class Groups(NamedTuple):
    """All the groups of a line cache.

    Attributes:
        pool: How many rows of `table` have ever been used, and the head of the list of free ones.
        table: A row for each group.
        stamps: For each group, a stamp that is no later than its latest holder's. The scan of a set reads
            these, and sets.py corrects one when that matters.
        children: The groups that were split off lately, by a hash of their parent.
    """

    pool: Table
    table: Table
    stamps: Ints
    children: Table

    def used(self) -> Table:
        return self.table[1 : self.pool["used"][0] + 1]


class Access(NamedTuple):
    """A request that has lines to visit.

    Attributes:
        holder: The request's entry in the directory, which already has the new stamp.
        old_stamp: The stamp that still applies to the lines which the request has not reached.
        clock: The cache's clock, which tells this access from any other.
        visits_all: Whether it visits all its lines, and not only those that its entry has marked.
        shares: Whether the lines that it hits keep their other holders.
    """

    holder: int
    old_stamp: int
    clock: int
    writer: int
    allocates: bool
    visits_all: bool
    shares: bool


def new_groups(most: int, extra_fields: Fields) -> Groups:
    """Return room for `most` groups, none of which is in use."""
    pool = np.zeros(1, integer_columns("used", "free"))
    table = sparse_table(most + 1, _GROUP + extra_fields)
    return Groups(pool, table, np.zeros(most + 1, np.int64), np.zeros(_CHILDREN, np.uint32))


@inlined
def new_group(groups: Groups, holder: int, stamp: int, writer: int) -> int:
    """Return the number of a new group, which has one holder and no lines yet."""
    pool = groups.pool[0]
    number = next_free(pool)
    group = groups.table[unsigned(number)]
    pool.free, group.writer, group.dirty_count = group.parent, writer, 1
    for rank in range(_HOLDERS):
        group.holders[rank] = NO_ENTRY
    group.holders[0], groups.stamps[unsigned(number)] = holder, stamp
    return number


@inlined
def child_of(groups: Groups, entry: Record, access: Access, parent: int, sectors: int, shares: bool) -> int:
    """Return the group for those of the parent's lines from which this access requests these sectors.

    The first such line makes the group, which is then empty. With `shares`, it inherits the parent's holders.
    """
    place = unsigned((parent + 37 * sectors) % _CHILDREN)
    group, child = groups.table[unsigned(parent)], groups.table[groups.children[place]]
    if child.split_clock != access.clock or child.parent != parent or child.requested_sectors != sectors:
        groups.children[place] = new_group(groups, access.holder, entry.stamp, access.writer or group.writer)
        child = groups.table[groups.children[place]]
        child.split_clock, child.parent, child.requested_sectors = access.clock, parent, sectors
        child.ready_tick = group.ready_tick
        for rank in range((_HOLDERS - 1) * shares):
            child.holders[rank + 1] = group.holders[rank]
    return signed(groups.children[place])


@inlined
def move_line(
    groups: Groups, directory: Directory, entry: Record, way: Record, target: int, shares: bool
) -> None:
    """Move the way's line into the group `target`, whose latest holder is `entry`, and out of any old one."""
    old_group, way.group = signed(way.group), target
    entry.resident += 1
    groups.table[unsigned(target)].resident += 1
    if old_group != NO_GROUP:
        leave_group(groups, directory, old_group, signed(way.line), (_HOLDERS - 1) * shares)


@inlined
def leave_group(groups: Groups, directory: Directory, number: int, line: int, rank: int) -> None:
    """Take a line from group `number`, and from its holders from position `rank` of the list on."""
    holders = groups.table[unsigned(number)].holders
    while holders[unsigned(rank)] != NO_ENTRY:
        holder = holders[unsigned(rank)]
        if directory.entries[holder].marked:
            mark(directory.entries[holder], line, directory.pool[0].line_shift)
        release_entry(directory, signed(holder))
        rank += 1
    shrink_group(groups, number)


@inlined
def release_entry(directory: Directory, index: int) -> None:
    """Count one line less for a rectangle, and remove it from the directory if that was its last."""
    entry = directory.entries[unsigned(index)]
    entry.resident -= 1
    if entry.resident == 0:
        remove_entry(directory, index)


@inlined
def shrink_group(groups: Groups, number: int) -> None:
    """Count one line less for a group, and free the group if that was its last."""
    pool, group = groups.pool[0], groups.table[unsigned(number)]
    group.resident -= 1
    if group.resident == 0:
        group.parent, group.split_clock, pool.free = pool.free, 0, number


@inlined
def has_holder(group: Record, index: int) -> bool:
    """Return whether the directory's entry `index` is among the group's holders."""
    rank = 0
    while group.holders[unsigned(rank)] != index and group.holders[unsigned(rank)] != NO_ENTRY:
        rank += 1
    return group.holders[unsigned(rank)] == index  # type: ignore[no-any-return]


@inlined
def latest_stamp(group: Record, entries: Table) -> int:
    """Return the latest stamp of any of the group's holders."""
    stamp: int = entries[group.holders[0]].stamp
    rank = 1
    while group.holders[unsigned(rank)] != NO_ENTRY:
        stamp, rank = max(stamp, entries[group.holders[unsigned(rank)]].stamp), rank + 1
    return stamp
