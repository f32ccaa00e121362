"""Adds sectors to the line cache. All the lines of a group then have the same sectors valid and dirty."""

from l2sim.engines.compiling import Record, inlined, signed, unsigned
from l2sim.engines.memory.directory import NO_ENTRY, Directory, Fields, count_bits, sectors_between
from l2sim.engines.memory.groups import NO_GROUP, Access, Groups, child_of, has_holder, move_line
from l2sim.engines.memory.interface import CLEAN
from l2sim.engines.memory.sets import has_line, replace_line
from l2sim.program.program import Table

_AWAITED = -1  # This is the `ready_tick` of sectors that the last access filled, until their time is known.

SECTOR_FIELDS: Fields = [
    # The `latest` sectors to be filled arrive at `ready_tick`, and the others by `earlier_tick`.
    ("earlier_tick", "i8"),
    *((name, "u4") for name in ("valid", "dirty", "latest")),  # These have a bit for each sector.
    ("next_awaited", "u4"),
    # The group is on the list of those that await their time. It may have been freed and used again since it
    # was put there.
    ("listed", "?"),
]


@inlined
def take_sectors(groups: Groups, directory: Directory, access: Access, visit: Record, way: Record) -> int:
    """Give the access its sectors of a line, which is in this way or is to be put there. Count the misses."""
    entry = directory.entries[unsigned(access.holder)]
    requested = _requested_sectors(directory, entry, signed(visit.line))
    if not has_line(way, visit.line):
        if not access.allocates:
            return count_bits(requested)
        replace_line(visit, way)
    group = groups.table[way.group]
    present, absent = requested & group.valid, requested & ~signed(group.valid)
    held = has_holder(group, access.holder)
    if present & group.latest:
        entry.ready_tick = max(entry.ready_tick, group.ready_tick)
    if present & ~signed(group.latest):
        entry.ready_tick = max(entry.ready_tick, group.earlier_tick)
    if absent or not held or access.writer != CLEAN:
        shares = access.shares and not held
        number = child_of(groups, entry, access, signed(way.group), requested, shares)
        if groups.table[unsigned(number)].resident == 0:
            _inherit(groups, directory.entries, access, group, number)
        move_line(groups, directory, entry, way, number, shares)
    return count_bits(absent)


@inlined
def _requested_sectors(directory: Directory, entry: Record, line: int) -> int:
    """Return a bit for each sector of this line that any row of the rectangle touches."""
    line_shift, end = directory.pool[0].line_shift, entry.address + (entry.rows - 1) * entry.pitch_bytes
    if entry.rows == 1 or entry.row_bytes >= entry.pitch_bytes:
        return sectors_between(directory, line, entry.address, end + entry.row_bytes)
    past = (line << line_shift) - entry.address - entry.row_bytes + entry.pitch_bytes
    start, requested = entry.address + max(past, 0) // entry.pitch_bytes * entry.pitch_bytes, 0
    while start <= end and start >> line_shift <= line:
        requested |= sectors_between(directory, line, start, start + entry.row_bytes)
        start += entry.pitch_bytes
    return requested


@inlined
def _inherit(groups: Groups, entries: Table, access: Access, parent: Record, number: int) -> None:
    """Give a new child its parent's sectors, together with those that the access fills and writes."""
    child, empty = groups.table[unsigned(number)], groups.table[NO_GROUP]
    child.valid, child.dirty, child.latest = parent.valid, parent.dirty, parent.latest
    child.earlier_tick, absent = parent.earlier_tick, child.requested_sectors & ~signed(parent.valid)
    if absent and access.allocates:
        child.valid, child.latest = child.valid | absent, absent
        child.earlier_tick, child.ready_tick = max(parent.earlier_tick, parent.ready_tick), _AWAITED
        if not child.listed:
            child.listed, child.next_awaited, empty.next_awaited = True, empty.next_awaited, number
        _delay_holders(entries, child)
    if access.writer != CLEAN:
        child.dirty |= child.requested_sectors & child.valid
    child.dirty_count = count_bits(signed(child.dirty))


@inlined
def _delay_holders(entries: Table, child: Record) -> None:
    """Pass on to the child's holders that a fill has given all its older sectors one time of arrival."""
    if child.requested_sectors != child.latest:
        filler = entries[child.holders[0]]
        filler.later_tick = max(filler.later_tick, child.earlier_tick)
    rank = 1
    while child.holders[unsigned(rank)] != NO_ENTRY:
        holder = entries[child.holders[unsigned(rank)]]
        holder.ready_tick, rank = max(holder.ready_tick, child.earlier_tick), rank + 1


@inlined
def note_sector_arrivals(groups: Groups, tick: int) -> None:
    """Give this tick to the groups that await their time. Their list starts at the row of NO_GROUP."""
    empty = groups.table[NO_GROUP]
    while empty.next_awaited != NO_GROUP:
        group = groups.table[empty.next_awaited]
        empty.next_awaited, group.listed = group.next_awaited, False
        if group.ready_tick == _AWAITED:
            group.ready_tick = tick
