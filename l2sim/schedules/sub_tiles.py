"""Cutting work items into pieces, as some compilers do with a tile that overflows L0C."""

from dataclasses import replace

import numpy as np

from l2sim.errors import InputError
from l2sim.hardware.soc import Soc
from l2sim.schedules.plan import Items, Plan
from l2sim.schedules.schedule import MAX_TILES
from l2sim.schedules.walks import positions_in_runs
from l2sim.workload.arithmetic import ceil_div
from l2sim.workload.fit import sub_tile


def sub_tiled(plan: Plan, soc: Soc) -> Plan:
    """Each item as a run of sub-tiles on its core. Each loads its own operands and is drained on its own."""
    rows, columns = sub_tile(plan.gemm, plan.kernel, soc)
    if (rows, columns) == (plan.kernel.tile_m, plan.kernel.tile_n):
        return plan
    return cut_items(cut_items(plan, "row", rows), "col", columns)


def cut_items(plan: Plan, axis: str, length: int) -> Plan:
    """Cut every item along "row", "col" or "k" into pieces that follow one another on its core."""
    begin, end = f"{axis}_begin", f"{axis}_end"
    whole = plan.items._asdict()
    counts = ceil_div(whole[end] - whole[begin], length)
    if counts.sum() > MAX_TILES:
        raise InputError(
            f"{plan.gemm} in pieces of {plan.kernel.tile} tiles is {counts.sum():,} work items; "
            f"the limit is {MAX_TILES:,}"
        )
    pieces = {name: np.repeat(column, counts) for name, column in whole.items()}
    pieces[begin] += positions_in_runs(counts) * length
    pieces[end] = np.minimum(pieces[end], pieces[begin] + length)
    return replace(plan, items=Items(**pieces), whole_tiles=False)
