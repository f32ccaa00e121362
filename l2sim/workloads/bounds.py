"""Reads from memory that no order of the tiles and no policy can avoid. docs/research.md has the proof."""

from collections import Counter
from math import ceil

import numpy as np

from l2sim.problems.kernel import PARTIAL_SUMS
from l2sim.workloads.attention import AttentionCase
from l2sim.workloads.gemm import GemmCase, distinct_bytes
from l2sim.workloads.starts import History
from l2sim.workloads.workload import Workload

_STRETCHES = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)  # to try, in sizes of L2. Each gives a true bound.


def traffic_bound_bytes(case: Workload, start: str) -> int | None:
    """None for work other than a GEMM or attention."""
    l2_bytes = case.ways * case.soc.l2_sets * case.soc.line_size_bytes
    if isinstance(case, AttentionCase):
        sizes = case.work.distinct_bytes()
        return _first_reads({"a": sizes["Q"], "b": sizes["K"] + sizes["V"]}, History.of(start), l2_bytes)
    if not isinstance(case, GemmCase):
        return None
    history, sizes = case.history(start), distinct_bytes(case.gemm)
    once = _first_reads({"a": sizes["A"], "b": sizes["B"]}, history, l2_bytes)
    if sizes["A"] + sizes["B"] <= l2_bytes:
        return once
    # The stronger bound needs each tile to read its whole strips before its sums leave the core.
    if case.plan.gemm != case.gemm or PARTIAL_SUMS in case.plan.kernel.separate:
        return once
    is_cold = history.fresh >= {"a", "b"}
    return max(
        once, sum(count * _reads_of(case, *part, l2_bytes, is_cold) for part, count in _parts(case).items())
    )


def _first_reads(sizes_bytes: dict[str, int], history: History, l2_bytes: int) -> int:
    """Every input, less what an earlier launch can have left in L2."""
    reused_bytes = sum(
        size for side, size in sizes_bytes.items() if history.loops or side not in history.fresh
    )
    return sum(sizes_bytes.values()) - min(reused_bytes, l2_bytes)


def _parts(case: GemmCase) -> Counter[tuple[int, int]]:
    """The rows and depth of each group's slices of K. No two of them share a byte of A or B."""
    items = case.plan.items
    _, firsts = np.unique(items.group * case.plan.slices + items.k_slice, return_index=True)
    rows, depths = case.gemm.groups.rows[items.group[firsts]], (items.k_end - items.k_begin)[firsts]
    return Counter(zip(rows.tolist(), depths.tolist(), strict=True))


def _reads_of(case: GemmCase, rows: int, depth: int, l2_bytes: int, is_cold: bool) -> int:
    """Cut the run into stretches that each fetch as much. One finishes no more of C than its bytes allow."""
    gemm, kernel, soc = case.gemm, case.plan.kernel, case.soc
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
