"""Which few kernels to compile, so that every weight shape has a good one at every M."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, log2
from statistics import fmean
from typing import NamedTuple

from l2sim.cases.gemm import GemmCase
from l2sim.hardware import DEFAULT, Soc
from l2sim.running import Model, Progress, Runner, part_of
from l2sim.schedules.families import ScheduleLike
from l2sim.tuning.baseline import Schedules
from l2sim.tuning.goals import Fastest
from l2sim.tuning.ranking import first_of_each
from l2sim.tuning.search import Chips, Effort, Search
from l2sim.tuning.tile_search import TileSearch, space_of
from l2sim.tuning.tile_space import TileSpace, Vary
from l2sim.tuning.tiles import least_time_us
from l2sim.workload import Gemm, Kernel
from l2sim.workload.named_shapes import Shape

_PROBES_PER_OCTAVE = 1
_PROBES_PER_CLIMB = 2
_NOMINEES = 3  # kernels that each climb puts forward
_WIDEST_BAND = 16
_ORDERS_MARGIN = 0.12  # a kernel further behind in its default order cannot be saved by another
_WORTH_COMPILING = 0.002  # of the mean time


class Variant(NamedTuple):
    """One compiled kernel. The order and its width are arguments at run time."""

    types: tuple[str, ...]  # and layouts
    kernel: Kernel

    @classmethod
    def of(cls, gemm: Gemm, kernel: Kernel) -> "Variant":
        return cls((gemm.dtype, gemm.output_dtype, gemm.a_layout, gemm.b_layout), kernel)


@dataclass(frozen=True)
class Options:
    """What the user has, and what may be searched. As for `tune_tiles`."""

    soc: Soc
    kernel: Kernel
    schedule: ScheduleLike | None
    schedules: Schedules
    vary: Vary | None
    vector: str | None

    def space(self, gemm: Gemm) -> TileSpace:
        return space_of(gemm, self.soc, self.kernel, self.schedules, self.vary, self.vector)

    def tile_search(self, shape: Shape, m: int) -> TileSearch:
        """One tile serves a whole range, so it need not divide M, nor whatever the user's own does not."""
        space = self.space(shape.at(m))
        space.waived |= space.faults(space.kernel) | ({"tile_m"} if shape.is_range else set())
        return TileSearch(space, self.schedule, self.kernel)


def spread(low: int, high: int, per_octave: float, seed: int, least: int = 1) -> list[int]:
    """One M at random from each of several equal parts of the range, on a scale of logarithms."""
    draw, ratio = random.Random(seed), (high + 1) / low
    count = max(least, ceil(log2(ratio) * per_octave))
    return sorted({min(high, int(low * ratio ** ((part + draw.random()) / count))) for part in range(count)})


def contenders(search: Search, space: TileSpace, kernels: Iterable[Kernel]) -> dict[GemmCase, float]:
    """The kernels that might be the fastest here, in each order worth trying, with their analytic times."""

    def estimates_us(cases: Iterable[GemmCase]) -> dict[GemmCase, float]:
        times = search.times(cases, [DEFAULT], search.analytic, skip_failures=True)
        return {case: own[DEFAULT] for case, own in times.items()}

    floors_us = {kernel: least_time_us(space.gemm, kernel, space.soc) for kernel in kernels}
    found: dict[GemmCase, float] = {}
    for kernel in sorted(floors_us, key=floors_us.__getitem__):
        if floors_us[kernel] < 2 * min(found.values(), default=inf):
            found |= estimates_us([space.point(kernel)])
    limit_us = min(found.values(), default=0) * (1 + _ORDERS_MARGIN)
    for case in [case for case, time_us in found.items() if time_us <= limit_us]:
        found |= estimates_us(_other_orders(space, case))
    return found


def _other_orders(space: TileSpace, case: GemmCase) -> Iterator[GemmCase]:
    grid, orders = case.grid, space.orders(case.kernel).values()
    if case.gemm.is_plain and (grid.tiles <= grid.cores or grid.tiles_m == 1):
        return
    for order in orders:
        width = getattr(order, "width", None) or 1
        if len(orders) <= _WIDEST_BAND or width <= _WIDEST_BAND or width == grid.tiles_n:
            yield case.with_schedule(order)


class Probe(NamedTuple):
    """One weight shape at one M. Times are analytic, each in the best order tried."""

    own: Variant
    baseline_us: float
    times_us: Mapping[Variant, float]


def probe(
    runner: Runner, options: Options, model: Model, shapes: Sequence[Shape], progress: Progress | None
) -> tuple[list[Probe], set[tuple[Shape, int]]]:
    """The kernels that are best at some M, each timed at every other; and the points that this used."""
    points = [
        (shape, m)
        for seed, shape in enumerate(shapes)
        for m in spread(*shape.m_range, _PROBES_PER_OCTAVE, seed)
    ]
    analytic, searches, pool = replace(model, engine="analytic"), [], dict[Variant, None]()
    for done, (shape, m) in enumerate(points):
        tiles = options.tile_search(shape, m)
        search = Search(
            runner, model, Chips.only(options.soc), Fastest(), Effort(0), None, skip_failures=True
        )
        searches.append((tiles, search))
        kernels = [tiles.baseline.kernel]
        if done % _PROBES_PER_CLIMB == 0 or points[done - 1][0] != shape:
            # In one order, since only the kernels are wanted.
            one_order = replace(options, schedules=tiles.baseline.schedule)
            kernels += _nominees(runner, one_order.tile_search(shape, m), analytic)
        pool |= dict.fromkeys(Variant.of(shape.gemm, kernel) for kernel in kernels)
        _tell(part_of(progress, 0, 0.6), done, len(points))
    probes = []
    for done, (tiles, search) in enumerate(searches):
        baseline = tiles.baseline
        found = contenders(search, tiles.space, [*usable(pool, tiles), baseline.kernel])
        fastest = first_of_each(sorted(found, key=found.__getitem__), lambda case: case.kernel)
        baseline_us = search.times([baseline], [DEFAULT], search.analytic)[baseline][DEFAULT]
        own = Variant.of(baseline.gemm, baseline.kernel)
        times_us = {Variant.of(baseline.gemm, kernel): found[case] for kernel, case in fastest.items()}
        probes.append(Probe(own, baseline_us, times_us | {own: min(baseline_us, times_us.get(own, inf))}))
        _tell(part_of(progress, 0.6, 1), done, len(points))
    return probes, set(points)


def _tell(progress: Progress | None, done: int, total: int) -> None:
    if progress:
        progress(done + 1, total)


def _nominees(runner: Runner, tiles: TileSearch, analytic: Model) -> list[Kernel]:
    search, _ = tiles.run(runner, analytic, None, chips=Chips.only(tiles.space.soc))
    ranked = sorted(search.scores, key=lambda case: search.scores[case].times_us[DEFAULT])
    return [case.kernel for case in first_of_each(ranked, lambda case: case.kernel.tile).values()][:_NOMINEES]


def usable(variants: Iterable[Variant], tiles: TileSearch) -> list[Kernel]:
    """The kernels of those that are for this problem's types, and that its framework builds for its sizes."""
    space = tiles.space
    kernels = (variant.kernel for variant in variants if variant == Variant.of(space.gemm, variant.kernel))
    return [kernel for kernel in kernels if space.builds(kernel) and not space.walls.hit_by(kernel)]


def pick_variants(probes: Sequence[Probe], most: int, keep_own: bool) -> list[Variant]:
    """At most `most` that are slower than the baseline least often, and then lose least on average."""
    own = list(dict.fromkeys(probe.own for probe in probes))
    pool = list(dict.fromkeys(variant for probe in probes for variant in probe.times_us))
    best_us = [min(probe.times_us.values()) for probe in probes]

    def cost(variants: Sequence[Variant]) -> tuple[int, float]:
        times_us = [min(probe.times_us.get(variant, inf) for variant in variants) for probe in probes]
        slower = sum(time > probe.baseline_us for time, probe in zip(times_us, probes, strict=True))
        return slower, fmean(min(time / best, 4) for time, best in zip(times_us, best_us, strict=True))

    chosen = own.copy() if keep_own else [min(pool, key=lambda variant: cost([variant]))]
    fixed = len(own) if keep_own else 0
    while len(chosen) < most:
        larger = _improved(min(([*chosen, variant] for variant in pool), key=cost), pool, fixed, cost)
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
