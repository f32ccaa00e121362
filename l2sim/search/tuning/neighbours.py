"""Breaks ties between orders in a way that gives neighbouring values of M one answer.

The narrowest band that ties is at the edge of the tie, and drops out of it when M moves by a tile. The order
that does best over the sizes around M is well inside the tie.

The analytic engine times those sizes at full and at safe capacity, so the answer also keeps away from the
cliff. For experts, for very many tiles, and in a search of tiles or of a range of M, the width alone breaks
ties.
"""

from collections.abc import Callable, Sequence
from functools import cache
from math import inf, log, log2
from statistics import fmean

from l2sim.base.errors import InputError
from l2sim.hardware import Soc
from l2sim.problems import ceil_div
from l2sim.problems.kernel import PLAIN
from l2sim.running import Model
from l2sim.search.tuning.goals import NOISE, simplicity
from l2sim.workloads.gemm import GemmCase

_EIGHTHS_OF_AN_OCTAVE = range(-3, 4)
_MAX_TILES = 2**13  # With more tiles, one row of them hardly moves the waves, and estimates are slow.


def sizes_around(case: GemmCase) -> list[int]:
    """Return a few values of M near this case's. Every M in the same octave gets the same list.

    They are whole rows of tiles, spread around the nearest power of two of such rows.
    """
    gemm, kernel = case.gemm, case.kernel
    rows = 2 ** round(log2(ceil_div(gemm.m, kernel.tile_m)))
    if gemm.group_rows or gemm.group_depths or rows * gemm.batch * gemm.n > _MAX_TILES * kernel.tile_n:
        return []
    return sorted({round(rows * 2 ** (step / 8)) * kernel.tile_m for step in _EIGHTHS_OF_AN_OCTAVE})


def steadiest(baseline: GemmCase, chips: Sequence[Soc]) -> Callable[[GemmCase, GemmCase | None], object]:
    """Return a sort key like `simplicity`, in which the time around M counts before the width."""
    analytic, sizes = Model("analytic"), sizes_around(baseline)

    @cache
    def slowness(case: GemmCase) -> float:
        """Return the mean time at those sizes in steps of the noise. Within a step, the width decides."""
        plain = case.with_kernel(**PLAIN)
        try:
            times_us = [analytic.estimate_us(plain.with_gemm(m=m).on(chip)) for m in sizes for chip in chips]
        except InputError:  # A pitch, or a user's own order, may suit only the given M.
            return inf
        return round(fmean(map(log, times_us)) / NOISE) if sizes else 0

    def key(case: GemmCase, current: GemmCase | None) -> object:
        *mechanisms, width = simplicity(case, current)
        return *mechanisms, slowness(case), width

    return key
