"""A chip in use: launches run one after another, and L2 keeps its contents between them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from l2sim.engines import event
from l2sim.engines.costs import TICKS_PER_CYCLE, Costs, costs_of
from l2sim.engines.line_cache import MAX_SPANNED_LINES
from l2sim.engines.shared import Shared, new_shared
from l2sim.engines.tally import Tally
from l2sim.errors import InputError
from l2sim.hardware.soc import Soc
from l2sim.program.program import Phase, Program, Table

MAX_TRANSFERS = 2**32
MAX_LINE_ACCESSES = 2**40
_LINES_PER_SLICE = 2**24  # a fraction of a second at worst, so that progress and Ctrl-C stay prompt


class Observer(Protocol):
    """Sees every transfer of a launch, a log's worth at a time. It may change nothing."""

    def begin_phase(self, phase: Phase, costs: Costs, start_tick: int) -> None: ...

    def see(self, log: Table, shared: Shared) -> None: ...


class Machine:
    """`ways` of each set are open to the kernel. `on_progress` hears of each slice of transfers served."""

    def __init__(
        self,
        soc: Soc,
        programs: Sequence[Program],
        engine: str,
        cache: str,
        ways: int,
        on_progress: Callable[[int], None] | None = None,
        log_size: int = 0,
    ) -> None:
        self._soc, self._on_progress = soc, on_progress
        self._run_phase = event.run_phase
        if engine == "simpy":
            from l2sim.engines import reference

            self._run_phase = reference.run_phase
        transfers = sum(program.transfer_count for program in programs)
        phases = [phase for program in programs for phase in program.phases]
        lines = sum(_most_lines(phase, soc) for phase in phases)
        if transfers > MAX_TRANSFERS or lines > MAX_LINE_ACCESSES:
            raise InputError(
                f"this makes {transfers:,} transfers of about {lines:,.0f} lines; "
                f"an event engine takes at most {MAX_TRANSFERS:,} and {MAX_LINE_ACCESSES:,}"
            )
        if sum(_spanned_lines(phase, soc) for phase in phases) >= MAX_SPANNED_LINES:
            raise InputError(
                f"the transfers span more than {MAX_SPANNED_LINES:,} lines in all; check the pitches"
            )
        typical_lines = max(1, int(lines / transfers))
        self._slice = max(1, min(_LINES_PER_SLICE // typical_lines, 2**20))
        self._operands = len(programs[0].operands)
        self._shared = new_shared(soc, cache, ways, self._operands, typical_lines, log_size)
        self._tick = 0
        self._observer: Observer | None = None
        self._dirty = np.zeros(self._operands, np.int64)

    def launch(self, program: Program, observer: Observer | None = None) -> Tally:
        """An observer takes the log as it fills, and leaves none for the tally."""
        shared, start, self._observer = self._shared, self._tick, observer
        for counter in (shared.counts, shared.cache.directory.written_back):
            counter[:] = 0
        shared.memory["busy_ticks"] = shared.memory["logged"] = 0
        core_ticks, mte1_ticks, cube_ticks = np.zeros((3, self._soc.cores), np.int64)
        for phase in program.phases:
            costs = costs_of(phase, self._soc)
            self._check_duration(phase, costs)
            if observer:
                observer.begin_phase(phase, costs, self._tick)
            ticks = self._run_phase(phase, costs, shared, self._tick, self._next_slice)
            worked = np.flatnonzero(ticks.end > self._tick)
            core_ticks[worked] = ticks.end[worked] - start
            mte1_ticks[worked] += ticks.mte1[worked]
            cube_ticks[worked] += ticks.cube[worked]
            self._tick = int(ticks.end.max())
        by_operand = slice(1, self._operands + 1)
        dirty_before, self._dirty = self._dirty, shared.cache.dirty_lines()[by_operand]
        log = shared.log[: shared.memory["logged"][0]].copy()
        log["start_tick"] -= start
        log["end_tick"] -= start
        return Tally(
            ticks=self._tick - start,
            core_ticks=core_ticks,
            mte1_ticks=mte1_ticks,
            cube_ticks=cube_ticks,
            memory_ticks=int(shared.memory["busy_ticks"][0]),
            counts=shared.counts.copy(),
            written_back=shared.cache.directory.written_back[by_operand].copy(),
            newly_dirty=self._dirty - dirty_before,
            log=log,
        )

    def _next_slice(self, served: int) -> int:
        if self._on_progress:
            self._on_progress(served)
        if self._observer is None:
            return self._slice
        shared = self._shared
        if served:
            self._observer.see(shared.log[:served], shared)
            shared.memory["logged"] = 0
        return min(self._slice, len(shared.log))

    def _check_duration(self, phase: Phase, costs: Costs) -> None:
        """Refuse a run whose clock could overflow, by a bound that puts every step in series."""
        transfers, computes = costs
        per_line = transfers["ticks_per_miss"].max() + 2 * self._shared.memory["ticks_per_line"][0]
        per_compute = computes["steps"] * (
            1.0 * computes["mte1_ticks"] + computes["cube_ticks"] + computes["bubble_ticks"]
        )
        ticks = 2 * (
            phase.total(transfers["hit_ticks"] + self._soc.cores * transfers["ticks_per_sharer"])
            + _most_lines(phase, self._soc) * per_line
            + per_compute.max(initial=0) * phase.transfer_count
        )
        if self._tick + ticks >= event.MAX_TICKS:
            raise InputError(
                f"this could take more than the limit of {event.MAX_TICKS // TICKS_PER_CYCLE:.1e} cycles; "
                "check the chip's rates and the problem's size"
            )


def _most_lines(phase: Phase, soc: Soc) -> float:
    rows, row_bytes = phase.transfers["rows"], phase.transfers["row_bytes"]
    return phase.total(rows * np.ceil(row_bytes / soc.line_size_bytes))


def _spanned_lines(phase: Phase, soc: Soc) -> float:
    rows, row_bytes, pitch = (phase.transfers[name] for name in ("rows", "row_bytes", "pitch_bytes"))
    return phase.total(((rows - 1.0) * pitch + row_bytes) / soc.line_size_bytes + 2)
