"""The memory system in plain Python: the specification of the compiled one, and the place to try a change."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from l2sim.engines.costs import memory_ticks_per_line
from l2sim.engines.memory.interface import CLEAN, JITTER_LEVELS, L2, WRITERS, Lookup, Request, Service
from l2sim.engines.memory.policies import POLICIES, hash_below
from l2sim.engines.tally import COUNTS
from l2sim.hardware.soc import MAX_CORES, Soc
from l2sim.program.program import CROWDED_OPERANDS, READ, UPDATE, Table
from l2sim.workload import Ints, align

Row = dict[str, Any]  # of a Program's table, with its costs


class Server:
    """Something of limited bandwidth. It serves whole requests in the order of their arrival."""

    def __init__(self, ticks_per_line: float) -> None:
        self._ticks_per_line, self._free_tick, self.busy_ticks = ticks_per_line, 0, 0

    def carry(self, now: int, lines: int) -> int:
        """Returns when these lines are through."""
        if lines == 0:
            return now
        ticks = int(lines * self._ticks_per_line + 0.5)
        self._free_tick = max(self._free_tick, now) + ticks
        self.busy_ticks += ticks
        return self._free_tick


def lines_of(request: Request, line_bytes: int) -> Ints:
    """The numbers of the lines that it touches, in order."""
    first, skipped = divmod(request.address, line_bytes)
    return first + _lines_from_zero(skipped, request.rows, request.row_bytes, request.pitch_bytes, line_bytes)


@lru_cache(maxsize=256)
def _lines_from_zero(address: int, rows: int, row_bytes: int, pitch_bytes: int, line_bytes: int) -> Ints:
    starts = (address + row * pitch_bytes for row in range(rows))
    spans = (range(at // line_bytes, (at + row_bytes - 1) // line_bytes + 1) for at in starts)
    return np.array(sorted({number for span in spans for number in span}))


@dataclass
class Block:
    """What L2 keeps or evicts as one: a line, or in the block cache a whole request."""

    address: int
    lines: int = 1
    writer: int = CLEAN
    ready_tick: int = 0
    way: int = 0
    grouped: bool = False  # only exclusive reads have touched it, or the lines that were here with it


class _Blocks:
    """The bookkeeping that both kinds of L2 share."""

    def __init__(self, held: Collection[Block]) -> None:
        self.written_back = np.zeros(WRITERS, np.int64)
        self._held = held
        self._arriving: list[Block] = []
        self._write_backs = 0  # of the current access

    def arrive(self, tick: int) -> None:
        for block in self._arriving:
            block.ready_tick = max(block.ready_tick, tick)

    def dirty_lines(self) -> Ints:
        lines = np.zeros(WRITERS, np.int64)
        for block in self._held:
            lines[block.writer] += block.lines
        return lines

    def resident_lines(self) -> tuple[Ints, Ints]:
        addresses, lines = [block.address for block in self._held], [block.lines for block in self._held]
        return np.array(addresses, np.int64), np.array(lines, np.int64)

    def _write_back(self, block: Block) -> None:
        if block.writer != CLEAN:
            self.written_back[block.writer] += block.lines
            self._write_backs += block.lines


class SetAssociativeL2(_Blocks):
    """Every line, in the set that its number picks."""

    def __init__(self, soc: Soc, ways: int) -> None:
        self._soc, self._ways, self._policy = soc, ways, POLICIES[soc.l2_replacement](soc, ways)
        self._lines: dict[int, Block] = {}
        self._sets: dict[int, dict[int, int]] = defaultdict(dict)  # the line number in each way of each
        super().__init__(self._lines.values())

    def access(self, request: Request) -> Lookup:
        soc, numbers = self._soc, lines_of(request, self._soc.line_size_bytes).tolist()
        grouped = request.exclusive and all(self._lines[n].grouped for n in numbers if n in self._lines)
        hit, self._arriving, self._write_backs = [], [], 0
        for number in numbers:
            set_index = hash_below(number, soc.l2_sets) if soc.l2_index == "hashed" else number % soc.l2_sets
            if line := self._lines.get(number):
                self._policy.hit(set_index, line.way)
                hit.append(line)
            elif request.allocates:
                line = self._fill(set_index, number)
                self._arriving.append(line)
            else:
                continue
            line.writer = request.writer or line.writer
            line.grouped = grouped and request.writer == CLEAN
        ready_tick = max((line.ready_tick for line in hit), default=0)
        if grouped:
            # Lines that are always read together share one time of arrival, that of the last of them.
            self._arriving += hit
            self.arrive(ready_tick)
        return Lookup(len(hit), len(numbers) - len(hit), self._write_backs, ready_tick)

    def _fill(self, set_index: int, number: int) -> Block:
        held = self._sets[set_index]
        way = len(held)
        if way == self._ways:
            way = self._policy.victim(set_index)
            self._write_back(self._lines.pop(held[way]))
        held[way] = number
        self._lines[number] = Block(number * self._soc.line_size_bytes, way=way)
        self._policy.fill(set_index, way)
        return self._lines[number]


class BlockL2(_Blocks):
    """A fully associative LRU of whole requests, each of which hits or misses as one."""

    def __init__(self, soc: Soc, ways: int) -> None:
        self._line_bytes, self._free_lines = soc.line_size_bytes, soc.l2_sets * ways
        self._blocks: OrderedDict[tuple[int, ...], Block] = OrderedDict()
        super().__init__(self._blocks.values())

    def access(self, request: Request) -> Lookup:
        key, self._arriving, self._write_backs = self._rectangle(request), [], 0
        if block := self._blocks.get(key):
            self._blocks.move_to_end(key)
            block.writer = request.writer or block.writer
            return Lookup(block.lines, 0, 0, block.ready_tick)
        block = Block(key[0], len(lines_of(request, self._line_bytes)), request.writer)
        if request.allocates:
            self._blocks[key], self._arriving = block, [block]
            self._free_lines -= block.lines
            while self._free_lines < 0:
                _, oldest = self._blocks.popitem(last=False)
                self._free_lines += oldest.lines
                self._write_back(oldest)
        return Lookup(0, block.lines, self._write_backs, 0)

    def _rectangle(self, request: Request) -> tuple[int, ...]:
        """Short rows in the same lines are the same block."""
        begin, end = request.address, request.address + request.row_bytes
        if request.pitch_bytes % self._line_bytes == 0:
            begin, end = begin - begin % self._line_bytes, align(end, self._line_bytes)
        return begin, end, request.rows, request.pitch_bytes


class PlainMemory:
    """An L2 in front of one server for memory. It times each transfer, and counts its lines."""

    def __init__(self, soc: Soc, l2: L2, operands: int) -> None:
        self.soc, self.l2, self.counts = soc, l2, np.zeros((soc.cores, operands), COUNTS)
        self._memory = Server(memory_ticks_per_line(soc))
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
        hits, misses, write_backs, ready_tick = self._look_up(core, transfer, address, allocates)
        lines_arrive = allocates and fetches and misses > 0

        in_flight = reads and ready_tick > now
        if in_flight and soc.l2_merging == "refetch":
            hits, misses = 0, hits + misses
        fetched = misses if fetches else 0
        written_through = 0 if reads or allocates else misses
        delivered = self._memory.carry(now, fetched + written_through + write_backs)
        end = max(now + self._copy_ticks(core, item, transfer, fetched), delivered)
        if lines_arrive:
            self.l2.arrive(max(delivered, end - int(soc.merge_lead * transfer["hit_ticks"])))
        if in_flight and soc.l2_merging == "wait":
            end = max(end, ready_tick)

        counts = self.counts[core, transfer["operand"]]
        way = "read" if reads else "write"
        counts[f"{way}_hits"] += hits
        counts[f"{way}_misses"] += misses
        counts[f"{way}_ticks"] += end - now
        counts["read_bytes" if reads else "written_bytes"] += transfer["rows"] * transfer["row_bytes"]
        counts["merged_reads"] += hits if in_flight else 0
        counts["fetched"] += fetched
        counts["written_through"] += written_through
        return Service(end, hits, misses, fetched, written_through + write_backs)

    def _look_up(self, core: int, transfer: Row, address: int, allocates: bool) -> Lookup:
        rectangle = transfer["rows"], transfer["row_bytes"], transfer["pitch_bytes"]
        writer = CLEAN if transfer["kind"] == READ else transfer["operand"] + 1
        request = Request(core, address, *rectangle, writer, allocates, transfer["exclusive"])
        if transfer["bypass"]:
            return Lookup(0, len(lines_of(request, self.soc.line_size_bytes)), 0, 0)
        return self.l2.access(request)

    def _copy_ticks(self, core: int, item: Table, transfer: Row, fetched: int) -> int:
        """How long the transfer takes if memory keeps up."""
        sharers = item["sharers"][transfer["operand"]] if transfer["operand"] < CROWDED_OPERANDS else 1
        ticks = max(transfer["hit_ticks"], sharers * transfer["ticks_per_sharer"])
        ticks += fetched * transfer["ticks_per_miss"]
        if transfer["kind"] == READ:
            self._loads_made[core] += 1
            key = (self._loads_made[core] * MAX_CORES + core) ^ (self.soc.seed << 32)
            ticks *= 1 + self.soc.jitter * (hash_below(key, JITTER_LEVELS) * 2 / JITTER_LEVELS - 1)
        return max(1, int(ticks))
