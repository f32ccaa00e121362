"""Reads from memory that no order of the tiles and no policy can avoid.

Each input must be read once, less what an earlier launch can have left in L2. That is the whole bound for
attention. A GEMM whose inputs overflow L2 has a stronger one, by the argument of Hong and Kung (STOC, 1981):

- Cut the run into stretches that each fetch F bytes. A stretch can use only those bytes, and the S bytes that
  L2 held when the stretch began. S includes L1 if an operand stays there.
- A tile that begins and ends within a stretch needs its whole rows of A and columns of B. So such tiles have
  at most as many elements of C as the product of the rows and the columns that fit in S + F bytes.
- At each cut, every core may have one more tile under way.
- That gives a least number of stretches, and all but the last of them fetch F bytes. The best of eight values
  of F is taken, for each group and each slice of K.

The bound ignores sets, scales, biases and the room that C takes, so with a small L2 no order may come near
it.
"""

from collections import Counter
from math import ceil

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Gemm, ceil_div
from l2sim.problems.kernel import PARTIAL_SUMS
from l2sim.schedules.plan import Plan
from l2sim.workloads.starts import History

_STRETCHES = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)  # These are in sizes of L2. Each gives a true bound.


def distinct_bytes(gemm: Gemm) -> dict[str, int]:
    """Return how many bytes of A, B and C the GEMM uses. An empty group uses none."""
    live = (gemm.groups.rows > 0) & (gemm.groups.depth > 0)
    rows, depth = gemm.groups.rows[live], gemm.groups.depth[live]
    return {
        "A": ceil_div(sum((rows * depth).tolist()) * gemm.input_bits, 8),
        "B": ceil_div(int(depth.sum()) * gemm.n * gemm.weights * gemm.b_bits, 8),
        "C": ceil_div(int(rows.sum()) * gemm.n * gemm.output_bits, 8),
    }


def first_reads_bytes(sizes_bytes: dict[str, int], history: History, l2_bytes: int) -> int:
    """Return the size of the inputs "a" and "b", less what an earlier launch can have left in L2."""
    reused_bytes = sum(
        size for side, size in sizes_bytes.items() if history.loops or side not in history.fresh
    )
    return sum(sizes_bytes.values()) - min(reused_bytes, l2_bytes)


def gemm_bound_bytes(gemm: Gemm, plan: Plan, soc: Soc, history: History, l2_bytes: int) -> int:
    """Return the least that any order of the Plan's tiles reads from memory."""
    sizes = distinct_bytes(gemm)
    once = first_reads_bytes({"a": sizes["A"], "b": sizes["B"]}, history, l2_bytes)
    if sizes["A"] + sizes["B"] <= l2_bytes:
        return once
    # The stronger bound needs each tile to read its whole strips before its sums leave the core.
    if plan.gemm != gemm or plan.cuts_k or PARTIAL_SUMS in plan.kernel.separate:
        return once
    is_cold = history.fresh >= {"a", "b"}
    parts = _independent_parts(plan).items()
    return max(once, sum(count * _least_reads(plan, soc, *part, l2_bytes, is_cold) for part, count in parts))


def _independent_parts(plan: Plan) -> Counter[tuple[int, int]]:
    """Count the rows and depth of each group's slices of K. No two of them share a byte of A or B."""
    items = plan.items
    _, firsts = np.unique(items.group * plan.slices + items.k_slice, return_index=True)
    rows, depths = plan.gemm.groups.rows[items.group[firsts]], (items.k_end - items.k_begin)[firsts]
    return Counter(zip(rows.tolist(), depths.tolist(), strict=True))


def _least_reads(plan: Plan, soc: Soc, rows: int, depth: int, l2_bytes: int, is_cold: bool) -> int:
    """Return a bound in bytes on the reads of one part.

    Cut the run into stretches that each fetch the same amount. A stretch can finish only those elements of C
    whose row of A and column of B it had at hand, so a least number of stretches is needed.
    """
    gemm, kernel = plan.gemm, plan.kernel
    row_bytes, column_bytes = depth * gemm.input_bits / 8, depth * gemm.weights * gemm.b_bits / 8
    held_bytes = l2_bytes + (soc.cores * soc.l1_size_bytes if kernel.resident else 0)
    in_progress = soc.cores * kernel.tile_m * kernel.tile_n  # elements of C, at a cut
    inputs_bytes, least = rows * row_bytes + gemm.n * column_bytes, 0.0
    for fetched_bytes in (stretch * l2_bytes for stretch in _STRETCHES):
        at_hand = held_bytes + fetched_bytes
        # Half for each side is best, unless one side is smaller than that.
        for_a = min(max(at_hand / 2, at_hand - gemm.n * column_bytes), rows * row_bytes)
        finished = for_a / row_bytes * min(gemm.n, (at_hand - for_a) / column_bytes)
        stretches = ceil((rows * gemm.n + in_progress) / (finished + in_progress))
        least = max(least, (stretches - 1) * fetched_bytes)
    # An empty L2 must first be filled with what a warm one is granted.
    return int(max(least + min(l2_bytes, inputs_bytes), inputs_bytes) if is_cold else least)
