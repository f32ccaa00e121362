"""What the cores share: L2 and memory. Both event engines pass every transfer through `serve`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from l2sim.engines.block_cache import BlockCache, access_block, new_block_cache
from l2sim.engines.compiling import Record, inlined, inlined_by_type, signed, unsigned
from l2sim.engines.costs import TICKS_PER_CYCLE
from l2sim.engines.directory import CLEAN, NOBODY, Outcome, Request, count_lines, new_directory, whole_lines
from l2sim.engines.hashing import hash_below
from l2sim.engines.line_cache import LineCache, access_lines, new_line_cache
from l2sim.hardware.soc import MAX_CORES, Soc
from l2sim.program.program import CROWDED_OPERANDS, READ, UPDATE, Table

Cache = BlockCache | LineCache

_WAIT, _NO_WAIT, _REFETCH = range(3)
_JITTER_LEVELS = 2**16

COUNTS = np.dtype(
    [
        ("read_hits", "i8"),  # in lines, as are the next five
        ("read_misses", "i8"),
        ("merged_reads", "i8"),  # hits that came while their transfer's lines were still in flight
        ("write_hits", "i8"),
        ("write_misses", "i8"),
        ("fetched", "i8"),
        ("written_through", "i8"),
        ("read_bytes", "i8"),
        ("written_bytes", "i8"),
        ("read_ticks", "i8"),
        ("write_ticks", "i8"),
    ]
)
LOG = np.dtype(
    [
        (column, "i8")
        for column in (
            *("core", "operand", "kind", "address", "rows", "row_bytes", "pitch_bytes"),
            *("start_tick", "end_tick", "hits", "misses"),
        )
    ]
)
_MEMORY = np.dtype(
    [
        ("free_tick", "i8"),
        ("busy_ticks", "i8"),
        ("ticks_per_line", "f8"),
        ("jitter", "f8"),
        ("merge_lead", "f8"),
        ("unit_flag_overlap", "f8"),
        ("seed", "i8"),
        ("merging", "i8"),
        ("writes_allocate", "?"),
        ("writes_fetch", "?"),
        ("logged", "i8"),
    ],
    align=True,
)


class Shared(NamedTuple):
    """State that lasts from one phase or launch to the next."""

    cache: Cache
    memory: Table
    loads_made: Table  # by core
    counts: Table  # [core, operand]
    log: Table  # the first transfers, in the order in which they were served


def new_shared(soc: Soc, cache: str, ways: int, operands: int, typical_lines: int, log_size: int) -> Shared:
    capacity_lines = soc.l2_sets * ways
    directory = new_directory(capacity_lines, soc.line_size_bytes, typical_lines)
    l2 = (
        new_block_cache(directory, capacity_lines)
        if cache == "block"
        else new_line_cache(directory, soc, ways)
    )
    memory = np.zeros(1, _MEMORY)
    memory["ticks_per_line"] = soc.line_size_bytes / soc.memory_bytes_per_cycle * TICKS_PER_CYCLE
    memory["jitter"], memory["seed"] = soc.jitter, soc.seed
    memory["unit_flag_overlap"], memory["merge_lead"] = soc.unit_flag_overlap, soc.merge_lead
    memory["merging"] = {"wait": _WAIT, "no-wait": _NO_WAIT, "refetch": _REFETCH}[soc.l2_merging]
    memory["writes_allocate"] = soc.l2_write_policy != "around"
    memory["writes_fetch"] = soc.l2_write_policy == "fetch"
    counts = np.zeros((soc.cores, operands), COUNTS)
    return Shared(l2, memory, np.zeros(soc.cores, np.int64), counts, np.zeros(log_size, LOG))


_ACCESS: dict[type, Callable[..., Outcome]] = {BlockCache: access_block, LineCache: access_lines}
_access = inlined_by_type(_ACCESS)


@inlined
def serve(shared: Shared, core: int, item: Record, transfer: Record, address: int, now: int) -> int:
    """Start an item's transfer at tick `now`. Returns the tick at which it ends, always a later one."""
    memory, directory = shared.memory[0], shared.cache.directory
    counts = shared.counts[unsigned(core), transfer.operand]
    reads = transfer.kind == READ
    allocates = not transfer.bypass and (reads or transfer.kind == UPDATE or memory.writes_allocate)
    outcome = _look_up(shared, transfer, address, allocates)
    hits, misses = outcome.hits, outcome.misses

    in_flight = reads and outcome.ready_tick > now
    if in_flight and memory.merging == _REFETCH:
        hits, misses = 0, hits + misses
    fetches = reads or transfer.kind == UPDATE or (allocates and memory.writes_fetch)
    fetched = misses if fetches else 0
    written_through = misses if not (reads or allocates) else 0

    sharers = item.sharers[transfer.operand] if transfer.operand < CROWDED_OPERANDS else 1
    ticks = max(transfer.hit_ticks, sharers * transfer.ticks_per_sharer) + fetched * transfer.ticks_per_miss
    if reads:
        ticks *= _jitter(shared, core)
    delivered = _through_memory(
        memory, now, fetched + written_through + directory.pool[0].pending_write_backs
    )
    end = max(now + max(1, signed(ticks)), delivered)
    directory.pool[0].pending_write_backs = 0
    if outcome.misses and fetches and outcome.entry != NOBODY:
        entry = directory.entries[unsigned(outcome.entry)]
        in_l2 = max(delivered, end - signed(memory.merge_lead * transfer.hit_ticks))
        entry.fetched_tick, entry.ready_tick = in_l2, max(in_l2, entry.ready_tick)
    if reads and memory.merging == _WAIT:
        end = max(end, outcome.ready_tick)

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
    if memory.logged < len(shared.log):
        entry = shared.log[memory.logged]
        entry.core, entry.start_tick, entry.end_tick, entry.hits, entry.misses = core, now, end, hits, misses
        _log_transfer(entry, transfer, address)
        memory.logged += 1
    return end


@inlined
def accumulator_free_tick(overlap: float, start: int, end: int) -> int:
    """When the next tile may multiply, if `overlap` of a store from `start` to `end` is hidden."""
    return end - min(int(overlap * (end - start)), end - start - 1)


@inlined
def _look_up(shared: Shared, transfer: Record, address: int, allocates: bool) -> Outcome:
    writer = CLEAN if transfer.kind == READ else signed(transfer.operand) + 1
    rows, row_bytes, pitch = transfer.rows, transfer.row_bytes, transfer.pitch_bytes
    request = Request(address, rows, row_bytes, pitch, writer, allocates, transfer.exclusive)
    request = whole_lines(shared.cache.directory, request)
    if transfer.bypass:
        return Outcome(0, count_lines(shared.cache.directory, request), 0, NOBODY)
    return _access(shared.cache, request)


@inlined
def _jitter(shared: Shared, core: int) -> float:
    memory = shared.memory[0]
    shared.loads_made[unsigned(core)] += 1
    key = (shared.loads_made[unsigned(core)] * MAX_CORES + core) ^ (memory.seed << 32)
    factor: float = 1 + memory.jitter * (hash_below(key, _JITTER_LEVELS) * (2 / _JITTER_LEVELS) - 1)
    return factor


@inlined
def _through_memory(memory: Record, now: int, lines: int) -> int:
    """Memory serves whole requests in the order of their arrival. Returns when these lines are done."""
    if lines == 0:
        return now
    ticks = int(lines * memory.ticks_per_line + 0.5)
    done: int = max(memory.free_tick, now) + ticks
    memory.free_tick = done
    memory.busy_ticks += ticks
    return done


@inlined
def _log_transfer(entry: Record, transfer: Record, address: int) -> None:
    entry.operand, entry.kind, entry.address = transfer.operand, transfer.kind, address
    entry.rows, entry.row_bytes, entry.pitch_bytes = transfer.rows, transfer.row_bytes, transfer.pitch_bytes
