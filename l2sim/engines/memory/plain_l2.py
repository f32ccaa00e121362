"""What L2 holds, in plain Python: the specification of the compiled caches."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from l2sim.engines.memory.interface import CLEAN, WRITERS, Lookup, Request
from l2sim.engines.memory.policies import POLICIES, hash_below
from l2sim.hardware.soc import Soc
from l2sim.workload import Ints, align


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
