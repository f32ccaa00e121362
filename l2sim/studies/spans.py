"""When each pipe of each core is busy.

The engine logs only loads and stores. MTE1 and the cube follow from those exactly, by the rules that
engines/reference.py states.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from l2sim.hardware.soc import Soc
from l2sim.program.program import A_SLOT, B_SLOT, READ, Table
from l2sim.program.tensors import B
from l2sim.studies.timeline import PhaseRun
from l2sim.workload.arithmetic import Ints


class Span(NamedTuple):
    core: int
    pipe: str
    name: str  # PTO's name for the instruction
    start_tick: int
    end_tick: int
    item: int
    entry: Table | None = None  # of a load or store, in the log


def spans_of(run: PhaseRun, soc: Soc) -> Iterator[Iterator[Span]]:
    """For each core, its loads, its stores and its K steps, as far as the log reaches. Each is in order."""
    if not run.log:
        return
    log, items = np.concatenate(run.log), np.concatenate(run.logged_items)
    for core in np.unique(log["core"]).tolist():
        loading, storing = (
            (log["core"] == core) & ((log["kind"] == READ) == reads) for reads in (True, False)
        )
        loads, stores = log[loading], log[storing]
        order = list(dict.fromkeys(items[loading].tolist()))
        steps = run.phase.transfers[
            np.concatenate([run.phase.loads_of(item) for item in order])[: len(loads)]
        ]
        # ND data is cut into fractals on its way to L1. Anything else is copied as it is.
        converts = ~steps["fractal"] & (steps["operand"] <= B)
        names = np.where(converts, "mte_gm_l1_fractal", "mte_gm_l1_burst").tolist()
        full = {slot: loads["end_tick"][steps["closes"] & slot != 0] for slot in (A_SLOT, B_SLOT)}
        yield _transfers("mte2", names, loads, items[loading])
        yield _transfers("fixpipe", ["mte_l0c_gm"] * len(stores), stores, items[storing])
        yield _steps(run, soc, core, order, full, stores)


def _transfers(pipe: str, names: list[str], log: Table, items: Ints) -> Iterator[Span]:
    for name, entry, item in zip(names, log, items.tolist(), strict=True):
        yield Span(
            int(entry["core"]), pipe, name, int(entry["start_tick"]), int(entry["end_tick"]), item, entry
        )


def _steps(
    run: PhaseRun, soc: Soc, core: int, items: list[int], full: dict[int, Ints], stores: Table
) -> Iterator[Span]:
    """`full` has the ticks at which the slots of each L1 buffer fill."""
    from l2sim.engines.shared import accumulator_free_tick

    pipeline = run.phase.pipeline
    overlap = soc.unit_flag_overlap if pipeline.unit_flag else 0.0
    slot = dict.fromkeys(full, 0)
    mte1 = cube = 0
    l0_free = [0] * pipeline.l0_slots
    for position, item in enumerate(items):
        if (earlier := position - pipeline.accumulators) >= len(stores):
            return
        if earlier >= 0:
            begun, ended = int(stores["start_tick"][earlier]), int(stores["end_tick"][earlier])
            mte1, cube = max(mte1, begun), max(cube, accumulator_free_tick(overlap, begun, ended))
        computes = run.costs.computes[run.phase.computes_of(item)]
        computes["frees"][-1] |= run.phase.items["frees"][item]
        for compute in computes:
            if not compute["macs"] or any(slot[one] == len(full[one]) for one in full):
                return
            mte1 = max(mte1, *(int(full[one][slot[one]]) for one in full))
            staging, multiplying = int(compute["mte1_ticks"]), int(compute["cube_ticks"])
            a, b = compute["a_bytes"] / soc.l0a_bytes_per_cycle, compute["b_bytes"] / soc.l0b_bytes_per_cycle
            staging_a = round(staging * a / (a + b))
            for _ in range(compute["steps"]):
                begun = max(mte1, l0_free.pop(0))
                mte1 = begun + staging
                yield Span(core, "mte1", "mte_l1_l0a", begun, begun + staging_a, item)
                yield Span(core, "mte1", "mte_l1_l0b", begun + staging_a, mte1, item)
                begun = max(cube, mte1)
                yield Span(core, "cube", "mad", begun, begun + multiplying, item)
                cube = begun + multiplying + int(compute["bubble_ticks"])
                l0_free.append(cube)
            for one in full:
                slot[one] += bool(compute["frees"] & one)
