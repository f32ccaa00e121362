"""What L2 holds, in plain Python: the specification of the compiled caches."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from l2sim.engines.memory.ages import ages_of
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


@dataclass
class _AgedBlock(Block):
    """`lines` counts those that are left of `whole`."""

    whole: int = 0
    dirty: int = 0
    ages_passed: int = 0


class BlockL2(_Blocks):
    """One LRU stack of whole requests. Each loses a part of its lines at each of the ages in ages.py."""

    def __init__(self, soc: Soc, ways: int) -> None:
        self._line_bytes, self._rooms = soc.line_size_bytes, ages_of(soc, ways)
        self._blocks: dict[tuple[int, ...], _AgedBlock] = {}
        # By the ages that they have passed, oldest first.
        self._keys = [OrderedDict[tuple[int, ...], None]() for _ in self._rooms]
        super().__init__(self._blocks.values())

    def access(self, request: Request) -> Lookup:
        key, self._write_backs = self._rectangle(request), 0
        if block := self._blocks.get(key):
            del self._keys[block.ages_passed][key]
        else:
            lines = len(lines_of(request, self._line_bytes))
            if not request.allocates:
                return Lookup(0, lines, 0, 0)
            block = self._blocks[key] = _AgedBlock(key[0], 0, whole=lines, ages_passed=len(self._rooms))
        hits, passed, self._arriving = block.lines, block.ages_passed, [block]
        block.lines, block.ages_passed, self._keys[0][key] = block.whole, 0, None
        if request.writer != CLEAN:
            block.writer, block.dirty = request.writer, block.whole
        for age in range(passed):
            self._rooms[age] -= block.whole
            while self._rooms[age] < 0:
                self._pass_age(age)
        return Lookup(hits, block.whole - hits, self._write_backs, block.ready_tick)

    def dirty_lines(self) -> Ints:
        lines = np.zeros(WRITERS, np.int64)
        for block in self._blocks.values():
            lines[block.writer] += block.dirty
        return lines

    def _pass_age(self, age: int) -> None:
        key, _ = self._keys[age].popitem(last=False)
        block, ages = self._blocks[key], len(self._rooms)
        self._rooms[age] += block.whole
        block.ages_passed += 1
        block.lines = int(block.whole * (ages - block.ages_passed) / ages + 0.5)
        self._write_back(Block(block.address, max(0, block.dirty - block.lines), block.writer))
        block.dirty = min(block.dirty, block.lines)
        if block.ages_passed < ages:
            self._keys[age + 1][key] = None
        else:
            del self._blocks[key]

    def _rectangle(self, request: Request) -> tuple[int, ...]:
        """Short rows in the same lines are the same block."""
        begin, end = request.address, request.address + request.row_bytes
        if request.pitch_bytes % self._line_bytes == 0:
            begin, end = begin - begin % self._line_bytes, align(end, self._line_bytes)
        return begin, end, request.rows, request.pitch_bytes
