"""The memory system in plain Python: the specification of the compiled one, and the place to try a change."""

from typing import Any

import numpy as np

from l2sim.engines.costs import far_share, l2_ticks_per_line, link_ticks_per_line, memory_ticks_per_line
from l2sim.engines.memory.interface import CLEAN, JITTER_LEVELS, L2, Lookup, Request, Service
from l2sim.engines.memory.plain_l2 import lines_of
from l2sim.engines.memory.policies import hash_below
from l2sim.engines.tally import COUNTS
from l2sim.hardware.soc import MAX_CORES, Soc
from l2sim.program.program import CROWDED_OPERANDS, READ, UPDATE, Table

Row = dict[str, Any]  # of a Program's table, with its costs


class Server:
    """Something of limited bandwidth. It serves whole requests in the order of their arrival."""

    def __init__(self, ticks_per_line: float) -> None:
        self._ticks_per_line, self._free_tick, self.busy_ticks = ticks_per_line, 0, 0

    def carry(self, now: int, lines: float) -> int:
        """Returns when these lines are through."""
        if lines == 0:
            return now
        ticks = int(lines * self._ticks_per_line + 0.5)
        self._free_tick = max(self._free_tick, now) + ticks
        self.busy_ticks += ticks
        return self._free_tick


class PlainMemory:
    """An L2 in front of one server for memory. It times each transfer, and counts its sectors."""

    def __init__(self, soc: Soc, l2: L2, sectors_per_count: int, operands: int) -> None:
        self.soc, self.l2, self.counts = soc, l2, np.zeros((soc.cores, operands), COUNTS)
        self._memory, self._l2_ports = Server(memory_ticks_per_line(soc)), Server(l2_ticks_per_line(soc))
        self._link, self._sectors_per_count = Server(link_ticks_per_line(soc)), sectors_per_count
        self._loads_made = [0] * soc.cores

    @property
    def busy_ticks(self) -> int:
        return self._memory.busy_ticks

    def serve(self, core: int, item: Table, transfer: Row, address: int, now: int) -> Service:
        """Start an item's transfer at tick `now`."""
        soc, reads = self.soc, transfer["kind"] == READ
        needs_data = reads or transfer["kind"] == UPDATE
        allocates = not transfer["bypass"] and (needs_data or soc.l2_write_policy != "around")
        fetches = needs_data or (allocates and soc.l2_write_policy == "fetch")
        lookup = self._look_up(core, now, transfer, address, allocates)
        hits, misses, write_backs = (count * self._sectors_per_count for count in lookup[:3])
        ready_tick, copies = lookup.ready_tick, soc.l2_copies > 1 and not transfer["bypass"]
        crossing = lookup.crossing if copies else (hits + misses) * far_share(soc)
        lines_arrive = allocates and fetches and misses > 0

        in_flight = reads and ready_tick > now
        if in_flight and soc.l2_merging == "refetch":
            hits, misses = 0, hits + misses
        fetched = misses if fetches else 0
        written_through = 0 if reads or allocates else misses
        sectors = fetched + written_through + write_backs + misses * transfer["rewrites"]
        delivered = self._memory.carry(now, sectors / soc.sectors_per_line)
        end = max(now + self._copy_ticks(core, item, transfer, fetched), delivered)
        if lines_arrive:
            self.l2.arrive(max(delivered, end - int(soc.merge_lead * transfer["hit_ticks"])))
        size_bytes = transfer["rows"] * transfer["row_bytes"]
        end = max(end, self._l2_ports.carry(now, size_bytes / soc.line_size_bytes))
        end = max(end, self._link.carry(now, crossing / soc.sectors_per_line))
        if in_flight and soc.l2_merging == "wait":
            end = max(end, ready_tick)

        counts = self.counts[core, transfer["operand"]]
        way = "read" if reads else "write"
        counts[f"{way}_hits"] += hits
        counts[f"{way}_misses"] += misses
        counts[f"{way}_ticks"] += end - now
        counts["read_bytes" if reads else "written_bytes"] += size_bytes
        counts["merged_reads"] += hits if in_flight else 0
        counts["fetched"] += fetched
        counts["written_through"] += written_through
        return Service(end, hits, misses, fetched, written_through + write_backs)

    def _look_up(self, core: int, now: int, transfer: Row, address: int, allocates: bool) -> Lookup:
        rectangle = transfer["rows"], transfer["row_bytes"], transfer["pitch_bytes"]
        writer = CLEAN if transfer["kind"] == READ else transfer["operand"] + 1
        request = Request(core, now, address, *rectangle, writer, allocates, transfer["exclusive"])
        if transfer["bypass"]:
            return Lookup(0, len(lines_of(request, self.soc.sector_bytes * self._sectors_per_count)), 0, 0)
        return self.l2.access(request)

    def _copy_ticks(self, core: int, item: Table, transfer: Row, fetched: int) -> int:
        """How long the transfer takes if L2 and memory keep up."""
        sharers = item["sharers"][transfer["operand"]] if transfer["operand"] < CROWDED_OPERANDS else 1
        ticks = max(transfer["hit_ticks"], sharers * transfer["ticks_per_sharer"])
        lines = fetched / self.soc.sectors_per_line
        ticks += lines * transfer["ticks_per_miss"]
        ticks = max(ticks, transfer["window_ticks"] + lines * transfer["window_ticks_per_miss"])
        other_panels = max(int(item["crowd"]) / max(int(sharers), 1) - 1, 0)
        ticks += other_panels * transfer["queueing"] * lines * memory_ticks_per_line(self.soc)
        if transfer["kind"] == READ:
            self._loads_made[core] += 1
            key = (self._loads_made[core] * MAX_CORES + core) ^ (self.soc.seed << 32)
            ticks *= 1 + self.soc.jitter * (hash_below(key, JITTER_LEVELS) * 2 / JITTER_LEVELS - 1)
        return max(1, int(ticks))
