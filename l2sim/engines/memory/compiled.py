"""The memory system of the event engine. plain.py states the same model, and the two agree exactly."""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, inlined, signed, unsigned
from l2sim.engines.costs import far_share, l2_ticks_per_line, link_ticks_per_line, memory_ticks_per_line
from l2sim.engines.memory.compiled_l2 import CompiledL2, access, new_l2
from l2sim.engines.memory.directory import arrive, count_lines, hash_below, whole_lines
from l2sim.engines.memory.interface import CLEAN, JITTER_LEVELS, Lookup, Request, Service, sectors_per_count
from l2sim.engines.tally import COUNTS
from l2sim.hardware.soc import MAX_CORES, Soc
from l2sim.program.program import CROWDED_OPERANDS, READ, UPDATE, Table

_WAIT, _NO_WAIT, _REFETCH = range(3)

# Something of limited bandwidth, such as memory. It serves whole requests in the order of their arrival.
SERVER = np.dtype([("ticks_per_line", "f8"), ("free_tick", "i8"), ("busy_ticks", "i8")])
_STATE = np.dtype(
    [
        ("memory", SERVER),
        ("l2", SERVER),
        ("link", SERVER),  # between partitions
        ("far_share", "f8"),
        ("lines_per_sector", "f8"),
        ("lines_per_byte", "f8"),
        ("sectors_per_count", "i8"),
        ("copies", "?"),
        ("jitter", "f8"),
        ("merge_lead", "f8"),
        ("seed", "i8"),
        ("merging", "i8"),
        ("writes_allocate", "?"),
        ("writes_fetch", "?"),
    ],
    align=True,
)


class CompiledMemory(NamedTuple):
    l2: CompiledL2
    state: Table
    loads_made: Table  # by core
    counts: Table  # [core, operand]

    @property
    def busy_ticks(self) -> int:
        return int(self.state["memory"]["busy_ticks"][0])


def new_memory(
    soc: Soc, cache: str, ways: int, operands: int, typical_lines: int, script: Table | None = None
) -> CompiledMemory:
    """`typical_lines`, of a transfer, sizes the hash table."""
    l2 = new_l2(soc, cache, ways, typical_lines, script)
    state = np.zeros(1, _STATE)
    state["memory"]["ticks_per_line"] = memory_ticks_per_line(soc)
    state["l2"]["ticks_per_line"] = l2_ticks_per_line(soc)
    state["lines_per_byte"] = 1 / soc.line_size_bytes
    state["link"]["ticks_per_line"], state["far_share"] = link_ticks_per_line(soc), far_share(soc)
    state["lines_per_sector"], state["copies"] = 1 / soc.sectors_per_line, soc.l2_copies > 1
    state["sectors_per_count"] = sectors_per_count(soc, cache)
    state["jitter"], state["seed"], state["merge_lead"] = soc.jitter, soc.seed, soc.merge_lead
    state["merging"] = {"wait": _WAIT, "no-wait": _NO_WAIT, "refetch": _REFETCH}[soc.l2_merging]
    state["writes_allocate"] = soc.l2_write_policy != "around"
    state["writes_fetch"] = soc.l2_write_policy == "fetch"
    return CompiledMemory(l2, state, np.zeros(soc.cores, np.int64), np.zeros((soc.cores, operands), COUNTS))


@inlined
def serve(
    system: CompiledMemory, core: int, item: Record, transfer: Record, address: int, now: int
) -> Service:
    """Start an item's transfer at tick `now`."""
    state, reads = system.state[0], transfer.kind == READ
    allocates = not transfer.bypass and (reads or transfer.kind == UPDATE or state.writes_allocate)
    lookup = _look_up(system, core, now, transfer, address, allocates)
    hits, misses = lookup.hits * state.sectors_per_count, lookup.misses * state.sectors_per_count
    write_backs = lookup.write_backs * state.sectors_per_count
    crossing = lookup.crossing if state.copies and not transfer.bypass else (hits + misses) * state.far_share

    in_flight = reads and lookup.ready_tick > now
    if in_flight and state.merging == _REFETCH:
        hits, misses = 0, hits + misses
    fetches = reads or transfer.kind == UPDATE or (allocates and state.writes_fetch)
    fetched = misses if fetches else 0
    written_through = misses if not (reads or allocates) else 0

    ticks = _copy_ticks(state, item, transfer, fetched * state.lines_per_sector)
    if reads:
        ticks *= _jitter(system, core)
    sectors = fetched + written_through + write_backs + misses * transfer.rewrites
    delivered = carry(state.memory, now, sectors * state.lines_per_sector)
    end = max(now + max(1, signed(ticks)), delivered)
    if lookup.misses and fetches and allocates:
        arrive(system.l2.directory, max(delivered, end - signed(state.merge_lead * transfer.hit_ticks)))
    end = max(end, carry(state.l2, now, transfer.rows * transfer.row_bytes * state.lines_per_byte))
    end = max(end, carry(state.link, now, crossing * state.lines_per_sector))
    if reads and state.merging == _WAIT:
        end = max(end, lookup.ready_tick)

    counts = system.counts[unsigned(core), transfer.operand]
    counts.fetched += fetched
    if reads:
        counts.read_hits += hits
        counts.read_misses += misses
        counts.merged_reads += hits if in_flight else 0
        counts.read_bytes += transfer.rows * transfer.row_bytes
        counts.read_ticks += end - now
    else:
        counts.write_hits += hits
        counts.write_misses += misses
        counts.written_through += written_through
        counts.written_bytes += transfer.rows * transfer.row_bytes
        counts.write_ticks += end - now
    return Service(end, hits, misses, fetched, written_through + write_backs)


@inlined
def _copy_ticks(state: Record, item: Record, transfer: Record, fetched_lines: float) -> float:
    """How long the transfer takes if L2 and memory keep up."""
    sharers = item.sharers[transfer.operand] if transfer.operand < CROWDED_OPERANDS else 1
    ticks: float = max(transfer.hit_ticks, sharers * transfer.ticks_per_sharer)
    if fetched_lines:
        ticks += fetched_lines * transfer.ticks_per_miss
        ticks = max(ticks, transfer.window_ticks + fetched_lines * transfer.window_ticks_per_miss)
        other_panels = max(item.crowd / max(sharers, 1) - 1, 0.0)
        ticks += other_panels * transfer.queueing * fetched_lines * state.memory.ticks_per_line
    return ticks


@inlined
def carry(server: Record, now: int, lines: float) -> int:
    """Queue these lines at a SERVER. Returns when they are through."""
    if lines == 0:
        return now
    ticks = int(lines * server.ticks_per_line + 0.5)
    done: int = max(server.free_tick, now) + ticks
    server.free_tick = done
    server.busy_ticks += ticks
    return done


@inlined
def _look_up(
    system: CompiledMemory, core: int, now: int, transfer: Record, address: int, allocates: bool
) -> Lookup:
    writer = CLEAN if transfer.kind == READ else signed(transfer.operand) + 1
    rows, pitch = transfer.rows, transfer.pitch_bytes
    address, row_bytes = whole_lines(system.l2.directory, address, transfer.row_bytes, pitch)
    request = Request(core, now, address, rows, row_bytes, pitch, writer, allocates, transfer.exclusive)
    if transfer.bypass:
        return Lookup(0, count_lines(request, system.l2.directory.pool[0].count_shift), 0, 0, 0)
    return access(system.l2, request)


@inlined
def _jitter(system: CompiledMemory, core: int) -> float:
    state = system.state[0]
    system.loads_made[unsigned(core)] += 1
    key = (system.loads_made[unsigned(core)] * MAX_CORES + core) ^ (state.seed << 32)
    factor: float = 1 + state.jitter * (hash_below(key, JITTER_LEVELS) * (2 / JITTER_LEVELS) - 1)
    return factor
