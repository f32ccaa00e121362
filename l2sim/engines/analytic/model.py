"""Sets up the analytic engine's tables for a GEMM, and runs the compiled walk over its phases and launches.

The docstring of this package has a worked example.
"""

from dataclasses import fields, replace
from math import gcd, lcm
from operator import attrgetter
from threading import Lock
from typing import NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.engines.analytic import records
from l2sim.engines.analytic.k_splits import strips_of_parts
from l2sim.engines.analytic.paces import paces_of
from l2sim.engines.analytic.records import NEVER, Rules, Walk, Work
from l2sim.engines.analytic.strips import Strips, strips_of
from l2sim.engines.analytic.waves import run_phase
from l2sim.engines.costs import (
    TICKS_PER_CYCLE,
    Floats,
    far_share,
    l2_ticks_per_line,
    link_ticks_per_line,
    memory_ticks_per_line,
)
from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.k_splits import is_streamed, single_buffer
from l2sim.program.lowering import REDUCING, first_rounds, holds_resident, multiplying, pipeline_of
from l2sim.program.tensors import OPERANDS, operands_of
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.starts import History

MAX_TICKS = 2**52  # Below this, counters that are summed over all the cores still fit in 64 bits.

# These settings do not affect the pace of a tile. Chips that differ only in them share their paces, which
# makes a sweep over them quicker.
NOT_IN_PACES = (
    *("name", "origins", "launch_us", "core_launch_us"),
    *("l2_size_bytes", "l2_ways", "l2_index", "l2_capacity", "l2_merging"),
    *("memory_bandwidth_bytes_per_s", "other_memory_bandwidth_bytes_per_s", "cores"),
    *("l2_partitions", "l2_placement", "partition_bandwidth_bytes_per_s"),
)
_settings_in_paces = attrgetter(
    *(setting.name for setting in fields(Soc) if setting.name not in NOT_IN_PACES)
)
_MAX_CLASSES = 128
_MAX_CLASS_LEVELS = 2**22
_PACES_LOCK = Lock()
_NOTHING = np.zeros(0)
_FREE_TICKS = ["memory_free", "l2_free", "link_free"]


class WalkResult(NamedTuple):
    """The state of the walk after the measured launch. running/analytic_report.py makes figures from it.

    Attributes:
        phases: For each phase, the operand of each of its streams, and its Work.
        start_tick: When the measured launch began.
        ticks: How long it took.
    """

    case: GemmCase
    walk: Walk
    phases: list[tuple[Ints, Work]]
    start_tick: float
    ticks: int


def predict(case: GemmCase, start: str, capacities: Floats | None = None) -> WalkResult:
    """Walk over the GEMM, after any earlier launches that `start` implies.

    `capacities` are the sizes, in lines, of other L2s whose misses should be counted on the way.

    Raises:
        InputError: The launch would take too long for the counters.
    """
    if case.plan.cuts_k:
        strips, tiles = strips_of_parts(case.plan, case.soc), np.arange(len(case.plan))
    else:
        strips, tiles = strips_of(case.plan, case.soc)
    history = case.history(start)
    other_capacities = _NOTHING if capacities is None else capacities / places_per_line(case.soc)
    walk = _new_walk(case.soc, strips, 2 if start == "dirty" else 1 + history.launches, other_capacities)
    began = 0.0
    if start == "dirty":
        _fill_with_dirty_lines(walk, case.soc.l2_sets * case.ways / places_per_line(case.soc))
    elif history.launches:
        walk = _run_history(history, case, strips, tiles, walk)
        began = float(walk.state[0]["end"])
    walk, phases = _run(case, strips, tiles, walk)
    end = float(walk.state[0]["end"])
    if not end < MAX_TICKS:
        raise InputError(
            f"this would take more than the limit of {MAX_TICKS // TICKS_PER_CYCLE:.1e} cycles; "
            "check the chip's rates and the problem's size"
        )
    return WalkResult(case, walk, phases, began, max(1, round(end - began)))


def _run_history(history: History, case: GemmCase, strips: Strips, tiles: Ints, walk: Walk) -> Walk:
    """Run the earlier launches, and reset the counters.

    Each launch reads a fresh copy of some inputs. Their strips are marked as never used, while the lines of
    the old copies stay in L2 and age. If the launches loop, the measured one reads the first copy again.
    """
    fresh, first_levels = np.isin(strips.table["operand"], operands_of(history.fresh)), None
    for _ in range(history.launches):
        walk, _phases = _run(case, strips, tiles, walk)
        if first_levels is None:
            first_levels = walk.uses["level"][fresh]
        walk.uses["level"][fresh] = NEVER
    if history.loops:
        walk.uses["level"][fresh] = first_levels
    walk.operands[["compulsory", "working_set"]] = walk.curve[:] = 0
    walk.state[records.TOTALS.split()] = walk.cores[records.DELAYS.split()] = 0
    return walk


def places_per_line(soc: Soc) -> float:
    """Return how many places a line takes in L2 on average, counting its home and its copies.

    Neighbouring cores share the strips of one operand, so those strips have readers in one partition. The
    other operand's strips have readers in all the partitions.
    """
    return (1 + far_share(soc) + soc.l2_copies) / 2 if soc.l2_copies > 1 else 1.0


def _run(case: GemmCase, strips: Strips, tiles: Ints, walk: Walk) -> tuple[Walk, list[tuple[Ints, Work]]]:
    """Walk over one launch. Return the walk, whose tables may have grown, and `WalkResult.phases`."""
    phases, ends = [], []
    for number, stage in enumerate(strips.stages):
        work = _work(case, strips, number, tiles[: len(stage.shapes)])
        before = (walk.cores.copy(), walk.state[_FREE_TICKS].copy()) if stage.overlaps else None
        while not run_phase(walk, work):
            if walk.state[0]["top"] + 2 >= len(walk.tree):
                walk = _with_more_levels(walk)
        phases.append((stage.operands, work))
        ends.append(walk.state[0]["end"])
        if before:
            # Its traffic counts, but it has taken no time from the cubes.
            walk.cores[:], walk.state[_FREE_TICKS] = before
            walk.state["end"] = max(ends[-2], ends[-3] + ends[-1] - ends[-2])
    return walk, phases


def _work(case: GemmCase, strips: Strips, number: int, tiles: Ints) -> Work:
    """Return the Work of Stage `number`."""
    plan, soc, stage = case.plan, case.soc, strips.stages[number]
    kernel, shapes, rotations = plan.kernel, stage.shapes[tiles], _NOTHING
    items = slice(None) if stage.items is None else stage.items
    cores = plan.items.core[items]
    if stage.adds:
        pipeline, cores = REDUCING, np.arange(len(tiles)) % plan.cores if stage.items is None else cores
    else:
        pipeline = pipeline_of(plan)
        if kernel.resident:
            shapes += holds_resident(plan, plan.successors())[0]
        if kernel.shuffle_k:
            rotations = first_rounds(plan) * kernel.round_depth / (plan.items.k_end - plan.items.k_begin)
            rotations = rotations[items]

    working = int(np.count_nonzero(np.bincount(cores))) if soc.l2_contention else 1

    key = number, working, _settings_in_paces(soc)
    with _PACES_LOCK:
        paces = strips.paces.get(key)
    if paces is None:
        phase = replace(stage.phase, pipeline=pipeline) if stage.adds else multiplying(stage.phase, plan, soc)
        # Under split-K on one core, an input with one buffer stays in L1 as a resident one does.
        resident = single_buffer(kernel) if plan.cuts_k and not is_streamed(plan) else kernel.resident
        paces = paces_of(phase, stage.operands, resident, soc, working)
        with _PACES_LOCK:
            strips.paces[key] = paces
    rules = Rules(
        capacity=soc.l2_sets * case.ways / places_per_line(soc),
        ways=case.ways,
        hashed=soc.l2_index == "hashed",
        memory_ticks_per_line=memory_ticks_per_line(soc),
        l2_ticks_per_byte=l2_ticks_per_line(soc) / soc.line_size_bytes,
        link_ticks_per_access=link_ticks_per_line(soc) * far_share(soc) * (soc.l2_copies == 1),
        link_ticks_per_miss=link_ticks_per_line(soc) * (places_per_line(soc) - 1),
        waits=soc.l2_merging != "no-wait",
        runs_ahead=soc.l2_merging == "run-ahead",
        queued=pipeline.queued,
        has_barrier=stage.has_barrier,
        accumulators=pipeline.accumulators,
        unit_flag=pipeline.unit_flag,
        store_overlap=float(soc.unit_flag_overlap) if pipeline.unit_flag else 0.0,
    )
    runs = np.zeros((soc.cores, len(paces.shapes)))
    misses, merged, parts = np.zeros((3, soc.cores, len(stage.operands)))
    by_item = cores, tiles, shapes, rotations, np.empty(len(tiles), np.int64)
    return Work(rules, *by_item, stage.spans, paces.shapes, paces.traffic, runs, misses, merged, parts)


def _new_walk(soc: Soc, strips: Strips, launches: int, capacities: Floats) -> Walk:
    # This many levels are enough, unless the cores drift apart. A level is cleared when it is first reached.
    levels = 3 * launches * sum(len(stage.shapes) // soc.cores + 2 for stage in strips.stages)
    count = len(strips.table)
    operands = np.zeros(len(OPERANDS), records.OPERAND)
    classes, operands["period"] = _set_classes(soc, strips, levels)
    class_tree, class_taken, class_missing = np.empty((3, levels, classes))
    return Walk(
        state=np.zeros(1, records.STATE),
        strips=strips.table,
        uses=np.zeros(count, records.USE),
        fetches=np.zeros(max(stage.distinct_spans for stage in strips.stages), records.FETCH),
        tree=np.empty(levels),
        levels=np.empty(levels, records.LEVEL),
        dirty=np.empty(levels),
        operands=operands,
        capacities=capacities,
        curve=np.zeros((len(capacities), len(OPERANDS))),
        cores=np.zeros(soc.cores, records.CORE),
        wave=np.empty(soc.cores, np.int64),
        wave_strips=np.empty(count, np.int64),
        wave_levels=np.empty(count, np.int64),
        class_tree=class_tree,
        class_taken=class_taken,
        class_missing=class_missing,
    )


def _set_classes(soc: Soc, strips: Strips, levels: int) -> tuple[int, list[int]]:
    """Return how many classes of sets to tell apart (0 if all are alike), and the period of each operand.

    reuse.py explains both. If there would be too many classes, a divisor of their number is used.
    """
    sets = soc.l2_sets // soc.l2_copies if soc.l2_index == "modulo" else 1
    periods = [gcd(pitch, sets) for pitch in strips.pitches]
    classes = full_period = lcm(*periods)
    if classes > (most := min(_MAX_CLASSES, _MAX_CLASS_LEVELS // levels)):
        classes = next((count for count in range(most, 0, -1) if full_period % count == 0), 1)
    return classes if classes > 1 else 0, [gcd(period, classes) for period in periods]


def _with_more_levels(walk: Walk) -> Walk:
    """Return the walk with room for twice as many levels."""
    by_level = ("tree", "levels", "dirty", "class_tree", "class_taken", "class_missing")
    return walk._replace(**{name: np.concatenate([getattr(walk, name)] * 2) for name in by_level})


def _fill_with_dirty_lines(walk: Walk, lines: float) -> None:
    """Set up the walk as if one earlier wave had loaded nothing, and had stored all that L2 holds."""
    walk.state["top"] = 2
    walk.levels[:3] = walk.class_tree[:3] = walk.tree[:3] = walk.dirty[:3] = 0
    walk.tree[2] = walk.dirty[2] = lines
