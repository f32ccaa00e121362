"""The time of one tile on one core, in closed form: a roofline of loads against multiplies.

A pace adds up the costs of a tile's steps. The event engines take every K step in turn, and avoiding that is
this engine's purpose, so their timing cannot be reused here. tests/test_analytic.py holds the two together.
"""

from typing import Any, NamedTuple

import numpy as np

from l2sim.engines.analytic.records import Rules
from l2sim.engines.compiling import Record, inlined
from l2sim.engines.costs import Floats, costs_of, hit_ticks
from l2sim.engines.requests import mean_lines
from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.program import UPDATE, Phase, Table
from l2sim.program.tensors import SIDES

PACE = np.dtype(
    [
        *((name, "f8") for name in ("panels", "slots", "per_slot")),
        ("lines", "f8"),  # touched, with repeats
        ("bytes", "f8"),
        ("per_panel", "f8"),  # the share of the work in a whole panel
        ("last_panel", "f8"),  # and in the last one. The rest are in ticks.
        ("lead", "f8"),  # loading a resident strip, which ends before the first multiply
        ("loads", "f8"),  # all the others, if they hit
        ("latency", "f8"),  # what a panel's loads take beyond their share of that, if MTE2 was idle
        ("miss_latency", "f8"),  # the same if they miss
        ("computes", "f8"),  # MTE1 and the cube, with data always at hand
        ("hit_time", "f8"),  # the roofline of those three: no tile is quicker
        ("last_compute", "f8"),
        ("staging", "f8"),  # one step on MTE1
        ("last_step", "f8"),  # and one on the cube
        ("head_start", "f8"),  # what a slow MTE1 saves by staging two steps during the last tile's store
        ("release", "f8"),  # from a panel's slot being free to the end of its last multiply
        ("store", "f8"),
        ("mte1_busy", "f8"),
        ("cube_busy", "f8"),
    ]
)
FLOW = np.dtype(
    [
        ("lines", "f8"),  # touched, with repeats
        ("bytes", "f8"),
        ("hit_ticks", "f8"),
        *((name, "f8") for name in ("latency", "miss_latency")),  # as in PACE
        *((name, "f8") for name in ("ticks_per_miss", "window_ticks_per_miss", "queueing")),
        # By how much its requests pass sooner than its hits end, for each line that can miss.
        ("slack_per_line", "f8"),
        ("lead", "?"),
        ("allocates", "?"),
        ("fetches", "?"),
    ],
    align=True,
)


class Paces(NamedTuple):
    shapes: Table
    flows: Table  # [shape, stream]


def paces_of(phase: Phase, operands: Ints, resident: str | None, soc: Soc, cores: int) -> Paces:
    transfers, computes, _ = costs_of(phase, soc, cores)
    flows = _flows(phase, transfers, operands, soc)
    flows["lead"] = [operand in SIDES.get(resident or "", ()) for operand in operands.tolist()]
    return Paces(_shapes(phase, computes, flows), flows)


def _flows(phase: Phase, transfers: Table, operands: Ints, soc: Soc) -> Table:
    count, line_bytes, sector_bytes = len(phase.shapes), soc.line_size_bytes, soc.sector_bytes
    stream_of = np.zeros(operands.max() + 1, np.int64)
    stream_of[operands] = np.arange(len(operands))
    cell = np.repeat(np.arange(count) * len(operands), phase.shapes["loads"] + 1)
    cell += stream_of[transfers["operand"]]

    def total(values: Any) -> Floats:
        return np.asarray(np.bincount(cell, values, count * len(operands)), float).reshape(count, -1)

    lines = mean_lines(transfers, soc)
    size_bytes = transfers["rows"] * transfers["row_bytes"]
    flows = np.zeros((count, len(operands)), FLOW)
    flows["lines"], flows["bytes"] = total(lines), total(size_bytes)
    # A load that overlaps the next one holds its pipe without its latency.
    serial = 1 - transfers["overlaps"]
    port, window, latency = (transfers[f"{name}_ticks"] for name in ("port", "window", "latency"))
    held = np.maximum(port + serial * latency, window)
    flows["hit_ticks"] = total(held)
    port_missing, window_missing, latency_missing = (
        transfers[f"{name}_ticks"] + lines * transfers[f"{name}_ticks_per_miss"]
        for name in ("port", "window", "latency")
    )
    beyond_held = np.clip(port_missing + latency_missing - window_missing, 0, latency_missing)
    means = {
        "latency": hit_ticks(transfers) - held,
        "miss_latency": beyond_held * transfers["overlaps"],
        "ticks_per_miss": transfers["port_ticks_per_miss"] + serial * transfers["latency_ticks_per_miss"],
        "window_ticks_per_miss": transfers["window_ticks_per_miss"],
        "queueing": transfers["queueing"],
    }
    for name, values in means.items():
        flows[name] = total(lines * values) / np.maximum(flows["lines"], 1e-9)
    # Under an aligned pitch a transfer misses all its lines or none. Otherwise each misses its own share.
    fetched = np.where(transfers["pitch_bytes"] % sector_bytes == 0, lines, size_bytes / line_bytes)
    fetched = total(fetched)
    flows["slack_per_line"] = (flows["hit_ticks"] - total(transfers["window_ticks"])) / np.maximum(fetched, 1)
    reads = np.append(np.ones(len(operands) - 1, bool), transfers["kind"][-1] == UPDATE)
    flows["allocates"] = (total(transfers["bypass"]) == 0) & (reads | (soc.l2_write_policy != "around"))
    flows["fetches"] = reads | (flows["allocates"] & (soc.l2_write_policy == "fetch"))
    return flows


def _shapes(phase: Phase, computes: Table, flows: Table) -> Table:
    pipeline, first, held = phase.pipeline, phase.shapes["first_compute"], flows["hit_ticks"]
    steps, mte1, cube = (1.0 * computes[name] for name in ("steps", "mte1_ticks", "cube_ticks"))
    step = cube + computes["bubble_ticks"]
    panel = steps * (np.maximum(mte1, step) if pipeline.l0_slots == 2 else mte1 + step)
    shapes = np.zeros(len(first), PACE)
    shapes["panels"], shapes["slots"] = phase.shapes["computes"], max(pipeline.a_slots, pipeline.b_slots)
    shapes["lines"], shapes["bytes"] = flows["lines"].sum(axis=1), flows["bytes"].sum(axis=1)
    shapes["per_slot"] = 1 / shapes["slots"]
    shapes["lead"], shapes["store"] = (held * flows["lead"]).sum(axis=1), held[:, -1]
    shapes["loads"] = held[:, :-1].sum(axis=1) - shapes["lead"]
    # A panel's loads follow one another closely, so only one latency shows. It is mostly the largest load's.
    weights = held[:, :-1] / np.maximum(held[:, :-1].sum(axis=1, keepdims=True), 1e-9)
    for name in ("latency", "miss_latency"):
        shapes[name] = (flows[name][:, :-1] * weights).sum(axis=1)
    shapes["computes"] = np.add.reduceat(panel, first)
    shapes["hit_time"] = shapes["lead"] + np.maximum(shapes["loads"], shapes["computes"])
    shapes["last_compute"] = panel[first + phase.shapes["computes"] - 1]
    shapes["per_panel"], shapes["last_panel"] = (panel[first], shapes["last_compute"]) / shapes["computes"]
    shapes["mte1_busy"], shapes["cube_busy"] = np.add.reduceat([steps * mte1, steps * cube], first, axis=1)
    # With two L0 slots, MTE1 runs up to two steps ahead of the cube.
    ahead = (pipeline.l0_slots == 2) * np.maximum(step - mte1, 0)
    behind = (pipeline.l0_slots == 2) * np.maximum(mte1 - step, 0)
    shapes["staging"], shapes["last_step"] = mte1[first], step[first]
    shapes["head_start"] = (behind * np.minimum(steps, 2))[first]
    shapes["release"] = (step + ahead)[first]
    return shapes


class Misses(NamedTuple):
    """What misses add to a tile's lead loads and to its others, and the share of its panels that miss."""

    lead_ticks: float
    ticks: float
    share: float


@inlined
def latency_ticks(pace: Record, share: float) -> float:
    """Return the latency that a panel shows on an idle pipe, on average, if `share` of the panels miss."""
    ticks: float = pace.latency + share * (pace.miss_latency - pace.latency)
    return ticks


@inlined
def load_end(core: Record, pace: Record, misses: Misses) -> float:
    """When the tile's last panel is in L1, if no other core holds it up."""
    latency = latency_ticks(pace, misses.share)
    unpaced: float = core.start + pace.lead + misses.lead_ticks + pace.loads + misses.ticks + latency
    if pace.panels <= pace.slots:
        return unpaced
    hit, compute = pace.loads * pace.per_panel, pace.computes * pace.per_panel
    missing = misses.ticks * pace.per_panel
    period = _period(pace, hit, compute, 0.0, pace.latency, 1 - misses.share)
    period += _period(pace, hit, compute, missing, pace.miss_latency, misses.share)
    # The first load that needs a slot to be freed waits for the first multiply.
    freed = _cube_start(core, pace, misses) + compute - pace.release
    last_load = (pace.loads + misses.ticks) * pace.last_panel + latency
    paced: float = freed + (pace.panels - pace.slots - 1) * period + last_load
    return max(paced, unpaced)


@inlined
def _period(pace: Record, hit: float, compute: float, missing: float, latency: float, share: float) -> float:
    """The time from one panel to the next, times the share of the panels that go at this pace.

    A slot is held from the start of its load until MTE1 has emptied it.
    """
    load = hit * share + missing
    held: float = load + (latency + compute - pace.release + pace.staging * (pace.slots > 1)) * share
    return max(load, compute * share, held * pace.per_slot)


@inlined
def _cube_start(core: Record, pace: Record, misses: Misses) -> float:
    first_load = (pace.loads + misses.ticks) * pace.per_panel + latency_ticks(pace, misses.share)
    ready: float = core.start + pace.lead + misses.lead_ticks + first_load + pace.staging
    return max(ready, core.accumulator_free)


@inlined
def finish_tile(core: Record, pace: Record, rules: Rules) -> None:
    """Multiply and store a tile whose loads end at `core.loaded`, and set the core's clocks for the next."""
    first = _cube_start(core, pace, Misses(core.lead_misses, core.misses, core.share))
    # A short last panel can arrive while the one before it is still being multiplied.
    backlog = pace.computes * pace.per_panel - (pace.loads + core.misses) * pace.last_panel
    backlog = max(0.0, backlog) * (min(pace.panels, pace.slots) > 1)
    cube_end = max(first + pace.computes, core.loaded + backlog + pace.staging + pace.last_compute)
    store_start = max(cube_end - pace.last_step * rules.unit_flag, core.store_end)
    store_ticks = pace.store + core.store_misses
    # With two accumulators, the next tile needs only the store before this one to have ended.
    stored = store_start + store_ticks if rules.accumulators == 1 else core.store_end
    restaged = store_start + min(pace.staging, pace.last_step) if rules.accumulators == 1 else cube_end
    core.accumulator_free = max(stored - store_ticks * rules.overlap - pace.head_start, restaged, cube_end)
    core.store_end = store_start + store_ticks
    core.store_ticks += store_ticks
    freed = cube_end - pace.release
    if pace.panels < pace.slots:  # the next load's slot was last used by an earlier tile
        slot_free = core.freed - (pace.slots - 1 - pace.panels) * pace.last_compute
    else:
        slot_free = freed - (pace.slots - 1) * pace.last_compute
    core.start, core.freed = max(core.loaded - latency_ticks(pace, core.share), slot_free), freed
