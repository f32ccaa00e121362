"""Picks the few kernels to compile, so that every weight shape has a good one at every M."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf
from statistics import fmean
from typing import NamedTuple

from l2sim.problems import Kernel
from l2sim.schedules.schedule import Schedule, width_of
from l2sim.search.tuning.choices import types_of
from l2sim.workloads.gemm import GemmCase

_WORTH_COMPILING = 0.002  # One more kernel must save this share of the mean time.
_HOPELESS = 4  # A probe that has no kernel counts as this many times slower than its best.


class Variant(NamedTuple):
    """A kernel that a table may use, with its order. Without a `schedule`, it takes any order.

    `kind` says which problems it can serve. It is left out where only one weight shape is in question.
    """

    kernel: Kernel
    schedule: Schedule | None = None
    kind: tuple[object, ...] = ()

    def allows(self, case: GemmCase) -> bool:
        return case.kernel == self.kernel and self.schedule in (None, case.schedule)

    def applied_to(self, case: GemmCase) -> GemmCase:
        return replace(case, kernel=self.kernel, schedule=self.schedule or case.schedule)


def kind_of(case: GemmCase) -> tuple[object, ...]:
    """Return what problems must have in common to share a compiled kernel."""
    gemm = case.gemm
    if not case.framework.compiles_order:
        return types_of(gemm)
    form = gemm.batch, len(gemm.group_rows), len(gemm.group_depths), gemm.bias
    return *types_of(gemm), case.framework.title, *form


class Probe(NamedTuple):
    """One weight shape at one M, with the times of the baseline and of each variant that is of use."""

    baseline_us: float
    times_us: Mapping[Variant, float]


Estimates = Mapping[Variant, Mapping[Schedule, float]]
"""Each kernel's time in each order at one probe, with the kernel's default order first."""


def probes_of(estimated: Sequence[tuple[float, Estimates]], current: Sequence[Variant]) -> list[Probe]:
    """Turn each baseline's time, and the estimates beside it, into a Probe.

    If the user's `current` variants have their order compiled in, then so must all. A kernel is then offered
    in each order that is its best at some probe, and in the user's order.
    """
    if not any(variant.schedule for variant in current):
        return [
            Probe(baseline_us, {variant: min(estimates[variant].values()) for variant in estimates})
            for baseline_us, estimates in estimated
        ]
    orders: dict[Variant, dict[Schedule, None]] = {}
    for _, estimates in estimated:
        for variant, times_us in estimates.items():
            usual = dict.fromkeys(
                other.schedule for other in current if other.schedule and other.kind == variant.kind
            )
            orders.setdefault(variant, usual)[min(times_us, key=times_us.__getitem__)] = None
    return [
        Probe(
            baseline_us,
            {
                variant._replace(schedule=order): _time_in(order, estimates[variant])
                for variant in estimates
                for order in orders[variant]
            },
        )
        for baseline_us, estimates in estimated
    ]


def _time_in(order: Schedule, times_us: Mapping[Schedule, float]) -> float:
    """Return the time in this order, or in the nearest order that was timed.

    An order that was not timed is a band wider than the grid, or one that hardly matters at this M.
    """
    narrower = [
        other
        for other in times_us
        if other.family == order.family and (width_of(other) or 0) <= (width_of(order) or 0)
    ]
    nearest = max(narrower, key=lambda other: width_of(other) or 0, default=next(iter(times_us)))
    return times_us.get(order, times_us[nearest])


def pick_variants(probes: Sequence[Probe], most: int, kept: Sequence[Variant] = ()) -> list[Variant]:
    """Return the `kept` variants and the best others, up to `most` in all.

    The best set leaves the fewest probes without a kernel. After that it is slower than the baseline least
    often, and after that it loses the least time.
    """
    pool = list(dict.fromkeys(variant for probe in probes for variant in probe.times_us))
    best_us = [min(probe.times_us.values()) for probe in probes]

    def cost(variants: Sequence[Variant]) -> tuple[tuple[int, int], float]:
        times_us = [min(probe.times_us.get(variant, inf) for variant in variants) for probe in probes]
        slower = sum(time > probe.baseline_us for time, probe in zip(times_us, probes, strict=True))
        return (times_us.count(inf), slower), fmean(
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
    cost: Callable[[Sequence[Variant]], tuple[tuple[int, int], float]],
) -> list[Variant]:
    """Exchange one variant at a time for as long as that helps. The first `fixed` of them stay."""
    while True:
        swaps = (
            [*chosen[:place], variant, *chosen[place + 1 :]]
            for place in range(fixed, len(chosen))
            for variant in pool
        )
        if cost(best := min(swaps, key=cost)) >= cost(chosen):
            return chosen
        chosen = best
