"""The fast L2: a fully associative LRU in which a whole transfer is one entry, counted in lines."""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import inlined, signed, unsigned
from l2sim.engines.memory.directory import (
    NOBODY,
    Directory,
    count_lines,
    enter,
    find,
    missed,
    remove,
    write_back,
)
from l2sim.engines.memory.interface import CLEAN, WRITERS, Lookup, Request
from l2sim.workload import Ints


class BlockCache(NamedTuple):
    """Entries form a ring through entry 0, whose `newer` is the oldest and whose `older` is the newest."""

    directory: Directory
    free_lines: Ints

    @property
    def written_back(self) -> Ints:
        return self.directory.written_back

    def resident_lines(self) -> tuple[Ints, Ints]:
        entries = self.directory.used_entries()
        return entries["address"], entries["resident"]

    def dirty_lines(self) -> Ints:
        entries = self.directory.used_entries()
        return np.bincount(entries["writer"], entries["resident"], WRITERS).astype(np.int64)


def new_block_cache(directory: Directory, capacity_lines: int) -> BlockCache:
    return BlockCache(directory, np.array([capacity_lines], np.int64))


@inlined
def access_block(cache: BlockCache, request: Request) -> Lookup:
    directory = cache.directory
    index = signed(find(directory, request))
    if index != NOBODY:
        entry = directory.entries[unsigned(index)]
        if request.writer != CLEAN:
            entry.writer = request.writer
        _unlink(directory, index)
        _link_as_newest(directory, index)
        return Lookup(entry.lines, 0, 0, entry.ready_tick)

    lines = count_lines(directory, request)
    if not request.allocates:
        return Lookup(0, lines, 0, 0)
    while cache.free_lines[0] < lines and directory.entries[NOBODY].newer != NOBODY:
        _evict_oldest(cache)
    if cache.free_lines[0] < lines:
        # It is larger than the whole cache, so it pushes itself out.
        write_back(directory, request.writer, lines)
        directory.pool[0].arriving = NOBODY
    else:
        index = enter(directory, request)
        directory.entries[index].lines = directory.entries[index].resident = lines
        cache.free_lines[0] -= lines
        _link_as_newest(directory, index)
    return missed(directory, 0, lines, 0)


@inlined
def _evict_oldest(cache: BlockCache) -> None:
    index = cache.directory.entries[NOBODY].newer
    oldest = cache.directory.entries[index]
    cache.free_lines[0] += oldest.lines
    write_back(cache.directory, oldest.writer, oldest.lines)
    _unlink(cache.directory, index)
    remove(cache.directory, index)


@inlined
def _unlink(directory: Directory, index: int) -> None:
    entry = directory.entries[unsigned(index)]
    directory.entries[entry.older].newer = entry.newer
    directory.entries[entry.newer].older = entry.older


@inlined
def _link_as_newest(directory: Directory, index: int) -> None:
    ring, entry = directory.entries[NOBODY], directory.entries[unsigned(index)]
    entry.older, entry.newer = ring.older, NOBODY
    directory.entries[ring.older].newer = index
    ring.older = index
