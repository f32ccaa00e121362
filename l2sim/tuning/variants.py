"""Which few kernels to compile, so that every weight shape has a good one at every M."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from statistics import fmean
from typing import NamedTuple

from l2sim.workload import Gemm, Kernel

_WORTH_COMPILING = 0.002  # of the mean time
_HOPELESS = 4  # times the best: what a shape counts as where it has no kernel


class Variant(NamedTuple):
    """One compiled kernel. The order and its width are arguments at run time."""

    types: tuple[str, ...]  # and layouts
    kernel: Kernel

    @classmethod
    def of(cls, gemm: Gemm, kernel: Kernel) -> "Variant":
        return cls((gemm.dtype, gemm.output_dtype, gemm.a_layout, gemm.b_layout), kernel)


def kernels_for(gemm: Gemm, variants: Sequence[Variant]) -> list[Kernel]:
    return [variant.kernel for variant in variants if variant == Variant.of(gemm, variant.kernel)]


class Probe(NamedTuple):
    """One weight shape at one M: the baseline's time, and each useful variant's in its best order."""

    baseline_us: float
    times_us: Mapping[Variant, float]


def pick_variants(probes: Sequence[Probe], most: int, kept: Sequence[Variant] = ()) -> list[Variant]:
    """`kept`, and up to `most` in all: slower than the baseline least often, and then with the least loss."""
    pool = list(dict.fromkeys(variant for probe in probes for variant in probe.times_us))
    best_us = [min(probe.times_us.values()) for probe in probes]

    def cost(variants: Sequence[Variant]) -> tuple[int, float]:
        times_us = [min(probe.times_us.get(variant, inf) for variant in variants) for probe in probes]
        slower = sum(time > probe.baseline_us for time, probe in zip(times_us, probes, strict=True))
        return slower, fmean(
            min(time / best, _HOPELESS) for time, best in zip(times_us, best_us, strict=True)
        )

    chosen = list(kept) or [min(pool, key=lambda variant: cost([variant]))]
    while len(chosen) < most:
        larger = _improved(min(([*chosen, variant] for variant in pool), key=cost), pool, len(kept), cost)
        (slower, mean), (slower_before, mean_before) = cost(larger), cost(chosen)
        if slower == slower_before and mean > mean_before - _WORTH_COMPILING:
            break
        chosen = larger
    return chosen


def _improved(
    chosen: list[Variant],
    pool: list[Variant],
    fixed: int,
    cost: Callable[[Sequence[Variant]], tuple[int, float]],
) -> list[Variant]:
    """Exchange one at a time for as long as that helps. The first `fixed` stay."""
    while True:
        swaps = (
            [*chosen[:place], variant, *chosen[place + 1 :]]
            for place in range(fixed, len(chosen))
            for variant in pool
        )
        if cost(best := min(swaps, key=cost)) >= cost(chosen):
            return chosen
        chosen = best
