"""The analytic engine: a Case in, its time, traffic and explanation out."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from l2sim.analytic.paces import Paces, paces_of
from l2sim.analytic.pipeline import CORE
from l2sim.analytic.strips import Strips, strips_of
from l2sim.analytic.waves import LEVEL, NEVER, OPERAND, STATE, USE, Walk, Work, run_phase
from l2sim.cases import Case
from l2sim.engines.costs import TICKS_PER_CYCLE, Floats
from l2sim.hardware.soc import Soc
from l2sim.program.lowering import REDUCING, holds_resident, multiplying
from l2sim.program.program import Phase, Pipeline
from l2sim.program.tensors import OPERANDS, WORKSPACE, C
from l2sim.workload.arithmetic import Ints

_NO_CAPACITIES = np.zeros(0)


class Done(NamedTuple):
    """One phase, after its walk."""

    operands: Ints
    work: Work


@dataclass(frozen=True, eq=False)
class Launch:
    """The raw outcome of the measured launch. Times are in ticks from its start."""

    case: Case
    walk: Walk
    phases: list[Done]
    ticks: float
    core_ticks: Floats

    @property
    def time_us(self) -> float:
        soc = self.case.soc
        return soc.launch_us + self.ticks * 1e6 / (soc.clock_hz * TICKS_PER_CYCLE)


def launch(case: Case, start: str, capacities: Floats = _NO_CAPACITIES) -> Launch:
    """`capacities`, in lines, are those of other L2s whose misses should be counted on the way."""
    strips, tiles = strips_of(case.plan, case.soc)
    launches = 1 if start == "cold" else 2
    walk = _new_walk(case, strips, launches, capacities)
    if start != "cold":
        _run(case, strips, tiles, walk, 0.0)
        _forget(walk, inputs=start == "rotating")
    return _run(case, strips, tiles, walk, float(walk.cores["store_end"].max()) if launches > 1 else 0.0)


def _run(case: Case, strips: Strips, tiles: Ints, walk: Walk, began: float) -> Launch:
    plan, soc, cores = case.plan, case.soc, walk.cores
    now, phases, core_ticks = began, [], np.zeros(soc.cores)
    for number, stage in enumerate(strips.stages):
        if number == 0:
            phase = multiplying(stage.phase, plan, soc)
            core_of_item, shapes = plan.items.core, stage.shapes[tiles]
            if plan.kernel.resident:
                shapes += holds_resident(plan, plan.successors())[0]
        else:
            phase, tiles = replace(stage.phase, pipeline=REDUCING), tiles[: len(stage.shapes)]
            core_of_item, shapes = np.arange(len(tiles)) % plan.cores, stage.shapes[tiles]
        paces = _paces(strips, number, phase.pipeline, soc, _Unkeyed(phase, plan.kernel.resident))
        work = Work(
            *(core_of_item, tiles, shapes, stage.spans, *paces, np.empty(len(tiles), np.int64)),
            np.zeros((soc.cores, len(paces.shapes))),
            *np.zeros((2, soc.cores, len(stage.operands))),
        )
        pipeline, state = phase.pipeline, walk.state[0]
        state["queued"], state["accumulators"] = pipeline.queued, pipeline.accumulators
        state["unit_flag"], state["overlap"] = pipeline.unit_flag, pipeline.unit_flag * soc.unit_flag_overlap
        cores["start"] = now
        run_phase(walk, work)
        ends = cores["store_end"]
        np.copyto(core_ticks, ends - began, where=ends > now)
        now = float(ends.max())
        phases.append(Done(stage.operands, work))
    return Launch(case, walk, phases, now - began, core_ticks)


@dataclass(frozen=True)
class _Unkeyed:
    phase: Phase
    resident: str | None

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


@lru_cache(maxsize=16)
def _paces(strips: Strips, number: int, pipeline: Pipeline, soc: Soc, rest: _Unkeyed) -> Paces:
    return paces_of(rest.phase, strips.stages[number].operands, rest.resident if number == 0 else None, soc)


def _new_walk(case: Case, strips: Strips, launches: int, capacities: Floats) -> Walk:
    soc = case.soc
    state = np.zeros(1, STATE)
    first = state[0]
    first["capacity"], first["oldest_dirty"] = soc.l2_sets * case.ways, 2
    first["hashed_ways"] = case.ways * (soc.l2_index == "hashed")
    first["ticks_per_line"] = soc.line_size_bytes / soc.memory_bytes_per_cycle * TICKS_PER_CYCLE
    first["waits"] = soc.l2_merging != "no-wait"
    # At worst each wave is one tile. Pages that are never used are never mapped.
    levels = 2 * launches * sum(len(stage.shapes) for stage in strips.stages) + 1
    count = len(strips.table)
    return Walk(
        state=state,
        strips=strips.table,
        uses=np.zeros(count, USE),
        tree=np.zeros(levels),
        levels=np.zeros(levels, LEVEL),
        dirty=np.zeros(levels),
        operands=np.zeros(len(OPERANDS), OPERAND),
        capacities=capacities,
        curve=np.zeros((len(capacities), len(OPERANDS))),
        cores=np.zeros(soc.cores, CORE),
        wave=np.zeros(soc.cores + 1, np.int64),
        wave_strips=np.empty(count, np.int64),
        wave_levels=np.empty(count, np.int64),
    )


def _forget(walk: Walk, inputs: bool) -> None:
    """Clear the counters. With `inputs`, the next launch reads other tensors, and the old ones only age."""
    walk.operands[:], walk.curve[:] = 0, 0
    for name in ("waves", "memory_ticks", "wave_lines"):
        walk.state[name] = 0
    for name in ("load_ticks", "store_ticks", "miss_delay", "wait_delay", "memory_delay"):
        walk.cores[name] = 0
    if inputs:
        walk.uses["level"][~np.isin(walk.strips["operand"], (C, WORKSPACE))] = NEVER
