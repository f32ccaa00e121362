"""Times one tile on one core, in closed form, as a roofline of its loads against its multiplies.

A tile's *pace* is the sums of the costs of its steps. The event engines take every K step in turn, and
avoiding that is this engine's purpose, so their timing cannot be reused here. tests/test_analytic.py checks
that the two agree.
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

# PACE describes one shape of tile. Every field from `lead` on is in ticks.
PACE = np.dtype(
    [
        *((name, "f8") for name in ("panels", "slots", "per_slot")),
        ("lines", "f8"),  # A line that is touched twice counts twice.
        ("bytes", "f8"),
        ("per_panel", "f8"),  # A whole panel has this share of the work.
        ("last_panel", "f8"),  # The last panel has this share.
        ("lead", "f8"),  # The lead loads bring a resident strip, and end before the first multiply.
        ("loads", "f8"),  # All the other loads take this long if they hit.
        ("latency", "f8"),  # On an idle MTE2, a panel's loads take this much beyond their share of that.
        ("miss_latency", "f8"),  # This takes the place of `latency` if they miss.
        ("computes", "f8"),  # MTE1 and the cube take this long if their data are always at hand.
        ("hit_time", "f8"),  # This is the roofline of `lead`, `loads` and `computes`. No tile is quicker.
        ("last_compute", "f8"),
        ("staging", "f8"),  # One K step takes this long on MTE1.
        ("last_step", "f8"),  # One K step takes this long on the cube.
        ("head_start", "f8"),  # A slow MTE1 saves this by staging two steps during the last tile's store.
        ("release", "f8"),  # A panel's L1 slot is free this long before its last multiply ends.
        ("store", "f8"),
        ("mte1_busy", "f8"),
        ("cube_busy", "f8"),
    ]
)
# TRAFFIC describes the transfers that one shape of tile makes of one stream. Costs are as in costs.py.
TRAFFIC = np.dtype(
    [
        ("lines", "f8"),  # A line that is touched twice counts twice.
        ("bytes", "f8"),
        ("hit_ticks", "f8"),
        *((name, "f8") for name in ("latency", "miss_latency")),  # These are as in PACE.
        *((name, "f8") for name in ("ticks_per_miss", "window_ticks_per_miss", "queueing")),
        # If all hit, the limit on requests in flight leaves this many ticks to spare, for each line that can
        # miss.
        ("slack_per_line", "f8"),
        ("lead", "?"),
        ("allocates", "?"),
        ("fetches", "?"),
    ],
    align=True,
)


class Paces(NamedTuple):
    """A PACE for each shape of tile, and a TRAFFIC for each [shape, stream]."""

    shapes: Table
    traffic: Table


def paces_of(phase: Phase, operands: Ints, resident: str | None, soc: Soc, cores: int) -> Paces:
    """Return the paces of the phase's shapes. `operands` has the operand of each stream."""
    transfers, computes, _ = costs_of(phase, soc, cores)
    traffic = _traffic(phase, transfers, operands, soc)
    traffic["lead"] = [operand in SIDES.get(resident or "", ()) for operand in operands.tolist()]
    return Paces(_shapes(phase, computes, traffic, resident), traffic)


def _traffic(phase: Phase, transfers: Table, operands: Ints, soc: Soc) -> Table:
    count, line_bytes, sector_bytes = len(phase.shapes), soc.line_size_bytes, soc.sector_bytes
    stream_of = np.zeros(operands.max() + 1, np.int64)
    stream_of[operands] = np.arange(len(operands))
    cell = np.repeat(np.arange(count) * len(operands), phase.shapes["loads"] + 1)
    cell += stream_of[transfers["operand"]]

    def total(values: Any) -> Floats:
        return np.asarray(np.bincount(cell, values, count * len(operands)), float).reshape(count, -1)

    lines = mean_lines(transfers, soc)
    size_bytes = transfers["rows"] * transfers["row_bytes"]
    traffic = np.zeros((count, len(operands)), TRAFFIC)
    traffic["lines"], traffic["bytes"] = total(lines), total(size_bytes)
    # A load that overlaps the next one holds its pipe without its latency.
    serial = 1 - transfers["overlaps"]
    port, window, latency = (transfers[f"{name}_ticks"] for name in ("port", "window", "latency"))
    held = np.maximum(port + serial * latency, window)
    traffic["hit_ticks"] = total(held)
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
        traffic[name] = total(lines * values) / np.maximum(traffic["lines"], 1e-9)
    # Under an aligned pitch a transfer misses all its lines or none. Otherwise each misses its own share.
    fetched = np.where(transfers["pitch_bytes"] % sector_bytes == 0, lines, size_bytes / line_bytes)
    fetched = total(fetched)
    traffic["slack_per_line"] = (traffic["hit_ticks"] - total(transfers["window_ticks"])) / np.maximum(
        fetched, 1
    )
    reads = np.append(np.ones(len(operands) - 1, bool), transfers["kind"][-1] == UPDATE)
    traffic["allocates"] = (total(transfers["bypass"]) == 0) & (reads | (soc.l2_write_policy != "around"))
    traffic["fetches"] = reads | (traffic["allocates"] & (soc.l2_write_policy == "fetch"))
    return traffic


def _shapes(phase: Phase, computes: Table, traffic: Table, resident: str | None) -> Table:
    pipeline, first, held_ticks = phase.pipeline, phase.shapes["first_compute"], traffic["hit_ticks"]
    steps, mte1, cube = (1.0 * computes[name] for name in ("steps", "mte1_ticks", "cube_ticks"))
    step = cube + computes["bubble_ticks"]
    panel = steps * (np.maximum(mte1, step) if pipeline.l0_slots > 1 else mte1 + step)
    shapes = np.zeros(len(first), PACE)
    # Of the inputs that stream through L1, the one with fewer slots sets how far the loads run ahead.
    slots = (slots for name, slots in zip("ab", pipeline[:2], strict=True) if name != resident)
    shapes["panels"], shapes["slots"] = phase.shapes["computes"], min(slots)
    shapes["lines"], shapes["bytes"] = traffic["lines"].sum(axis=1), traffic["bytes"].sum(axis=1)
    shapes["per_slot"] = 1 / shapes["slots"]
    shapes["lead"], shapes["store"] = (held_ticks * traffic["lead"]).sum(axis=1), held_ticks[:, -1]
    shapes["loads"] = held_ticks[:, :-1].sum(axis=1) - shapes["lead"]
    # A panel's loads follow one another closely, so only one latency shows. It is mostly the largest load's.
    weights = held_ticks[:, :-1] / np.maximum(held_ticks[:, :-1].sum(axis=1, keepdims=True), 1e-9)
    for name in ("latency", "miss_latency"):
        shapes[name] = (traffic[name][:, :-1] * weights).sum(axis=1)
    shapes["computes"] = np.add.reduceat(panel, first)
    shapes["hit_time"] = shapes["lead"] + np.maximum(shapes["loads"], shapes["computes"])
    shapes["last_compute"] = panel[first + phase.shapes["computes"] - 1]
    shapes["per_panel"], shapes["last_panel"] = (panel[first], shapes["last_compute"]) / shapes["computes"]
    shapes["mte1_busy"], shapes["cube_busy"] = np.add.reduceat([steps * mte1, steps * cube], first, axis=1)
    # With several L0 slots, MTE1 runs up to that many steps ahead of the cube.
    further_steps = np.clip(np.minimum(steps, pipeline.l0_slots) - 2, 0, None)
    ahead = (pipeline.l0_slots > 1) * np.maximum(step - mte1, 0) + further_steps * step * (step > mte1)
    behind = (pipeline.l0_slots > 1) * np.maximum(mte1 - step, 0)
    shapes["staging"], shapes["last_step"] = mte1[first], step[first]
    shapes["head_start"] = (behind * np.minimum(steps, pipeline.l0_slots))[first]
    shapes["release"] = (step + ahead)[first]
    return shapes


class Misses(NamedTuple):
    """The ticks that misses add to a tile's lead loads and other loads, and the share of panels that miss."""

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
    """Return when the tile's last panel is in L1, if no other core holds it up."""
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
    """Return the time from one panel to the next, times the `share` of the panels that go at this pace.

    A slot is held from the start of its load until MTE1 has emptied it.
    """
    load = hit * share + missing
    held: float = load + (latency + compute - pace.release + pace.staging * (pace.slots > 1)) * share
    return max(load, compute * share, held * pace.per_slot)


@inlined
def _cube_start(core: Record, pace: Record, misses: Misses) -> float:
    """Return when the cube can start the tile's first step."""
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
    core.accumulator_free = max(
        stored - store_ticks * rules.store_overlap - pace.head_start, restaged, cube_end
    )
    core.store_end = store_start + store_ticks
    core.store_ticks += store_ticks
    freed = cube_end - pace.release
    if pace.panels < pace.slots:  # The next load's slot was last used by an earlier tile.
        slot_free = core.freed - (pace.slots - 1 - pace.panels) * pace.last_compute
    else:
        slot_free = freed - (pace.slots - 1) * pace.last_compute
    core.start, core.freed = max(core.loaded - latency_ticks(pace, core.share), slot_free), freed
