"""Estimate from a grouped matmul's time how much of its buffer was in use.

A profile lists every expert's weights and the whole buffer of rows, but not how the tokens were routed. In
decoding most experts get no token, and their weights are never read. The estimate is the number of filled
rows whose simulated time is nearest to the measured one. Those rows are shared evenly, so 5 rows stand for
5 active experts, and 640 rows among 32 experts for 20 rows each.
"""

from bisect import bisect_left
from collections.abc import Callable
from math import log

import numpy as np

from l2sim.problems import Gemm
from l2sim.problems.named_shapes import even_split

_CANDIDATE_RATIO = 1.03  # Neighbouring candidates differ by this factor, or by one row.


def estimate_routing(gemm: Gemm, measured_us: float, time_us: Callable[[Gemm], float]) -> Gemm:
    """Return `gemm` with the rows for each expert that best explain the measured time.

    `time_us` simulates a candidate. The search is a bisection, so it makes about ten calls.
    """
    assert gemm.group_rows
    experts, buffer_rows = len(gemm.group_rows), sum(gemm.group_rows)
    steps = np.geomspace(1, buffer_rows, 2 + int(log(buffer_rows, _CANDIDATE_RATIO)))
    counts = np.unique(steps.round().astype(int)).tolist()

    def filled(rows: int) -> Gemm:
        return gemm.replace(m=None, group_rows=even_split(rows, experts))

    above = bisect_left(counts, measured_us, key=lambda rows: time_us(filled(rows)))
    nearest = map(filled, counts[max(above - 1, 0) : above + 1])
    return min(nearest, key=lambda candidate: abs(time_us(candidate) - measured_us))


def count_active(gemm: Gemm) -> int:
    """Count the experts that have at least one row."""
    return sum(rows > 0 for rows in gemm.group_rows or ())
