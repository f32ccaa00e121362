"""CATLASS's split-K: how many slices, and where they are cut."""

import numpy as np

from l2sim.workload.arithmetic import Ints, ceil_div


def automatic_slices(tiles: int, cores: int, depth: int, panel_depth: int) -> int:
    cap = 2 if depth <= 1024 else 4 if depth <= 2048 else 8 if depth <= 4096 else 16
    slices = max(1, min(cap, cores // tiles))
    while tiles < cores and slices < cap and tiles * slices > (slices - 1) * cores:
        slices += 1
    least = 4 if depth > 32768 else 2 if depth > 8192 else 1
    return min(max(slices, least), ceil_div(depth, panel_depth))


def slice_start(index: Ints, slices: int, depth: Ints, panel_depth: int) -> Ints:
    """Where slice `index` begins. The first slices take one panel more than the others."""
    each, extra = np.divmod(ceil_div(depth, panel_depth), slices)
    start: Ints = np.minimum(depth, panel_depth * (index * each + np.minimum(index, extra)))
    return start
