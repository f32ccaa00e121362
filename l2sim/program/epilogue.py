"""Adds a fused epilogue, such as an activation, to a GEMM's Program.

The cube no longer stores C. It stores each tile's 32-bit sums in a workspace, from which the vector cores
load them, work on them and store C. Meanwhile the cube multiplies the next tile.
"""

from dataclasses import replace

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Ints, align
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.program.flow import flow_of, joined, operations_of, table_of
from l2sim.program.program import (
    COMPUTE,
    FIXPIPE,
    OPERATION,
    PIPE_COUNT,
    READ,
    TRANSFER,
    VECTOR,
    VECTOR_LOAD,
    VECTOR_STORE,
    WRITE,
    Flow,
    Phase,
)
from l2sim.program.tensors import WORKSPACE
from l2sim.schedules.plan import Plan

_SLOTS = 2  # Each core's part of the workspace holds so many tiles.


def with_epilogue(phase: Phase, plan: Plan, soc: Soc, address: int) -> tuple[Phase, int]:
    """Return the multiplying phase with its epilogue, and the first address past the workspace.

    The workspace is allocated from `address`.
    """
    stores, shapes = phase.transfers[phase.shapes["store"]], phase.shapes.copy()
    element_bytes = ACCUMULATOR_BYTES * plan.gemm.weights
    sums_bytes = stores["rows"] * stores["k_depth"] * element_bytes
    staged = table_of(TRANSFER, len(shapes), operand=WORKSPACE, rows=1, row_bytes=sums_bytes, kind=WRITE)
    read_back = staged.copy()
    read_back["kind"] = READ
    # Put these two transfers before each shape's store of C. The shape's `store` is then the staged one.
    places = shapes["store"].repeat(2)
    transfers = np.insert(phase.transfers, places, np.stack([staged, read_back], axis=1).ravel())
    for column in ("first_load", "store"):
        shapes[column] += 2 * np.arange(len(shapes))
    work = table_of(COMPUTE, len(shapes), steps=1, vector_bytes=sums_bytes * plan.kernel.epilogue_passes)

    slot_bytes = align(int(sums_bytes.max()), soc.line_size_bytes)
    address = align(address, soc.line_size_bytes)
    bases = np.pad(phase.bases, ((0, 0), (0, max(0, WORKSPACE + 1 - phase.bases.shape[1]))))
    bases[:, WORKSPACE] = address + (plan.items.core * _SLOTS + plan.waves() % _SLOTS) * slot_bytes
    fused = replace(
        phase,
        pipeline=phase.pipeline._replace(staging_slots=_SLOTS),
        transfers=transfers,
        computes=joined([phase.computes, work], COMPUTE),
        shapes=shapes,
        bases=bases,
        store_widening=1,
        flow=_finishing(shapes["store"], len(phase.computes)),
    )
    return fused, address + plan.cores * _SLOTS * slot_bytes


def _finishing(stores: Ints, first_work: int) -> Flow:
    """Return the Flow in which the vector cores load each staged tile, work on it and store it as C.

    `stores` has the row of each shape's staged store, which its other two transfers follow. `first_work` is
    the row of the first shape's vector work. The waits with a count of -1 let two tiles be under way at once.
    """
    shapes = np.arange(len(stores))
    by_pipe = {
        FIXPIPE: operations_of(stores, (FIXPIPE, 0)),
        VECTOR_LOAD: operations_of(stores + 1, (FIXPIPE, 1), (VECTOR, -1)),
        VECTOR: operations_of(first_work + shapes, (VECTOR_LOAD, 1), (VECTOR_STORE, -1)),
        VECTOR_STORE: operations_of(stores + 2, (VECTOR, 1)),
    }
    queues = np.concatenate([shapes * PIPE_COUNT + pipe for pipe in by_pipe])
    return flow_of(joined(list(by_pipe.values()), OPERATION), queues)
