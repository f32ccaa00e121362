"""What one tile of each shape costs, added up from the costs of its steps."""

from typing import Any, NamedTuple

import numpy as np

from l2sim.analytic.strips import mean_lines
from l2sim.engines.costs import Floats, costs_of
from l2sim.hardware.soc import Soc
from l2sim.program.program import READ, UPDATE, Phase, Table
from l2sim.program.tensors import A_SCALE, B_SCALE, A, B
from l2sim.workload.arithmetic import Ints

# All in ticks, but for `panels` and `slots`.
PACE = np.dtype(
    [
        (name, "f8")
        for name in (
            "panels",
            "slots",
            "lead",  # loading a resident strip, which ends before the first multiply
            "loads",  # all the others, if they hit
            "computes",  # MTE1 and the cube, with data always at hand
            "last_compute",
            "staging",  # one step on MTE1
            "last_step",  # and one on the cube
            "release",  # from a panel's slot being free to the end of its last multiply
            "store",
            "hit_time",  # the roofline: no tile is quicker
            "mte1_busy",
            "cube_busy",
        )
    ]
)
FLOW = np.dtype(
    [
        ("lines", "f8"),  # touched, with repeats
        ("bytes", "f8"),
        ("ticks_per_miss", "f8"),
        ("lead", "?"),
        ("bypass", "?"),
        ("allocates", "?"),
        ("fetches", "?"),
    ],
    align=True,
)


class Paces(NamedTuple):
    shapes: Table
    flows: Table  # [shape, stream]


def paces_of(phase: Phase, operands: Ints, resident: str | None, soc: Soc) -> Paces:
    transfers, computes = costs_of(phase, soc)
    pipeline, count = phase.pipeline, len(phase.shapes)
    stream_of = np.zeros(operands.max() + 1, np.int64)
    stream_of[operands] = np.arange(len(operands))
    cell = np.repeat(np.arange(count) * len(operands), phase.shapes["loads"] + 1)
    cell += stream_of[transfers["operand"]]

    def by_flow(values: Any) -> Floats:
        return np.bincount(cell, values, count * len(operands)).reshape(count, -1)

    lines = mean_lines(transfers, soc.line_size_bytes)
    flows = np.zeros((count, len(operands)), FLOW)
    flows["lines"], flows["bytes"] = by_flow(lines), by_flow(transfers["rows"] * transfers["row_bytes"])
    flows["ticks_per_miss"] = by_flow(lines * transfers["ticks_per_miss"]) / np.maximum(flows["lines"], 1)
    flows["lead"] = lead = np.array([one in _RESIDENT_OPERANDS[resident] for one in operands.tolist()])
    flows["bypass"] = bypass = by_flow(transfers["bypass"]) > 0
    kind = np.full(len(operands), READ)
    kind[-1] = transfers["kind"][-1]
    reads = (kind == READ) | (kind == UPDATE)
    flows["allocates"] = allocates = ~bypass & (reads | (soc.l2_write_policy != "around"))
    flows["fetches"] = reads | (allocates & (soc.l2_write_policy == "fetch"))

    hit_ticks = by_flow(transfers["hit_ticks"])
    first = phase.shapes["first_compute"]
    steps, mte1, cube = (1.0 * computes[name] for name in ("steps", "mte1_ticks", "cube_ticks"))
    step = cube + computes["bubble_ticks"]
    panel = steps * (np.maximum(mte1, step) if pipeline.l0_slots == 2 else mte1 + step)
    shapes = np.zeros(count, PACE)
    shapes["panels"] = phase.shapes["computes"]
    shapes["slots"] = max(pipeline.a_slots, pipeline.b_slots)
    shapes["lead"], shapes["store"] = hit_ticks[:, lead].sum(axis=1), hit_ticks[:, -1]
    shapes["loads"] = hit_ticks[:, :-1].sum(axis=1) - shapes["lead"]
    shapes["computes"] = np.add.reduceat(panel, first)
    shapes["last_compute"] = panel[first + phase.shapes["computes"] - 1]
    shapes["mte1_busy"], shapes["cube_busy"] = np.add.reduceat([steps * mte1, steps * cube], first, axis=1)
    # With two L0 slots, MTE1 runs up to two steps ahead of the cube.
    ahead = (pipeline.l0_slots == 2) * np.maximum(step - mte1, 0)
    shapes["last_step"] = step[first]
    shapes["staging"], shapes["release"] = mte1[first], (step + ahead)[first]
    shapes["hit_time"] = np.maximum(shapes["lead"] + shapes["loads"], shapes["computes"])
    return Paces(shapes, flows)


_RESIDENT_OPERANDS = {None: (), "a": (A, A_SCALE), "b": (B, B_SCALE)}
