"""The vector cores' passes that several of CANN's operators share."""

import numpy as np

from l2sim.frameworks.cann.tiles import Problem
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.problems.vector_work import VectorPass
from l2sim.schedules.plan import Plan

_SCALE_BYTES = 4  # Each token has one fp32 scale.


def busy_cores(plan: Plan) -> int:
    """Count the cube cores that have any work."""
    return max(1, len(np.unique(plan.items.core)))


def most_tiles(plan: Plan) -> int:
    """Count the tiles of the core that has the most."""
    return max(1, int(np.bincount(plan.items.core, minlength=1).max()))


def output_elements(plan: Plan) -> int:
    """Count the elements of C that all the Plan's items store."""
    items = plan.items
    return int(((items.row_end - items.row_begin) * (items.col_end - items.col_begin)).sum())


def to_output(title: str, problem: Problem, bytes_per_element: int) -> VectorPass:
    """Return a pass that reads `bytes_per_element` from the cube for each element of C, and writes C."""
    elements = problem.gemm.m * problem.gemm.n
    written_bytes = elements * problem.gemm.output_bits // 8
    return VectorPass(title, "", elements * bytes_per_element, written_bytes, problem.vector_cores)


def quantising(problem: Problem) -> VectorPass:
    """Return the pass of DynamicQuant, a separate launch that scales each token by its largest value."""
    gemm, soc, rows = problem.gemm, problem.soc, problem.all_rows
    return VectorPass(
        "quantising A, in a separate launch (set kernel.quantises_a=false to leave that out)",
        "a",
        read_bytes=rows * gemm.k * gemm.output_bits // 8,
        written_bytes=problem.bytes_of(rows * gemm.k) + rows * _SCALE_BYTES,
        cores=min(rows, soc.cores * soc.vectors_per_core),
        reduced_rows=rows,
        own_launch=True,
        quantises=True,
    )


def dequantising(problem: Problem, plan: Plan, vectors_per_core: int) -> VectorPass:
    """Return the pass that scales each tile's sums while the cube works on the next tile.

    It runs on `vectors_per_core` vector cores beside each busy cube core. On A2 the sums come through a
    workspace in L2. They are cast, scaled and rounded by three instructions, and a scale for each token takes
    two more. On the 950, Fixpipe writes them straight to the vector cores' buffer, and one pass through
    registers does everything.
    """
    elements = output_elements(plan)
    sums_bytes = elements * ACCUMULATOR_BYTES
    is_direct = problem.soc.direct_vector_path
    instructions = 1 if is_direct else 3 + 2 * problem.has_token_scales
    return VectorPass(
        "dequantising C",
        "",
        read_bytes=0 if is_direct else sums_bytes,
        written_bytes=elements * problem.gemm.output_bits // 8,
        cores=busy_cores(plan) * min(vectors_per_core, problem.soc.vectors_per_core),
        turns=most_tiles(plan),
        worked_bytes=instructions * sums_bytes,
    )
