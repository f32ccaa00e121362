"""What happens when, within one launch: the data behind a trace and the pictures of a run.

The launch is simulated again, with an observer. Memory grows with the tiles, not with the transfers.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from l2sim.cases.gemm import GemmCase
from l2sim.engines.costs import TICKS_PER_CYCLE, Costs, Floats
from l2sim.errors import InputError
from l2sim.program.program import NO_ITEM, READ, Phase, Table
from l2sim.program.tensors import tensors_of
from l2sim.results import Result
from l2sim.workload.arithmetic import Ints

if TYPE_CHECKING:
    from l2sim.engines.shared import Shared

SAMPLES = 400  # of each counter, over the launch
EARLIER = "earlier launch"
FLOWS = ("load_bytes", "store_bytes", "read_hits", "read_misses", "fetched_lines", "written_lines")
_MAX_LOG = 2**16
_ITEM_RUN = np.dtype([(name, "i8") for name in ("core", "start_tick", "end_tick", "hits", "misses")])


@dataclass(eq=False)
class PhaseRun:
    """`items` has each item's core, span and read lines. Ticks count from the start of the launch.

    `log` has the first transfers in the order of service, and `logged_items` the item of each.
    """

    phase: Phase
    costs: Costs
    start_tick: int
    items: Table
    log: list[Table] = field(default_factory=list)
    logged_items: list[Ints] = field(default_factory=list)


def case_of(result: object) -> GemmCase:
    if not isinstance(result, Result) or not isinstance(result._case, GemmCase):
        raise InputError(
            "result must come from `simulate`: a replay or a chain cannot be run again to watch it"
        )
    return result._case.on(result._case.soc)


class _ItemTracker:
    """Says which item each transfer belongs to, from the order in which they are served."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._loads = phase.shapes["loads"][phase.items["shape_index"]]
        self._loading = phase.first_items.copy()
        self._loads_left = self._loads[self._loading]
        self._unstored = [deque([item]) for item in self._loading.tolist()]
        self._queue = iter(range(np.count_nonzero(self._loading != NO_ITEM), len(phase.items)))

    def items_of(self, log: Table) -> Ints:
        items = np.empty(len(log), np.int64)
        loads = np.flatnonzero(log["kind"] == READ)
        cores = log["core"][loads]
        pending = {core: loads[cores == core] for core in np.unique(cores).tolist()}
        # Under a queue, the core whose last load is served first takes the next item.
        endings = sorted(self._ending(core, places) for core, places in pending.items())
        while endings:
            _, core = heapq.heappop(endings)
            taken, pending[core] = np.split(pending[core], [self._loads_left[core]])
            items[taken] = self._loading[core]
            self._loads_left[core] -= len(taken)
            if self._loads_left[core] == 0:
                self._take_next_item(core)
            if len(pending[core]):
                heapq.heappush(endings, self._ending(core, pending[core]))
        stores = np.flatnonzero(log["kind"] != READ)
        items[stores] = [self._unstored[core].popleft() for core in log["core"][stores].tolist()]
        return items

    def _ending(self, core: int, places: Ints) -> tuple[int, int]:
        return int(places[: self._loads_left[core]][-1]), core

    def _take_next_item(self, core: int) -> None:
        fixed = int(self._phase.items["successor"][self._loading[core]])
        item = next(self._queue, NO_ITEM) if self._phase.pipeline.queued else fixed
        self._loading[core], self._loads_left[core] = item, self._loads[item]
        self._unstored[core].append(item)


class Timeline:
    """Of a result of `simulate`, always by the event engine. The first `logged` transfers are kept."""

    def __init__(self, result: Result, logged: int = 0) -> None:
        case, start = case_of(result), result._start
        # Numba is loaded only by those who simulate.
        from l2sim.engines.machine import Machine

        earlier, (program,), _ = case.launches(start)
        launches = [*earlier, program]
        self.soc, self.plan, self.operands = case.soc, case.plan, program.operands
        self.usable_bytes = case.usable_l2_bytes
        self.us_per_tick = 1e6 / (case.soc.clock_hz * TICKS_PER_CYCLE)
        self.phases: list[PhaseRun] = []
        self.transfer_count = program.transfer_count
        self._bin_ticks = max(1, round(result.cycles * TICKS_PER_CYCLE / SAMPLES))
        self._flows = np.zeros((len(FLOWS), 0))
        self._occupancy: list[tuple[int, Ints]] = []
        self._to_log, self._served, self._memory_lines = logged, 0, np.zeros(2)
        tensors = tensors_of(case.plan.gemm, case.plan.slices)
        self._extents = {one: (at, at + tensors[one].size_bytes) for one, at in program.addresses.items()}
        log_size = min(max(1, program.transfer_count // SAMPLES), _MAX_LOG)
        machine = Machine(case.soc, launches, "event", result.cache or "line", case.ways, log_size=log_size)
        self._origin = sum(machine.launch(launch).ticks for launch in earlier)
        self.ticks = machine.launch(program, self).ticks

    def begin_phase(self, phase: Phase, costs: Costs, start_tick: int) -> None:
        items = np.zeros(len(phase.items), _ITEM_RUN)
        items["start_tick"] = np.iinfo(np.int64).max
        self.phases.append(PhaseRun(phase, costs, start_tick - self._origin, items))
        self._tracker = _ItemTracker(phase)

    def see(self, log: Table, shared: "Shared") -> None:
        log, run = log.copy(), self.phases[-1]
        log["start_tick"] -= self._origin
        log["end_tick"] -= self._origin
        items, reads = self._tracker.items_of(log), log["kind"] == READ
        run.items["core"][items] = log["core"]
        np.minimum.at(run.items["start_tick"], items, log["start_tick"])
        np.maximum.at(run.items["end_tick"], items, log["end_tick"])
        for column in ("hits", "misses"):
            np.add.at(run.items[column], items, log[column] * reads)
        if self._served < self._to_log:
            run.log.append(log[: self._to_log - self._served])
            run.logged_items.append(items[: self._to_log - self._served])
        self._served += len(log)
        self._add_flows(log, shared)
        if self._served * SAMPLES >= (len(self._occupancy) + 1) * self.transfer_count:
            self._occupancy.append((log["start_tick"][-1], self._resident_lines(shared)))

    def _add_flows(self, log: Table, shared: "Shared") -> None:
        """Spread each transfer's bytes and lines evenly over its span."""
        reads, size_bytes, misses = log["kind"] == READ, log["rows"] * log["row_bytes"], log["misses"]
        written = shared.counts["written_through"].sum() + shared.cache.directory.written_back.sum()
        so_far = np.array([shared.counts["fetched"].sum(), written])
        # The log does not say which miss fetched or evicted, so these few misses share the lines.
        memory = np.outer(so_far - self._memory_lines, misses / max(1, misses.sum()))
        self._memory_lines = so_far
        amounts = [size_bytes * reads, size_bytes * ~reads, log["hits"] * reads, misses * reads, *memory]

        start, end = log["start_tick"][:, None], log["end_tick"][:, None]
        first, last = start.min() // self._bin_ticks, (end.max() - 1) // self._bin_ticks
        edges = np.arange(first, last + 2) * self._bin_ticks
        shares = np.diff(np.clip((edges - start) / (end - start), 0, 1))
        if last >= self._flows.shape[1]:
            self._flows = np.pad(self._flows, ((0, 0), (0, last + 1 - self._flows.shape[1])))
        self._flows[:, first : last + 1] += np.array(amounts) @ shares

    @property
    def edges_us(self) -> Floats:
        """Of the intervals over which `flow` counts."""
        edges = np.minimum(np.arange(self._flows.shape[1] + 1) * self._bin_ticks, self.ticks)
        return np.asarray(edges * self.us_per_tick, float)

    def flow(self, name: str) -> Floats:
        """How much of one of FLOWS passes in each interval."""
        return np.asarray(self._flows[FLOWS.index(name)], float)

    def occupancy(self) -> tuple[Floats, dict[str, Ints]]:
        """Times in microseconds, and the bytes that each operand has in L2 at those times."""
        ticks, lines = (np.array(column) for column in zip(*self._occupancy, strict=True))
        held = zip((*self.operands, EARLIER), lines.T * self.soc.line_size_bytes, strict=True)
        return ticks * self.us_per_tick, {name: size_bytes for name, size_bytes in held if size_bytes.any()}

    def _resident_lines(self, shared: "Shared") -> Ints:
        """By operand, and then the lines of tensors that only an earlier launch used."""
        directory = shared.cache.directory
        entries = directory.entries[1 : directory.pool["used"][0] + 1]
        owner = np.full(len(entries), len(self.operands))
        for operand, (begin, end) in self._extents.items():
            owner[(begin <= entries["address"]) & (entries["address"] < end)] = operand
        return np.bincount(owner, entries["resident"], len(self.operands) + 1).astype(np.int64)
